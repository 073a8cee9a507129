"""Finds the files of /dev/shm that processes have open: segments and semaphores."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping

from nodectl.host import descriptors, procfs

FOLDER = "/dev/shm"
_MAPPING = re.compile(rb" (\d+) +/dev/shm/")

Files = dict[str, int]
"""The inode of each file, by its name."""


def listing() -> Files:
    with os.scandir(FOLDER) as entries:
        return {entry.name: entry.inode() for entry in entries if entry.is_file()}


def held_by(processes: Iterable[procfs.Process], files: Files) -> Files:
    """Return those of the files that any of these processes has open or mapped."""
    paths: set[str] = set()
    inodes: set[int] = set()
    for process in processes:
        paths |= descriptors.targets(process.pid)
        if process.state != "D":  # See procfs.argv.
            # By inode, since `sem_open` maps a semaphore under a name that it then replaces.
            inodes.update(map(int, _MAPPING.findall(procfs.read_file(f"/proc/{process.pid}/maps"))))
    return {
        name: inode
        for name, inode in files.items()
        if inode in inodes or f"{FOLDER}/{name}" in paths
    }


def still_there(files: Mapping[str, int]) -> list[str]:
    """Return the paths of those that have not been removed or replaced."""
    found = []
    for name, inode in sorted(files.items()):
        with contextlib.suppress(OSError):
            if os.lstat(path := f"{FOLDER}/{name}").st_ino == inode:
                found.append(path)
    return found
