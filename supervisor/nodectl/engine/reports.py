"""Puts what happened to services into words, for the history and for the report of a stop."""

import time
from typing import TYPE_CHECKING, Any

from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Exit, Kind
from nodectl.core.service import Phase, Service

if TYPE_CHECKING:
    from nodectl.engine.engine import Engine
    from nodectl.engine.runner import Runner

_MOST_KILLED = 50
_UNPROVED = (
    "its keeper was killed, and without a cgroup a process that had dropped its environment,"
    " output and session cannot be traced to it"
)


def exit_fields(ended: Exit) -> dict[str, Any]:
    return {
        "code": ended.code,
        "signal": text.signal_name(ended.signal) if ended.signal else None,
        "cause": ended.cause,
        "kind": ended.kind.value,
    }


def note_change(engine: "Engine", old: Service, new: Service) -> None:
    name = new.spec.name
    if old.phase is Phase.STARTING and new.order and not old.order and name in engine.runners:
        engine.runners[name].never_ready = old.why_not
    if new.ready and not old.ready:
        engine.record("ready", name, "ready")
    elif old.ready and not new.ready and new.why_not:
        engine.record("unready", name, f"not ready: {new.why_not}")
    elif new.preparing and new.why_not and not old.why_not:
        engine.record("waiting", name, new.why_not)
    elif new.phase is not old.phase:
        if new.phase is Phase.DRAINING:
            engine.record("drain", name, "draining")
        elif new.phase is Phase.BACKOFF and new.timer:
            engine.record("backoff", name, f"restart in {text.duration(new.timer - new.since)}")
        elif new.phase is Phase.FAILED:
            engine.record("failed", name, new.why_not or "will not be restarted")


def note_end(runner: "Runner", effect: e.Report) -> None:
    """Record how a run ended, and keep that for whoever waits for it."""
    engine, name, ended = runner.engine, effect.run.service, effect.exit
    killed = list(runner.killed.items())[:_MOST_KILLED]
    asked = ended.kind is Kind.ASKED
    report: dict[str, Any] = {
        "exit": exit_fields(ended),
        "steps": {step: round(seconds, 3) for step, seconds in effect.steps.items()},
        "drain_fault": runner.drain_fault,
        "terminated": runner.terminated,
        "killed_count": runner.killed_count,
        "killed": [{"pid": pid, "command": command} for pid, command in killed],
        "survivors": runner.survivors() if effect.survived else [],
        "survived": effect.survived,
        "unproved": None if runner.kept.proved else _UNPROVED,
        "never_ready": runner.never_ready or None,
        "output": runner.quote or ([] if asked and not runner.never_ready else runner.output()),
    }
    engine.state.reports[name] = {
        "service": name,
        "run": effect.run.number,
        "at": time.monotonic(),
        **report,
    }
    if effect.survived:
        pids = text.listing([str(process["pid"]) for process in report["survivors"]])
        runner.record("survivor", f"outlasted SIGKILL: {pids}", **report)
        return
    runner.record("exit", ended.cause, **report)
    if report["unproved"]:
        runner.record("warning", f"cannot prove that nothing is left: {_UNPROVED}")
    tally = engine.tally(name)
    tally.exits[ended.kind.value] = tally.exits.get(ended.kind.value, 0) + 1
    tally.forced_kills += runner.killed_count
    tally.dropped += runner.dropped
    if asked:
        tally.stops += 1
        tally.stop_seconds += sum(effect.steps.values())


def since(engine: "Engine", began: float, names: list[str] | None = None) -> list[dict[str, Any]]:
    """The reports of the runs that have ended since a time, in order."""
    chosen = None if names is None else set(names)
    found = [
        report
        for name, report in engine.state.reports.items()
        if (chosen is None or name in chosen) and (report["at"] >= began or report["survived"])
    ]
    found.sort(key=lambda report: report["at"])
    return [{key: value for key, value in report.items() if key != "at"} for report in found]


def is_clean(found: list[dict[str, Any]]) -> bool:
    return not any(report["survived"] or report["unproved"] for report in found)
