"""Stores typed records as JSON files. An unreadable file can be set aside, by renaming it."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from nodectl.host import folder

T = TypeVar("T")
Migration = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns the decoded JSON of an earlier release into today's."""


def save(path: str, value: Struct) -> bool:
    # Encoded by the json module: msgspec rejects environment values that are not valid UTF-8.
    return folder.write_json(path, msgspec.to_builtins(value))


def read(path: str, kind: type[T], migrate: Migration = dict) -> T | None:
    """Return the record, or None if there is no file. Raises `folder.UnreadableError`."""
    record = folder.read_json(path)
    try:
        return None if record is None else msgspec.convert(migrate(record), kind)
    except msgspec.ValidationError as error:
        raise folder.UnreadableError(f"is corrupt ({error})") from None


def load(
    path: str, kind: type[T], complain: Callable[[str], None], migrate: Migration = dict
) -> T | None:
    """Return the record. If it is unreadable, set it aside, call `complain`, and return None."""
    try:
        return read(path, kind, migrate)
    except folder.UnreadableError as error:
        complain(f"{path} {error}; it is set aside as {set_aside(path)}")
        return None


def set_aside(path: str) -> str:
    aside = f"{path}.unreadable-{time.time_ns()}"
    with contextlib.suppress(OSError):
        os.rename(path, aside)
    return aside
