"""Moves one run's output out of its pipe: into the service's log, or for a helper into memory."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable

from nodectl.host import ledger, linux
from nodectl.host.channel import Loop
from nodectl.host.disk import Disk
from nodectl.host.ledger import Ledger
from nodectl.host.protocol import Order, Output

_CHUNK = 1 << 20
_TAIL = 4096
_NEWS_EVERY = 0.05


class Pump:
    def __init__(
        self,
        loop: Loop,
        disk: Disk,
        request: Order,
        files: Ledger,
        pipe: int,
        tell: Callable[[Output], None],
        after_use: Callable[[], None],
    ) -> None:
        self.tail = b""
        """The end of a helper's output."""
        self.dropped = 0
        self.log = disk.log(request["log"]) if request["log"] else None
        self._loop = loop
        self._disk = disk
        self._ledger = files
        self._pipe = pipe
        self._tell = tell
        self._after_use = after_use
        self._reading = self._closed = self._followed = self._widened = False
        self._told_at: float | None = 0.0
        """None while news is waiting to be told."""

    def recover(self) -> None:
        self.tail = self._ledger.get(ledger.TAIL_AT)
        self.dropped = int(self._ledger.get(ledger.DROPPED_AT) or 0)

    def update(self) -> None:
        """Begin or cease to read, as the state of the disk asks."""
        reading = not (self._closed or (self.log and self._disk.holds_output))
        if reading and not self._reading:
            self._loop.add(self._pipe, self._take)
        elif self._reading and not reading:
            self._loop.remove(self._pipe)
        self._reading = reading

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
            if not (self._reading and self._take()):
                return

    def _take(self) -> bool:
        if not linux.is_readable(self._pipe):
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
            # Only for a service that fills its pipe: a user's pipe buffers have a common limit.
            self._widened = True
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._pipe, linux.F_SETPIPE_SZ, _CHUNK)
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
