"""Reads processes from /proc, and signals one without hitting another that has reused its PID."""

import contextlib
import errno
import functools
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from nodectl.host import linux

if TYPE_CHECKING:  # `status` starts sooner without it.
    from nodectl.host.protocol import Identity

LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
SHORTAGES = (errno.EMFILE, errno.ENFILE)
_MOST_RELISTINGS = 20
_PATIENT: set[int] = set()
refusals = 0
"""How many reads have lacked a descriptor. To each of them, a process seemed to be gone."""

T = TypeVar("T")


class Process(NamedTuple):
    pid: int
    started: int
    ppid: int
    pgid: int
    session: int
    state: str
    threads: int
    name: str

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started

    @property
    def alive(self) -> bool:
        # A process whose main thread has exited shows as a zombie while other threads run.
        return self.state not in "ZX" or self.threads > 1


def wait_out_shortages() -> None:
    """From now on, wait for a free descriptor. Without one, every process looks dead."""
    _PATIENT.add(os.getpid())


@contextlib.contextmanager
def patience() -> Iterator[None]:
    """Wait out shortages during the block, for what is read once and then relied on."""
    wait_out_shortages()
    try:
        yield
    finally:
        _PATIENT.clear()


def patiently(opener: Callable[..., T], *arguments: object) -> T:
    """Call something that opens files, and wait out a shortage if this process does that."""
    global refusals  # noqa: PLW0603
    while True:
        try:
            return opener(*arguments)
        except OSError as error:
            refusals += error.errno in SHORTAGES
            if error.errno not in SHORTAGES or os.getpid() not in _PATIENT:
                raise
        linux.raise_file_limit()
        time.sleep(0.02)


def read_file(path: str) -> bytes:
    """Return the content of a file, or nothing if it cannot be read, as is usual in /proc."""
    try:
        with patiently(io.FileIO, path) as file:
            return file.readall()
    except OSError:
        return b""


def folders(path: str) -> list[str]:
    """Return the paths of the folders in a folder, or nothing if it cannot be read."""
    try:
        return [entry.path for entry in patiently(os.scandir, path) if entry.is_dir()]
    except OSError:
        return []


def read_words(path: str) -> list[str]:
    """Return the exact words of a file such as `cmdline` or `environ`."""
    return [os.fsdecode(word) for word in read_file(path).split(b"\0")[:-1]]


def threads(pid: int) -> dict[int, tuple[str, int]]:
    """Return the state of each thread of a process, and its CPU time in clock ticks, by its id."""
    found = {}
    with contextlib.suppress(OSError):
        for tid in os.listdir(f"/proc/{pid}/task"):
            if fields := read_file(f"/proc/{pid}/task/{tid}/stat").rpartition(b")")[2].split():
                found[int(tid)] = fields[0].decode(), int(fields[11]) + int(fields[12])
    return found


