"""Moves a run's output out of its pipe: into the service's log, or into memory.

A log is a folder of segments. `OFFSET.log` holds the service's bytes from that offset on, and
`OFFSET.idx` holds pairs of offset and time. Nothing is ever renamed, so a reader needs only an
offset to follow a log across rotations. Beside the folder, `NAME.log` links to the newest.
"""

import contextlib
import fcntl
import os
import struct
import time

from nodectl.host import records

MARK = struct.Struct("<Qd")
_MARK_EVERY = 0.02
_CHUNK = 1 << 20
_TAIL = 4096


def segments(folder: str) -> list[int]:
    """Return the offsets at which a log's segments begin, in order."""
    try:
        names = [os.path.splitext(name) for name in os.listdir(folder)]
    except OSError:
        return []
    return sorted(int(stem) for stem, suffix in names if suffix == ".log" and stem.isdigit())


def segment_path(folder: str, start: int, suffix: str = "log") -> str:
    return f"{folder}/{start:016d}.{suffix}"


def end_of(folder: str) -> int:
    """Return the offset that a log's next byte will have."""
    for start in reversed(segments(folder)):
        with contextlib.suppress(OSError):
            return start + os.path.getsize(segment_path(folder, start))
    return 0


class Tail:
    """Keeps the end of a hook's or a probe's output."""

    def __init__(self) -> None:
        self.kept = b""

    def take(self, pipe: int) -> int:
        data = os.read(pipe, _CHUNK)
        self.kept = (self.kept + data)[-_TAIL:]
        return len(data)


class Log:
    def __init__(self, folder: str, size: int, total: int) -> None:
        self._folder = folder
        self._size = size
        self._keep = max(total // size, 1)
        self._files: tuple[int, int] | None = None
        self._room = 0
        self._marked_at = 0.0
        self._widened = False
        self.offset = end_of(folder)
        self.dropped = 0

    def take(self, pipe: int) -> int:
        """Move what the pipe holds. What the disk refuses is dropped, so the service goes on."""
        try:
            return self._append(pipe)
        except BlockingIOError:
            raise
        except OSError:
            self._close()
            dropped = len(os.read(pipe, _CHUNK))
            self.dropped += dropped
            return dropped

    def _append(self, pipe: int) -> int:
        if self._files is None or self._room <= 0:
            self._files = self._open()
        log, index = self._files
        now = time.time()
        if not 0 <= now - self._marked_at < _MARK_EVERY:
            self._room -= os.write(index, MARK.pack(self.offset, now))
            self._marked_at = now
        moved = self._move(pipe, log, min(max(self._room, 1), _CHUNK))
        self.offset += moved
        self._room -= moved
        if moved >= 1 << 16 and not self._widened:
            # Only for a service that fills its pipe: a user's pipe buffers have a common limit.
            self._widened = True
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _CHUNK)
        return moved

    def _move(self, pipe: int, log: int, most: int) -> int:
        try:
            return os.splice(pipe, log, most, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            raise
        except OSError:
            # Some file systems and sandboxes refuse splice. Copying comes second, since a keeper
            # that is killed between the read and the write loses what it had read.
            data, written = os.read(pipe, most), 0
        with contextlib.suppress(OSError):
            while written < len(data):
                written += os.write(log, data[written:])
        self.dropped += len(data) - written
        return written

    def _open(self) -> tuple[int, int]:
        self._close()
        os.makedirs(self._folder, 0o700, exist_ok=True)
        starts = segments(self._folder)
        used = self._used(starts[-1]) if starts else self._size
        if used >= self._size and self.offset not in starts:
            starts.append(self.offset)
            used = 0
        for start in starts[: -self._keep]:
            records.remove(segment_path(self._folder, start))
            records.remove(segment_path(self._folder, start, "idx"))
        path = segment_path(self._folder, starts[-1])
        with contextlib.ExitStack() as on_error:
            log = records.private(path, os.O_WRONLY | os.O_CREAT)  # splice refuses O_APPEND.
            on_error.callback(os.close, log)
            self.offset = starts[-1] + os.lseek(log, 0, os.SEEK_END)
            index_path = segment_path(self._folder, starts[-1], "idx")
            index = records.private(index_path, os.O_WRONLY | os.O_CREAT)
            os.lseek(index, os.fstat(index).st_size // MARK.size * MARK.size, os.SEEK_SET)
            on_error.pop_all()
        self._room, self._marked_at = self._size - used, 0.0
        with contextlib.suppress(OSError):
            records.remove(f"{self._folder}.log")
            os.symlink("/".join(path.split("/")[-2:]), f"{self._folder}.log")
        return log, index

    def _used(self, start: int) -> int:
        paths = [segment_path(self._folder, start, suffix) for suffix in ("log", "idx")]
        return sum(os.path.getsize(path) for path in paths if os.path.exists(path))

    def _close(self) -> None:
        for fd in self._files or ():
            os.close(fd)
        self._files = None
