"""The process table: who belongs to which run, what they use, and where they are stuck."""

import contextlib
import os
import time

from msgspec import Struct

from nodectl.core import text
from nodectl.core.orphans import Owner
from nodectl.core.reports import ProcessEvidence, ThreadEvidence
from nodectl.core.run import Member
from nodectl.engine import usage
from nodectl.engine.keepers import KeeperHandle
from nodectl.host import linux, procfs
from nodectl.host.procfs import Process
from nodectl.host.trees import Remains, Table

Children = dict[int, list[Process]]

_MOST_THREADS = 64
_TICKS = os.sysconf("SC_CLK_TCK")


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
    devices: dict[str, int | None] = {}
    """The accelerators that it has open, with the bytes that it uses on each, if known."""
    cpu_percent: float = 0.0
    seconds: float = 0.0
    """Its age."""
    owner: Owner | None = None
    abandoned: bool = False


def members(keeper: KeeperHandle, children: Children | None = None) -> list[Process]:
    """Return a run's live processes, parents first. Pass `children` to share one scan."""
    if not ((began := keeper.began) and procfs.find(began["keeper"])):
        return []
    if remains := began["remains"]:
        return Remains(began["cgroup"], began["marker"], keeper.fifo, remains).members(Table())
    pid = began["keeper"][0]
    found = procfs.descendants(pid) if children is None else procfs.below(pid, children)
    return [process for process in found if process.alive]


def member(process: Process) -> Member:
    argv = procfs.argv(process)
    readable = argv != [f"[{process.name}]"]
    return Member(process.pid, process.started, process.ppid, argv, process.pgid, readable)


def row(process: Process, service: str | None, role: str) -> Row:
    return Row(
        pid=process.pid,
        ppid=process.ppid,
        pgid=process.pgid,
        service=service,
        role=role,
        state=process.state,
        threads=process.threads,
        cpu_seconds=round(usage.cpu_seconds(process.pid), 2),
        memory_bytes=usage.memory_bytes(process.pid),
        command=text.command_line(procfs.argv(process)),
        seconds=round(
            max(time.clock_gettime(linux.CLOCK_BOOTTIME) - process.started / _TICKS, 0), 2
        ),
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
