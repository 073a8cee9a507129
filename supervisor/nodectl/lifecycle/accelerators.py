"""The processes outside a node that hold accelerators, for `doctor` and `why`."""

from typing import TypedDict

from nodectl.core import text
from nodectl.engine import devices
from nodectl.host import procfs
from nodectl.host.folder import Folder
from nodectl.lifecycle import describe, locate

_MOST_NAMED = 10


class Stranger(TypedDict):
    pid: int
    command: str
    devices: list[str]


def strangers(folder: Folder) -> list[Stranger]:
    if not (present := devices.present()):
        return []
    table = procfs.scan()
    roots = [p.pid for p in table if (its := locate.folder_of(p)) and its.path == folder.path]
    return [
        {"pid": holder.pid, "command": holder.command, "devices": holder.devices}
        for holder in devices.strangers(table, roots, present)
    ]


def in_words(found: list[Stranger]) -> list[str]:
    lines = [
        f"{text.listing(one['devices'], 8)}: held by {describe.process(one)}, not of this node"
        for one in found[:_MOST_NAMED]
    ]
    return lines + ([f"and {len(found) - _MOST_NAMED} more"] if found[_MOST_NAMED:] else [])
