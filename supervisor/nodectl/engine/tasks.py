"""The daemon's tasks, and how they wait for changes."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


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
        """Counts the announcements, for those who cache something."""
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

    async def after(self, revision: int) -> None:
        """Wait until something has been announced since `revision`."""
        await self.until(lambda: self.revision != revision)
