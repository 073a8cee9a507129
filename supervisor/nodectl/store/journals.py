"""Reads the journals that are stored when a run begins and when it ends."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, cast, get_args

import msgspec

from nodectl.host import folder as state_folder
from nodectl.host.folder import Folder
from nodectl.host.protocol import Began, Entry
from nodectl.linux import procfs
from nodectl.store import files

_ENTRIES = {get_args(kind.__annotations__["type"])[0]: kind for kind in get_args(Entry)}


class _Head(msgspec.Struct):
    """The fields that every entry has, even one of a type that a later release adds."""

    type: str
    at: float


def _read(path: str) -> list[Entry]:
    with contextlib.suppress(OSError):
        if not os.path.getsize(path):  # The run was about to be launched.
            return []
    entries: Any = (state_folder.read_json(path) or {"entries": []}).get("entries")
    try:
        for entry, head in zip(entries, msgspec.convert(entries, list[_Head]), strict=True):
            msgspec.convert(entry, _ENTRIES.get(head.type, _Head))
    except (msgspec.ValidationError, TypeError) as error:
        raise state_folder.UnreadableError(f"is not a journal ({error})") from None
    return cast(list[Entry], entries)


def load(folder: Folder, run: str, complain: Callable[[str], None]) -> list[Entry]:
    """Return a run's entries. An unreadable journal is set aside, and counts as empty."""
    path = folder.journal(run)
    try:
        return _read(path)
    except state_folder.UnreadableError as error:
        complain(f"{path} {error}; it is set aside as {files.set_aside(path)}")
        return []


def began(folder: Folder, run: str) -> Began | None:
    """Return a run's first entry, if it can be read and is from this boot."""
    with contextlib.suppress(state_folder.UnreadableError, LookupError):
        first = _read(folder.journal(run))[0]
        if first["type"] == "began" and procfs.is_this_boot(first["boot"]):
            return first
    return None
