"""The process table: who belongs to which run, what they use, and where they are stuck."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from nodectl.core import answers, stacks, text
from nodectl.core.reports import ProcessEvidence, ThreadEvidence
from nodectl.core.run import Member
from nodectl.engine import blocking
from nodectl.engine.keepers import KeeperHandle
from nodectl.host.trees import Leftovers, Table
from nodectl.linux import Identity, procfs, syscalls
from nodectl.linux.procfs import TICKS_PER_SECOND, Process

Children = dict[int, list[Process]]

SCAN_TIMEOUT = 10.0
_MOST_THREADS = 64


async def scan() -> Children:
    """Return every process of the machine, by its parent."""
    return await blocking.call("/proc", lambda: procfs.by_parent(procfs.scan()), SCAN_TIMEOUT)


def members(keeper: KeeperHandle, children: Children | None = None) -> list[Process]:
    """Return a run's live processes, parents first. Pass `children` to share one scan."""
    if not ((began := keeper.began) and procfs.find(began["keeper"])):
        return []
    if remains := began["remains"]:
        return Leftovers(began["cgroup"], began["marker"], keeper.fifo, remains).members(Table())
    pid = began["keeper"][0]
    found = procfs.descendants(pid) if children is None else procfs.below(pid, children)
    return [process for process in found if process.alive]


def member(process: Process) -> Member:
    argv = procfs.argv(process)
    readable = argv != [f"[{process.name}]"]
    return Member(process.pid, process.started, process.ppid, argv, process.pgid, readable)


def row(process: Process, service: str | None, role: str) -> answers.Process:
    return answers.Process(
        pid=process.pid,
        ppid=process.ppid,
        pgid=process.pgid,
        service=service,
        role=role,
        state=process.state,
        threads=process.threads,
        cpu_seconds=round(process.cpu_ticks / TICKS_PER_SECOND, 2),
        memory_bytes=procfs.memory_bytes(process.pid),
        command=text.command_line(procfs.argv(process)),
        seconds=round(
            max(
                time.clock_gettime(syscalls.CLOCK_BOOTTIME) - process.started / TICKS_PER_SECOND, 0
            ),
            2,
        ),
        cpu_percent=0.0,
        devices={},
        owner=None,
        abandoned=False,
    )


def evidence(process: Process) -> ProcessEvidence:
    threads = []
    for tid in sorted(procfs.thread_ids(process.pid))[:_MOST_THREADS]:
        if thread := procfs.read(tid):
            name = text.printable(thread.name)
            threads.append(ThreadEvidence(name, thread.state, _wait_channel(tid)))
    command = text.shorten(text.command_line(procfs.safe_argv(process)), 300)
    channel = _wait_channel(process.pid)
    return ProcessEvidence(process.pid, process.ppid, process.state, channel, command, threads)


def evidence_of_stop(process: Process, signum: int, was_sent: bool) -> ProcessEvidence:
    """Return a process's evidence, with why the stop signal has not ended it."""
    found, status = evidence(process), procfs.status(process.pid)
    masks = stacks.Masks(
        *(procfs.signals_in(status, name) for name in ("ShdPnd", "SigIgn", "SigCgt"))
    )
    return replace(found, signal=stacks.why_alive(found, masks, signum, was_sent))


def _wait_channel(pid: int) -> str | None:
    channel = procfs.wait_channel(pid)
    return None if channel in ("", "0") else channel


class Usage(NamedTuple):
    """What a run's whole tree uses. The CPU time includes that of processes which have exited."""

    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    processes: int = 0


def usage_of_trees(keepers: Mapping[str, Identity]) -> dict[str, Usage]:
    """Return what the descendants of each keeper use, from one scan."""
    table = {process.pid: process for process in procfs.scan()}
    children, found = procfs.by_parent(table.values()), {}
    for name, (pid, started) in keepers.items():
        if (keeper := table.get(pid)) and keeper.started == started:
            tree = procfs.below(pid, children)
            ticks = keeper.reaped_cpu_ticks + sum(p.cpu_ticks + p.reaped_cpu_ticks for p in tree)
            sizes = [procfs.memory_bytes(process.pid) for process in tree if process.alive]
            found[name] = Usage(ticks / TICKS_PER_SECOND, sum(sizes), len(sizes))
    return found
