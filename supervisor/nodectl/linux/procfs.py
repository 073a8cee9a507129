"""Reads processes from /proc, and signals one without hitting another that has reused its PID.

No other module knows the paths or formats of a process's files. None or an empty result means that
the process is gone or unreadable. A lack of descriptors is an error instead, as `fs` describes.
"""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from nodectl.linux import Identity, fs, syscalls

LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
DELETED = " (deleted)"
"""What the kernel appends to the path of a file that has been removed."""
_PAGE = os.sysconf("SC_PAGE_SIZE")
_MOST_RELISTINGS = 20

Pid = int | Literal["self"]


class Process(NamedTuple):
    pid: int
    started: int
    ppid: int
    pgid: int
    session: int
    state: str
    threads: int
    name: str
    cpu_ticks: int
    reaped_cpu_ticks: int
    """The CPU time of the children that it has reaped."""

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started

    @property
    def alive(self) -> bool:
        # A process whose main thread has exited shows as a zombie while other threads run.
        return self.state not in "ZX" or self.threads > 1


# One process


def _file(pid: Pid, name: str, most: int | None = None) -> bytes:
    return fs.read_or_empty(f"/proc/{pid}/{name}", most)


def read(pid: int, stat_file: str = "stat") -> Process | None:
    head, _, tail = fs.read_or_empty(f"/proc/{pid}/{stat_file}", 2048).rpartition(b")")
    if not head:
        return None
    fields, name = tail.split(None, 20), head.partition(b"(")[2].decode(errors="replace")
    ppid, pgid, session = int(fields[1]), int(fields[2]), int(fields[3])
    own, reaped = int(fields[11]) + int(fields[12]), int(fields[13]) + int(fields[14])
    state, count = fields[0].decode(), int(fields[17])
    return Process(pid, int(fields[19]), ppid, pgid, session, state, count, name, own, reaped)


def stat_field(pid: int, number: int) -> int | None:
    """Return a field of `stat` that `Process` lacks, by its number in proc_pid_stat(5)."""
    fields = _file(pid, "stat", 2048).rpartition(b")")[2].split()
    return int(fields[number - 3]) if len(fields) > number - 3 else None


def thread_ids(pid: int) -> list[int]:
    return [int(tid) for tid in fs.listing(f"/proc/{pid}/task")]


def threads(pid: int) -> list[Process]:
    """Return each thread's own name, state and CPU time."""
    return list(filter(None, (read(pid, f"task/{tid}/stat") for tid in thread_ids(pid))))


def status(pid: Pid) -> dict[str, str]:
    """Return the lines of `status` for a process or a thread, by their names."""
    lines = _file(pid, "status").decode(errors="replace").split("\n")[:-1]
    return dict(line.partition(":\t")[::2] for line in lines)


def signals_in(fields: dict[str, str], name: str) -> set[int]:
    """Return the signals in a mask from `status`, such as "SigIgn"."""
    mask = int(fields.get(name, "0"), 16)
    return {number for number in range(1, mask.bit_length() + 1) if mask >> (number - 1) & 1}


def wait_channel(pid: int) -> str:
    """Return the kernel function in which a process or a thread sleeps, or else "" or "0"."""
    return _file(pid, "wchan").decode()


def memory_bytes(pid: int, resident: bool = True) -> int:
    """Return the resident or else the virtual size, from `statm`: `stat` has only estimates."""
    pages = _file(pid, "statm", 1024).split()
    return int(pages[1 if resident else 0]) * _PAGE if pages else 0


def owner(pid: int) -> int:
    """Return the process's user. Raises OSError if it is gone."""
    return os.stat(f"/proc/{pid}").st_uid


def namespace(pid: Pid, kind: str) -> int:
    """Return the inode of a process's namespace. Raises OSError if we may not inspect it."""
    return os.stat(f"/proc/{pid}/ns/{kind}").st_ino


def shares_namespace(pid: int, kind: str) -> bool:
    return namespace(pid, kind) == namespace("self", kind)


def path_as_seen_by(pid: int, path: str) -> str:
    """Return a path to what an absolute path names in the process's own mount namespace."""
    return f"/proc/{pid}/root{path}"


def wait_status(zombie: Process) -> int | None:
    """Return the status that a zombie's parent would get, if the kernel tells us."""
    with contextlib.suppress(OSError):
        # The field reads 0 without ptrace access, even for root. This readlink raises in that case.
        with contextlib.suppress(FileNotFoundError):
            os.readlink(f"/proc/{zombie.pid}/exe")
        return stat_field(zombie.pid, 52)
    return None


def exists(pid: int) -> bool:
    """Return whether the PID is in use, even by a process that `hidepid` hides in /proc."""
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


