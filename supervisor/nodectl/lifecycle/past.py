"""Reads what a node has stored of its past. This needs no daemon."""

import os
from collections.abc import Sequence

from nodectl.core import text
from nodectl.host.folder import Folder
from nodectl.lifecycle import Notify, names
from nodectl.lifecycle.errors import NodectlError
from nodectl.store import history, logs


def existing(folder: Folder) -> Folder:
    """Return the folder, or raise if its node has never run."""
    if not os.path.exists(folder.path):
        raise NodectlError(f"{folder.name} has never run (there is no {folder.path})", 3)
    return folder


def known_services(folder: Folder, events: Sequence[history.Event] = ()) -> list[str]:
    """The instances that have a log, are in the stored state, or appear in `events`."""
    in_events = (event.service for event in events if event.service)
    return sorted({*logs.names(folder.logs), *names.stored(folder), *in_events})


def read_events(folder: Folder, reader: history.Reader, notify: Notify) -> list[history.Event]:
    """The whole history so far. Lines that cannot be read are counted in one notice."""
    events = list(reader.read())
    if reader.skipped:
        lines = text.counted(reader.skipped, "line")
        notify(f"{folder.events}: passed over {lines}: torn, or from a newer nodectl")
    return events
