"""Reads the logs that the warden writes. Their layout is described in `host/logs.py`."""

import bisect
import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from nodectl.host import folder, logs

TAIL = 8192
"""How many bytes to read for a screenful of last lines."""

_BLOCK = 1 << 16
_BEGINNING = 100
_LAST_TIME = 1e11
"""A later timestamp than this is corrupt, and may not convert to a date."""


def names(logs: str) -> list[str]:
    try:
        return sorted(entry.name for entry in os.scandir(logs) if entry.is_dir())
    except FileNotFoundError:
        return []


def marks_in(index: bytes) -> list[tuple[int, float]]:
    """Return an index's pairs of offset and time, in order, without those that are damaged."""
    whole = index[: len(index) - len(index) % logs.MARK.size]
    return sorted(mark for mark in logs.MARK.iter_unpack(whole) if 0 < mark[1] < _LAST_TIME)


def tail(file: BinaryIO, most: int, start: int = 0) -> str:
    """Return the last `most` bytes after `start`. A `start` past the end (rotation) counts as 0."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - most, start if start <= size else 0))
    return file.read(most).decode(errors="replace")


def blocks_backwards(
    read: Callable[[int, int], bytes], start: int, end: int
) -> Iterator[tuple[int, bytes]]:
    """Yield each block's offset and bytes, the last first. `read` takes a size and an offset."""
    for stop in range(end, start, -_BLOCK):
        offset = max(stop - _BLOCK, start)
        yield offset, read(stop - offset, offset)


def start_of_last(
    lines: int,
    end: int,
    blocks: Iterable[tuple[int, bytes]],
    counts: Callable[[bytes], bool] = lambda beginning: True,
    longest: float = math.inf,
) -> int:
    """Return the offset at which the last `lines` lines begin. `blocks` come last first.

    A line is counted if `counts` accepts its beginning, and again for each `longest` bytes.
    """
    start, line_end, following = end, end, b""
    for start, block in blocks if lines else ():
        index = len(block) - (not following)  # A final newline begins no line.
        following = block + following[:_BEGINNING]
        while (index := block.rfind(b"\n", 0, index)) >= 0:
            line_end = start + index + 1
            if not (lines := lines - counts(following[index + 1 : index + _BEGINNING])):
                return line_end
        if line_end - start >= longest:
            if not (lines := lines - 1):
                break
            line_end = start
    return start


class Log:
    """One service's output, addressed by offset from the first byte that it ever wrote."""

    def __init__(self, logs: str, name: str) -> None:
        self.name = name
        self._folder = f"{logs}/{name}"

    def start(self) -> int:
        """Return the offset of the oldest byte that is kept."""
        return min(logs.segments(self._folder), default=0)

    def end(self) -> int:
        return logs.end_of(self._folder)

    def resume_at(self, offset: int) -> int:
        """Return where a follower that has read up to `offset` goes on.

        If the log was truncated or removed meanwhile, that is the start of its newest segment.
        """
        return offset if offset <= self.end() else max(logs.segments(self._folder), default=0)

    def read(self, offset: int, most: int = _BLOCK) -> tuple[int, bytes]:
        """Return an offset and the bytes there: `offset`, or the next one that is still kept."""
        for start, end in self._spans(offset):
            if (first := max(offset, start)) < end:
                with contextlib.suppress(FileNotFoundError):
                    path = logs.segment_path(self._folder, start)
                    with open(path, "rb", buffering=0, opener=folder.private_opener) as file:
                        data = os.pread(file.fileno(), min(most, end - first), first - start)
                    if data:
                        return first, data
        return offset, b""

    def _spans(self, offset: int = 0) -> Iterator[tuple[int, int]]:
        """Yield where each segment begins and ends, from the one that holds `offset` on.

        A truncated segment leaves a gap. One that someone appended to ends where the next begins.
        """
        starts = logs.segments(self._folder)
        starts = starts[max(bisect.bisect_right(starts, offset) - 1, 0) :]
        for start, following in itertools.zip_longest(starts, starts[1:]):
            with contextlib.suppress(FileNotFoundError):
                end = start + os.path.getsize(logs.segment_path(self._folder, start))
                yield start, min(end, following or end)

    def tail(self, since: int = 0, most: int = TAIL) -> str:
        end = self.end()
        offset, found = max(since, end - most), b""
        while offset < end:
            offset, data = self.read(offset, end - offset)
            found, offset = found + data, offset + len(data) if data else end
        return found.decode(errors="replace")

    def start_of_last(self, lines: int) -> int:
        """Return the offset at which the last `lines` lines begin."""
        spans = reversed([*self._spans()])
        blocks = (block for span in spans for block in blocks_backwards(self._exactly, *span))
        return start_of_last(lines, self.end(), itertools.takewhile(lambda b: b[1], blocks))

    def _exactly(self, size: int, offset: int) -> bytes:
        found_at, data = self.read(offset, size)
        return data if found_at == offset else b""

    def start_of_time(self, moment: float) -> int:
        """Return the offset of the first byte written at `moment` or later."""
        for start in logs.segments(self._folder):
            for offset, time in self._marks(start):
                if time >= moment:
                    return min(offset, self.end())
        return self.end()

    def pieces(self, offset: int, end: int) -> Iterator[tuple[float, int, bytes]]:
        """Yield the bytes between two offsets, each piece with its time and its offset."""
        marks: list[tuple[int, float]] = []
        indexed = None
        while offset < end:
            offset, data = self.read(offset, min(_BLOCK, end - offset))
            if not data:
                return
            start = max((s for s in logs.segments(self._folder) if s <= offset), default=0)
            if start != indexed:
                marks, indexed = self._marks(start) or [(start, 0.0)], start
            while data:
                index = bisect.bisect_right(marks, offset, key=lambda mark: mark[0])
                length = marks[index][0] - offset if index < len(marks) else len(data)
                piece, data = data[:length], data[length:]
                yield marks[max(index - 1, 0)][1], offset, piece
                offset += len(piece)

    def _marks(self, start: int) -> list[tuple[int, float]]:
        return marks_in(folder.read_or_empty(logs.segment_path(self._folder, start, "idx")))


class Lines:
    """Cuts a stream into whole lines, so that several streams can share one output."""

    LONGEST = 1 << 20
    FLUSH_AFTER = 0.5
    """Seconds of silence after which a follower should show an unfinished line."""

    def __init__(self) -> None:
        self.held = b""

    def feed(self, data: bytes, prefix: bytes) -> bytes:
        """Return the lines that `data` completes. A very long line is split.

        Each has the `prefix` that came with its first byte.
        """
        whole, newline, rest = data.rpartition(b"\n")
        lines = b""
        if newline:
            lines = (self.held or prefix) + whole.replace(b"\n", b"\n" + prefix) + b"\n"
            self.held = b""
        if rest:
            self.held = (self.held or prefix) + rest
        return lines + (self.flush() if len(self.held) > self.LONGEST else b"")

    def flush(self) -> bytes:
        held, self.held = self.held, b""
        return held + b"\n" if held else b""