def identify(pid: int) -> tuple[int, int]:
    process = read(pid)
    return process.identity if process else (pid, 0)


def find(identity: Identity) -> Process | None:
    """Return the process with this identity, if it is alive."""
    if identity[1] < 0:
        pid, parent = identity[0], -identity[1]
        return _hidden(pid, parent) if pid in _child_pids(parent) else None
    process = read(identity[0])
    return process if process and process.started == identity[1] and process.alive else None


def await_end(identity: Identity, deadline: float, pause: float) -> None:
    """Wait until the process has ended or the deadline has come, polling every `pause` seconds."""
    while time.monotonic() < deadline and find(identity):
        time.sleep(pause)


def argv(process: Process) -> list[str]:
    """Return the command line, or `[name]`. If the caller must not hang, use `safe_argv`."""
    # Reading it takes the process's memory lock, which a thread in disk sleep may hold for ever.
    raw = b"" if process.state == "D" else _file(process.pid, "cmdline")
    raw = raw.rstrip(b"\0")
    return raw.decode(errors="replace").split("\0") if raw else [f"[{process.name}]"]


def waits_for_disk(process: Process) -> bool:
    """Return whether any thread is in disk sleep. This takes a read for each thread."""
    others = threads(process.pid) if process.threads > 1 else ()
    return process.state == "D" or any(thread.state == "D" for thread in others)


def safe_argv(process: Process) -> list[str]:
    return [f"[{process.name}]"] if waits_for_disk(process) else argv(process)


def exact_argv(pid: int) -> list[str]:
    """Return the command line unaltered, fit to be run again. It may block, as `argv` may."""
    return os.fsdecode(_file(pid, "cmdline")).split("\0")[:-1]


def environ(pid: int) -> dict[str, str]:
    """Return the environment that the program was started with. It may block, as `argv` may."""
    words = os.fsdecode(_file(pid, "environ")).split("\0")[:-1]
    return dict(word.partition("=")[::2] for word in words)


def mapped_inodes(pid: int, folder: str) -> set[int]:
    """Return the inodes of the folder's files that the process has mapped. It may block."""
    pattern = rb" (\d+) +" + re.escape(os.fsencode(f"{folder}/"))
    return set(map(int, re.findall(pattern, _file(pid, "maps"))))


# This process, and this boot


def own_cgroups() -> list[list[str]]:
    """Return the ID, the controllers and our path for each hierarchy. cgroup v2 has the ID "0"."""
    return [line.split(":", 2) for line in os.fsdecode(_file("self", "cgroup")).splitlines()]


def own_mounts() -> list[str]:
    return os.fsdecode(_file("self", "mountinfo")).splitlines()


def has_capability(number: int) -> bool:
    """Return whether we have a capability for the whole machine, not only in a user namespace."""
    all_users = _file("self", "uid_map").split()[2:] in ([], [b"4294967295"])
    return all_users and bool(int(status("self").get("CapEff", "0"), 16) >> number & 1)


def drop_oom_protection() -> None:
    if _file("self", "oom_score_adj").startswith(b"-"):
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb") as file:
            file.write(b"0")


def renice_session(nice: int) -> None:
    """Set the nice value of our session's autogroup, if the kernel has those and lets us."""
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "wb") as file:
        file.write(b"%d" % nice)


@functools.cache
def boot() -> str:
    """Return a name for this boot and PID namespace. An identity holds only within those."""
    boot_id = fs.read_or_empty("/proc/sys/kernel/random/boot_id").decode().strip()
    # Add PID 1's start time: a restarted container often gets its old namespace's inode again.
    return f"{boot_id}/{namespace('self', 'pid')}/{identify(1)[1]}"


def is_this_boot(recorded: str) -> bool:
    """Return whether a stored `boot()` is ours. A start time of 0, from `hidepid`, matches any."""
    (theirs, _, then), (ours, _, now) = recorded.rpartition("/"), boot().rpartition("/")
    return theirs == ours and (then == now or "0" in (then, now))


# Many processes


def scan(read_one: Callable[[int, int], Process | None] | None = None) -> list[Process]:
    """Return every process, zombies included, with the most recently seen last.

    `read_one` takes the place of `read`. It also gets the inode of /proc/PID.
    """
    seen: dict[str, Process | None] = {}
    # List again until nothing is new: a process may fork and exit between listing and read.
    for _ in range(_MOST_RELISTINGS):
        fresh = [e for e in fs.call(os.scandir, "/proc") if e.name not in seen and e.name.isdigit()]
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
    return [pid for tid in thread_ids(parent) for pid in children_of_thread(parent, tid)]


def children_of_thread(pid: int, tid: int) -> list[int]:
    """Return the PIDs of one thread's children. This needs `LISTS_CHILDREN`."""
    return list(map(int, _file(pid, f"task/{tid}/children").split()))


