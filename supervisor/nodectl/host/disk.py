"""The warden's use of the state folder, which may be full, read-only, removed or hung.

Nothing that a run needs is there: only logs, and copies of the journals for when all of nodectl
is killed. A warden that hangs on the disk is replaced. Its successor leaves the disk alone until
a child has shown that it answers again.
"""

import contextlib
import json
import math
import os
import select
import signal
import time
from collections.abc import Callable, Sequence

from nodectl.host import ledger, linux, parked, procfs, records
from nodectl.host.channel import Loop
from nodectl.host.folder import Folder
from nodectl.host.output import Log
from nodectl.host.protocol import Entry, Identity, LogSettings

_FIRST_WAIT = 0.5
_HOLD_OUTPUT_FOR = 3.0
_RETRY_AFTER = 0.2


class Disk:
    def __init__(self, folder: Folder, loop: Loop, on_change: Callable[[], None]) -> None:
        self.folder = folder
        self.answers = True
        self._loop = loop
        self._on_change = on_change
        self._logs: dict[str, Log] = {}
        self._to_forget: set[str] = set()
        self._checker: int | None = None
        self._doubted_at = math.inf
        self._earlier_wardens: Sequence[Identity] = ()

    # Whether it answers

    def doubt(self, earlier_wardens: Sequence[Identity]) -> None:
        """Find out whether the disk answers. If that is quick, it is known on return."""
        self.answers, self._doubted_at = False, time.monotonic()
        self._earlier_wardens = earlier_wardens
        while self._is_earlier_warden_stuck() and time.monotonic() < self._doubted_at + _FIRST_WAIT:
            time.sleep(0.002)
        self._check(_FIRST_WAIT)
        self._loop.call_at(self._doubted_at + _HOLD_OUTPUT_FOR, self._on_change)

    @property
    def holds_output(self) -> bool:
        """Whether output is to wait in its pipe. After a while it is dropped, as on a full disk."""
        if self.answers:
            return False
        return time.monotonic() < self.hope_until or self._is_earlier_warden_stuck()

    @property
    def hope_until(self) -> float:
        """Until when the end of a run waits for its last output to be logged."""
        return -math.inf if self.answers else self._doubted_at + _HOLD_OUTPUT_FOR

    def _is_earlier_warden_stuck(self) -> bool:
        # One that SIGKILL has not got out of `splice` still has that pipe locked.
        return any(
            procfs.find(warden) and procfs.read_file(f"/proc/{warden[0]}/statm")[:1] != b"0"
            for warden in self._earlier_wardens
        )

    def _check(self, wait: float = 0.0) -> None:
        try:
            self._checker, result = parked.in_child(self._try_writing)
        except OSError:  # With no free process, the only way to know is to use it.
            self._come_back()
            return
        self._loop.add(result, lambda: self._take_result(result))
        if linux.is_readable(result, wait):
            self._take_result(result)

    def _try_writing(self) -> bytes:
        for folder in (self.folder.runs, self.folder.logs):
            with contextlib.suppress(OSError):  # A refusal is an answer too.
                fd = records.private(f"{folder}/.trial", os.O_WRONLY | os.O_CREAT)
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

    # What is kept there

    def log(self, settings: LogSettings) -> Log:
        """Return a service's log. It outlasts each run, so that its offsets never go back."""
        if not (log := self._logs.get(settings["folder"])):
            log = self._logs[settings["folder"]] = Log(settings["folder"])
        log.cap(settings["size"], settings["total"])
        return log

    def open_pipe(self, run: str, named: bool) -> int:
        """Open a run's pipe, for reading and writing and without blocking.

        A FIFO can be found again when only the run itself has it open.
        """
        flags = os.O_RDWR | os.O_NONBLOCK
        if named and self.answers:
            with contextlib.suppress(OSError):
                with contextlib.suppress(FileExistsError):
                    os.mkfifo(self.folder.fifo(run), 0o600)
                return os.open(self.folder.fifo(run), flags)
        ends = os.pipe()
        try:
            return ledger.reopen("self", ends[0], flags)
        finally:
            os.close(ends[0])
            os.close(ends[1])

    def store(self, run: str, entries: Sequence[Entry]) -> bool:
        """Store a journal, and return whether that worked. With no entries, the file is empty."""
        if not self.answers:
            return False
        record = {"format": records.FORMAT, "entries": entries}
        data = json.dumps(record).encode() if entries else b""
        # In place, since ext4 writes a file out at once if it replaces another, which is slow.
        with contextlib.suppress(OSError):
            fd = records.private(self.folder.journal(run), os.O_WRONLY | os.O_CREAT)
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
