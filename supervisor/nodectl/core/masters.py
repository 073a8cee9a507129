"""Which process leads a forking service once its first has exited, and how such a run ends.

The rules:

1. The master is the process that the `pid_file` names, if that is one of the run's own.
2. Without a `pid_file`, it is the run's only root: a process whose parent is not in the run.
   While there are several roots there is no master, and the run lives as long as any process does.
3. A master that fails ends the run, unless the `pid_file` already names another.
4. A master that exits with 0 may have handed over, so the next one is looked for.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from nodectl.core import exits
from nodectl.core.exits import Exit, Kind
from nodectl.core.run import Master, Member, Run, Vacancy
from nodectl.core.spec import ServiceSpec
from nodectl.host.protocol import Exited, Reaped

PID_FILE_PATIENCE = 10.0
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
    """Take in the exit of the first process, or of one that has a label."""
    if run.master and not run.vacancy and exited["pid"] not in labels(run.master):
        return run  # Another master has taken its place already.
    ended = None if exited["label"] == "leader" else exits.of_entry(exited)
    return replace(run, vacancy=Vacancy(exited["at"], ended, exited["label"] == _MASTER))


def after_vanishing(run: Run, now: float) -> Run:
    """Take in that the master is gone, although its keeper has seen no exit."""
    ended = Exit(Kind.CRASHED, "is gone, and only its parent knows how it ended")
    return replace(run, vacancy=Vacancy(now, ended, of_master=True))


def named(members: Sequence[Member], pid: int | None) -> Master | None:
    return next((Master(*process.identity) for process in members if process.pid == pid), None)


def guess(run: Run, members: Sequence[Member]) -> Master | None:
    """Return the oldest root. After the master has failed, return None: the roots are workers."""
    pids = {process.pid for process in members}
    roots = sorted((p.started, p.pid) for p in members if p.ppid not in pids)
    if not roots or _failure(run.vacancy):
        return None
    started, pid = roots[0]
    return Master(pid, started, rival=roots[1][1] if roots[1:] else None)


def without_master(spec: ServiceSpec, vacancy: Vacancy, why: str, now: float) -> Exit | None:
    """Return how a run ends that has processes and no master, or None to look again."""
    if failure := _failure(vacancy):
        return failure
    if not spec.pid_file or now < vacancy.at + PID_FILE_PATIENCE:
        return None
    if vacancy.exit:
        return _of("its master", vacancy.exit)
    return None if spec.start_timeout else Exit(Kind.CRASHED, f"has no master: {why}")


def without_processes(vacancy: Vacancy | None, last: Reaped | None) -> Exit:
    """Return how a run has ended. `last` is the last exit of a process that had no label."""
    if vacancy and vacancy.exit and (last is None or last["at"] <= vacancy.at):
        return _of("its last process", vacancy.exit)
    if last is None:
        return Exit(Kind.CRASHED, "left no process running")
    return _failure(vacancy) or _of("its last process", exits.of_entry(last))


def _failure(vacancy: Vacancy | None) -> Exit | None:
    if vacancy and vacancy.of_master and vacancy.exit and vacancy.exit.failed:
        return _of("its master", vacancy.exit)
    return None


def _of(who: str, ended: Exit) -> Exit:
    return replace(ended, cause=f"{who} {ended.cause}")
