"""The processes outside a node that hold accelerators, for `doctor` and `why`."""

import os
import subprocess
from typing import TypedDict

from nodectl.cli import render
from nodectl.control import locate
from nodectl.core import text
from nodectl.host.folder import Folder
from nodectl.linux import procfs
from nodectl.observers.accelerators import holders
from nodectl.observers.accelerators.rules import Memory, has_nvidia, read_memory

_MOST_NAMED = 10
_NVML_WITHIN = 3.0


class ForeignHolder(TypedDict):
    pid: int
    command: str
    devices: list[str]


def foreign_holders(folder: Folder) -> list[ForeignHolder]:
    if not (present := holders.present()):
        return []
    users = _ask_nvml() if has_nvidia(present) else {}
    table = procfs.scan()
    roots = [p.pid for p in table if (its := locate.folder_of(p)) and its.path == folder.path]
    return [
        {"pid": holder.pid, "command": holder.command, "devices": holder.devices}
        for holder in holders.foreign_holders(table, roots, present, users)
    ]


def _ask_nvml() -> Memory:
    """Return the GPU processes that NVML lists, if we are not root and so cannot read every fd."""
    if not (os.geteuid() and holders.sees_host_pids() and (argv := holders.nvml_command())):
        return {}
    nothing = subprocess.DEVNULL
    # After a timeout `subprocess.run` waits for the child, which a hung driver makes unkillable.
    child = subprocess.Popen(argv, stdin=nothing, stdout=subprocess.PIPE, stderr=nothing, text=True)
    try:
        return read_memory(child.communicate(timeout=_NVML_WITHIN)[0])
    except subprocess.TimeoutExpired:
        child.kill()
        return {}


def in_words(found: list[ForeignHolder]) -> list[str]:
    lines = [
        f"{text.listing(one['devices'], 8)}: held by {render.process(one)}, not of this node"
        for one in found[:_MOST_NAMED]
    ]
    return lines + ([f"and {len(found) - _MOST_NAMED} more"] if found[_MOST_NAMED:] else [])
