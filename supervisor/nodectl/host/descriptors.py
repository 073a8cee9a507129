"""Reads which files a process has open."""

import contextlib
import os

DELETED = " (deleted)"
"""What the kernel appends to the path of a file that has been removed."""


def links(pid: int) -> dict[str, str]:
    """Return the path of each, by its link in /proc. No hung disk or driver can block this."""
    if found := _links(f"/proc/{pid}/fd"):
        return found
    # Once the main thread has exited, the process looks defunct and only other threads show them.
    with contextlib.suppress(OSError):
        if (last := os.listdir(f"/proc/{pid}/task")[-1:]) and last != [str(pid)]:
            return _links(f"/proc/{pid}/task/{last[0]}/fd")
    return {}


def _links(folder: str) -> dict[str, str]:
    found = {}
    with contextlib.suppress(OSError):
        for fd in os.listdir(folder):
            with contextlib.suppress(OSError):
                found[f"{folder}/{fd}"] = os.readlink(f"{folder}/{fd}")
    return found


def targets(pid: int) -> set[str]:
    return set(links(pid).values())
