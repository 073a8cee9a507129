"""Reads the ends of the logs that Ray's components write to their session folder."""

import os

from nodectl.core.ray import output
from nodectl.core.ray_state import RayState


def _ends(ray: RayState, role: str) -> dict[str, str]:
    component = ray.components.get(role)
    return {path: _end_of(path) for path in (component.logs if component else ())}


def _end_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - output.ENOUGH, 0))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def quote(ray: RayState, role: str) -> tuple[str, ...]:
    """Return the lines of a component's logs that best explain its end."""
    return tuple(output.quote(_ends(ray, role)))


def tell_of_drain(ray: RayState) -> bool:
    """Return whether the raylet has logged that it was drained."""
    return any(map(output.tells_of_drain, _ends(ray, "raylet").values()))
