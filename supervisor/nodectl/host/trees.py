"""Which processes belong to a run: by descent, or by evidence once its keeper is dead."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from nodectl.host import cgroups, procfs, protocol
from nodectl.host.procfs import Process

MARKER = "NODECTL_RUN"
_MARKER = f"{MARKER}=".encode()


class Horizon(NamedTuple):
    """A clock tick before which no process of any run can have started."""

    tick: int
    older: set[tuple[int, int]]
    """The PID and the inode in /proc of each older process, which need not be read again."""


class Table:
    """One look at /proc, taken when it is first needed, and shared by all runs."""

    def __init__(
        self,
        horizon: Callable[[], Horizon] = lambda: Horizon(0, set()),
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._horizon = horizon
        self._on_progress = on_progress

    @functools.cached_property
    def processes(self) -> dict[int, Process]:
        """The processes since the horizon, by PID."""
        tick, older = self._horizon()
        known = older.copy()
        older.clear()

        def read(pid: int, inode: int) -> Process | None:
            if (pid, inode) not in known:
                self._on_progress()
                if not (process := procfs.read(pid)) or process.started >= tick:
                    return process
            if inode > 1:  # The kernel lists 1 if it could not make one.
                older.add((pid, inode))
            return None

        return {process.pid: process for process in procfs.scan(read)}

    @functools.cached_property
    def children(self) -> dict[int, list[Process]]:
        return procfs.by_parent(self.processes.values())

    @functools.cached_property
    def sessions(self) -> dict[int, list[Process]]:
        found = collections.defaultdict(list)
        for process in self.processes.values():
            found[process.session].append(process)
        return found

    @functools.cached_property
    def marked(self) -> dict[str, list[Process]]:
        """The processes by their standard output, and by their run's marker."""
        found = collections.defaultdict(list)
        for process in self.processes.values():
            self._on_progress()
            with contextlib.suppress(OSError):
                found[os.readlink(f"/proc/{process.pid}/fd/1")].append(process)
            if process.state != "D":  # See procfs.argv.
                environment = b"\0" + procfs.read_file(f"/proc/{process.pid}/environ")
                for rest in environment.split(b"\0" + _MARKER)[1:]:
                    found[os.fsdecode(rest.partition(b"\0")[0])].append(process)
        return found


class Descendants:
    """The descendants of a keeper."""

    def __init__(self, keeper: protocol.Identity, cgroup: str | None) -> None:
        self.keeper = keeper[0]
        self._identity = keeper
        self.cgroup = cgroup

    def members(self, table: Table) -> list[Process]:
        if procfs.LISTS_CHILDREN:
            found = procfs.descendants(self.keeper, with_hidden=True)
        else:  # The cgroup spares a scan of every process.
            found = _in_cgroup(self.cgroup) or procfs.below(self.keeper, table.children)
        # If the keeper is alive after the look, its PID was nobody else's during it.
        return [p for p in found if p.alive] if procfs.find(self._identity) else []


class Remains:
    """What a killed keeper left, as far as it can be proved to be the run's.

    A process is the run's if it is in the run's cgroup, is the recorded leader, carries the
    run's marker, writes to the run's pipe, or was orphaned onto `reaper`. So is whatever
    descends from such a process or shares its session, since a leader starts its own. A run that
    is part of a terminal's job does not: its session is the user's shell's, and proves nothing.
    """

    def __init__(self, cgroup: str | None, marker: str, pipe: str, known: protocol.Remains) -> None:
        """`pipe` is what a link in /proc/PID/fd to the run's pipe says."""
        self.cgroup = cgroup
        self._known = {tuple(known["leader"])} if known["leader"] else set()
        self._marks = (marker, pipe)
        self._reaper = known["reaper"]
        self._in_job = known.get("in_job", False)

    def members(self, table: Table) -> list[Process]:
        ours = os.getsid(0)  # The launcher's own children are in this session too.
        proved = [process for mark in self._marks for process in table.marked.get(mark, ())]
        proved += _in_cgroup(self.cgroup)
        for pid, started in self._known:
            if (process := table.processes.get(pid)) and process.started == started:
                proved.append(process)
        # If the reaper is alive after the scan, nobody had reused its PID during the scan.
        if self._reaper and procfs.find(self._reaper):
            proved += [p for p in table.children.get(self._reaper[0], ()) if p.session != ours]
        if not self._in_job:
            sessions = {process.session for process in proved} - {ours}
            proved = [process for process in proved if process.session != ours]
            proved += [p for session in sessions for p in table.sessions.get(session, ())]
        found: dict[int, Process] = {}
        for root in sorted(proved, key=lambda process: (process.started, process.pid)):
            if root.pid not in found:
                found.update((p.pid, p) for p in [root, *procfs.below(root.pid, table.children)])
        self._known = {process.identity for process in found.values()}
        return [process for process in found.values() if process.alive]


def _in_cgroup(cgroup: str | None) -> list[Process]:
    processes = map(procfs.read, cgroups.pids(cgroup) if cgroup else ())
    return [process for process in processes if process and process.alive]
