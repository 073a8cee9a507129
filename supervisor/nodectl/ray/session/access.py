"""Reads and watches Ray's session folder so that a hung disk cannot block the daemon."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from nodectl.engine import blocking
from nodectl.linux import syscalls

T = TypeVar("T")

_TIMEOUT = 1.0


async def on_disk(work: Callable[[], T], default: T, timeout: float = _TIMEOUT) -> T:
    """Return the result of work on Ray's session folder, or `default` if its disk hangs."""
    try:
        return await blocking.call("Ray's session folder", work, timeout)
    except TimeoutError:
        return default


@contextlib.asynccontextmanager
async def watching(
    folder: str, events: int, take: Callable[[str | None], None]
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Watch a folder with inotify. Call `take` with each event's path, or None if some may be lost.

    Yields the function that sets the watch. Call it regularly, since the folder may be removed and
    made again. Each file that the new folder has by then counts as an event.
    """
    loop, fd, watched = asyncio.get_running_loop(), -1, 0

    def read() -> None:
        for name in syscalls.read_inotify(fd):
            take(None if name is None else f"{folder}/{name}")

    def add_watch() -> tuple[int, list[str]] | None:
        with contextlib.suppress(OSError):  # The folder is gone, or the user has no watch left.
            watch = syscalls.inotify_watch(fd, folder, events)
            return watch, os.listdir(folder) if watched not in (0, watch) else []
        return None

    async def renew() -> None:
        nonlocal watched
        found = await on_disk(add_watch, None)
        if not (found and watched):
            take(None)
        watched, names = found or (watched, [])
        for name in names:
            take(f"{folder}/{name}")

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, fd := syscalls.inotify_open())
            loop.add_reader(fd, read)
            stack.callback(loop.remove_reader, fd)
        yield renew
