"""Reads the ends of the logs that Ray's components write to their session folder."""

import contextlib
import os
from collections.abc import Iterable

from nodectl.core.ray import output
from nodectl.core.ray_state import RayState


def _ends(ray: RayState, role: str) -> dict[str, str]:
    component = ray.components.get(role)
    if not component:
        return {}
    return {path: _end_of(path, component.log_starts.get(path, 0)) for path in component.logs}


def _end_of(path: str, start: int) -> str:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(size - output.ENOUGH, start if start <= size else 0))  # Ray rotates it.
            return file.read().decode(errors="replace")
    except OSError:
        return ""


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
