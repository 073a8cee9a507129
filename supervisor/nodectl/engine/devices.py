"""Finds the processes that hold accelerators, by their open files. No driver is ever called."""

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable

from nodectl.core import text
from nodectl.core.devices import Holder, Memory
from nodectl.host import descriptors, procfs

_DEVICE = re.compile(r"/dev/(nvidia\d+|kfd|dri/renderD\d+|accel\d+|vfio/\d+|neuron\d+)")
_FOLDERS = ("/dev", "/dev/dri", "/dev/vfio")
_VENDORS = {
    "dri": ("/sys/class/drm/{}", b"0x1002"),
    "vfio": ("/sys/kernel/iommu_groups/{}/devices", b"0x1ae0"),
}
"""Any make of device can be in these folders. Only AMD's GPUs and Google's TPUs are wanted."""
_CARETAKERS = ("nvidia-persiste", "nv-hostengine", "nv-fabricmanage", "dcgm-exporter", "nvidia-smi")
"""NVIDIA's own tools have every GPU open, and use none. The kernel cuts a name at 15 bytes."""
_HOST_NAMESPACE = 0xEFFFFFFC
"""The inode that the kernel gives to the first PID namespace."""


def present() -> set[str]:
    """Return the accelerators of this machine, each as its path below /dev."""
    paths = (f"{folder}/{name}" for folder in _FOLDERS for name in _listing(folder))
    names = (found[1] for found in map(_DEVICE.fullmatch, paths) if found)
    return {name for name in names if not _is_of_another_make(name)}


def _listing(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []


def _is_of_another_make(name: str) -> bool:
    folder, _, number = name.rpartition("/")
    if not folder:
        return False
    pattern, wanted = _VENDORS[folder]
    base = pattern.format(number)
    vendors = {procfs.read_file(f"{base}/{part}/vendor").strip() for part in _listing(base)} - {b""}
    return bool(vendors) and wanted not in vendors


def holders(
    processes: Iterable[procfs.Process], devices: set[str], users: Memory | None = None
) -> list[Holder]:
    """Return those that have any of these devices open, or that NVML lists in `users`.

    Only root sees the open files of other users.
    """
    # A device's file can be removed and made anew while a process has it open.
    names = {f"/dev/{name}{end}": name for name in devices for end in ("", descriptors.DELETED)}
    found = []
    for process in processes if names else ():
        held = {names[path] for path in descriptors.targets(process.pid) if path in names}
        held.update(name for name, pids in (users or {}).items() if process.pid in pids)
        if held and process.name not in _CARETAKERS:
            command = text.shorten(text.command_line(procfs.argv(process)), 100)
            found.append(Holder(process.pid, process.started, sorted(held), command))
    return found


def strangers(
    table: list[procfs.Process],
    roots: Iterable[int],
    devices: set[str],
    users: Memory | None = None,
) -> list[Holder]:
    """Return the holders that descend from none of these processes."""
    children = procfs.by_parent(table)
    ours = {process.pid for root in roots for process in procfs.below(root, children)}
    return holders((process for process in table if process.pid not in ours), devices, users)


def nvml_command() -> list[str] | None:
    """Return the command that asks NVML, if its package is installed."""
    installed = importlib.util.find_spec("pynvml")
    return [sys.executable, "-P", "-m", "nodectl.observers.nvml"] if installed else None


def sees_host_pids() -> bool:
    return os.stat("/proc/self/ns/pid").st_ino == _HOST_NAMESPACE
