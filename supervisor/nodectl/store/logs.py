"""Reads the logs that the warden writes. Their layout is described in `host/output.py`."""

import bisect
import contextlib
import itertools
import os
from collections.abc import Iterator

from nodectl.host import output, procfs

TAIL = 8192
"""How many bytes to read for a screenful of last lines."""

_BLOCK = 1 << 16
_LAST_TIME = 1e11
"""A later time than this is damage, and no date can be made of it."""


def names(logs: str) -> list[str]:
    try:
        return sorted(entry.name for entry in os.scandir(logs) if entry.is_dir())
    except FileNotFoundError:
        return []


def marks_in(index: bytes) -> list[tuple[int, float]]:
    """Return an index's pairs of offset and time, in order, without those that are damaged."""
    whole = index[: len(index) - len(index) % output.MARK.size]
    return sorted(mark for mark in output.MARK.iter_unpack(whole) if 0 < mark[1] < _LAST_TIME)


class Log:
    """One service's output, addressed by offset from the first byte that it ever wrote."""

    def __init__(self, logs: str, name: str) -> None:
        self.name = name
        self._folder = f"{logs}/{name}"

    def start(self) -> int:
        """Return the offset of the oldest byte that is kept."""
        return min(output.segments(self._folder), default=0)

    def end(self) -> int:
        return output.end_of(self._folder)

    def resume_at(self, offset: int) -> int:
        """Return where a follower that has read up to `offset` goes on.

        If the log was cut or removed meanwhile, that is the start of its newest segment.
        """
        return offset if offset <= self.end() else max(output.segments(self._folder), default=0)

    def read(self, offset: int, most: int = _BLOCK) -> tuple[int, bytes]:
        """Return an offset and bytes from there on. It is `offset`, unless those bytes are gone."""
        for start, end in self._spans(offset):
            if (first := max(offset, start)) < end:
                with contextlib.suppress(FileNotFoundError):
                    with open(output.segment_path(self._folder, start), "rb", buffering=0) as file:
                        data = os.pread(file.fileno(), min(most, end - first), first - start)
                    if data:
                        return first, data
        return offset, b""

    def _spans(self, offset: int = 0) -> Iterator[tuple[int, int]]:
        """Yield where each segment begins and ends, from the one that holds `offset` on.

        One that was cut leaves a gap before the next. One that was added to ends at the next.
        """
        starts = output.segments(self._folder)
        starts = starts[max(bisect.bisect_right(starts, offset) - 1, 0) :]
        for start, following in itertools.zip_longest(starts, starts[1:]):
            with contextlib.suppress(FileNotFoundError):
                end = start + os.path.getsize(output.segment_path(self._folder, start))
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
        position, is_last = self.end(), True
        if not lines:
            return position
        for start, stop in reversed(list(self._spans())):
            position = min(position, stop)
            while position > start:
                low = max(position - _BLOCK, start)
                found_at, block = self.read(low, position - low)
                if found_at != low:
                    return position
                index, is_last = len(block) - is_last, False  # A final newline begins no line.
                while (index := block.rfind(b"\n", 0, index)) >= 0:
                    lines -= 1
                    if not lines:
                        return low + index + 1
                position = low
        return position

    def start_of_time(self, moment: float) -> int:
        """Return the offset of the first byte written at `moment` or later."""
        for start in output.segments(self._folder):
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
            start = max((s for s in output.segments(self._folder) if s <= offset), default=0)
            if start != indexed:
                marks, indexed = self._marks(start) or [(start, 0.0)], start
            while data:
                index = bisect.bisect_right(marks, offset, key=lambda mark: mark[0])
                length = marks[index][0] - offset if index < len(marks) else len(data)
                piece, data = data[:length], data[length:]
                yield marks[max(index - 1, 0)][1], offset, piece
                offset += len(piece)

    def _marks(self, start: int) -> list[tuple[int, float]]:
        return marks_in(procfs.read_file(output.segment_path(self._folder, start, "idx")))


class Lines:
    """Cuts a stream into whole lines, so that several streams can share one output."""

    LONGEST = 1 << 20
    PATIENCE = 0.5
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
