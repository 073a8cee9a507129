"""The event history: one JSON object a line, in two files of bounded size."""

import collections
import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import BinaryIO, cast

import msgspec
from msgspec import UNSET, Struct, UnsetType

from nodectl.core.records import Death, EventKind
from nodectl.core.reloads import Difference
from nodectl.core.reports import ExitReport, NamedProcess, Orphan, ProcessEvidence, Report
from nodectl.host import folder

_FILE_SIZE = 4 << 20
_MOST_REFUSED = 2000
_MOST_QUEUED = 20_000
"""One step of a node with 2,000 services can add several events for each."""


class Start(Struct, frozen=True):
    pid: int


class Signal(Struct, frozen=True):
    signal: str
    count: int
    processes: list[NamedProcess]


class Evidence(Struct, frozen=True, omit_defaults=True):
    processes: list[ProcessEvidence]
    output: list[str]
    component: str | None = None
    """Set if the processes are killed to restart this one component of Ray."""


class PartEnd(Struct, frozen=True):
    """The end of one of Ray's components, in a run that goes on."""

    component: str
    exit: ExitReport
    output: list[str]
    evidence: list[ProcessEvidence]


class Orphans(Struct, frozen=True):
    count: int
    orphans: list[Orphan]


class Disk(Struct, frozen=True):
    folders: list[str]
    trouble: str | None
    """It is "full" or "silent", or None once the disk is well again."""


class Request(Struct, frozen=True):
    by: str
    reason: str | UnsetType = UNSET
    grace: float | UnsetType | None = UNSET
    changes: Difference | UnsetType = UNSET


class NodeStart(Struct, frozen=True):
    new: bool | UnsetType = UNSET
    """False for a node that was taken over. Before release 0.3, only the message tells which."""


class NodeEnd(Struct, frozen=True):
    code: int
    seconds: float


Details = (
    Start
    | Signal
    | Evidence
    | PartEnd
    | Orphans
    | Death
    | Disk
    | Request
    | NodeStart
    | NodeEnd
    | Report
)
_DETAILS: dict[str, type[Details]] = {
    "start": Start,
    "signal": Signal,
    "evidence": Evidence,
    "component": PartEnd,
    "orphan": Orphans,
    "worker": Death,
    "disk": Disk,
    "request": Request,
    "node": NodeStart,
    "stopped": NodeEnd,
    "exit": Report,
    "survivor": Report,
}


class _Line(Struct):
    """The fields that every stored event has."""

    format: int
    time: float
    kind: str
    service: str | None
    message: str
    run: int | None = None


class Event(Struct, frozen=True):
    kind: EventKind
    service: str | None
    message: str
    run: int | None = None
    """The number of the run that it is about."""
    details: Details | None = None
    time: float = msgspec.field(default_factory=time.time)

    @property
    def report(self) -> Report | None:
        """The report, if the event is the end of a run."""
        return self.details if isinstance(self.details, Report) else None

    @property
    def starts_node(self) -> bool:
        if not isinstance(self.details, NodeStart):
            return False
        new = self.details.new
        return self.message.endswith("started the node") if new is UNSET else new

    def to_json(self) -> dict[str, object]:
        """Return the event as it is stored and shown, with its details at the top level."""
        common: dict[str, object] = {"format": folder.FORMAT, "time": self.time, "kind": self.kind}
        common |= {"service": self.service, "message": self.message}
        run = {} if self.run is None else {"run": self.run}
        return {**common, **run, **(msgspec.to_builtins(self.details) or {})}

    @classmethod
    def from_json(cls, line: bytes) -> "Event | None":
        """Return the event in a line, or None if it is torn, corrupt or from a newer release."""
        try:
            fields = json.loads(line)
            head = msgspec.convert(fields, _Line)
            kind = _DETAILS.get(head.kind)
            details = msgspec.convert(fields, kind) if kind else None
        except (ValueError, RecursionError, msgspec.ValidationError):
            return None
        if head.format > folder.FORMAT:
            return None
        named = cast(EventKind, head.kind)  # A later release may know more kinds.
        return cls(named, head.service, head.message, head.run, details, head.time)


class Position(Struct, frozen=True):
    """A place in the history: a file, which may since have been rotated, and an offset in it."""

    inode: int = 0
    offset: int = 0


class Writer:
    """Appends events. Those that a full disk refuses wait in memory for a later try."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._unwritten: collections.deque[bytes] = collections.deque(maxlen=_MOST_QUEUED)
        self._refused: collections.deque[bytes] = collections.deque()
        self._fd: int | None = None

    def add(self, event: Event) -> None:
        self.queue(event)
        self.flush()

    def queue(self, event: Event) -> None:
        """Queue an event for the next `flush`. This is safe while another thread is in `flush`."""
        self._unwritten.append(json.dumps(event.to_json()).encode() + b"\n")

    def position(self) -> Position:
        """Return where the next event will be."""
        try:
            status = os.stat(self._path)
        except OSError:
            return Position()
        return Position(status.st_ino, status.st_size)

    def flush(self) -> None:
        lines = self._refused
        while self._unwritten:
            lines.append(self._unwritten.popleft())
        with contextlib.suppress(OSError):
            while lines:
                fd, size = self._open()
                if os.write(fd, lines[0]) < len(lines[0]):
                    os.ftruncate(fd, size)
                    break
                lines.popleft()
        while len(lines) > _MOST_REFUSED:
            lines.popleft()

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def sync(self) -> None:
        """Push the history to the disk. This blocks, and may be called from any thread."""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            os.fdatasync(file.fileno())

    def _open(self) -> tuple[int, int]:
        if self._fd is not None:
            status = os.fstat(self._fd)
            if status.st_size < _FILE_SIZE and status.st_nlink:
                return self._fd, status.st_size
            self.close()
            if status.st_nlink:
                os.replace(self._path, f"{self._path}.1")
        self._fd = folder.private_opener(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        size = os.fstat(self._fd).st_size
        if size and os.pread(self._fd, 1, size - 1) != b"\n":  # Torn by a power cut.
            size += os.write(self._fd, b"\n")
        return self._fd, size


class Reader:
    """Follows the history across rotations. Each `read` yields the events since the last."""

    def __init__(self, path: str, start: Position | None = None) -> None:
        self._path = path
        self._file = (start and _open_at(path, start)) or _open(f"{path}.1")
        self._partial = b""
        self.skipped = 0
        """How many lines were torn, corrupt or from a newer release."""

    def read(self) -> Iterator[Event]:
        while True:
            newest = _open(self._path)
            if self._file:
                yield from self._parse(self._file.read())
            if newest is None:
                return
            if self._file and os.path.sameopenfile(self._file.fileno(), newest.fileno()):
                newest.close()
                return
            self.close()
            self._file, self._partial = newest, b""

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _parse(self, data: bytes) -> Iterator[Event]:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in filter(None, lines):
            if event := Event.from_json(line):
                yield event
            else:
                self.skipped += 1


def _open(path: str) -> BinaryIO | None:
    try:
        return open(path, "rb", opener=folder.private_opener)
    except FileNotFoundError:
        return None


def _open_at(path: str, start: Position) -> BinaryIO | None:
    for file in filter(None, map(_open, (path, f"{path}.1"))):
        if os.fstat(file.fileno()).st_ino == start.inode:
            file.seek(start.offset)
            return file
        file.close()
    return None


def read(path: str, start: Position | None = None) -> list[Event]:
    with contextlib.closing(Reader(path, start)) as reader:
        return list(reader.read())
