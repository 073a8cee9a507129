"""Which processes belong to a run: by descent, or by evidence once its keeper is dead."""

import contextlib
import os

from nodectl.host import cgroups, procfs, protocol
from nodectl.host.procfs import Process

MARKER = "NODECTL_RUN"


class Descendants:
    """The descendants of this process, which is a subreaper."""

    def __init__(self, cgroup: str | None) -> None:
        self.cgroup = cgroup

    def members(self) -> list[Process]:
        found: list[Process] = []
        if self.cgroup and not procfs.LISTS_CHILDREN:  # Spares a scan of every process.
            found = _in_cgroup(self.cgroup)
        return found or [process for process in procfs.descendants(os.getpid()) if process.alive]

    def is_empty(self) -> bool:
        """Return whether we have no child. Every orphan becomes one, so that is proof."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return True
        return False


class Remains(Descendants):
    """What a killed keeper left, as far as it can be proved to be the run's.

    A process is the run's if it is in the run's cgroup, is the recorded leader, carries the
    run's marker, writes to the run's FIFO, or was orphaned onto `reaper`. So is whatever
    descends from such a process or shares its session, since a leader starts its own. A run that
    is part of a terminal's job does not: its session is the user's shell's, and proves nothing.
    """

    def __init__(self, cgroup: str | None, marker: str, fifo: str, known: protocol.Remains) -> None:
        super().__init__(cgroup)
        self._known = {tuple(known["leader"])} if known["leader"] else set()
        self._marker = f"{MARKER}={marker}".encode()
        self._fifo = os.path.realpath(fifo)
        self._reaper = known["reaper"]
        self._in_job = known.get("in_job", False)

    def members(self) -> list[Process]:
        ours = os.getsid(0)  # The launcher's own children are in this session too.
        table = [process for process in procfs.scan() if self._in_job or process.session != ours]
        in_cgroup = {process.identity for process in _in_cgroup(self.cgroup)}
        # If the reaper is alive after the scan, nobody had reused its PID during the scan.
        reaper = self._reaper[0] if self._reaper and procfs.find(self._reaper) else None
        proved = [
            p
            for p in table
            if p.identity in in_cgroup
            or (p.ppid == reaper and p.session != ours)
            or self._is_proved(p)
        ]
        sessions = set() if self._in_job else {process.session for process in proved}
        found = {p.pid: p for p in [*proved, *(p for p in table if p.session in sessions)]}
        children = procfs.by_parent(table)
        for pid in list(found):
            found.update((process.pid, process) for process in procfs.below(pid, children))
        self._known.update(process.identity for process in found.values())
        return [process for process in found.values() if process.alive]

    def is_empty(self) -> bool:
        return not self.members()

    def _is_proved(self, process: Process) -> bool:
        if process.identity in self._known:
            return True
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/fd/1") == self._fifo:
                return True
        if process.state == "D":  # See procfs.argv.
            return False
        return self._marker in procfs.read_file(f"/proc/{process.pid}/environ").split(b"\0")


def _in_cgroup(cgroup: str | None) -> list[Process]:
    processes = map(procfs.read, cgroups.pids(cgroup) if cgroup else ())
    return [process for process in processes if process and process.alive]
