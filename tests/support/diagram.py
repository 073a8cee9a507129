"""Writes the state diagram of the architecture page, by trying every event in every state."""

import collections
import itertools
from pathlib import Path

from nodectl.core import events as e
from nodectl.core import order
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopRequest
from nodectl.core.service import Phase, Service, step
from nodectl.core.spec import Hooks, ServiceSpec, Stop

PAGE = Path(__file__).resolve().parents[2] / "docs/contributing/architecture.md"
BEGIN = "<!-- Written by `make generated`. -->\n"
END = "<!-- End of what is generated. -->\n"

SPECS = [
    ServiceSpec("a", "a", ("a",), restart=restart, stop=Stop(drain=("drain",)), hooks=hooks)
    for restart in ("on-failure", "never")
    for hooks in (Hooks(), Hooks(("before",), ("after",)))
]
EXITS = [Exit(Kind.FINISHED, "", 0), Exit(Kind.CRASHED, "", 1)]
REQUESTS = [StopRequest(""), StopRequest("", drain=False), StopRequest("", grace=0)]


def moves(service, now):
    """Each event that a service can get in the life of one daemon, with its time."""
    run, specs = service.run, [service.spec]
    orders = [order.plan(specs, order.graph(specs), asked, now)["a"] for asked in REQUESTS]
    events = [
        e.StartAsked(),
        e.Unblocked(),
        *(e.StopPlanned(one, "") for one in orders),
        *(e.Ended(run, ended) for ended in EXITS),
        *(kind(run) for kind in (e.Prepared, e.BecameReady, e.Drained, e.CleanedUp)),
    ]
    if service.phase in (Phase.TERMINATING, Phase.KILLING):  # The engine posts `Ended` first.
        events.append(e.Emptied(run))
    yield from ((event, now) for event in events)
    if service.timer is not None:
        yield e.TimePassed("a"), max(now, service.timer)


def shape(service):
    """What tells states apart, once counters and times are left out."""
    stop = service.stop_plan and bool(service.stop_plan.drain_for)
    flags = (service.wanted, service.preparing, service.again, service.survived, service.cleaning)
    return service.spec.restart, service.spec.hooks, service.phase, stop, service.exit, flags


def edges():
    """The names of the events that lead from one state to another."""
    found = collections.defaultdict(set)
    pending = collections.deque((Service(spec), 0.0) for spec in SPECS)
    seen = set()
    while pending:
        service, now = pending.popleft()
        if shape(service) in seen:
            continue
        seen.add(shape(service))
        for event, then in moves(service, now):
            after, _ = step(service, event, then)
            pending.append((after, then))
            if after.phase is not service.phase:
                found[service.phase, after.phase].add(type(event).__name__)
    return found


def rewritten(page):
    found = edges()
    lines = [
        f"    {before} --> {after}: {', '.join(sorted(found[before, after]))}\n"
        for before, after in itertools.product(Phase, Phase)
        if (before, after) in found
    ]
    block = f"```mermaid\nstateDiagram-v2\n    [*] --> {Phase.STOPPED}\n{''.join(lines)}```\n"
    return page[: page.index(BEGIN)] + BEGIN + block + page[page.index(END) :]


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text()))
