"""Tells a probe that failed for the daemon's own trouble from one that failed for the service's.

A probe is *hindered* if the daemon lacked a descriptor, memory or time to make it. It then has no
result. Which check applies depends on what the failed call shows:

- its errno: `check_error`
- nothing, because `procfs` reads a process as gone: `in_thread`, or on the loop `check_now`
- nothing, because a library hides the cause: `check_failure`
"""

import asyncio
import contextlib
import errno
import socket
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from nodectl.host import procfs

T = TypeVar("T")

_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_SPARE_DESCRIPTORS = 4
"""A new gRPC channel or the lookup of a name takes several, and has freed them when it fails."""
_LEAST_DELAY = 0.5


class HinderedError(Exception):
    """nodectl could not make the probe, which therefore has no result."""


def check_error(error: BaseException) -> None:
    """Raise `HinderedError` if this error of a system call is for want of a resource."""
    if isinstance(error, OSError) and error.errno in _ERRORS:
        raise HinderedError(_explain(error))


async def in_thread(read: Callable[[], T]) -> T:
    """Read from /proc away from the loop. Raises `HinderedError` if that fails."""
    refusals = procfs.refusals
    try:
        found = await asyncio.to_thread(read)
    except OSError as error:
        raise HinderedError(f"the daemon cannot read /proc: {error.strerror}") from None
    if procfs.refusals != refusals:
        raise HinderedError("the daemon has no free descriptor to read /proc")
    return found


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Raise `HinderedError` if a late import fails, as it does without a free descriptor."""
    try:
        yield
    except (OSError, ImportError) as error:
        raise HinderedError(f"the daemon cannot load a module: {error}") from None


def check_failure(deadline: float) -> None:
    """Raise `HinderedError` unless a probe that has just failed had a fair chance."""
    if time.monotonic() > deadline + _LEAST_DELAY:  # The answer may have been waiting for us.
        raise HinderedError("the daemon was held up while it waited for the answer")
    check_now()


def check_now() -> None:
    """Raise `HinderedError` if the daemon is short of descriptors at this moment."""
    if why := current():
        raise HinderedError(why)


def current() -> str | None:
    """Try to open a few sockets. Return why that fails, or None if it works."""
    try:
        with contextlib.ExitStack() as sockets:
            for _ in range(_SPARE_DESCRIPTORS):
                sockets.enter_context(socket.socket(socket.AF_UNIX))
    except OSError as error:
        return _explain(error)
    return None


def _explain(error: OSError) -> str:
    return f"the daemon cannot open a socket: {error.strerror}"
