"""Writes to the standard streams of `run` from threads, so that a stalled reader stalls nothing."""

import collections
import os
import select
import threading
import time

from nodectl.store.logs import Lines, Log

_MOST_QUEUED = 2000


class Outlet:
    """A thread that has something to write whenever it is woken."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._woken = threading.Event()
        self._idle = threading.Event()
        self._wrote_at = 0.0
        self._patience: float | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            woken = self._woken.wait(self._patience)
            self._idle.clear()
            self._woken.clear()
            self._work(woken)
            if not self._woken.is_set():
                self._idle.set()

    def _work(self, woken: bool) -> None:
        raise NotImplementedError

    def _write(self, data: bytes) -> int:
        """Return how many bytes could not be written."""
        left = memoryview(data)
        while left:
            try:
                left = left[os.write(self._fd, left[: 1 << 16]) :]
                self._wrote_at = time.monotonic()
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError:
                break
        return len(left)

    def finish(self, most: float) -> None:
        """Wait until all is written, unless the reader has stalled."""
        began = time.monotonic()
        self._woken.set()
        while self._woken.is_set() or not self._idle.is_set():
            now = time.monotonic()
            if now > began + most or now > max(self._wrote_at, began) + 0.3:
                return
            time.sleep(0.001)


class Console(Outlet):
    """A text stream for the daemon's own log. If it is not read, the oldest lines are dropped."""

    def __init__(self, fd: int) -> None:
        self._queue: collections.deque[str] = collections.deque(maxlen=_MOST_QUEUED)
        super().__init__(fd)

    def write(self, text: str) -> None:
        self._queue.append(text)

    def flush(self) -> None:
        self._woken.set()

    def _work(self, woken: bool) -> None:
        while self._queue:
            self._write(self._queue.popleft().encode(errors="replace"))


class Mirror(Outlet):
    """Copies services' logs, each line behind its service's name.

    It reads the log files, so a slow reader falls behind without loss until rotation overtakes it.
    """

    def __init__(self, fd: int, logs: str, offsets: dict[str, int]) -> None:
        self._logs = logs
        self._offsets = offsets
        self._lines: dict[str, Lines] = {}
        self._stirred: dict[str, None] = {}
        self._finishing = False
        self._dropped: dict[str, int] = {}
        super().__init__(fd)

    def dropped(self, name: str) -> int:
        """With what rotation has taken while a write is still blocked."""
        overtaken = 0
        if name in self._stirred:
            overtaken = Log(self._logs, name).start() - self._offsets.get(name, 0)
        return self._dropped.get(name, 0) + max(overtaken, 0)

    def stir(self, name: str) -> None:
        self._stirred[name] = None
        self._woken.set()

    def finish(self, most: float) -> None:
        self._finishing = True
        super().finish(most)

    def _work(self, woken: bool) -> None:
        while self._stirred:
            for name in list(self._stirred):  # A block of each in turn.
                del self._stirred[name]
                self._copy_block(name)
        if self._finishing or not woken:
            for lines in self._lines.values():
                self._write(lines.flush())
        held = any(lines.held for lines in self._lines.values())
        self._patience = Lines.PATIENCE if held else None

    def _copy_block(self, name: str) -> None:
        offset = self._offsets.get(name, 0)
        start, data = Log(self._logs, name).read(offset, 1 << 18)
        if not data:
            return
        self._offsets[name], self._stirred[name] = start + len(data), None
        self._dropped[name] = self._dropped.get(name, 0) + start - offset
        if self._write(self._lines.setdefault(name, Lines()).feed(data, f"{name} | ".encode())):
            self._dropped[name] += len(data)
