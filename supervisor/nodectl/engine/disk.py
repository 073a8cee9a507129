"""The daemon's access to the state folder, whose disk may hang, fill up or lose the folder.

A call to a hung disk never returns, so a thread makes each call while the loop waits for a limited
time. The callers stay synchronous, and their writes reach the disk in the order of their calls.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from nodectl.host.folder import Folder

T = TypeVar("T")

_PATIENCE = 1.0
_LOOK_EVERY = 2.0


class Disk:
    def __init__(self, folder: Folder, on_change: Callable[[], None]) -> None:
        self.folder = folder
        self._on_change = on_change
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._last: concurrent.futures.Future[Any] = self._thread.submit(int)
        self._last_at = time.monotonic()
        self._hung = self._removed = self._refusing = False

    def attempt(self, work: Callable[[], T], default: T, patience: float = _PATIENCE) -> T:
        """Return the result of `work`, or `default` if the disk does not answer in time.

        Work that was given up may still take effect. Until it has, no other work is begun.
        """
        if not self._ends_within(patience):
            return default
        call = self._begin(work)
        return call.result() if self._ends_within(patience) else default

    def _begin(self, work: Callable[[], T]) -> concurrent.futures.Future[T]:
        self._last, self._last_at = (call := self._thread.submit(work)), time.monotonic()
        return call

    def _ends_within(self, patience: float) -> bool:
        """Wait until the last call has ended, or has had this much time."""
        with contextlib.suppress(TimeoutError):
            self._last.exception(max(self._last_at + patience - time.monotonic(), 0))
        if self._hung == (ended := self._last.done()):
            self._hung = not ended
            self._on_change()
        return ended

    def note_save(self, saved: bool) -> None:
        if self._refusing == saved:
            self._refusing = not saved
            self._on_change()

    async def watch(self) -> None:
        """Look at the folder now and then, so that an idle node knows of its trouble too."""
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if (removed := self.attempt(self._is_removed, self._removed)) != self._removed:
                self._removed = removed
                self._on_change()

    def _is_removed(self) -> bool:
        try:
            os.statvfs(self.folder.lock)  # Unlike `stat`, this is never answered from a cache.
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def warnings(self) -> list[str]:
        subject = f"the state folder {self.folder.path}"
        if self._hung:
            return [f"the disk of {subject} does not answer, so nothing is stored or logged"]
        if self._removed:
            return [f"{subject} was removed (stop the node, and start it again)"]
        return [f"{subject} cannot be written to: is it full or read-only?"] * self._refusing
