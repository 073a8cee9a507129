"""Reads the ends of the logs that Ray's components and workers write to their session folder."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from nodectl.core.ray import output
from nodectl.core.ray_state import RayState

T = TypeVar("T")

_PART = 1 << 14
_READER = ThreadPoolExecutor(1, "ray-logs")


async def off_loop(read: Callable[[], T]) -> T:
    """Read Ray's logs in a thread of their own, which is all that a hung disk can then hold."""
    return await asyncio.get_running_loop().run_in_executor(_READER, read)


def head(path: str) -> str:
    """Return the beginning of a file, or nothing if it cannot be read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(_PART).decode(errors="replace")
    return ""


def tail(path: str, most: int = _PART, start: int = 0) -> str:
    """Return the end of a file, from `start` on at the earliest, or nothing."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(max(size - most, start if start <= size else 0))  # Ray rotates it.
        return file.read(most).decode(errors="replace")
    return ""


def _ends(ray: RayState, role: str) -> dict[str, str]:
    component = ray.components.get(role)
    if not component:
        return {}
    starts = component.log_starts
    return {path: tail(path, output.ENOUGH, starts.get(path, 0)) for path in component.logs}


def sizes(paths: Iterable[str]) -> dict[str, int]:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found[path] = os.path.getsize(path)
    return found


def quote(ray: RayState, role: str) -> tuple[str, ...]:
    """Return the lines of a component's logs that best explain its end."""
    return tuple(output.quote(_ends(ray, role)))


def tell_of_drain(ray: RayState) -> bool:
    """Return whether the raylet has logged that it was drained."""
    return any(map(output.tells_of_drain, _ends(ray, "raylet").values()))
