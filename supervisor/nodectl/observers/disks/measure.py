"""Measures a disk, and finds what fills it. On a hung disk, these calls never return."""

import contextlib
import heapq
import os
import stat
import time
from collections.abc import Collection

from nodectl.linux import procfs
from nodectl.observers.disks.rules import Space, Survey, User

_NAMED = 3
_DEEPEST = 32


def measure(path: str) -> Space:
    """Measure the disk that has this folder, or will have it once it is made."""
    try:
        found, device = os.statvfs(path), os.stat(path).st_dev
    except FileNotFoundError:
        return measure(os.path.dirname(os.path.abspath(path)))
    return Space(
        device,
        used=(found.f_blocks - found.f_bfree) * found.f_frsize,
        free=found.f_bavail * found.f_frsize,
        used_inodes=max(found.f_files - found.f_ffree, 0),
        free_inodes=found.f_favail,
    )


def await_thaw(path: str) -> None:
    """Block while the folder's file system is frozen, which `statvfs` and reads do not reveal."""
    with contextlib.suppress(OSError):
        os.rmdir(f"{path}/.nodectl-no-such-folder")  # Blocks like a write, but changes nothing.


def survey(paths: Collection[str], space: Space, seconds: float) -> Survey:
    """Find what takes the most space in these folders and in deleted files, within `seconds`."""
    deadline = time.monotonic() + seconds
    deleted = [] if space.lacks_inodes else _deleted_but_open(space.device, deadline - seconds / 2)

    def inside(folder: str, depth: int) -> Survey:
        total, users = 0, list[User]()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if time.monotonic() > deadline:
                    break
                with contextlib.suppress(OSError):
                    one = weigh(entry, depth)
                    total, users = total + one.total, heapq.nlargest(_NAMED, [*users, *one.largest])
        return Survey(total, users)

    def weigh(entry: os.DirEntry[str], depth: int) -> Survey:
        status = entry.stat(follow_symlinks=False)
        if status.st_dev != space.device and stat.S_ISDIR(status.st_mode):
            return Survey(0, [])
        total = 1 if space.lacks_inodes else status.st_blocks * 512
        if stat.S_ISDIR(status.st_mode) and depth < _DEEPEST:
            below = inside(entry.path, depth + 1)
            total += below.total
            # Report the folder itself, unless its few largest entries explain most of its size.
            if sum(user.amount for user in below.largest) >= 0.8 * total:
                return Survey(total, below.largest)
        return Survey(total, [User(total, entry.path)])

    real = {os.path.realpath(path) for path in paths}
    outer = [p for p in real if not any(p != q and os.path.commonpath([p, q]) == q for q in real)]
    each = [inside(path, 0) for path in outer]
    total = sum(one.total for one in each) + sum(user.amount for user in deleted)
    largest = heapq.nlargest(_NAMED, [*deleted, *(user for one in each for user in one.largest)])
    least = (space.used_inodes if space.lacks_inodes else space.used) / 100
    named = [user for user in largest if user.amount >= least]
    return Survey(total, named, time.monotonic() <= deadline)


def _deleted_but_open(device: int, deadline: float) -> list[User]:
    """Return the deleted files on this disk that are still open, such as Ray's object store."""
    found: dict[int, User] = {}
    for process in sorted(procfs.scan(), key=lambda process: process.started):
        if time.monotonic() > deadline:
            break
        for link, path in procfs.open_files(process.pid).items():
            with contextlib.suppress(OSError):
                if path.endswith(procfs.DELETED) and (file := os.stat(link)).st_dev == device:
                    holder = f"pid {process.pid}, {process.name}"
                    user = User(file.st_blocks * 512, path.removesuffix(procfs.DELETED), holder)
                    found.setdefault(file.st_ino, user)
    return [*found.values()]
