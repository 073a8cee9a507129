"""Writes the log of a service.

A log is a folder of segments. `OFFSET.log` holds the service's bytes from that offset on, and
`OFFSET.idx` holds pairs of offset and time. Nothing is ever renamed, so a reader needs only an
offset to follow a log across rotations. Beside the folder, `NAME.log` links to the newest.
"""

import contextlib
import os
import re
import struct
import time

from nodectl.host import procfs, records

MARK = struct.Struct("<Qd")
_MARK_EVERY = 0.02
_LARGEST_SEGMENT = 1 << 40
_SEGMENT = re.compile(r"([0-9]{16})\.(log|idx)")


def segments(folder: str) -> list[int]:
    """Return the offsets at which a log's segments begin, in order."""
    try:
        matches = list(map(_SEGMENT.fullmatch, procfs.patiently(os.listdir, folder)))
    except OSError:
        return []
    return sorted(int(match[1]) for match in matches if match and match[2] == "log")


def segment_path(folder: str, start: int, suffix: str = "log") -> str:
    return f"{folder}/{start:016d}.{suffix}"


def end_of(folder: str) -> int:
    """Return the offset that a log's next byte will have."""
    for start in reversed(segments(folder)):
        with contextlib.suppress(OSError):
            return start + os.path.getsize(segment_path(folder, start))
    return 0


class Log:
    """Appends to one service's log.

    A segment that was removed, replaced, cut or added to from outside is left as it is, and the
    log goes on in a new one.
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
        """Move bytes from the pipe. Return how many were logged, and how many were lost.

        Both are 0 if the log cannot be written at all.
        """
        try:
            segment, log = procfs.patiently(self._prepare)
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
        """Go on in the newest segment, as an earlier warden left it."""
        for start in segments(self._folder)[-1:]:
            with contextlib.suppress(OSError):
                found = os.stat(segment_path(self._folder, start))
                index = procfs.read_file(segment_path(self._folder, start, "idx"))
                whole = len(index) - len(index) % MARK.size
                marked = MARK.unpack_from(index, whole - MARK.size)[0] if whole else 0
                # A mark beyond the end shows that the segment was cut. One far beyond is damaged.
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
        """Undo the zeros that a write leaves if the file was cut just before it.

        `splice` refuses O_APPEND, which would rule that out.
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
                records.remove(f"{self._folder}/{name}")
        log = records.private(segment_path(self._folder, self._offset), os.O_WRONLY | os.O_CREAT)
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
            index = records.private(index_path, os.O_WRONLY | os.O_CREAT)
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
            records.remove(link)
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
        # Some file systems and sandboxes refuse splice. Copying comes second, since a warden
        # that is killed between the read and the write loses what it had read.
        data, written = os.read(pipe, most), 0
    with contextlib.suppress(OSError):
        while written < len(data):
            written += os.pwrite(log, data[written:], position + written)
    return written, len(data) - written
