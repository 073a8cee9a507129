"""Reads the logs that keepers write. Their layout is described in `host/output.py`."""

import bisect
import os
from collections.abc import Iterator

from nodectl.host import output, procfs

TAIL = 8192
"""How many bytes to read for a screenful of last lines."""

_BLOCK = 1 << 16


def names(logs: str) -> list[str]:
    try:
        return sorted(entry.name for entry in os.scandir(logs) if entry.is_dir())
    except FileNotFoundError:
        return []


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

    def read(self, offset: int, most: int = _BLOCK) -> tuple[int, bytes]:
        """Return an offset and bytes from there on. It is `offset`, unless that is rotated away."""
        starts = output.segments(self._folder)
        for start in starts[max(bisect.bisect_right(starts, offset) - 1, 0) :]:
            try:
                with open(output.segment_path(self._folder, start), "rb", buffering=0) as file:
                    data = os.pread(file.fileno(), most, max(offset - start, 0))
            except FileNotFoundError:
                continue
            if data:
                return max(offset, start), data
        return offset, b""

    def tail(self, since: int = 0, most: int = TAIL) -> str:
        end = self.end()
        offset, found = max(since, end - most), b""
        while offset < end:
            offset, data = self.read(offset, end - offset)
            found, offset = found + data, offset + (len(data) or end)
        return found.decode(errors="replace")

    def start_of_last(self, lines: int) -> int:
        """Return the offset at which the last `lines` lines begin."""
        end = position = self.end()
        if not lines:
            return end
        for start in reversed(output.segments(self._folder)):
            while position > start:
                low = max(position - _BLOCK, start)
                found_at, block = self.read(low, position - low)
                if found_at != low:
                    return position
                index = len(block) - (position == end)  # A final newline begins no line.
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
                    return offset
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
        data = procfs.read_file(output.segment_path(self._folder, start, "idx"))
        return list(output.MARK.iter_unpack(data[: len(data) - len(data) % output.MARK.size]))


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
