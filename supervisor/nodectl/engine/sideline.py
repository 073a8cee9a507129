"""Makes calls that may never return, such as those to a hung disk, away from the daemon's loop.

This is for code that can await. Synchronous calls to the state folder go through `disk.py`.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Sideline:
    """A thread for one thing that may hang, so that a stuck call takes none from the rest."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # It starts with the first call.
        self._latest: asyncio.Future[Any] | None = None

    async def call(self, work: Callable[[], T], seconds: float) -> T:
        """Return the result, or raise TimeoutError. No calls pile up behind one that is stuck."""
        async with asyncio.timeout(seconds):
            while self._latest and not self._latest.done():
                await asyncio.wait([self._latest])
            call = asyncio.get_running_loop().run_in_executor(self._thread, work)
            self._latest = call
            return await asyncio.shield(call)
