"""Reads a node's stored state and its keepers' journals."""

import contextlib

import msgspec

from nodectl.host import procfs, records
from nodectl.host.folder import Folder
from nodectl.store.state import State


def read(folder: Folder) -> State | None:
    """The stored state, or None if there is none that can be read. Nothing is changed."""
    with contextlib.suppress(records.UnreadableError, msgspec.ValidationError):
        return msgspec.convert(records.read(folder.node), State)
    return None


def cgroup_of(folder: Folder, run: str) -> str | None:
    """The cgroup of a run from this boot."""
    with contextlib.suppress(records.UnreadableError, LookupError, TypeError):
        began = (records.read(folder.journal(run)) or {})["entries"][0]
        if began["cgroup"] and procfs.is_this_boot(began["boot"]):
            return str(began["cgroup"])
    return None
