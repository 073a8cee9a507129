"""The processes outside a node that hold accelerators, for `doctor` and `why`."""

import os
import subprocess
from typing import TypedDict

from nodectl.core import text
from nodectl.core.devices import Memory, has_nvidia, read_memory
from nodectl.engine import devices
from nodectl.host import procfs
from nodectl.host.folder import Folder
from nodectl.lifecycle import describe, locate

_MOST_NAMED = 10
_NVML_WITHIN = 3.0


class Stranger(TypedDict):
    pid: int
    command: str
    devices: list[str]


def strangers(folder: Folder) -> list[Stranger]:
    if not (present := devices.present()):
        return []
    users = _ask_nvml() if has_nvidia(present) else {}
    table = procfs.scan()
    roots = [p.pid for p in table if (its := locate.folder_of(p)) and its.path == folder.path]
    return [
        {"pid": holder.pid, "command": holder.command, "devices": holder.devices}
        for holder in devices.strangers(table, roots, present, users)
    ]


def _ask_nvml() -> Memory:
    """Return what NVML lists, if that can add the processes whose files are closed to this user."""
    if not (os.geteuid() and devices.sees_host_pids() and (argv := devices.nvml_command())):
        return {}
    nothing = subprocess.DEVNULL
    # Not `subprocess.run`, which would wait for a process that is beyond SIGKILL in a hung driver.
    child = subprocess.Popen(argv, stdin=nothing, stdout=subprocess.PIPE, stderr=nothing, text=True)
    try:
        return read_memory(child.communicate(timeout=_NVML_WITHIN)[0])
    except subprocess.TimeoutExpired:
        child.kill()
        return {}


def in_words(found: list[Stranger]) -> list[str]:
    lines = [
        f"{text.listing(one['devices'], 8)}: held by {describe.process(one)}, not of this node"
        for one in found[:_MOST_NAMED]
    ]
    return lines + ([f"and {len(found) - _MOST_NAMED} more"] if found[_MOST_NAMED:] else [])
