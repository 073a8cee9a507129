"""Explains each service from the history, and from its present state if the node runs."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TypedDict, cast

from nodectl.core import text
from nodectl.core.exits import Kind
from nodectl.core.ray.deaths import Death
from nodectl.engine.recorder import NODE_STARTED
from nodectl.host.folder import Folder
from nodectl.lifecycle import Notify, names, past
from nodectl.lifecycle.answers import Ending, Exit, Service, StuckProcess
from nodectl.lifecycle.connection import Connection
from nodectl.lifecycle.errors import NodectlError
from nodectl.store import history, state
from nodectl.store.history import Event
from nodectl.store.logs import Log

_STATUS_TIMEOUT = 2.0
_TROUBLE = ("waiting", "unready", "failed", "warning")


class PastEnding(Ending):
    """The ending of a run, as `why --json` shows it."""

    time: float
    evidence: list[StuckProcess] | None
    """Its processes from before they were killed, if it failed a liveness probe."""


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
    """The message of its latest event, if that tells of trouble."""
    now: Service | None = None
    """Its status, if the node runs and the service is not stopped, done or failed."""
    recent_output: list[str] = dataclasses.field(default_factory=list)
    """The last lines of a run that is not ready."""

    components: list[ComponentEnding] = dataclasses.field(default_factory=list)
    """The latest end of each component that did not end its run, oldest first."""
    death: Death | None = None
    """The latest unexpected end of a worker."""
    deaths: int = 0
    """How many there were since the node last started."""
    ended_jobs: str | None = None
    """What the history says of the jobs that the `last` ending cut short."""

    @property
    def failed_at(self) -> float:
        """The time of the failure that this tells of, or 0."""
        times = [end["time"] for end in (self.last, self.before) if end and _failed(end)]
        times += [self.death.died_at] if self.death else []
        return max([*times, *(end["time"] for end in self.components)], default=0)


def explain(folder: Folder, services: Sequence[str], notify: Notify) -> list[Explanation]:
    """Explain these services, or with none every one that the node has known."""
    with contextlib.closing(history.Reader(folder.events)) as reader:
        events = past.read_events(folder, reader, notify)
    chosen = names.choose(services, past.known_services(folder, events))
    about: dict[str, list[Event]] = {name: [] for name in chosen}
    for event in events:
        about.get(event.service or "", []).append(event)
    found = {name: _from_history(name, its_events) for name, its_events in about.items()}
    if "ray" in found:
        _add_work(found["ray"], events, state.read(folder))
    with contextlib.suppress(NodectlError):
        for service in Connection(folder).status(_STATUS_TIMEOUT)["services"]:
            one = found.get(service["name"])
            if one and service["state"] not in ("stopped", "done", "failed"):
                one.now = service
                if service["pid"] and not service["ready"]:
                    one.recent_output = text.last_lines(Log(folder.logs, one.service).tail(), 10)
    return list(found.values())


def _from_history(name: str, events: list[Event]) -> Explanation:
    trouble = events[-1].message if events and events[-1].kind in _TROUBLE else None
    endings: list[PastEnding] = []
    evidence = None
    parts: dict[str, ComponentEnding] = {}
    for event in events:
        if event.kind == "evidence":
            evidence = event.to_json()["processes"]
        elif isinstance(event.details, history.PartEnd):
            if event.details.exit.kind is not Kind.ASKED:
                parts[event.details.component] = cast(ComponentEnding, _fields(event))
        elif event.report:
            endings.append(cast(PastEnding, _fields(event) | {"evidence": evidence}))
        if event.kind in ("start", "exit"):
            evidence = None
    # Those of the current run and the last one are of interest.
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
    """Add what became of workers and jobs. In a storm, the latest death is not yet an event."""
    jobs = None
    for event in events:
        if isinstance(event.details, Death):
            ray.death, ray.deaths = event.details, ray.deaths + 1 + event.details.skipped
        elif event.message.endswith(NODE_STARTED):
            ray.deaths = 0
        elif event.kind == "job":
            jobs = event.message
        elif event.kind == "exit" and event.service == "ray":
            ray.ended_jobs, jobs = jobs, None
    if stored and (untold := stored.deaths.untold):
        ray.death, ray.deaths = untold, sum(stored.deaths.counts.values())


def _fields(event: Event) -> dict[str, object]:
    hidden = ("format", "kind", "message", "service")
    return {key: value for key, value in event.to_json().items() if key not in hidden}


def _failed(ending: Ending) -> bool:
    return Kind(ending["exit"]["kind"]).failed
