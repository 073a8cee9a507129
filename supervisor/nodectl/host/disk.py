"""Keeps the warden and the launcher alive while the state folder is full, removed or hung.

The folder has nothing that a run needs: only logs, and copies of the journals for when all of
nodectl is killed. A warden that hangs on the disk is replaced. Its successor leaves the disk alone
until a test write in a child process has returned.

The launcher cannot be replaced, so it touches the disk only in a child. It does not even hold a
descriptor of a file there: when a FUSE disk hangs, closing one hangs too, beyond SIGKILL, and each
process that the launcher forks would have to close it.
"""

import contextlib
import fcntl
import json
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence

from nodectl.host import ledger
from nodectl.host.folder import FORMAT, Folder, private_opener
from nodectl.host.loop import Loop
from nodectl.host.protocol import Entry
from nodectl.linux import Identity, procfs, syscalls, systemd

_FIRST_WAIT = 0.5
_HOLD_OUTPUT_FOR = 3.0
_RETRY_AFTER = 0.2


class Disk:
    def __init__(self, folder: Folder, loop: Loop, on_change: Callable[[], None]) -> None:
        self.folder = folder
        self.answers = True
        self._loop = loop
        self._on_change = on_change
        self._to_forget: set[str] = set()
        self._checker: int | None = None
        self._check_began = math.inf
        self._earlier_wardens: Sequence[Identity] = ()

    # Checking whether the disk answers

    def start_check(self, earlier_wardens: Sequence[Identity]) -> None:
        """Start a test write in a child. Wait briefly, so a healthy disk `answers` on return."""
        self.answers, self._check_began = False, time.monotonic()
        self._earlier_wardens = earlier_wardens
        while (
            self._is_earlier_warden_stuck() and time.monotonic() < self._check_began + _FIRST_WAIT
        ):
            time.sleep(0.002)
        self._check(_FIRST_WAIT)
        self._loop.call_at(self._check_began + _HOLD_OUTPUT_FOR, self._on_change)

    @property
    def holds_output(self) -> bool:
        """Whether to leave output in its pipe for now. Later it is dropped, as on a full disk."""
        if self.answers:
            return False
        return time.monotonic() < self.wait_for_disk_until or self._is_earlier_warden_stuck()

    @property
    def wait_for_disk_until(self) -> float:
        """The deadline up to which a run's end waits for its last output to be logged."""
        return -math.inf if self.answers else self._check_began + _HOLD_OUTPUT_FOR

    def _is_earlier_warden_stuck(self) -> bool:
        # A killed warden that is stuck in `splice` still holds the lock of the run's pipe.
        return any(
            procfs.find(warden) and procfs.memory_bytes(warden[0], resident=False)
            for warden in self._earlier_wardens
        )

    def _check(self, wait: float = 0.0) -> None:
        try:
            self._checker, result = in_child(self._try_writing)
        except OSError:  # We cannot fork, so assume that the disk works.
            self._come_back()
            return
        self._loop.add(result, lambda: self._take_result(result))
        if syscalls.is_readable(result, wait):
            self._take_result(result)

    def _try_writing(self) -> bytes:
        for folder in (self.folder.runs, self.folder.logs):
            with contextlib.suppress(OSError):  # An error also shows that the disk does not hang.
                fd = private_opener(f"{folder}/.trial", os.O_WRONLY | os.O_CREAT)
                os.unlink(f"{folder}/.trial")
                os.write(fd, b"\n")
        return b"done"

    def _take_result(self, result: int) -> None:
        done = os.read(result, select.PIPE_BUF)
        self._loop.close(result)
        self._checker = None
        if done and not self._is_earlier_warden_stuck():
            self._come_back()
        else:
            self._loop.call_at(time.monotonic() + _RETRY_AFTER, self._check)

    def _come_back(self) -> None:
        self.answers = True
        while self._to_forget:
            self.folder.forget(self._to_forget.pop())
        self._on_change()

    def close(self) -> None:
        if self._checker and (child := procfs.read(self._checker)) and child.ppid == os.getpid():
            procfs.send_signal(child.identity, signal.SIGKILL)

    # Pipes and journals

    def open_pipe(self, run: str, named: bool) -> int:
        """Open a run's pipe, for reading and writing and without blocking.

        With `named`, try a FIFO, which can be opened by its path even if all of nodectl was killed.
        """
        flags = os.O_RDWR | os.O_NONBLOCK
        if named and self.answers:
            with contextlib.suppress(OSError):
                with contextlib.suppress(FileExistsError):
                    os.mkfifo(self.folder.fifo(run), 0o600)
                return os.open(self.folder.fifo(run), flags)
        ends = os.pipe()
        try:
            return procfs.reopen("self", ends[0], flags)
        finally:
            os.close(ends[0])
            os.close(ends[1])

    def store(self, run: str, entries: Sequence[Entry]) -> bool:
        """Store a journal, and return whether that worked. With no entries, the file is empty."""
        if not self.answers:
            return False
        record = {"format": FORMAT, "entries": entries}
        data = json.dumps(record).encode() if entries else b""
        # Write in place: ext4 flushes a file that is renamed over another, which is slow.
        with contextlib.suppress(OSError):
            fd = private_opener(self.folder.journal(run), os.O_WRONLY | os.O_CREAT)
            try:
                if not data:
                    return True
                if os.lseek(fd, 0, os.SEEK_END) > len(data):
                    os.ftruncate(fd, len(data))
                if os.pwrite(fd, data, 0) == len(data):
                    return True
                os.ftruncate(fd, 0)
            finally:
                os.close(fd)
        return False

    def forget(self, run: str) -> None:
        if self.answers:
            self.folder.forget(run)
        else:
            self._to_forget.add(run)


