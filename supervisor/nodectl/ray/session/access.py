"""Reads and watches Ray's session folder so that a hung disk cannot block the daemon."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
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
) -> AsyncIterator[bool]:
    """Watch a folder with inotify. Call `take` with each event's path, or None after an overflow.

    Yields False if the watch cannot be set up, as when the user has no inotify instance left.
    """
    loop, fd = asyncio.get_running_loop(), -1

    def read() -> None:
        for name in syscalls.read_inotify(fd):
            take(None if name is None else f"{folder}/{name}")

    def watch() -> bool:
        with contextlib.suppress(OSError):
            syscalls.inotify_watch(fd, folder, events)
            return True
        return False

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, fd := syscalls.inotify_open())
        if works := fd >= 0 and await on_disk(watch, False):
            loop.add_reader(fd, read)
            stack.callback(loop.remove_reader, fd)
        yield works
