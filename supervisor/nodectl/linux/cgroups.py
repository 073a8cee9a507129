"""cgroup v2: a cgroup for the node below our own, and one for each run below that."""

import contextlib
import os
from collections.abc import Mapping

from nodectl.linux import fs, procfs

_CONTROLLERS = ("cpu", "memory", "pids")
_LEAF = "supervisor"


class CgroupError(Exception):
    pass


def _write(path: str, text: str) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def _words(path: str) -> list[str]:
    return fs.read_or_empty(path).decode().split()


def own() -> str:
    """Return the folder of this process's cgroup, if cgroups may be made in it."""
    inside = next((path for number, _, path in procfs.own_cgroups() if number == "0"), None)
    for mount in procfs.own_mounts():
        if inside is None or " - cgroup2 " not in mount:
            continue
        root, point = mount.split()[3:5]
        path = os.path.normpath(f"{point}/{os.path.relpath(inside, root)}")
        if str(os.getpid()) not in _words(f"{path}/cgroup.procs"):
            continue
        if not os.access(path, os.W_OK) or not os.access(f"{path}/cgroup.procs", os.W_OK):
            raise CgroupError(f"{path} is not writable by this user")
        return path
    raise CgroupError("no cgroup v2 is mounted in which this process can see itself")


def create_node(name: str) -> str:
    parent = own()
    path = f"{parent}/{name}"
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise CgroupError(f"cannot create {path}: {error.strerror}") from None
    # A cgroup can enable controllers for its children only while it holds no process. If it is ours
    # alone (systemd's Delegate=yes, a container), move into a leaf. A shared one is left as it is.
    wanted = set(_CONTROLLERS) & set(_words(f"{parent}/cgroup.controllers"))
    if wanted - set(controllers(path)) and _words(f"{parent}/cgroup.procs") == [str(os.getpid())]:
        with contextlib.suppress(OSError):
            os.makedirs(f"{path}/{_LEAF}", exist_ok=True)
            enter(f"{path}/{_LEAF}")
            _write(f"{parent}/cgroup.subtree_control", " ".join(f"+{name}" for name in wanted))
    if "memory" in controllers(path):  # Without it, nothing could prove an OOM kill.
        with contextlib.suppress(OSError):
            _write(f"{path}/cgroup.subtree_control", "+memory")
    return path


def remove_node(path: str) -> None:
    """Undo `create_node`. A cgroup that still holds a process stays."""
    parent = os.path.dirname(path)
    # While the parent has controllers enabled for its children, no process can enter it. So disable
    # them even if the launcher that moved into the leaf is dead.
    if os.path.isdir(leaf := f"{path}/{_LEAF}"):
        for cgroup in [*(folder for folder, _, _ in os.walk(path, topdown=False)), parent]:
            for name in set(_CONTROLLERS) & set(_words(f"{cgroup}/cgroup.subtree_control")):
                with contextlib.suppress(OSError):
                    _write(f"{cgroup}/cgroup.subtree_control", f"-{name}")
        for pid in _words(f"{leaf}/cgroup.procs"):  # A `start` may still be waiting there.
            with contextlib.suppress(OSError):
                _write(f"{parent}/cgroup.procs", pid)
    remove(path)


def controllers(path: str) -> list[str]:
    return _words(f"{path}/cgroup.controllers")


def is_on_v1(controller: str) -> bool:
    """Return whether cgroup v1 has this controller, in which case v2 cannot have it."""
    return any(controller in names.split(",") for _, names, _ in procfs.own_cgroups())


def create_run(path: str, limits: Mapping[str, str]) -> None:
    os.makedirs(path, exist_ok=True)
    for file, value in limits.items():
        _write(f"{os.path.dirname(path)}/cgroup.subtree_control", f"+{file.partition('.')[0]}")
        _write(f"{path}/{file}", value)


def enter(path: str) -> None:
    _write(f"{path}/cgroup.procs", "0")


def pids(path: str) -> list[int]:
    """Return the PIDs in a cgroup and in all cgroups below it."""
    found = [path]
    for cgroup in found:  # Grows as it is walked. `os.walk` would hide a lack of descriptors.
        found += fs.folders(cgroup)
    return [int(pid) for cgroup in found for pid in _words(f"{cgroup}/cgroup.procs")]


def kill(path: str) -> None:
    with contextlib.suppress(OSError):  # cgroup.kill came with Linux 5.14.
        _write(f"{path}/cgroup.kill", "1")


def remove(path: str) -> None:
    for folder, _, _ in os.walk(path, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def counter(text: bytes, name: str) -> int:
    """Return one value of a file such as memory.events."""
    words = text.decode().split()
    return int(dict(zip(words[::2], words[1::2], strict=False)).get(name, 0))
