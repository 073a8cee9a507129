"""The record of one run: all that nodectl has learnt about it, beside its phase.

The record is stored with the node's state, so a new daemon knows what the old one knew. Nothing
about a run is kept anywhere else, unless its journal or a new probe gives it again.
"""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan
from nodectl.core.records import RayState, Traced
from nodectl.core.reports import UNCONFIRMED, ExitReport, NamedProcess, ProcessEvidence, Report
from nodectl.core.spec import StopScope
from nodectl.host.protocol import Entry, Exited, Signalled, Wave

DRAIN = "drain"
"""The purpose of the helper that runs a service's drain command."""
UNPROVED = (
    "its keeper was killed, and without a cgroup a process that had dropped its environment,"
    " output and session cannot be traced to it"
)
_MOST_KILLED = 50


class Failures(Struct, frozen=True):
    """How many times in a row a probe has failed."""

    count: int = 0
    at: float = 0.0
    """When the last failed probe ended, so that a new daemon does not count it again."""


class Master(Struct, frozen=True):
    """The process that leads a forking service. `engine/forking.py` has the rules."""

    pid: int
    started: int
    rival: int | None = None
    """The PID of a second root, if any. `pid` is then shown as the leader, but is no master."""

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started


class MasterExit(Struct, frozen=True):
    """An exit after which a forking service's master must be looked for."""

    at: float
    exit: Exit | None
    """None for the first process, whose exit is part of the launch."""
    of_master: bool


class Run(Struct, frozen=True, omit_defaults=True):
    keeper: tuple[int, ...] = ()
    """The identity of the keeper whose journal `heard` refers to."""
    heard: int = 0
    """How many entries of that journal have been acted on."""

    launched: bool = False
    first: tuple[int, ...] = ()
    """The identity of the first process."""
    detached: bool = False
    """The leader has exited and the run goes on, as that of a forking service does."""
    master: Master | None = None
    """The master that was last found. It is gone if there is a `master_exit`."""
    master_exit: MasterExit | None = field(default=None, name="vacancy")
    port_was_taken: bool = False
    """The port of the `ready` probe was in use before the launch, and may still be."""
    notified: bool = False
    """The run has sent READY=1."""
    failures: dict[str, Failures] = {}
    """The failures in a row, by the name of the probe."""
    skipped: dict[str, str] = field(name="hindered", default_factory=dict)
    """Why the last probe was skipped, by the name of the probe."""
    matched: dict[str, tuple[int, int]] = {}
    """The identity of the process that each `process` probe last found."""
    dropped: int = 0
    """Bytes of output that could not be written to the log."""

    holding: str = ""
    """What the drain is waiting for."""
    drained: bool = False
    """The drain finished, with or without an error, and was not cut off."""
    drain_fault: str | None = None
    terminated: int = 0
    killed_count: int = 0
    killed: tuple[NamedProcess, ...] = ()
    requested: tuple[tuple[int, int], ...] = ()
    """Each PID that the last `nodectl signal` reached, with that signal."""
    hook_fault: str | None = None
    """Why the `after_stop` hook failed or was skipped."""
    never_ready: str | None = None
    """The last readiness failure of a run that never became ready."""
    quote: tuple[str, ...] = ()
    """Lines that explain the run's end better than the end of its log does."""

    shared: dict[str, int] = {}
    """The inode of each file of /dev/shm that the run was seen to have open, by its name."""
    traced: tuple[Traced, ...] = ()
    """The processes that have a known owner in Ray, or are abandoned."""

    ray: RayState | None = None


class Member(NamedTuple):
    """A live process of a run."""

    pid: int
    started: int
    ppid: int
    argv: Sequence[str]
    pgid: int = 0
    readable: bool = True
    """False while it is in disk sleep or exiting. `argv` then holds only its name, in brackets."""

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started


class HelperResult(Struct, frozen=True):
    """How a helper ended. One that was stopped before its end is `Kind.UNRESPONSIVE`."""

    exit: Exit
    output: str
    at: float

    @property
    def fault(self) -> str | None:
        """The cause and the last line of output, unless it succeeded."""
        if self.exit.kind is Kind.FINISHED:
            return None
        return ": ".join([self.exit.cause, *text.last_lines(self.output, 1)])


