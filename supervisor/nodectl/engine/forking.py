"""Follows the master of a forking service: its main process once the first one has exited.

The rules:

1. The master is the process that the `pid_file` names, if that is one of the run's own.
2. Without a `pid_file`, it is the run's only root: a process whose parent is not in the run.
   While there are several roots there is no master, and the run lives as long as any process does.
3. A master that fails ends the run, unless the `pid_file` already names another.
4. A master that exits with 0 may have handed over, so the next one is looked for.
"""

import asyncio
import os
import stat
import time
from collections.abc import Sequence
from typing import NoReturn

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import exits, probes, text
from nodectl.core.exits import Exit, Kind
from nodectl.core.run import Master, MasterExit, Member, Run
from nodectl.core.service import Phase
from nodectl.core.spec import ServiceSpec, Timing
from nodectl.engine import blocking
from nodectl.engine.context import Context
from nodectl.host.protocol import Exited, Reaped
from nodectl.linux import procfs

PID_FILE_TIMEOUT = 10.0
"""How long a run may go on without a `pid_file` that names its master."""
_MASTER, _ROOT = "master", "root"


def labels(master: Master) -> dict[int, str]:
    """Return the processes to watch, with their labels: the master, or else two of the roots.

    Two are enough, since no root can be the only one until one of them has exited.
    """
    if master.rival is None:
        return {master.pid: _MASTER}
    return {master.pid: _ROOT, master.rival: _ROOT}


def after_exit(run: Run, exited: Exited) -> Run:
    """Return the record, updated for the exit of the first process or of a watched one."""
    if run.master and not run.master_exit and exited["pid"] not in labels(run.master):
        return run  # Another master has taken its place already.
    ended = None if exited["label"] == "leader" else exits.of_entry(exited)
    return replace(run, master_exit=MasterExit(exited["at"], ended, exited["label"] == _MASTER))


def after_vanishing(run: Run, now: float) -> Run:
    """Return the record, updated for a master that is gone although its keeper saw no exit."""
    ended = Exit(Kind.CRASHED, "is gone, and only its parent knows how it ended")
    return replace(run, master_exit=MasterExit(now, ended, of_master=True))


def named(members: Sequence[Member], pid: int | None) -> Master | None:
    return next((Master(*process.identity) for process in members if process.pid == pid), None)


def guess(run: Run, members: Sequence[Member]) -> Master | None:
    """Return the oldest root. After the master has failed, return None: the roots are workers."""
    pids = {process.pid for process in members}
    roots = sorted((p.started, p.pid) for p in members if p.ppid not in pids)
    if not roots or _failure(run.master_exit):
        return None
    started, pid = roots[0]
    return Master(pid, started, rival=roots[1][1] if roots[1:] else None)


def without_master(spec: ServiceSpec, master_exit: MasterExit, why: str, now: float) -> Exit | None:
    """Return the exit of a run that has processes but no master, or None to keep looking."""
    if failure := _failure(master_exit):
        return failure
    if not spec.pid_file or now < master_exit.at + PID_FILE_TIMEOUT:
        return None
    if master_exit.exit:
        return _of("its master", master_exit.exit)
    return None if spec.start_timeout else Exit(Kind.CRASHED, f"has no master: {why}")


def without_processes(master_exit: MasterExit | None, last: Reaped | None) -> Exit:
    """Return how a run has ended. `last` is the last exit of a process that had no label."""
    if master_exit and master_exit.exit and (last is None or last["at"] <= master_exit.at):
        return _of("its last process", master_exit.exit)
    if last is None:
        return Exit(Kind.CRASHED, "left no process running")
    return _failure(master_exit) or _of("its last process", exits.of_entry(last))


def _failure(master_exit: MasterExit | None) -> Exit | None:
    if master_exit and master_exit.of_master and master_exit.exit and master_exit.exit.failed:
        return _of("its master", master_exit.exit)
    return None


def _of(who: str, ended: Exit) -> Exit:
    return replace(ended, cause=f"{who} {ended.cause}")


_TIMING = Timing(interval=1.0, timeout=2.0, failures=1)


class Follower:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._path = context.service.spec.pid_file
        self._last_named: int | None = None

    async def run(self) -> NoReturn:
        context, tries = self._context, 0
        self._track()
        while True:
            if self._has_master():
                began = time.monotonic()
                await context.until(
                    self._master_has_exited, _TIMING.interval if self._path else None
                )
                tries = 0 if time.monotonic() > began + _TIMING.interval / 2 else tries
            # The pauses grow, since a program may keep forking and exiting.
            await asyncio.sleep(probes.pause(_TIMING, tries))
            tries += 1
            await self._look()
            context.mark_skipped(probes.MASTER, None)

    def _master_has_exited(self) -> bool:
        return self._context.state.master_exit is not None

    def _has_master(self) -> bool:
        return self._context.state.master is not None and not self._master_has_exited()

    def _track(self) -> None:
        if (master := self._context.state.master) and not self._master_has_exited():
            self._context.track(labels(master))
            self._context.post(e.LeaderFound(self._context.run, master.pid))

    async def _look(self) -> None:
        context = self._context
        if self._has_master():
            await self._check_master()
        heard = context.state.heard
        pid, why = await self._read_pid_file(self._path) if self._path else (None, "")
        if self._has_master() and pid in (None, self._last_named):
            return
        members = await context.read(context.members)
        # After an exit the list may be out of date. If it is empty, the run is about to end.
        if context.state.heard != heard or not members:
            return
        self._last_named = pid
        found = named(members, pid) if self._path else guess(context.state, members)
        if found:
            context.save(replace(context.state, master=found, master_exit=None))
            self._track()
        elif master_exit := context.state.master_exit:
            why = text.printable(f"its pid_file {self._path} {why}")
            master_exit = replace(master_exit, at=max(master_exit.at, context.last_pause()))
            if ended := without_master(context.service.spec, master_exit, why, time.monotonic()):
                context.post(e.Ended(context.run, ended))
            elif self._path and context.service.phase is Phase.STARTING:
                context.post(e.BecameUnready(context.run, why))

    async def _check_master(self) -> None:
        """Notice the end of a master whose parent lives, and so hides its exit from the keeper."""
        context, master = self._context, self._context.state.master
        if not master or procfs.find(master.identity):
            return
        if not await context.until(self._master_has_exited, _TIMING.interval):
            context.save(after_vanishing(context.state, time.monotonic()))

    async def _read_pid_file(self, path: str) -> tuple[int | None, str]:
        """Return the PID, if there is one, and the error to report if it is not the master's."""
        try:
            pid = await blocking.call(path, lambda: _read_pid(path), _TIMING.timeout)
        except TimeoutError:  # An OSError too, but it says nothing about the file.
            raise
        except OSError as error:
            return None, f"cannot be read: {error.strerror}"
        if pid is None:
            return None, "does not begin with a PID"
        return pid, f"names pid {pid}, which is not one of its processes"


def _read_pid(path: str) -> int | None:
    """Return the file's first word as a PID, or None. More may follow, as in PostgreSQL's."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # To open a FIFO or a device could block.
        return None
    with open(path, "rb") as file:
        words = file.read(64).decode("utf-8-sig", errors="replace").split()
    return int(words[0]) if words and words[0].isdecimal() else None
