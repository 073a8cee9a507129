"""Finds the processes of a run: by descent, or by other evidence once its keeper is dead.

Also recognises a *tracker*: the resource tracker of Python's `multiprocessing`. It waits until its
users are gone, removes their shared memory and semaphores, and exits, so a stop spares it at first.
"""

import collections
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nodectl.host import protocol
from nodectl.linux import Identity, cgroups, procfs
from nodectl.linux.procfs import Process

MARKER = "NODECTL_RUN"


class ScanCutoff(NamedTuple):
    """A clock tick before which no process of any run can have started."""

    tick: int
    older: set[tuple[int, int]]
    """The PID and the inode in /proc of each older process, which need not be read again."""


class Table:
    """A snapshot of /proc, taken when it is first needed, and shared by all runs."""

    def __init__(
        self,
        cutoff: Callable[[], ScanCutoff] = lambda: ScanCutoff(0, set()),
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._cutoff = cutoff
        self._on_progress = on_progress

    @functools.cached_property
    def processes(self) -> dict[int, Process]:
        """The processes that started at or after the cutoff, by PID."""
        tick, older = self._cutoff()
        known = older.copy()
        older.clear()

        def read(pid: int, inode: int) -> Process | None:
            if (pid, inode) not in known:
                self._on_progress()
                if not (process := procfs.read(pid)) or process.started >= tick:
                    return process
            if inode > 1:  # /proc lists inode 1 if it could not allocate a real one.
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
        """The processes by the target of their stdout, and also by their value of `MARKER`."""
        found = collections.defaultdict(list)
        for process in self.processes.values():
            self._on_progress()
            if output := procfs.fd_target(process.pid, 1):
                found[output].append(process)
            is_readable = not procfs.waits_for_disk(process)  # See procfs.argv.
            if is_readable and (marker := procfs.environ(process.pid).get(MARKER)):
                found[marker].append(process)
        return found


class Descendants:
    """The processes of a run whose keeper is alive: the keeper's descendants."""

    def __init__(self, keeper: Identity, cgroup: str | None) -> None:
        self.keeper = keeper[0]
        self._identity = keeper
        self.cgroup = cgroup

    def members(self, table: Table) -> list[Process]:
        if procfs.LISTS_CHILDREN:
            found = procfs.descendants(self.keeper, with_hidden=True)
        else:  # The cgroup spares a scan of every process.
            found = _in_cgroup(self.cgroup) or procfs.below(self.keeper, table.children)
        # If the keeper is alive after the scan, its PID was not reused during the scan.
        return [p for p in found if p.alive] if procfs.find(self._identity) else []


class Leftovers:
    """What a killed keeper left, as far as it can be proved to be the run's.

    A process is the run's if it is in the run's cgroup, is the recorded leader, carries the
    run's marker, writes to the run's pipe, or was orphaned onto `reaper`. So is whatever
    descends from such a process or shares its session, since a leader starts its own. The session
    does not count for a run that is `in_job`, which shares it with the user's shell.
    """

    def __init__(
        self, cgroup: str | None, marker: str, pipe: str, known: protocol.Leftovers
    ) -> None:
        """`pipe` is the target of the run's output pipe, as a link in /proc/PID/fd shows it."""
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


TRACKER_GRACE = 2.0
"""The seconds that a tracker gets to clean up, after the other processes' SIGKILL."""
_SCRIPT = re.compile(r"from [\w.]+\.resource_tracker import main;")
"""What `multiprocessing` and loky give to `python -c`."""


def is_tracker_process(process: procfs.Process) -> bool:
    """Return whether the process is a resource tracker. A hung disk cannot block this."""
    # Filter by name first: `safe_argv` reads every thread, and Ray's workers have many.
    may_be = process.threads == 1 or process.name.startswith(("python", "pypy"))
    return may_be and is_tracker(procfs.safe_argv(process))


def is_tracker(argv: Sequence[str]) -> bool:
    return len(argv) > 2 and argv[-2] == "-c" and bool(_SCRIPT.match(argv[-1]))
