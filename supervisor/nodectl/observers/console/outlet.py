"""Writes to a descriptor from a thread, so that a slow reader never blocks the daemon."""

import collections
import contextlib
import fcntl
import os
import select
import termios
import threading
import time

_MOST_QUEUED = 2000


class Outlet:
    """A thread that writes to one descriptor. Each time it is woken, it calls `_work`."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._woken = threading.Event()
        self._idle = threading.Event()
        self._idle.set()
        self._active_at = 0.0
        self._unread = bytes(4)
        self.abandoned = False
        """Once it is set, nothing more is written."""
        self._wait_timeout: float | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            woken = self._woken.wait(self._wait_timeout)
            self._active_at = time.monotonic()
            self._idle.clear()
            self._woken.clear()
            self._work(woken)
            if not self._woken.is_set():
                self._idle.set()

    def _work(self, woken: bool) -> None:
        raise NotImplementedError

    def _write(self, data: bytes) -> int:
        """Write all of `data`, and return how many bytes could not be written."""
        done = 0
        while done < len(data) and not self.abandoned:
            # A write of up to PIPE_BUF bytes is atomic, and returns often enough to show progress.
            end = data.rfind(b"\n", done, done + select.PIPE_BUF) + 1 or done + select.PIPE_BUF
            try:
                done += os.write(self._fd, data[done:end])
                self._active_at = time.monotonic()
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError:
                break
        return len(data) - done

    @property
    def is_busy(self) -> bool:
        return self._woken.is_set() or not self._idle.is_set()

    @property
    def stalled_for(self) -> float:
        """The seconds for which the write that is under way has made no progress."""
        with contextlib.suppress(OSError):  # Watch FIONREAD too: a write needs a whole free page.
            unread = fcntl.ioctl(self._fd, termios.FIONREAD, bytes(4))
            if unread != self._unread:
                self._unread, self._active_at = unread, time.monotonic()
        return 0.0 if self._idle.is_set() else time.monotonic() - self._active_at

    def flush(self) -> None:
        self._woken.set()

    def finish(self, most: float) -> None:
        """Wait up to `most` seconds for all to be written, or less if the reader has stalled."""
        deadline = time.monotonic() + most
        self.flush()
        while self.is_busy and self.stalled_for < most and time.monotonic() < deadline:
            time.sleep(0.001)


class Console(Outlet):
    """A text stream for the daemon's own log. If it is not read, the oldest lines are dropped."""

    def __init__(self, fd: int) -> None:
        self._queue: collections.deque[str] = collections.deque(maxlen=_MOST_QUEUED)
        super().__init__(fd)

    def write(self, text: str) -> None:
        self._queue.append(text)

    def _work(self, woken: bool) -> None:
        while self._queue:
            self._write(self._queue.popleft().encode(errors="replace"))
