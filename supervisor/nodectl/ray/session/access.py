"""Reads and watches Ray's session folder so that a hung disk cannot block the daemon."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from nodectl.engine import blocking
from nodectl.linux import syscalls

T = TypeVar("T")
Renew = Callable[[], Awaitable[None]]

_TIMEOUT = 1.0


async def on_disk(work: Callable[[], T], default: T, timeout: float = _TIMEOUT) -> T:
    """Return the result of work on Ray's session folder, or `default` if its disk hangs."""
    try:
        return await blocking.call("Ray's session folder", work, timeout)
    except TimeoutError:
        return default


@contextlib.asynccontextmanager
async def watching(
    folder: str, events: int, take: Callable[[str | None], None], watches: set[Renew]
) -> AsyncIterator[Renew]:
    """Watch a folder with inotify. Call `take` with each event's path, or None if some may be lost.

    Yields the function that sets the watch, and keeps it in `watches` meanwhile. Call it regularly,
    since a watch stays with a folder that is removed, and does not see one that is made again.
    """
    loop, fd, watched = asyncio.get_running_loop(), -1, 0

    def read() -> None:
        for name in syscalls.read_inotify(fd):
            take(None if name is None else f"{folder}/{name}")

    async def renew() -> None:
        nonlocal fd, watched
        before, watched = watched, 0
        with contextlib.suppress(OSError):  # The folder is gone, or the user has no watch left.
            if fd < 0:
                stack.callback(os.close, fd := syscalls.inotify_open())
                loop.add_reader(fd, read)
                stack.callback(loop.remove_reader, fd)
            watched = await on_disk(lambda: syscalls.inotify_watch(fd, folder, events), 0)
        if not watched or watched != before:
            take(None)

    with contextlib.ExitStack() as stack:
        watches.add(renew)
        stack.callback(watches.remove, renew)
        yield renew
