"""Moves the output of runs from their pipes into logs.

A log is a folder of segments. `OFFSET.log` holds the service's bytes from that offset on, and
`OFFSET.idx` holds pairs of offset and time. Nothing is ever renamed, so a reader needs only an
offset to follow a log across rotations. Beside the folder, `NAME.log` links to the newest.
"""

import contextlib
import fcntl
import os
import re
import struct
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from nodectl.host import ledger
from nodectl.host.folder import private_opener, remove_file
from nodectl.linux import fs, syscalls

if TYPE_CHECKING:  # `nodectl logs` imports this module, and needs none of them.
    from nodectl.host.disk import Disk
    from nodectl.host.loop import Loop
    from nodectl.host.protocol import LogSettings, Output

MARK = struct.Struct("<Qd")
_MARK_EVERY = 0.02
_LARGEST_SEGMENT = 1 << 40
_CHUNK = 1 << 20
_TAIL = 4096
_NEWS_EVERY = 0.05
_SEGMENT = re.compile(r"([0-9]{16})\.(log|idx)")


def segments(folder: str) -> list[int]:
    """Return the offsets at which a log's segments begin, in order."""
    matches = map(_SEGMENT.fullmatch, fs.listing(folder))
    return sorted(int(match[1]) for match in matches if match and match[2] == "log")


def segment_path(folder: str, start: int, suffix: str = "log") -> str:
    return f"{folder}/{start:016d}.{suffix}"


def end_of(folder: str) -> int:
    """Return the offset that a log's next byte will have."""
    for start in reversed(segments(folder)):
        with contextlib.suppress(OSError):
            return start + os.path.getsize(segment_path(folder, start))
    return 0


class Logs(dict[str, "Log"]):
    """The log of each service. It outlasts each run, so that its offsets never go back."""

    def open(self, settings: "LogSettings") -> "Log":
        if not (log := self.get(settings["folder"])):
            log = self[settings["folder"]] = Log(settings["folder"])
        log.cap(settings["size"], settings["total"])
        return log


