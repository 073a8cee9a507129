"""Reads the ends of the logs that Ray's components and workers write to their session folder."""

import contextlib
import os
from collections.abc import Iterable

from nodectl.core.records import Component, RayState
from nodectl.linux import procfs
from nodectl.ray import exits
from nodectl.ray.session.access import on_disk
from nodectl.store import logs

_PART = 1 << 14


def head(path: str) -> str:
    """Return the beginning of a file, or nothing if it cannot be read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(_PART).decode(errors="replace")
    return ""


def tail(path: str, most: int = _PART, start: int = 0) -> str:
    """Return the end of a file, from `start` on at the earliest, or nothing."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return logs.tail(file, most, start)
    return ""


def moved(component: Component) -> list[str]:
    """Return paths to the logs that were moved or removed while a component has them open."""
    names = set(map(os.path.basename, component.logs))
    elsewhere = {
        target: link
        for link, target in procfs.open_files(component.identity[0]).items()
        if target not in component.logs
        and os.path.basename(target.removesuffix(procfs.DELETED)) in names
    }
    return list(elsewhere.values())


def _ends(ray: RayState, role: str) -> dict[str, str]:
    component = ray.components.get(role)
    if not component:
        return {}
    starts = component.log_starts
    return {path: tail(path, exits.LOG_TAIL, starts.get(path, 0)) for path in component.logs}


def sizes(paths: Iterable[str]) -> dict[str, int]:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found[path] = os.path.getsize(path)
    return found


def news(paths: Iterable[str], read_to: dict[str, int]) -> dict[str, str]:
    """Return the tail of what was appended to each file since the offsets, and update `read_to`."""
    now = sizes(paths)
    grown = [path for path, size in now.items() if read_to.get(path, size) != size]
    found = {path: tail(path, exits.LOG_TAIL, read_to[path]) for path in grown}
    read_to.update(now)
    return found


async def quote(ray: RayState, role: str) -> tuple[str, ...]:
    """Return the lines of a component's logs that best explain its end."""
    return tuple(exits.quote(await on_disk(lambda: _ends(ray, role), {})))


async def raylet_logged_drain(ray: RayState) -> bool:
    """Return whether the raylet has logged that it was drained."""
    ends = await on_disk(lambda: _ends(ray, "raylet"), dict[str, str]())
    return any(map(exits.tells_of_drain, ends.values()))