def after_entry(run: Run, entry: Entry) -> Run:
    """Return the record, updated with the next entry of the run's journal."""
    run = replace(run, heard=run.heard + 1)
    match entry["type"]:
        case "launched":
            return replace(run, launched=True, first=tuple(entry["leader"]))
        case "notified":
            return replace(run, notified=True)
        case "signalled" if entry["signal"] == signal.SIGKILL:
            killed = (*run.killed, *targets(entry))[:_MOST_KILLED]
            return replace(run, killed=killed, killed_count=run.killed_count + entry["count"])
        case "signalled":
            return replace(run, terminated=run.terminated + entry["count"])
        case "ended":
            return replace(run, dropped=entry["dropped"])
    return run


def attributed(run: Run, exited: Exited) -> Exited:
    """Return the exit, marked `ours` if `nodectl signal` caused it. The warden cannot tell."""
    requested = (exited["pid"], exited["signal"]) in run.requested
    return {**exited, "ours": True} if requested else exited


def waves(run: Run, scope: StopScope, plan: StopPlan) -> list[Wave]:
    """Return the order in which the run's processes get the stop signal, with the deadlines."""
    if scope == "all":
        return [{"members": None, "until": plan.kill_at, "kill": False}]
    leader = run.master.identity if run.master and not run.master.rival else run.first
    first: Wave = {"members": [leader] if leader else [], "until": plan.kill_at, "kill": False}
    if scope == "leader-first" or not leader:
        return [{**first, "relay": True}]
    # The leader may be a shell that dies at once, and leaves the server to stop its own workers.
    return [first, {"members": None, "roots": True, "until": plan.kill_at, "kill": False}]


def targets(entry: Signalled) -> list[NamedProcess]:
    return [
        NamedProcess(pid, text.shorten(text.command_line(argv), 300))
        for pid, argv in entry["named"]
    ]


def drain_fault(run: Run, ended: Exit | None, command: HelperResult | None) -> str | None:
    """Return why the drain that has just ended failed or timed out, or None if it succeeded.

    `command` is the result of the drain command, if that has ended.
    """
    if command and command.exit.kind is not Kind.UNRESPONSIVE:
        return command.fault and f"the drain command {command.fault}"
    exited = ended is not None and (ended.code is not None or ended.signal is not None)
    if (run.drained and not command) or (exited and not (run.terminated or run.killed_count)):
        return run.drain_fault
    return "the drain was cut short" + (f", held by {run.holding}" if run.holding else "")


def needs_output(run: Run, ended: Exit) -> bool:
    """Return whether the run's report should have the end of its log."""
    return not run.quote and (ended.kind is not Kind.ASKED or run.never_ready is not None)


def report(
    run: Run, end: e.Report, survivors: list[ProcessEvidence], proved: bool, output: list[str]
) -> Report:
    unconfirmed = UNCONFIRMED if end.survived and not survivors else None
    return Report(
        service=end.run.service,
        run=end.run.number,
        exit=ExitReport.of(end.exit),
        steps={step: round(seconds, 3) for step, seconds in end.steps.items()},
        drain_fault=run.drain_fault,
        terminated=run.terminated,
        killed_count=run.killed_count,
        killed=list(run.killed),
        survivors=survivors,
        survived=end.survived,
        unproved=unconfirmed if proved else UNPROVED,
        never_ready=run.never_ready,
        output=list(run.quote) or output,
        hook_fault=run.hook_fault,
    )


class Tally(Struct, frozen=True, omit_defaults=True):
    """A service's counters, over the runs that have ended."""

    exits: dict[str, int] = {}
    stops: int = 0
    stop_seconds: float = 0.0
    forced_kills: int = 0
    dropped: int = 0

    def plus(self, run: Run, end: e.Report) -> "Tally":
        kind, asked = end.exit.kind.value, end.exit.kind is Kind.ASKED
        return Tally(
            exits={**self.exits, kind: self.exits.get(kind, 0) + 1},
            stops=self.stops + asked,
            stop_seconds=self.stop_seconds + (sum(end.steps.values()) if asked else 0.0),
            forced_kills=self.forced_kills + run.killed_count,
            dropped=self.dropped + run.dropped,
        )