def read(pid: int) -> Process | None:
    try:
        fd = patiently(os.open, f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            head, _, tail = os.read(fd, 2048).rpartition(b")")
        finally:
            os.close(fd)
    except OSError:
        return None
    if not head:
        return None
    fields, name = tail.split(None, 20), head.partition(b"(")[2].decode(errors="replace")
    ppid, pgid, session = int(fields[1]), int(fields[2]), int(fields[3])
    state, count = fields[0].decode(), int(fields[17])
    return Process(pid, int(fields[19]), ppid, pgid, session, state, count, name)


def wait_status(zombie: Process) -> int | None:
    """Return the status that a zombie's parent would get, if the kernel tells us."""
    with contextlib.suppress(OSError, IndexError):
        # It shows 0 to whoever may not trace the process, root included. Only this read says so.
        with contextlib.suppress(FileNotFoundError):
            os.readlink(f"/proc/{zombie.pid}/exe")
        return int(read_file(f"/proc/{zombie.pid}/stat").rpartition(b")")[2].split()[49])
    return None


def exists(pid: int) -> bool:
    """Unlike /proc under `hidepid`, this knows of other users' processes too."""
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


def identify(pid: int) -> tuple[int, int]:
    process = read(pid)
    return process.identity if process else (pid, 0)


def find(identity: "Identity") -> Process | None:
    """Return the process with this identity, if it is alive."""
    if identity[1] < 0:
        pid, parent = identity[0], -identity[1]
        return _hidden(pid, parent) if pid in _child_pids(parent) else None
    process = read(identity[0])
    return process if process and process.started == identity[1] and process.alive else None


def await_end(identity: "Identity", deadline: float, pause: float) -> None:
    """Wait until the process has ended or the deadline has come, with this pause between looks."""
    while time.monotonic() < deadline and find(identity):
        time.sleep(pause)


def argv(process: Process) -> list[str]:
    # Reading it takes the process's memory lock, which one in disk sleep may hold for ever.
    raw = b"" if process.state == "D" else read_file(f"/proc/{process.pid}/cmdline")
    raw = raw.rstrip(b"\0")
    return raw.decode(errors="replace").split("\0") if raw else [f"[{process.name}]"]


@functools.cache
def boot() -> str:
    """Return a name for this boot and PID namespace. An identity holds only within those."""
    boot_id = read_file("/proc/sys/kernel/random/boot_id").decode().strip()
    # A restarted container often gets the number of its dead namespace again.
    return f"{boot_id}/{os.stat('/proc/self/ns/pid').st_ino}/{identify(1)[1]}"


def is_this_boot(recorded: str) -> bool:
    """Return whether a record is from this boot.

    Under `hidepid`, PID 1's start time reads as 0 and is ignored.
    """
    (theirs, _, then), (ours, _, now) = recorded.rpartition("/"), boot().rpartition("/")
    return theirs == ours and (then == now or "0" in (then, now))


def scan(read_one: Callable[[int, int], Process | None] | None = None) -> list[Process]:
    """Return every process, zombies included, with the most recently seen last.

    `read_one` takes the place of `read`. It also gets the inode of /proc/PID.
    """
    seen: dict[str, Process | None] = {}
    # A process that forks and exits between the listing and the read would be missed.
    for _ in range(_MOST_RELISTINGS):
        fresh = [
            e for e in patiently(os.scandir, "/proc") if e.name not in seen and e.name.isdigit()
        ]
        if not fresh:
            break
        for entry in fresh:
            pid = int(entry.name)
            seen[entry.name] = read_one(pid, entry.inode()) if read_one else read(pid)
    return [process for process in seen.values() if process]


def by_parent(processes: Iterable[Process]) -> dict[int, list[Process]]:
    children: dict[int, list[Process]] = {}
    for process in processes:
        children.setdefault(process.ppid, []).append(process)
    return children


def below(root: int, children: dict[int, list[Process]]) -> list[Process]:
    """Return the descendants of `root` in a table from `by_parent`, parents first."""
    found = []
    pending = children.get(root, [])[::-1]
    while pending:
        process = pending.pop()
        found.append(process)
        pending += children.get(process.pid, [])[::-1]
    return found


def descendants(root: int, with_hidden: bool = False) -> list[Process]:
    if not LISTS_CHILDREN:
        return below(root, by_parent(scan()))
    found = _children(root, with_hidden)
    for process in found:  # Grows as it is walked.
        found += _children(process.pid, with_hidden)
    return found


def _children(parent: int, with_hidden: bool) -> list[Process]:
    found = (read(pid) or (with_hidden and _hidden(pid, parent)) for pid in _child_pids(parent))
    return [child for child in found if child and child.ppid == parent]


def _child_pids(parent: int) -> list[int]:
    pids: list[int] = []
    with contextlib.suppress(OSError):
        for thread in patiently(os.listdir, f"/proc/{parent}/task"):
            pids += map(int, read_file(f"/proc/{parent}/task/{thread}/children").split())
    return pids


def _hidden(pid: int, parent: int) -> Process | None:
    """Stand in for a child that `hidepid` hides, as it does our own setuid and non-dumpable ones.

    Its start time is hidden too, so its identity has minus its parent's PID in that place.
    """
    if os.path.exists(f"/proc/{pid}/stat") or not exists(pid):
        return None
    return Process(pid, -parent, parent, 0, 0, "S", 1, "hidden")


def send_signal(identity: "Identity", signum: int) -> bool:
    """Signal the process with this identity, and no other. Return whether it was sent."""
    try:
        pidfd = linux.pidfd_open(identity[0])
    except ProcessLookupError:
        return False
    except OSError:  # Before Linux 5.3, or under a seccomp filter.
        pidfd = None
    try:
        # Checked after the open, so the descriptor cannot be for a process that reused the PID.
        if not find(identity):
            return False
        if pidfd is None or not _send_through(pidfd, signum):
            os.kill(identity[0], signum)
    except (ProcessLookupError, PermissionError):
        return False
    finally:
        if pidfd is not None:
            os.close(pidfd)
    return True


def _send_through(pidfd: int, signum: int) -> bool:
    """Return False if the call was refused: a filter may allow `pidfd_open` and not this."""
    try:
        linux.pidfd_send_signal(pidfd, signum)
    except ProcessLookupError:
        raise
    except OSError:
        return False
    return True