def _hidden(pid: int, parent: int) -> Process | None:
    """Return a placeholder for a child that `hidepid` hides, such as a setuid or non-dumpable one.

    Its start time is hidden too, so its identity has minus its parent's PID in that place.
    """
    if os.path.exists(f"/proc/{pid}/stat") or not exists(pid):
        return None
    return Process(pid, -parent, parent, 0, 0, "S", 1, "hidden", 0, 0)


# Signals


def send_signal(identity: Identity, signum: int) -> bool:
    """Signal the process with this identity, and no other. Return whether it was sent."""
    try:
        pidfd = syscalls.pidfd_open(identity[0])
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
    """Signal a pidfd. Return False if refused: seccomp may allow `pidfd_open` and not this."""
    try:
        syscalls.pidfd_send_signal(pidfd, signum)
    except ProcessLookupError:
        raise
    except OSError:
        return False
    return True


# Open files. No hung disk or driver can block the reading of a link.


def fd_path(pid: Pid, fd: int) -> str:
    """Return a path that leads to an open file, even if that has no name."""
    return f"/proc/{pid}/fd/{fd}"


def reopen(pid: Pid, fd: int, flags: int) -> int:
    """Open a process's file again, with a position and flags of its own."""
    return os.open(fd_path(pid, fd), flags)


def fd_target(pid: Pid, fd: int) -> str | None:
    """Return the path of an open file, or a name such as "pipe:[123]"."""
    return _target(fd_path(pid, fd))


def program(pid: int) -> str | None:
    return _target(f"/proc/{pid}/exe")


def cwd(pid: int) -> str | None:
    return _target(f"/proc/{pid}/cwd")


def open_files(pid: int) -> dict[str, str]:
    """Return the target of each descriptor, by a path that leads to the open file."""
    if found := _targets(f"/proc/{pid}/fd"):
        return found
    # Once the main thread has exited, the process looks defunct and only other threads show them.
    if (last := thread_ids(pid)[-1:]) and last != [pid]:
        return _targets(f"/proc/{pid}/task/{last[0]}/fd")
    return {}


def descriptors(pid: int) -> tuple[int, int]:
    """Return how many descriptors a process has open, and its soft limit. 0 stands for unknown."""
    limit = re.search(rb"Max open files +(\d+)", _file(pid, "limits"))
    count = 0
    with contextlib.suppress(OSError):  # The size is the count since Linux 6.2.
        count = os.stat(f"/proc/{pid}/fd").st_size or len(fs.listing(f"/proc/{pid}/fd"))
    return count, int(limit[1]) if limit else 0


def open_paths(pid: int) -> set[str]:
    return set(open_files(pid).values())


def unix_sockets() -> dict[str, str]:
    """Return the address of each bound socket of the machine, by the target of its descriptors."""
    rows = (line.split(None, 7) for line in os.fsdecode(_file("self", "net/unix")).split("\n")[1:])
    return {f"socket:[{row[6]}]": row[7] for row in rows if len(row) == 8}


def _targets(folder: str) -> dict[str, str]:
    links = (f"{folder}/{fd}" for fd in fs.listing(folder))
    return {link: target for link in links if (target := _target(link))}


def _target(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None


# Heartbeats

_LONGEST_HEARTBEAT = 1.25
_SAMPLE_EVERY = 0.25
_MOST_EXCUSED = 60.0


class Silence:
    """The time since a process's last heartbeat, without the time that it waited for a core.

    Replacing a process that is slow on a busy machine would only make it slower. The time that it
    runs does count, so one that spins is still replaced.
    """

    def __init__(self, now: float) -> None:
        self._since = self._sampled_at = now
        self._excused = 0.0
        self._ticks: int | None = None

    def excuse(self, seconds: float) -> None:
        """Leave out this many seconds, during which the caller itself was frozen."""
        self._since += seconds
        self._sampled_at += seconds

    def lasted(self, pid: int, now: float) -> float:
        if now - self._since >= _LONGEST_HEARTBEAT and now - self._sampled_at >= _SAMPLE_EVERY:
            sample = threads(pid)
            ticks = sum(thread.cpu_ticks for thread in sample)
            if self._ticks is not None and any(thread.state == "R" for thread in sample):
                waited = now - self._sampled_at - (ticks - self._ticks) / TICKS_PER_SECOND
                self._excused = min(self._excused + max(waited, 0), _MOST_EXCUSED)
            self._sampled_at, self._ticks = now, ticks
        return now - self._since - self._excused

    def next_look(self, now: float) -> float:
        """Return when to call `lasted` again."""
        return max(self._since + _LONGEST_HEARTBEAT, now + _SAMPLE_EVERY)