class Log:
    """Appends to one service's log.

    If someone else removes, replaces, truncates or appends to a segment, it is left as it is, and
    the log goes on in a new one.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._size = self._keep = 1
        self._segment: _Segment | None = None
        self._files: tuple[int, int] | None = None
        self._offset = 0
        self._marked_at = 0.0

    def cap(self, size: int, total: int) -> None:
        self._size, self._keep = size, max(total // size, 1)

    def end(self) -> int:
        """Return the offset that the next byte will have."""
        if not self._segment:
            self._find_end()
        return self._offset

    def take(self, pipe: int, most: int) -> tuple[int, int]:
        """Move bytes from the pipe. Return the counts logged and lost: 0, 0 if it cannot write."""
        try:
            segment, log = fs.call(self._prepare)
            moved, lost = _move(pipe, log, self._offset - segment.start, min(self._room(), most))
        except BlockingIOError:
            raise
        except OSError:
            self.close()
            return 0, 0
        self._offset += moved
        with contextlib.suppress(OSError):
            self._mend_if_cut(segment, log, moved)
        return moved, lost

    def close(self) -> None:
        for fd in self._files or ():
            with contextlib.suppress(OSError):
                os.close(fd)
        self._files = None

    def _room(self) -> int:
        assert self._segment
        return max(self._size - (self._offset - self._segment.start) - self._segment.indexed, 1)

    def _find_end(self) -> None:
        """Resume the newest segment, as an earlier warden left it."""
        for start in segments(self._folder)[-1:]:
            with contextlib.suppress(OSError):
                found = os.stat(segment_path(self._folder, start))
                index = fs.read_or_empty(segment_path(self._folder, start, "idx"))
                whole = len(index) - len(index) % MARK.size
                marked = MARK.unpack_from(index, whole - MARK.size)[0] if whole else 0
                # An indexed offset past the end means truncation. One far past it is corrupt.
                marked = marked if marked - start < _LARGEST_SEGMENT else 0
                self._offset = max(self._offset, start + found.st_size, marked)
                self._segment = _Segment(start, found.st_ino, whole)

    def _prepare(self) -> tuple["_Segment", int]:
        """Return the segment to write to, and its descriptor."""
        self.end()
        segment = self._segment
        if not (segment and self._room() > 1 and self._is_untouched(segment)):
            segment = self._segment = self._begin_segment()
        now = time.time()
        is_mark_due = not 0 <= now - self._marked_at < _MARK_EVERY
        if self._files and is_mark_due and not self._has_index(segment, self._files[1]):
            self.close()
        log, index = self._files = self._files or self._open(segment)
        if is_mark_due:
            segment.indexed += os.pwrite(index, MARK.pack(self._offset, now), segment.indexed)
            self._marked_at = now
        return segment, log

    def _is_untouched(self, segment: "_Segment") -> bool:
        try:
            found = os.stat(segment_path(self._folder, segment.start))
        except FileNotFoundError:
            return False
        return (found.st_ino, found.st_size) == (segment.inode, self._offset - segment.start)

    def _has_index(self, segment: "_Segment", index: int) -> bool:
        found = os.fstat(index)
        is_whole = found.st_nlink > 0 and found.st_size == segment.indexed
        return is_whole and os.path.islink(f"{self._folder}.log")

    def _mend_if_cut(self, segment: "_Segment", log: int, moved: int) -> None:
        """Undo the hole of zeros that a write leaves if the file was truncated just before it.

        O_APPEND would prevent the hole, but `splice` refuses such a file.
        """
        position = self._offset - segment.start - moved
        expected, segment.last = segment.last, os.pread(log, 1, max(position + moved - 1, 0))
        if expected.strip(b"\0") and os.pread(log, 1, position - 1) == b"\0":
            data = os.pread(log, moved, position)
            os.ftruncate(log, 0)
            self._offset -= moved
            self._segment = self._begin_segment()
            self._offset += os.write(self._prepare()[1], data)

    def _begin_segment(self) -> "_Segment":
        self.close()
        for folder in (os.path.dirname(self._folder), self._folder):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
        starts = segments(self._folder)
        self._offset = max(self._offset, end_of(self._folder))  # Offsets never go back.
        kept = sorted({*starts, self._offset})[-self._keep :]
        for name in os.listdir(self._folder):
            if (match := _SEGMENT.fullmatch(name)) and int(match[1]) not in kept:
                remove_file(f"{self._folder}/{name}")
        log = private_opener(segment_path(self._folder, self._offset), os.O_WRONLY | os.O_CREAT)
        inode = os.fstat(log).st_ino
        os.close(log)
        self._marked_at = 0.0
        return _Segment(self._offset, inode, 0)

    def _open(self, segment: "_Segment") -> tuple[int, int]:
        path = segment_path(self._folder, segment.start)
        with contextlib.ExitStack() as on_error:
            log = os.open(path, os.O_RDWR)
            on_error.callback(os.close, log)
            index_path = segment_path(self._folder, segment.start, "idx")
            index = private_opener(index_path, os.O_WRONLY | os.O_CREAT)
            on_error.callback(os.close, index)
            size = os.fstat(index).st_size
            segment.indexed = min(segment.indexed, size - size % MARK.size)
            if size != segment.indexed:
                os.ftruncate(index, segment.indexed)
            on_error.pop_all()
        self._link("/".join(path.split("/")[-2:]))
        return log, index

    def _link(self, target: str) -> None:
        link = f"{self._folder}.log"
        with contextlib.suppress(OSError):
            if os.path.islink(link) and os.readlink(link) == target:
                return
            remove_file(link)
            os.symlink(target, link)


class _Segment:
    def __init__(self, start: int, inode: int, indexed: int) -> None:
        self.start = start
        self.inode = inode
        self.indexed = indexed
        """The size of its index."""
        self.last = b""
        """The last byte that we wrote to it."""


def _move(pipe: int, log: int, position: int, most: int) -> tuple[int, int]:
    try:
        return os.splice(pipe, log, most, offset_dst=position, flags=os.SPLICE_F_NONBLOCK), 0
    except BlockingIOError:
        raise
    except OSError:
        # Some file systems and sandboxes refuse splice. Copying is only the fallback, since a
        # warden that is killed between the read and the write loses what it had read.
        data, written = os.read(pipe, most), 0
    with contextlib.suppress(OSError):
        while written < len(data):
            written += os.pwrite(log, data[written:], position + written)
    return written, len(data) - written


class Pump:
    """Empties one run's pipe: into the service's log, or for a helper into memory."""

    def __init__(
        self,
        loop: "Loop",
        disk: "Disk",
        log: Log | None,
        files: ledger.Ledger,
        pipe: int,
        tell: Callable[["Output"], None],
        after_use: Callable[[], None],
    ) -> None:
        self.tail = b""
        """The end of a helper's output."""
        self.dropped = 0
        self.log = log
        self._loop = loop
        self._disk = disk
        self._ledger = files
        self._pipe = pipe
        self._tell = tell
        self._after_use = after_use
        self.reading = self._closed = self._followed = self._widened = False
        self._told_at: float | None = 0.0
        """When `Output` was last sent, or None while the next one is scheduled."""

    def recover(self) -> None:
        self.tail = self._ledger.get(ledger.TAIL_AT)
        self.dropped = int(self._ledger.get(ledger.DROPPED_AT) or 0)

    def update(self) -> None:
        """Start or stop reading the pipe, depending on whether the disk answers."""
        reading = not (self._closed or (self.log and self._disk.holds_output))
        if reading and not self.reading:
            self._loop.add(self._pipe, self._take)
        elif self.reading and not reading:
            self._loop.remove(self._pipe)
        self.reading = reading

    def close(self) -> None:
        if not self._closed and self.log:
            self.log.close()
        self._closed = True
        self.update()

    def follow(self) -> None:
        self._followed = True
        self._have_news()

    def flush(self, most: int) -> None:
        """Empty the pipe, in at most this many moves: other processes may go on writing."""
        for _ in range(most):
            if not (self.reading and self._take()):
                return

    def _take(self) -> bool:
        if not syscalls.is_readable(self._pipe):
            return False
        with contextlib.suppress(BlockingIOError):
            if self.log:
                self._append()
            else:
                self.tail = (self.tail + os.read(self._pipe, 1 << 16))[-_TAIL:]
                self._ledger.put(ledger.TAIL_AT, self.tail)
        self._after_use()
        return True

    def _append(self) -> None:
        """Log what the pipe holds. What the disk refuses is dropped, so that the run goes on."""
        assert self.log
        moved, dropped = self.log.take(self._pipe, _CHUNK) if self._disk.answers else (0, 0)
        if not (moved or dropped):
            dropped = len(os.read(self._pipe, _CHUNK))
        if moved + dropped >= 1 << 16 and not self._widened:
            # Grow only a pipe that fills up: the kernel limits the total of a user's pipe buffers.
            self._widened = True
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._pipe, syscalls.F_SETPIPE_SZ, _CHUNK)
        if dropped:
            self.dropped += dropped
            self._ledger.put(ledger.DROPPED_AT, b"%d" % self.dropped)
        if dropped or self._followed:
            self._have_news()

    def _have_news(self) -> None:
        if self._told_at is not None:
            self._loop.call_at(self._told_at + _NEWS_EVERY, self._tell_news)
            self._told_at = None

    def _tell_news(self) -> None:
        self._told_at = time.monotonic()
        if not self._closed:
            self._tell({"type": "output", "dropped": self.dropped})
