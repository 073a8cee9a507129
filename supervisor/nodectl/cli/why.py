"""`why`: each service's last exit from the history, and its present trouble if the node runs."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import TypedDict, cast

import click
import msgspec

from nodectl.cli import accelerators, logs, options, render
from nodectl.cli.options import json_option, node_options, services_argument
from nodectl.control import target
from nodectl.control.connection import Connection
from nodectl.control.errors import NodectlError, Notify
from nodectl.core import text
from nodectl.core.answers import Ending, Exit, Service, StuckProcess
from nodectl.core.exits import Kind
from nodectl.core.records import Death
from nodectl.host.folder import Folder
from nodectl.store import history, state
from nodectl.store.history import Event
from nodectl.store.logs import Log

_STATUS_TIMEOUT = 2.0
_TROUBLE = ("waiting", "unready", "failed", "warning")


class PastEnding(Ending):
    """The ending of a run, as `why --json` shows it."""

    time: float
    evidence: list[StuckProcess] | None
    """A snapshot of its processes, taken before a stop or a failed probe killed them."""


class ComponentEnding(TypedDict):
    """The end of one of Ray's components in a run that went on."""

    component: str
    time: float
    exit: Exit
    output: list[str]
    evidence: list[StuckProcess]


@dataclasses.dataclass
class Explanation:
    """What there is to say about one service."""

    service: str
    last: PastEnding | None = None
    before: PastEnding | None = None
    """The latest failure, if the `last` ending was a requested stop."""
    trouble: str | None = None
    """The message of its latest event, if that event's kind is in `_TROUBLE`."""
    now: Service | None = None
    """Its status, if the node runs and the service is not stopped, done or failed."""
    recent_output: list[str] = dataclasses.field(default_factory=list)
    """The last lines of a run that is not ready."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    """The running node's warnings about this service, which make the node degraded."""

    components: list[ComponentEnding] = dataclasses.field(default_factory=list)
    """The latest end of each component that did not end its run, oldest first."""
    death: Death | None = None
    """The latest unexpected end of a worker."""
    deaths: int = 0
    """The number of unexpected ends of workers since the node last started."""
    ended_jobs: str | None = None
    """The history's message about the jobs that the `last` ending, or a later heal, ended."""

    @property
    def failed_at(self) -> float:
        """The time of the latest failure of a run, a worker or a component, or 0."""
        times = [end["time"] for end in (self.last, self.before) if end and _failed(end)]
        times += [self.death.died_at] if self.death else []
        return max([*times, *(end["time"] for end in self.components)], default=0)


def explain(folder: Folder, services: Sequence[str], notify: Notify) -> list[Explanation]:
    """Explain these services, or if none is named, every service that the node has had."""
    with contextlib.closing(history.Reader(folder.events)) as reader:
        events = logs.read_events(folder, reader, notify)
    chosen = target.choose_services(services, logs.known_services(folder, events))
    about: dict[str, list[Event]] = {name: [] for name in chosen}
    for event in events:
        about.get(event.service or "", []).append(event)
    found = {name: _from_history(name, its_events) for name, its_events in about.items()}
    if "ray" in found:
        _add_work(found["ray"], events, state.read(folder))
    with contextlib.suppress(NodectlError):
        status = Connection(folder).status(_STATUS_TIMEOUT)
        for name, _, warning in (line.partition(": ") for line in status["warnings"]):
            if name in found:
                found[name].warnings.append(warning)
        for service in status["services"]:
            one = found.get(service["name"])
            if one and service["state"] not in ("stopped", "done", "failed"):
                one.now = service
                if service["pid"] and not service["ready"]:
                    one.recent_output = text.last_lines(Log(folder.logs, one.service).tail(), 10)
    return list(found.values())


def _from_history(name: str, events: list[Event]) -> Explanation:
    trouble = events[-1].message if events and events[-1].kind in _TROUBLE else None
    endings: list[PastEnding] = []
    evidence: list[StuckProcess] | None = None
    parts: dict[str, ComponentEnding] = {}
    latest_ends: dict[str, ComponentEnding] = {}  # A requested end is shown only with evidence.
    for event in events:
        if isinstance(event.details, history.Evidence) and (part := event.details.component):
            if part in latest_ends:
                parts[part] = latest_ends[part]
                parts[part]["evidence"] += cast(list[StuckProcess], event.to_json()["processes"])
        elif event.kind == "evidence":
            # A stop's evidence follows that of the failed probe which began the stop.
            latest = cast(list[StuckProcess], event.to_json()["processes"])
            evidence = [*{one["pid"]: one for one in [*(evidence or ()), *latest]}.values()]
        elif isinstance(event.details, history.PartEnd):
            latest_ends[part := event.details.component] = cast(ComponentEnding, _fields(event))
            if event.details.exit.kind is not Kind.ASKED:
                parts[part] = latest_ends[part]
        elif event.report:
            endings.append(cast(PastEnding, _fields(event) | {"evidence": evidence}))
        if event.kind in ("start", "exit"):
            evidence = None
    # Keep only the components that ended in the current run or the last one.
    since = endings[-2]["time"] if len(endings) > 1 else 0
    components = sorted((e for e in parts.values() if e["time"] > since), key=lambda e: e["time"])
    if not endings:
        return Explanation(name, trouble=trouble, components=components)
    *earlier, last = endings
    # A requested stop must not hide the failure before it, which may be why it was requested.
    failures = list(filter(_failed, earlier)) if last["exit"]["kind"] == Kind.ASKED else []
    return Explanation(
        name, last, failures[-1] if failures else None, trouble, components=components
    )


