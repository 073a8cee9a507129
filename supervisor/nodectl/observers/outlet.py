"""Writes to the standard streams of `run` from threads, so that a stalled reader stalls nothing."""

import collections
import os
import select
import threading
import time

_MOST_QUEUED = 2000


class Outlet:
    """A thread that writes to one descriptor. Each time it is woken, it calls `_work`."""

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
        """Write all of `data`, and return how many bytes could not be written."""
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
