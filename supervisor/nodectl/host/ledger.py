"""A run's ledger: the open files through which its keeper and the warden work together.

The keeper holds them, at fixed descriptors, and they are in memory. So they need no disk, and a
new warden finds all that the last one knew under /proc/KEEPER/fd. Keepers outlive an upgrade:
this layout is version 1, and every later warden must read it.

FACTS   What the keeper has seen, as `FACT` records. Only the keeper writes it.
WAKEUP  A pipe that gets a byte when there are new facts, and reads EOF once the keeper is dead.
NOTES   Fixed fields, then frames from `FRAMES_AT` on, each a `FRAME` header and JSON. The warden
        appends them. For each frame of kind ORDER, the keeper forks a process that carries it out.
OUTPUT  The pipe that the run writes to.
NOTICES The run's NOTIFY_SOCKET, if it has one.
"""

import contextlib
import json
import os
import signal
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nodectl.linux import procfs, syscalls

NOTES, FACTS, WAKEUP, OUTPUT, NOTICES, FIRST_FREE = range(3, 9)
NAME = "nodectl-ledger-1"
NEW_ORDER = signal.SIGURG
"""The signal that tells a keeper to read new orders from NOTES."""

FACT = struct.Struct("<iiqd")
"""A kind, a PID, a value and a time."""
BEGAN = 1
"""The keeper has started. The PID is its own."""
FORKED = 2
"""The keeper has forked this PID. The value is where its order ends in NOTES."""
LAUNCHED = 3
"""The leader has called exec. If the value is not 0, it has failed, and ERROR_AT says why."""
UNFORKED = 4
"""The keeper or the leader could not be forked. The value is the errno."""
EXITED = 5
"""The keeper has reaped this PID. The value is the wait status."""
READY = 6
WATCHDOG = 7
EMPTY = 8
"""The keeper has no child left. This is the last fact."""

FRAME = struct.Struct("<BI")
"""A kind, and the length of what follows."""
ORDER, NOTE = 1, 2

DROPPED_AT, ERROR_AT, TAIL_AT, FRAMES_AT = 0, 32, 2048, 8192
LONGEST_ERROR = 2000
_LENGTH = struct.Struct("<I")
_KEPT_FACTS = 256 * FACT.size
_PAGE = 1 << 16


class Fact(NamedTuple):
    kind: int
    pid: int
    value: int
    at: float


def frames(fd: int, position: int) -> Iterator[tuple[int, int, int]]:
    """Yield the kind, start and end of each whole frame's JSON, from this position on."""
    size = os.lseek(fd, 0, os.SEEK_END)
    while position + FRAME.size <= size:
        kind, length = FRAME.unpack(os.pread(fd, FRAME.size, position))
        start, position = position + FRAME.size, position + FRAME.size + length
        if position <= size:
            yield kind, start, position


def field(text: bytes) -> bytes:
    return _LENGTH.pack(len(text)) + text


