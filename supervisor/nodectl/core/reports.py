"""The stored reports of how runs ended, and the results of operations that are made of them."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.answers import Result
from nodectl.core.exits import Exit, Kind
from nodectl.core.records import Owner

UNCONFIRMED = "no process was found, but the keeper is stuck and has not confirmed the end"


class ExitReport(Struct, frozen=True):
    code: int | None
    signal: str | None
    cause: str
    kind: Kind

    @classmethod
    def of(cls, ended: Exit) -> "ExitReport":
        name = text.signal_name(ended.signal) if ended.signal else None
        return cls(ended.code, name, ended.cause, ended.kind)


class NamedProcess(Struct, frozen=True):
    pid: int
    command: str


class Orphan(Struct, frozen=True):
    pid: int
    command: str
    service: str
    owner: Owner | None
    outcome: str = "found"
    """Or what a sweep did: "terminated", "killed", "survived" or "spared"."""

    @property
    def named(self) -> NamedProcess:
        return NamedProcess(self.pid, self.command)


class ThreadEvidence(Struct, frozen=True):
    name: str
    state: str
    wchan: str | None


class PythonStack(Struct, frozen=True):
    threads: list[str]
    """The names of the threads that have this stack."""
    frames: list[str]
    """The innermost first, each as "function (file:line)"."""
    holds_gil: bool


class ProcessEvidence(Struct, frozen=True, omit_defaults=True):
    """Where a process and its threads were waiting."""

    pid: int
    ppid: int
    state: str
    wchan: str | None
    command: str
    threads: list[ThreadEvidence]
    signal: str | None = None
    """Why the stop signal had not ended it."""
    stacks: list[PythonStack] = []
    missing: str | None = None
    """Why a Python process has no `stacks`."""


class Report(Struct, frozen=True, omit_defaults=True):
    """How one run ended. `docs/reference/api.md` explains each field."""

    service: str
    run: int
    exit: ExitReport
    steps: dict[str, float]
    drain_fault: str | None
    terminated: int
    killed_count: int
    killed: list[NamedProcess]
    survivors: list[ProcessEvidence]
    survived: bool
    unproved: str | None
    never_ready: str | None
    output: list[str]
    hook_fault: str | None = None
    left_in_shm: list[str] | None = None
    at: float = 0.0
    """When the report was made. Users see it only in the `failures` of a result."""


def since(
    latest: Mapping[str, Report], began: float, names: Collection[str] | None = None
) -> list[Report]:
    """Return the reports that were made since `began`, and those of survivors, oldest first."""
    chosen = latest.keys() if names is None else set(names)
    found = [r for name, r in latest.items() if name in chosen and (r.at >= began or r.survived)]
    return [replace(report, at=0.0) for report in sorted(found, key=lambda report: report.at)]


def is_clean(found: Sequence[Report]) -> bool:
    """Return whether these runs are proved to have left no process."""
    return not any(report.survived or report.unproved for report in found)


def stop_result(found: list[Report], seconds: float) -> Result:
    if count := sum(len(report.survivors) for report in found):
        code, message = 4, f"not stopped: {text.counted(count, 'process')} outlasted SIGKILL"
    elif names := [report.service for report in found if report.survived]:
        code, message = 4, f"not proved to have stopped: {text.listing(names)} ({UNCONFIRMED})"
    elif not is_clean(found):
        code, message = 4, "stopped all that could be proved to be ours; others may be left"
    else:
        code, message = 0, "stopped: no process is left"
    return Result(
        code=code, message=message, services=to_builtins(found), seconds=round(seconds, 3)
    )


def with_stuck_helpers(result: Result, left: Sequence[ProcessEvidence]) -> Result:
    """Add to the result of a node's stop the processes of its helpers that outlasted SIGKILL."""
    if not left:
        return result
    named = [f"pid {p.pid} ({text.shorten(p.command, 100)}; state {p.state})" for p in left]
    first = result["message"] if result["code"] else "not stopped: every service is gone"
    message = f"{first}, but nodectl's own {text.listing(named, 3)} outlasted SIGKILL"
    return result | {"code": 4, "message": message}


def signal_result(signal: str, names: Sequence[str], sent: dict[str, list[int]]) -> Result:
    """Return the result of sending `signal` to `names`, of which those in `sent` got it."""
    reached = [
        f"{name} ({f'{len(pids)} processes' if pids[1:] else f'pid {pids[0]}'})"
        for name, pids in sent.items()
    ]
    lines = [f"sent {signal} to {text.listing(reached)}"] if sent else []
    if missed := [name for name in names if name not in sent]:
        why = "no process is there to take it (see `nodectl status`)"
        lines.append(f"{signal} was not sent to {text.listing(missed)}: {why}")
    return Result(code=1 if missed else 0, message="\n".join(lines), signalled=sent)
