"""Whether the node is ready, and in words why a service is not."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from nodectl.core import order, reloads, text
from nodectl.core.node import Node
from nodectl.core.records import EventKind
from nodectl.core.run import Run
from nodectl.core.service import INACTIVE, Phase, Service

_MOST_REASONS = 20
_VERBS = {Phase.BACKOFF: "is backing off", Phase.FAILED: "has failed"}

Runs = Mapping[str, Run]
"""The record of each current run, by the text of its id."""


class Health(Struct, frozen=True):
    ready: bool
    reasons: list[str]
    """Why the node is not ready."""
    warnings: list[str]
    """Why the node is degraded."""
    groups: dict[str, list[str]]
    """The instances that each name stands for: a service, or one replica of it."""
    unready_required: list[Service]
    unready_optional: list[Service]


def of(node: Node, runs: Runs, other_warnings: Iterable[str]) -> Health:
    groups: dict[str, list[str]] = {}
    for name, service in node.services.items():
        if not service.leaving:
            groups.setdefault(service.spec.group, []).append(name)
            groups[name] = groups.get(name) or [name]
    unready = [s for s in node.services.values() if not (s.ready or s.leaving or s.spec.attached)]
    expected = [s for s in unready if s.wanted or s.spec.autostart]
    required = [s for s in expected if s.spec.required]
    blocking = reasons(node, runs, required)
    if node.shutdown:
        blocking.insert(0, f"the node is being {node.shutdown.request.cause}")
    optional = [s for s in unready if not s.spec.required and s.wanted and s.phase != Phase.DONE]
    warnings = [*reasons(node, runs, optional), *_shortages(node, runs), *other_warnings]
    return Health(not blocking, blocking, warnings, groups, required, optional)


def _shortages(node: Node, runs: Runs) -> list[str]:
    """Return warnings about the launches and probes that nodectl lacks the resources for."""
    unlaunched = [s for s in node.services.values() if s.skips and s.phase is Phase.BACKOFF]
    lines = []
    if unlaunched:
        names = text.listing([service.spec.name for service in unlaunched])
        lines.append(f"{names} cannot be launched for now: {unlaunched[0].why_not}")
    if unprobed := {name.partition("@")[0]: r.skipped for name, r in runs.items() if r.skipped}:
        why = next(why for skipped in unprobed.values() for why in skipped.values())
        lines.append(f"nodectl cannot probe {text.listing(list(unprobed))} for now: {why}")
    return lines


def reasons(node: Node, runs: Runs, unready: list[Service]) -> list[str]:
    """Return a line for each service that is not ready, up to `_MOST_REASONS`."""

    def line(service: Service) -> str:
        state = f"{service.spec.name} {_VERBS.get(service.phase, f'is {service.phase}')}"
        return ": ".join(filter(None, [state, detail(node, runs, service)]))

    return capped(unready, line)


def capped(services: list[Service], line: Callable[[Service], str]) -> list[str]:
    """Return a line for each service, up to `_MOST_REASONS`, and one that counts the rest."""
    more = len(services) - _MOST_REASONS
    return [*map(line, services[:_MOST_REASONS]), *([f"and {more} more"] if more > 0 else [])]


def detail(node: Node, runs: Runs, service: Service) -> str:
    """Return what a service waits for, or what is wrong with it."""
    found = _trouble(node, runs, service)
    if not reloads.is_held(service):
        return found
    removes_head = any(s.retired and reloads.is_head(s.spec) for s in node.services.values())
    held = f"its {'removal' if service.retired else 'new config'} {reloads.remedy(removes_head)}"
    return "; ".join(filter(None, [found, held]))


def _trouble(node: Node, runs: Runs, service: Service) -> str:
    if service.phase is Phase.BACKOFF and service.skips:
        return service.why_not
    if service.phase is Phase.BACKOFF or service.phase in INACTIVE:
        last = service.last_exit
        return "; ".join(filter(None, [last.cause if last else "", service.why_not]))
    if service.survived:
        return "it is not known to be gone, even after SIGKILL"
    if service.phase is Phase.CLEANING:
        return "held by its after_stop hook"
    if service.preparing and service.spec.hooks.before_start and not service.why_not:
        return "waits for its before_start hook"
    if service.awaits_start:
        unready = {s.spec.group for s in node.services.values() if not s.ready}
        return f"waits for {text.listing([g for g in service.spec.after if g in unready])}"
    if service.awaits_stop:
        return "stops after the services that need it"
    run = runs.get(str(service.run))
    if service.phase is Phase.DRAINING and run and run.holding:
        return f"held by {run.holding}"
    if (
        service.serving
        and service.spec.type == "forking"
        and not service.spec.ray
        and run
        and not run.detached
    ):
        return 'waits for its first process to exit, since its type is "forking"'
    return service.exit.cause if service.exit and service.exit.failed else service.why_not


def only_waits_outside(node: Node) -> bool:
    """Return whether the node is unready only because it waits for something outside it."""
    services = [s for s in node.services.values() if s.wanted]
    delayed = {s.spec.group for s in services if s.has_run and s.why_not and s.outside}
    graph = order.graph(s.spec for s in services)
    return bool(delayed) and all(
        s.ready
        or not s.spec.required
        or s.spec.group in delayed
        or (s.awaits_start and not delayed.isdisjoint(order.dependencies_of([s.spec.group], graph)))
        for s in services
    )


def transition(old: Service, new: Service) -> tuple[EventKind, str] | None:
    """Return the kind and the text of the history's event for a change, if it deserves one."""
    if new.ready and not old.ready:
        return "ready", "ready"
    if old.ready and not new.ready and new.why_not:
        return "unready", f"not ready: {new.why_not}"
    if new.preparing and new.why_not and not old.why_not:
        return "waiting", new.why_not
    if new.phase is old.phase:
        return None
    if new.phase is Phase.DRAINING:
        return "drain", "draining"
    if new.phase is Phase.BACKOFF and new.skips:
        return ("warning", f"{new.why_not}; retrying") if new.skips == 1 else None
    if new.phase is Phase.BACKOFF and new.timer:
        return "backoff", f"restart in {text.duration(new.timer - new.since)}"
    if new.phase is Phase.FAILED:
        return "failed", new.why_not or "will not be restarted"
    return None