class Ledger:
    """The warden's handle on NOTES and FACTS. After `close`, it reopens them through /proc."""

    def __init__(self, keeper: int | None, fds: dict[int, int]) -> None:
        self.keeper = keeper
        self._fds = fds
        self._inodes = {number: os.fstat(fd).st_ino for number, fd in fds.items()}
        self._end = FRAMES_AT
        self._freed = 0
        self.read_to = 0
        """How much of FACTS has been read."""

    @classmethod
    def create(cls, folder: str) -> "Ledger":
        with contextlib.ExitStack() as on_error:
            fds = {}
            for number in (NOTES, FACTS):
                fds[number] = syscalls.nameless_file(NAME, folder)
                on_error.callback(os.close, fds[number])
            on_error.pop_all()
        return cls(None, fds)

    @classmethod
    def of(cls, keeper: int) -> "Ledger":
        """Open a live keeper's ledger. Raises `FileNotFoundError` if that process has none."""
        if not is_held_by(keeper):
            raise FileNotFoundError(keeper)
        found = cls(keeper, {fd: procfs.reopen(keeper, fd, os.O_RDWR) for fd in (NOTES, FACTS)})
        # A leader has its keeper's descriptors too, for a moment after the fork.
        if any(first.pid not in (0, keeper) for first in found.facts(1)):
            found.close()
            raise FileNotFoundError(keeper)
        found.rewind(0)
        return found

    def fd(self, number: int) -> int:
        if number not in self._fds:
            if self.keeper is None:
                raise FileNotFoundError("the run has no keeper")
            # Check the inode through O_PATH before the real open: the PID may have been reused.
            place = procfs.reopen(self.keeper, number, syscalls.O_PATH)
            try:
                if os.fstat(place).st_ino != self._inodes[number]:
                    raise FileNotFoundError(self.keeper)
                self._fds[number] = procfs.reopen("self", place, os.O_RDWR)
            finally:
                os.close(place)
        return self._fds[number]

    def identify_keeper(self) -> tuple[int, int]:
        """Return the keeper's identity. If it is dead, return one that matches no process."""
        assert self.keeper
        process = procfs.read(self.keeper)
        try:
            is_keeper = os.stat(procfs.fd_path(self.keeper, FACTS)).st_ino == self._inodes[FACTS]
        except PermissionError:
            is_keeper = bool(process and process.ppid == os.getppid() != 1)
        except OSError:
            is_keeper = False
        return process.identity if process and is_keeper else (self.keeper, 0)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])

    def append(self, kind: int, content: Mapping[str, object]) -> int:
        """Add a frame, and return where it ends."""
        data = json.dumps(content).encode()
        frame = FRAME.pack(kind, len(data)) + data
        if os.pwrite(self.fd(NOTES), frame, self._end) < len(frame):
            os.ftruncate(self.fd(NOTES), self._end)
            raise OSError("no room for the run's ledger")
        self._end += len(frame)
        return self._end

    def first(self) -> Any:
        """Return the content of the first frame, which is what the run was launched with."""
        _, start, end = next(frames(fd := self.fd(NOTES), FRAMES_AT))
        return json.loads(os.pread(fd, end - start, start))

    def load(self) -> list[tuple[int, int, Any]]:
        """Return the kind, end and content of each frame. A half-written last one is removed."""
        fd, found = self.fd(NOTES), []
        for kind, start, self._end in frames(fd, FRAMES_AT):
            found.append((kind, self._end, json.loads(os.pread(fd, self._end - start, start))))
        os.ftruncate(fd, self._end)
        return found

    def put(self, place: int, text: bytes) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self.fd(NOTES), field(text), place)

    def get(self, place: int) -> bytes:
        with contextlib.suppress(OSError, struct.error):
            (length,) = _LENGTH.unpack(os.pread(self.fd(NOTES), _LENGTH.size, place))
            return os.pread(self.fd(NOTES), length, place + _LENGTH.size)
        return b""

    def rewind(self, position: int) -> None:
        """Read FACTS again from a little before this position, to recover the recent exits."""
        self.read_to = max(position - _KEPT_FACTS, 0)

    def facts(self, most: int) -> Iterator[Fact]:
        with contextlib.suppress(FileNotFoundError, PermissionError):  # The keeper is dead.
            data = os.pread(self.fd(FACTS), most * FACT.size, self.read_to)
            for values in FACT.iter_unpack(data[: len(data) - len(data) % FACT.size]):
                self.read_to += FACT.size
                yield Fact(*values)

    @property
    def has_old_facts(self) -> bool:
        return self.read_to - self._freed > 4 * _PAGE

    def free_old_facts(self) -> None:
        self._freed = self.read_to - _KEPT_FACTS
        with contextlib.suppress(OSError):
            syscalls.punch_hole(self.fd(FACTS), self._freed)


def is_held_by(pid: int) -> bool:
    return NAME in (procfs.fd_target(pid, NOTES) or "")
