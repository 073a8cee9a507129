"""The process table: who belongs to which run, what they use, and where they are stuck."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import psutil
from msgspec import Struct

from nodectl.core import text
from nodectl.core.reports import ProcessEvidence, ThreadEvidence
from nodectl.core.run import Member
from nodectl.engine.keepers import KeeperHandle
from nodectl.host import procfs
from nodectl.host.procfs import Process
from nodectl.host.trees import Remains

Children = dict[int, list[Process]]

_MOST_THREADS = 64


class Row(Struct):
    """One process, as `ps` shows it."""

    pid: int
    ppid: int
    pgid: int
    service: str | None
    role: str
    state: str
    threads: int
    cpu_seconds: float
    memory_bytes: int
    command: str
    cpu_percent: float = 0.0


class Usage(NamedTuple):
    """What a run's whole tree uses. The CPU time includes that of processes which have exited."""

    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    processes: int = 0


def members(keeper: KeeperHandle, children: Children | None = None) -> list[Process]:
    """Return a run's live processes, parents first. Pass `children` to share one scan."""
    if not ((began := keeper.began) and procfs.find(began["keeper"])):
        return []
    if remains := began["remains"]:
        return Remains(began["cgroup"], began["marker"], keeper.fifo, remains).members()
    pid = began["keeper"][0]
    found = procfs.descendants(pid) if children is None else procfs.below(pid, children)
    return [process for process in found if process.alive]


def member(process: Process) -> Member:
    argv = procfs.argv(process)
    readable = argv != [f"[{process.name}]"]
    return Member(process.pid, process.started, process.ppid, argv, process.pgid, readable)


def _usage(pid: int) -> tuple[float, float, int]:
    """Return the process's CPU seconds, those of its reaped children, and its resident bytes."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        with process.oneshot():
            cpu = process.cpu_times()
            reaped = cpu.children_user + cpu.children_system
            return cpu.user + cpu.system, reaped, process.memory_info().rss
    return 0.0, 0.0, 0


def tree_usage(keeper: KeeperHandle, tree: Sequence[Process]) -> Usage:
    each = [_usage(process.pid) for process in tree]
    exited = _usage(keeper.identity[0])[1] if keeper.identity else 0.0
    cpu = exited + sum(own + reaped for own, reaped, _ in each)
    return Usage(cpu, sum(size for _, _, size in each), len(tree))


def row(process: Process, service: str | None, role: str) -> Row:
    cpu, _, memory = _usage(process.pid)
    return Row(
        pid=process.pid,
        ppid=process.ppid,
        pgid=process.pgid,
        service=service,
        role=role,
        state=process.state,
        threads=process.threads,
        cpu_seconds=round(cpu, 2),
        memory_bytes=memory,
        command=text.command_line(procfs.argv(process)),
    )


def evidence(process: Process) -> ProcessEvidence:
    threads = []
    with contextlib.suppress(OSError):
        for tid in sorted(map(int, os.listdir(f"/proc/{process.pid}/task")))[:_MOST_THREADS]:
            if thread := procfs.read(tid):
                name = text.printable(thread.name)
                threads.append(ThreadEvidence(name, thread.state, _wait_channel(tid)))
    command = text.shorten(text.command_line(procfs.argv(process)), 300)
    channel = _wait_channel(process.pid)
    return ProcessEvidence(process.pid, process.ppid, process.state, channel, command, threads)


def _wait_channel(pid: int) -> str | None:
    channel = procfs.read_file(f"/proc/{pid}/wchan").decode()
    return None if channel in ("", "0") else channel
