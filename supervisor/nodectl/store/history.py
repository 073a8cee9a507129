"""The event history: one JSON object a line, in two files of bounded size."""

import collections
import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

from nodectl.host import records

Event = dict[str, Any]

_FILE_SIZE = 4 << 20
_MOST_UNWRITTEN = 2000


class Writer:
    """Appends events. Those that a full disk refuses wait in memory for a later try."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._unwritten: collections.deque[bytes] = collections.deque(maxlen=_MOST_UNWRITTEN)
        self._fd: int | None = None

    def add(self, kind: str, service: str | None, message: str, **details: Any) -> Event:
        event = {
            "format": records.FORMAT,
            "time": time.time(),
            "kind": kind,
            "service": service,
            "message": message,
            **details,
        }
        self._unwritten.append(json.dumps(event).encode() + b"\n")
        self.flush()
        return event

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            while self._unwritten:
                fd, size = self._open()
                if os.write(fd, self._unwritten[0]) < len(self._unwritten[0]):
                    os.ftruncate(fd, size)
                    return
                self._unwritten.popleft()

    def sync(self) -> None:
        """Push the history to the disk. This blocks, and may be called from any thread."""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            os.fdatasync(file.fileno())

    def _open(self) -> tuple[int, int]:
        if self._fd is not None:
            status = os.fstat(self._fd)
            if status.st_size < _FILE_SIZE and status.st_nlink:
                return self._fd, status.st_size
            os.close(self._fd)
            self._fd = None
            if status.st_nlink:
                os.replace(self._path, f"{self._path}.1")
        self._fd = records.private(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        size = os.fstat(self._fd).st_size
        if size and os.pread(self._fd, 1, size - 1) != b"\n":  # Torn by a power cut.
            size += os.write(self._fd, b"\n")
        return self._fd, size


class Reader:
    """Each call of `read` gives the events since the last, across rotations."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = _open(f"{path}.1")
        self._partial = b""
        self.skipped = 0
        """Lines that are torn, corrupt or from a newer release."""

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
            try:
                event = json.loads(line)
                usable = event["format"] <= records.FORMAT and event.keys() >= _FIELDS
            except (ValueError, TypeError, KeyError):
                usable = False
            if usable:
                yield event
            else:
                self.skipped += 1


_FIELDS = {"time", "kind", "service", "message"}


def _open(path: str) -> BinaryIO | None:
    try:
        return open(path, "rb")
    except FileNotFoundError:
        return None


def read(path: str) -> list[Event]:
    with contextlib.closing(Reader(path)) as reader:
        return list(reader.read())
