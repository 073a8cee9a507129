"""Reads which files a process has open."""

import contextlib
import os


def targets(pid: int) -> set[str]:
    """Return the path of each. Only /proc is asked, so a hung disk or driver cannot block this."""
    found = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return found
