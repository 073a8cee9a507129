"""The CPU time and memory of processes, read with few system calls: a scrape reads thousands."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodectl.host.protocol import Identity

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
# Fields of /proc/PID/stat, counted from the one after the name.
_STATE, _PARENT, _THREADS, _STARTED = 0, 1, 17, 19
_OWN_TIME, _REAPED_TIME = slice(11, 13), slice(13, 15)


class Usage(NamedTuple):
    """What a run's whole tree uses. The CPU time includes that of processes which have exited."""

    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    processes: int = 0


def _read(path: str) -> bytes:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, 1024)
        finally:
            os.close(fd)
    except OSError:
        return b""


def _stat(pid: int) -> list[bytes]:
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, _STARTED + 1)


def _seconds(ticks: Sequence[bytes]) -> float:
    return sum(map(int, ticks)) / _TICKS


def cpu_seconds(pid: int) -> float:
    return _seconds(_stat(pid)[_OWN_TIME])


def memory_bytes(pid: int) -> int:
    """Return the resident size. The one in `stat` is only an estimate."""
    return sum(map(int, _read(f"/proc/{pid}/statm").split()[1:2])) * _PAGE


def of_trees(keepers: Mapping[str, Identity]) -> dict[str, Usage]:
    """Return what the descendants of each keeper use, from one scan."""
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))
    table = {pid: fields for pid in pids if (fields := _stat(pid))}
    children: dict[int, list[int]] = {}
    for pid, fields in table.items():
        children.setdefault(int(fields[_PARENT]), []).append(pid)
    found = {}
    for name, (keeper, started) in keepers.items():
        if keeper in table and int(table[keeper][_STARTED]) == started:
            tree = children.pop(keeper, [])
            for pid in tree:  # Grows as it is walked.
                tree += children.pop(pid, [])
            live = [pid for pid in tree if _is_alive(table[pid])]
            ticks = table[keeper][_REAPED_TIME]
            for pid in tree:
                ticks += table[pid][_OWN_TIME] + table[pid][_REAPED_TIME]
            found[name] = Usage(_seconds(ticks), sum(map(memory_bytes, live)), len(live))
    return found


def _is_alive(fields: Sequence[bytes]) -> bool:
    return fields[_STATE] not in b"ZX" or int(fields[_THREADS]) > 1
