"""Whether the services that an operator waits for have started, failed, or cannot start."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from nodectl.core import order, text
from nodectl.core.exits import Kind
from nodectl.core.node import Node
from nodectl.core.reports import Report, Result
from nodectl.core.service import INACTIVE, Phase, Service


class Awaited(Struct, frozen=True):
    """Services that are to become ready."""

    names: Sequence[str]
    earlier: Mapping[str, int] | None = None
    """The last run of each from before the request. The first later run to fail is a failure.

    With None, a service has failed only once it will not be restarted.
    """


def named(node: Node, names: Iterable[str]) -> list[Service]:
    """Return those of these services that the node still has."""
    return [service for name in names if (service := node.services.get(name))]


def wanted(node: Node) -> list[str]:
    """Return the services that have not been stopped by name, without the COMMAND of `run`."""
    return [name for name, s in node.services.items() if s.wanted and not s.spec.attached]


def is_off(service: Service) -> bool:
    """Return whether the service is not ready, and nothing is going to start it."""
    return service.phase in INACTIVE and not service.ready


def before_start(node: Node, names: Sequence[str]) -> Awaited:
    """Return what a start of `names` waits for. A run that is under way counts as its attempt."""
    services = named(node, names)
    return Awaited(names, {s.spec.name: s.number - (s.preparing or s.serving) for s in services})


def old_runs_are_gone(node: Node, awaited: Awaited) -> bool:
    earlier = awaited.earlier or {}
    return all(
        s.survived or not s.stop_plan or s.number > earlier.get(s.spec.name, 0)
        for s in named(node, awaited.names)
    )


def unready(node: Node, awaited: Awaited) -> list[Service]:
    return [service for service in named(node, awaited.names) if not service.ready]


def outcome(node: Node, reports: Mapping[str, Report], awaited: Awaited) -> Result | None:
    """Return how the start ended, or None while it is worth waiting."""

    def has_failed(service: Service) -> bool:
        if service.survived or service.phase in INACTIVE:
            return True
        last = reports.get(service.spec.name)
        if awaited.earlier is None or last is None:
            return False
        return last.run > awaited.earlier.get(last.service, 0) and last.exit.kind is not Kind.ASKED

    def reports_of(services: Iterable[Service]) -> list[Report]:
        return [reports[s.spec.name] for s in services if s.spec.name in reports]

    if not (left := unready(node, awaited)):
        return Result(0, "ready")
    if failed := list(filter(has_failed, left)):
        code = 4 if any(service.survived for service in failed) else 1
        return Result(code, f"{_listed(failed)} did not become ready", failures=reports_of(failed))
    if found := blockers(node, waiting := [s for s in left if s.awaits_start]):
        failures = reports_of(s for s in found if s.phase is Phase.FAILED)
        return Result(1, _blocked(waiting, found), failures=failures)
    return None


def blockers(node: Node, waiting: Iterable[Service]) -> list[Service]:
    """Return the services that these need, directly or not, and that nothing will start."""
    if not (groups := {service.spec.group for service in waiting if service.spec.after}):
        return []
    services = node.services.values()
    graph = order.graph(s.spec for s in services if s.awaits_start or s.spec.group in groups)
    needed = order.needed_by(groups, graph)
    return [s for s in services if s.spec.group in needed and is_off(s)]


def refuse_restart(node: Node, names: Sequence[str]) -> Result | None:
    """Return why these services must not be restarted now, or None if they may."""
    services = named(node, names)
    if any(service.spec.attached for service in services):
        return Result(2, "the COMMAND of `run` cannot be restarted")
    if node.shutdown:
        return Result(1, "nothing to restart: the node is being stopped")
    if not names:
        return Result(1, "nothing to restart: every service was stopped by name")
    if found := [s for s in blockers(node, services) if s.spec.name not in names]:
        hindered = [service for service in services if blockers(node, [service])]
        return Result(1, f"nothing was restarted: {_blocked(hindered, found)}")
    return None


def _listed(services: Iterable[Service]) -> str:
    return text.listing([service.spec.name for service in services])


def _blocked(waiting: Iterable[Service], found: Sequence[Service]) -> str:
    first = found[0].spec.group
    return f"{_listed(waiting)} cannot start without {_listed(found)} (`nodectl start {first}`)"