def _add_work(ray: Explanation, events: list[Event], stored: state.State | None) -> None:
    """Add worker deaths and ended jobs. A rate-limited death is only in `stored`, not an event."""
    jobs = None
    for event in events:
        if isinstance(event.details, Death):
            ray.death, ray.deaths = event.details, ray.deaths + 1 + event.details.skipped
        elif event.starts_node:
            ray.deaths = 0
        elif event.kind == "job":
            jobs = event.message
        elif event.kind == "exit" and event.service == "ray":
            ray.ended_jobs, jobs = jobs, None
    ray.ended_jobs = jobs or ray.ended_jobs
    if stored and (untold := stored.deaths.untold):
        ray.death, ray.deaths = untold, sum(stored.deaths.counts.values())


def _fields(event: Event) -> dict[str, object]:
    hidden = ("format", "kind", "message", "service")
    return {key: value for key, value in event.to_json().items() if key not in hidden}


def _failed(ending: Ending) -> bool:
    return Kind(ending["exit"]["kind"]).failed


@click.command()
@services_argument
@json_option
@node_options
def why(services: tuple[str, ...], as_json: bool) -> None:
    """Explain why each service last exited, or is not ready.

    \b
    Example:
      nodectl why api
    """
    folder = logs.existing_folder(options.target().folder)
    answers = explain(folder, services, render.complain)
    foreign_holders = accelerators.foreign_holders(folder)
    if as_json:
        common = {"foreign_holders": foreign_holders} if foreign_holders else {}
        render.say_json([_as_json(answer) | common for answer in answers])
        return
    told = [
        answer
        for answer in answers
        if services or answer.failed_at or answer.last or answer.warnings or _trouble(answer)
    ]
    told.sort(key=lambda answer: (bool(_trouble(answer)), answer.failed_at), reverse=True)
    render.say("\n\n".join("\n".join(_in_words(a)) for a in told) or "no service has exited")
    if foreign_holders:
        render.say("", *accelerators.in_words(foreign_holders))


def _trouble(answer: Explanation) -> str | None:
    """What is wrong with the service now, or by its latest event if it is not up."""
    if not (now := answer.now):
        return answer.trouble
    return None if now["ready"] else ": ".join(filter(None, [now["state"], render.detail(now)]))


def _as_json(answer: Explanation) -> dict[str, object]:
    shown: dict[str, object] = {
        "service": answer.service,
        "exit": None,
        "trouble": _trouble(answer),
    }
    if answer.last:
        shown |= {**answer.last, "before": answer.before}
    if answer.components:
        shown["components"] = answer.components
    if answer.death:
        shown |= {"worker": msgspec.to_builtins(answer.death), "worker_deaths": answer.deaths}
    if answer.warnings:
        shown["warnings"] = answer.warnings
    if answer.ended_jobs:
        shown["ended_jobs"] = answer.ended_jobs
    if answer.now:
        shown["state"] = answer.now["state"]
        if not answer.now["ready"]:
            shown["recent_output"] = answer.recent_output
    return shown


def _in_words(answer: Explanation) -> list[str]:
    name, last = answer.service, answer.last
    lines = _ending_in_words(f"{name}: ", last) if last else []
    if answer.before:
        lines += _ending_in_words("before that: ", answer.before)
    for end in answer.components:
        lines += [f"{name}.{end['component']}: {end['exit']['cause']}", _when(end["time"])]
        lines += [*_evidence(end["evidence"]), *render.quoted(end["output"])]
    lines = lines or [f"{name}: has not exited"]
    if answer.ended_jobs:
        lines.append(f"  {answer.ended_jobs}")
    if answer.now:
        lines.append(f"  now: {_trouble(answer) or 'running, and ready'}")
    elif answer.trouble:
        lines.append(f"  since then: {answer.trouble}")
    lines += [f"  degraded: {warning}" for warning in answer.warnings]
    lines += render.quoted(answer.recent_output)
    if death := answer.death:
        others = f"; the latest of {answer.deaths}" if answer.deaths > 1 else ""
        lines.append(f"{name}: {msgspec.structs.replace(death, skipped=0).message}")
        lines += [_when(death.died_at) + others, *render.quoted(death.output)]
    return [text.printable(line) for line in lines]


def _ending_in_words(subject: str, end: PastEnding) -> list[str]:
    lines = [f"{subject}{end['exit']['cause']}", _when(end["time"])]
    if end["terminated"] or end["killed_count"] or "draining" in end["steps"]:
        lines.append(f"  {render.ladder(end)}")
    else:
        lines += [f"  {words}" for words in render.aftermath(end)]
    lines += [f"  it was never ready: {end['never_ready']}"] if end["never_ready"] else []
    lines += [f"  SURVIVED {render.stuck(process)}" for process in end["survivors"]]
    lines += [f"  NOT PROVED: {end['unproved']}"] if end["unproved"] else []
    return [*lines, *_evidence(end["evidence"] or []), *render.quoted(end["output"])]


def _when(moment: float) -> str:
    return f"  at {render.clock(moment)}, {text.duration(round(time.time() - moment))} ago"


def _evidence(processes: list[StuckProcess]) -> list[str]:
    return [f"  {line}" for line in render.stacks(processes, "before the kill: ", most=10)]
