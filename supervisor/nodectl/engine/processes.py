"""The process table: who belongs to which run, what they use, and where they are stuck."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import psutil

from nodectl.core import text
from nodectl.engine.keepers import Kept
from nodectl.host import procfs
from nodectl.host.procfs import Process
from nodectl.host.trees import Remains

Children = dict[int, list[Process]]

_MOST_THREADS = 64


def members(kept: Kept, children: Children | None = None) -> list[Process]:
    """A run's live processes, parents first. Pass `children` to share one scan among runs."""
    if not (kept.began and kept.keeper and procfs.find(kept.keeper)):
        return []
    if remains := kept.began["remains"]:
        leader = tuple(remains["leader"]) if remains["leader"] else None
        began = kept.began
        return Remains(
            began["cgroup"], leader, began["marker"], kept.fifo, remains["reaper"]
        ).members()
    pid = kept.keeper[0]
    found = procfs.descendants(pid) if children is None else procfs.below(pid, children)
    return [process for process in found if process.alive]


def usage(pid: int) -> tuple[float, float, int]:
    """CPU seconds of the process, those of the children it has reaped, and resident bytes."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        with process.oneshot():
            cpu = process.cpu_times()
            reaped = cpu.children_user + cpu.children_system
            return cpu.user + cpu.system, reaped, process.memory_info().rss
    return 0.0, 0.0, 0


def tree_usage(kept: Kept, tree: Sequence[Process]) -> tuple[float, int]:
    """CPU seconds of a whole run, its dead included, and its resident bytes."""
    each = [usage(process.pid) for process in tree]
    dead = usage(kept.keeper[0])[1] if kept.keeper else 0.0
    return dead + sum(own + reaped for own, reaped, _ in each), sum(size for _, _, size in each)


def row(process: Process, service: str | None, role: str) -> dict[str, Any]:
    cpu, _, memory = usage(process.pid)
    return {
        "pid": process.pid,
        "ppid": process.ppid,
        "pgid": process.pgid,
        "service": service,
        "role": role,
        "state": process.state,
        "threads": process.threads,
        "cpu_seconds": round(cpu, 2),
        "memory_bytes": memory,
        "command": text.command_line(procfs.argv(process)),
    }


def portrait(process: Process) -> dict[str, Any]:
    """A process as evidence: its state and wait channel, and those of its threads."""
    threads = []
    with contextlib.suppress(OSError):
        for tid in sorted(map(int, os.listdir(f"/proc/{process.pid}/task")))[:_MOST_THREADS]:
            if thread := procfs.read(tid):
                name = text.printable(thread.name)
                threads.append({"name": name, "state": thread.state, "wchan": _wait_channel(tid)})
    return {
        "pid": process.pid,
        "ppid": process.ppid,
        "state": process.state,
        "wchan": _wait_channel(process.pid),
        "command": text.shorten(text.command_line(procfs.argv(process)), 300),
        "threads": threads,
    }


def _wait_channel(pid: int) -> str | None:
    channel = procfs.read_file(f"/proc/{pid}/wchan").decode()
    return None if channel in ("", "0") else channel
