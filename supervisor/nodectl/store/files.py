"""Stores typed records as JSON files, and sets aside those that cannot be trusted."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from nodectl.host import records

T = TypeVar("T")
Migration = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns the decoded JSON of an earlier release into today's."""


def save(path: str, value: Struct) -> bool:
    # Through the json module, which unlike msgspec takes an environment that is not UTF-8.
    return records.write(path, msgspec.to_builtins(value))


def read(path: str, kind: type[T], migrate: Migration = dict) -> T | None:
    """Return the record, or None if there is no file. Raises `records.UnreadableError`."""
    record = records.read(path)
    try:
        return None if record is None else msgspec.convert(migrate(record), kind)
    except msgspec.ValidationError as error:
        raise records.UnreadableError(f"is corrupt ({error})") from None


def load(
    path: str, kind: type[T], complain: Callable[[str], None], migrate: Migration = dict
) -> T | None:
    """Return the record. If it cannot be trusted, set it aside, `complain`, and return None."""
    try:
        return read(path, kind, migrate)
    except records.UnreadableError as error:
        complain(f"{path} {error}; it is set aside as {set_aside(path)}")
        return None


def set_aside(path: str) -> str:
    aside = f"{path}.unreadable-{time.time_ns()}"
    with contextlib.suppress(OSError):
        os.rename(path, aside)
    return aside
