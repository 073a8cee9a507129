"""The daemon's tasks, how they wait for changes, and pauses of the whole daemon."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from nodectl.host.loop import until_tick

T = TypeVar("T")
_TICK = 1.0
_LONGEST_TICK = 1.25


class Tasks:
    """The tasks that the daemon cannot do without. If one fails, a new daemon must take over."""

    def __init__(self) -> None:
        self.broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once a task has failed."""
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        logging.error("the daemon failed", exc_info=error)
        if not self.broken.done():
            self.broken.set_result(None)


class Changes:
    """Lets tasks wait for a condition, which is checked again after each `announce`."""

    def __init__(self) -> None:
        self.revision = 0
        """Counts the announcements, so that a cache can tell when it is stale."""
        self._event = asyncio.Event()

    def announce(self) -> None:
        self.revision += 1
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for the condition, and return whether it came true in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._event.wait()
        return bool(condition())

    async def after(self, revision: int, timeout: float | None = None) -> None:
        """Wait until something has been announced since `revision`."""
        await self.until(lambda: self.revision != revision, timeout)


class Pauses:
    """Notices when the daemon has not been running, as on a paused machine.

    The monotonic clock keeps running meanwhile, but that time must not count against a service.
    """

    def __init__(self, on_pause: Callable[[float], None]) -> None:
        """`on_pause` is called after each pause, with an upper bound on its length in seconds."""
        self._on_pause = on_pause
        self._awake_at = math.inf
        self._ended_at = 0.0

    def watch(self) -> None:
        self.last()
        self._awake_at = time.monotonic()
        asyncio.get_running_loop().call_later(until_tick(_TICK), self.watch)

    def last(self) -> float:
        """Return when the last pause ended, which may be now, or 0 if there has been none."""
        now = time.monotonic()
        if (gap := now - self._awake_at) > _LONGEST_TICK:
            self._awake_at = self._ended_at = now
            self._on_pause(gap)
        return self._ended_at
