"""What each supervisor leaves of each workload that is hard to stop."""

import fcntl
import functools
import runpy
import shlex
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from pathlib import Path

from machine import has_cgroups
from measure import Sample
from sandbox import TrialError, sandbox, wait_for
from supervisors import NodectlCgroup, NodectlKeeper, Supervisor, Work, peers

WORKLOADS = Path(__file__).resolve().parent.parent / "tests/tools/workloads.py"
SECOND_LOOK = 0.5


class Outcome(IntEnum):
    GONE = 0
    LATE = 1
    """Something lived when the stop returned, and nothing at the second look."""
    LEFT = 2
    FAILED = 3
    """The stop command gave an error, or no answer."""


def leaks(rounds: int) -> Iterator[Sample]:
    """Once, whatever the rounds, and side by side: nothing is timed."""
    kinds = [NodectlKeeper, *([NodectlCgroup] if has_cgroups() else []), *peers()]
    for workload in runpy.run_path(str(WORKLOADS))["WORKLOADS"]:
        with sandbox() as box, ThreadPoolExecutor(len(kinds)) as pool:
            outcomes = pool.map(functools.partial(_trial, box.folder, workload), kinds)
            for kind, outcome in zip(kinds, outcomes, strict=True):
                yield Sample(workload, kind.name, outcome)


def _trial(folder: Path, workload: str, kind: type[Supervisor]) -> Outcome:
    reports = folder / f"reports-{kind.name}"
    reports.mkdir()
    command = shlex.join([sys.executable, str(WORKLOADS), workload])
    supervisor = kind(folder, Work(f"WORKLOAD_DIR={reports} exec {command}", unruly=True))
    supervisor.launch()
    supervisor.launched()
    wait_for((reports / "events").exists, f"{workload} to be ready", every=0.02)
    if not _is_alive(reports):
        raise TrialError(f"{workload} ended before {kind.name} was asked to stop it")
    try:
        supervisor.stop_services()
    except TrialError:
        return Outcome.FAILED  # The sandbox sweeps it.
    outcome = Outcome.GONE
    if _is_alive(reports):
        time.sleep(SECOND_LOOK)
        outcome = Outcome.LEFT if _is_alive(reports) else Outcome.LATE
    supervisor.shut_down()
    return outcome


def _is_alive(reports: Path) -> bool:
    """By a lock that all its processes share, which no change of PID can hide."""
    with open(reports / "alive") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
