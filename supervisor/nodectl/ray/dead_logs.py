"""Finds and removes the logs that dead workers have left in a session that is still in use."""

import contextlib
import os
import re
import stat
import time
from typing import NamedTuple

from nodectl.core.ray import roles
from nodectl.host import descriptors, procfs

_NAME = re.compile(
    r"(?:(?:io_)?worker-[0-9a-f]+-(?:[0-9a-f]+-)?|\w+-core-worker-[0-9a-f]+_|event_CORE_WORKER_)"
    r"([0-9]{1,9})\.(?:out|err|log)(?:\.[0-9]+)?"
)
_FOLDERS = ("logs", "logs/old", "logs/events")
"""Ray's log monitor moves some to `old`."""


class DeadLog(NamedTuple):
    path: str
    pid: int
    bytes: int


def find(session: str, older_than: float) -> list[DeadLog]:
    """Return the logs whose worker is gone, and which nothing has written to for that long."""
    found, session = [], os.path.realpath(session)
    for folder in (f"{session}/{name}" for name in _FOLDERS):
        with contextlib.suppress(OSError):
            for name in os.listdir(folder) if os.path.realpath(folder) == folder else ():
                if (match := _NAME.fullmatch(name)) and not procfs.exists(int(match[1])):
                    found += _if_old(f"{folder}/{name}", int(match[1]), older_than)
    in_use = _open_files() if found else set()
    return [log for log in found if log.path not in in_use]


def _if_old(path: str, pid: int, older_than: float) -> list[DeadLog]:
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        alone = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        if alone and time.time() - status.st_mtime >= older_than:
            return [DeadLog(path, pid, status.st_size)]
    return []


def _open_files() -> set[str]:
    """A worker's child may still write to its log. The log monitor only reads, and never closes."""
    found = set()
    for process in procfs.scan():
        if roles.component(procfs.argv(process)) != "log-monitor":
            found.update(descriptors.targets(process.pid))
    return found


def remove(log: DeadLog) -> None:
    """Empty it too, since its space would stay taken while the log monitor has it open."""
    with contextlib.suppress(FileNotFoundError):
        fd = os.open(log.path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK)
        os.close(fd)
        os.unlink(log.path)
