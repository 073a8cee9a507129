"""Finds the processes that hold accelerators, by their open files. No driver is ever called."""

import importlib.util
import re
import sys
from collections.abc import Iterable

from nodectl.core import text
from nodectl.core.records import Holder
from nodectl.linux import fs, procfs
from nodectl.observers.accelerators.rules import Memory

_DEVICE = re.compile(r"/dev/(nvidia\d+|kfd|dri/renderD\d+|accel\d+|vfio/\d+|neuron\d+)")
_FOLDERS = ("/dev", "/dev/dri", "/dev/vfio")
_VENDORS = {
    "dri": ("/sys/class/drm/{}", b"0x1002"),
    "vfio": ("/sys/kernel/iommu_groups/{}/devices", b"0x1ae0"),
}
"""Any vendor's devices can be in these folders. Only AMD's GPUs and Google's TPUs are wanted."""
_CARETAKERS = ("nvidia-persiste", "nv-hostengine", "nv-fabricmanage", "dcgm-exporter", "nvidia-smi")
"""NVIDIA's own tools have every GPU open, and use none. The kernel cuts a name at 15 bytes."""
_HOST_NAMESPACE = 0xEFFFFFFC
"""The fixed inode number of the host's initial PID namespace."""


def present() -> set[str]:
    """Return the accelerators of this machine, each as its path below /dev."""
    paths = (f"{folder}/{name}" for folder in _FOLDERS for name in fs.listing(folder))
    names = (found[1] for found in map(_DEVICE.fullmatch, paths) if found)
    return {name for name in names if not _is_of_another_make(name)}


def _is_of_another_make(name: str) -> bool:
    folder, _, number = name.rpartition("/")
    if not folder:
        return False
    pattern, wanted = _VENDORS[folder]
    base = pattern.format(number)
    files = (f"{base}/{part}/vendor" for part in fs.listing(base))
    vendors = {fs.read_or_empty(path).strip() for path in files} - {b""}
    return bool(vendors) and wanted not in vendors


def holders(
    processes: Iterable[procfs.Process], devices: set[str], users: Memory | None = None
) -> list[Holder]:
    """Return the processes that have any of these devices open, or that NVML lists in `users`.

    Only root sees the open files of other users.
    """
    # A device's file can be removed and made anew while a process has it open.
    names = {f"/dev/{name}{end}": name for name in devices for end in ("", procfs.DELETED)}
    found = []
    for process in processes if names else ():
        held = {names[path] for path in procfs.open_paths(process.pid) if path in names}
        held.update(name for name, pids in (users or {}).items() if process.pid in pids)
        if held and process.name not in _CARETAKERS:
            command = text.shorten(text.command_line(procfs.argv(process)), 100)
            found.append(Holder(process.pid, process.started, sorted(held), command))
    return found


def foreign_holders(
    table: list[procfs.Process],
    roots: Iterable[int],
    devices: set[str],
    users: Memory | None = None,
) -> list[Holder]:
    """Return the holders in `table` that do not descend from any of the PIDs in `roots`."""
    children = procfs.by_parent(table)
    ours = {process.pid for root in roots for process in procfs.below(root, children)}
    return holders((process for process in table if process.pid not in ours), devices, users)


def nvml_command() -> list[str] | None:
    """Return the command that asks NVML, if its package is installed."""
    if not importlib.util.find_spec("pynvml"):
        return None
    return [sys.executable, "-P", "-m", "nodectl.observers.accelerators.nvml"]


def sees_host_pids() -> bool:
    return procfs.namespace("self", "pid") == _HOST_NAMESPACE
