"""Calls that may get no answer, because a disk hangs or the daemon lacks a resource.

`call` is the one way in which the daemon's tasks make a call that may never return.

Work for which the daemon lacks a descriptor, memory, a thread or time has no result, and must not
count against a service. It raises `OutOfResourcesError`, which is caught only at the top of each
kind of task, mostly by `retry`. `procfs` and `call` raise it by themselves. After other calls, use
`check_error` if the errno is known, and `raise_if_daemon_at_fault` if a library hides it.
"""

import asyncio
import contextlib
import importlib
import resource
import socket
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from nodectl.linux.fs import OutOfResourcesError, check_error
from nodectl.store import threads

T = TypeVar("T")

NO_ANSWER = (OutOfResourcesError, TimeoutError)
"""What `call` raises on a shortage or a timeout."""
RETRY_AFTER = 0.25
_SPARE_DESCRIPTORS = 4
"""How many `shortage` tests for: a failed gRPC channel or DNS lookup has freed several again."""
_LEAST_DELAY = 0.5
_MOST_PER_PORT = 2048
_IMPORT_TIMEOUT = 20.0
_loaded: set[str] = set()


async def call(resource: str, work: Callable[[], T], timeout: float) -> T:
    """Return the result of `work`, or raise TimeoutError. The work may then still take effect.

    `resource` names what may hang, such as "the disk of the config": see `store/threads.py`. A lack
    of threads, descriptors or memory raises `OutOfResourcesError`.
    """
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(ended.set)

    made = threads.Call(resource, work, timeout, wake)
    try:
        while left := made.time_left():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await ended.wait()
    finally:
        made.cancel()
    return made.result()


async def load(module: str) -> None:
    """Import a module in a thread, so that a later `import` of it touches no disk."""
    if module not in _loaded:
        try:
            await call("nodectl's disk", lambda: importlib.import_module(module), _IMPORT_TIMEOUT)
        except (OSError, ImportError) as error:
            raise OutOfResourcesError(f"cannot load {module}: {error}") from None
        _loaded.add(module)


async def retry(
    work: Callable[[], Awaitable[T]], on_error: Callable[[str], None] = lambda why: None
) -> T:
    """Return the result of `work`, calling it again after each shortage or timeout."""
    while True:
        try:
            try:
                return await work()
            except OSError as error:
                check_error(error)
                raise
        except* NO_ANSWER as errors:  # A task group wraps them.
            on_error(str(errors.exceptions[0]) or "a call timed out")
        await asyncio.sleep(RETRY_AFTER)


def raise_if_daemon_at_fault(deadline: float) -> None:
    """Raise `OutOfResourcesError` if a probe may have failed because of the daemon itself."""
    if time.monotonic() > deadline + _LEAST_DELAY:  # The answer may have arrived in time.
        raise OutOfResourcesError("the daemon was held up while it waited for the answer")
    if why := shortage():
        raise OutOfResourcesError(why)


def shortage() -> str | None:
    """Try to open a few sockets. Return why that fails, or None if it works."""
    try:
        with contextlib.ExitStack() as sockets:
            for _ in range(_SPARE_DESCRIPTORS):
                sockets.enter_context(socket.socket(socket.AF_UNIX))
    except OSError as error:
        return f"the daemon cannot open a socket: {error.strerror}"
    return None


def descriptors_per_port() -> int:
    """Return how many descriptors one listening port may use. All together get half at most."""
    return max(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, _MOST_PER_PORT), 8)