class Parked:
    """Holds a file open with no descriptor, by queueing it in a socket. A lock on it stays held."""

    def __init__(self, fd: int) -> None:
        """Take over this descriptor, and close it."""
        receiver, sender = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with receiver, sender:
            socket.send_fds(sender, [b"\0"], [fd])
            number = fcntl.fcntl(receiver, fcntl.F_DUPFD_CLOEXEC, ledger.FIRST_FREE)
        self._socket = socket.socket(fileno=number)
        os.close(fd)

    def fileno(self) -> int:
        return self._socket.fileno()

    def copy(self) -> int:
        """Return a new descriptor of the file, which exec does not close."""
        extras = self._socket.recvmsg(1, socket.CMSG_SPACE(4), socket.MSG_PEEK)[1]
        if not extras:
            raise OSError("no free descriptor")
        return memoryview(extras[0][2]).cast("i")[0]


def in_child(work: Callable[[], bytes | None], *keep: int) -> tuple[int, int]:
    """Run `work` in a child with only the descriptors `keep`. Return its PID and a result pipe."""
    result, to_parent = os.pipe()
    try:
        if (pid := os.fork()) == 0:
            try:
                syscalls.close_all_but(to_parent, *keep)
                os.write(to_parent, work() or b"")
            finally:
                os._exit(0)
    except OSError:
        os.close(result)
        raise
    finally:
        os.close(to_parent)
    return pid, result


def attempt(work: Callable[[], bytes | None], seconds: float) -> bytes:
    """Return the result of `work`, run in a child since it may hang, or b"" after `seconds`."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError):
        pid, result = in_child(work)
        with open(result, "rb", buffering=0) as pipe:
            found = pipe.read(select.PIPE_BUF) if syscalls.is_readable(result, seconds) else b""
        os.kill(pid, signal.SIGKILL)
        # The pipe closes before the child is gone, and the child must not outlive the launcher.
        while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(0.001)
        return found
    return b""


_MOST_WRITERS = 8


class WarningLog:
    """Writes warnings to nodectl's own log or to standard error, without ever blocking."""

    def __init__(self, to_file: bool) -> None:
        """With `to_file`, standard error is a file in the state folder, and is parked."""
        self.log: Parked | None = None
        self.writers: set[int] = set()
        """The children that are writing a line. Whoever reaps one removes it."""
        if to_file:
            self.log = Parked(os.dup(2))
        self.release()

    @property
    def fds(self) -> list[int]:
        """The descriptors that a child must keep open in order to call `say`."""
        return [self.log.fileno()] if self.log else []

    def restore(self) -> None:
        """Point standard output and error at the log again, in a child or before an exec."""
        if self.log:
            _write_to(self.log.copy())

    def release(self) -> None:
        """Point standard output and error away from the log, so that we have it only parked."""
        if self.log:
            _write_to(os.open(os.devnull, os.O_WRONLY))

    def say(self, text: str) -> None:
        prefix = "" if self.log else systemd.priority_prefix(systemd.WARNING)
        line = f"{prefix}nodectl: {text}\n".encode(errors="replace")[: select.PIPE_BUF]

        def write() -> None:
            self.restore()
            os.write(2, line)

        with contextlib.suppress(OSError):
            if not self.log:
                if select.select([], [2], [], 0)[1]:  # A stalled reader must not stall us.
                    write()
            elif len(self.writers) < _MOST_WRITERS:
                pid, result = in_child(write, *self.fds)
                self.writers.add(pid)
                os.close(result)


def _write_to(fd: int) -> None:
    """Move a descriptor to standard output and error."""
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)
