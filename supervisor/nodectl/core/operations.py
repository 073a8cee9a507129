"""Rules for starts and restarts: what an operator waits for, and how a restart goes in steps.

A plain restart has one step. A rolling restart has one for each instance.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from nodectl.core import order, text
from nodectl.core.answers import Result, failure
from nodectl.core.exits import Kind
from nodectl.core.node import Node, latest_graph
from nodectl.core.reports import Report
from nodectl.core.service import INACTIVE, Phase, Service


class Awaited(Struct, frozen=True):
    """Services that are to become ready."""

    names: Sequence[str]
    earlier: Mapping[str, int] | None = None
    """Each service's last run number before the request. If a later run fails, so does the wait.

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
    """Return the result of the start, or None if it is still pending."""

    def has_failed(service: Service) -> bool:
        if service.survived or service.phase in INACTIVE:
            return True
        last = reports.get(service.spec.name)
        if awaited.earlier is None or last is None:
            return False
        return last.run > awaited.earlier.get(last.service, 0) and last.exit.kind is not Kind.ASKED

    def with_reports(code: int, message: str, services: Iterable[Service]) -> Result:
        found = [reports[s.spec.name] for s in services if s.spec.name in reports]
        return Result(code=code, message=message, failures=to_builtins(found))

    if not (left := unready(node, awaited)):
        return Result(code=0, message="ready")
    if failed := list(filter(has_failed, left)):
        code = 4 if any(service.survived for service in failed) else 1
        return with_reports(code, f"{_listed(failed)} did not become ready", failed)
    if found := blockers(node, waiting := [s for s in left if s.awaits_start]):
        return with_reports(
            1, _blocked(waiting, found), (s for s in found if s.phase is Phase.FAILED)
        )
    return None


def blockers(node: Node, waiting: Iterable[Service]) -> list[Service]:
    """Return the direct and indirect dependencies of these services that nothing will start."""
    if not (groups := {service.spec.group for service in waiting if service.spec.after}):
        return []
    services = node.services.values()
    graph = order.graph(s.spec for s in services if s.awaits_start or s.spec.group in groups)
    needed = order.dependencies_of(groups, graph)
    return [s for s in services if s.spec.group in needed and is_off(s)]


def refuse_restart(node: Node, names: Sequence[str]) -> Result | None:
    """Return why these services must not be restarted now, or None if they may."""
    services = named(node, names)
    if any(service.spec.attached for service in services):
        return Result(code=2, message="the COMMAND of `run` cannot be restarted")
    if node.shutdown:
        return failure("nothing to restart: the node is being stopped")
    if removed := [service for service in services if service.retired]:
        why = f"{_listed(removed)} is no longer in the config (`nodectl stop ray` removes it)"
        return failure(f"nothing was restarted: {why}")
    if not names:
        return failure("nothing to restart: every service was stopped by name")
    if found := [s for s in blockers(node, services) if s.spec.name not in names]:
        blocked = [service for service in services if blockers(node, [service])]
        return failure(f"nothing was restarted: {_blocked(blocked, found)}")
    return None


def _listed(services: Iterable[Service]) -> str:
    return text.listing([service.spec.name for service in services])


def _blocked(waiting: Iterable[Service], found: Sequence[Service]) -> str:
    first = found[0].spec.group
    return f"{_listed(waiting)} cannot start without {_listed(found)} (`nodectl start {first}`)"


class Rollout(Struct, frozen=True):
    left: tuple[tuple[str, ...], ...]
    """The steps that are still to come."""
    were_wanted: frozenset[str]
    """The services that had not been stopped by name when the restart was asked for."""
    step: tuple[str, ...] = ()
    """The services to replace now."""
    replaced: dict[str, int] = {}
    """The number of the old run of each service in this step and the earlier ones."""


def begin_rollout(
    node: Node, names: Sequence[str], rolling: bool, were_wanted: Collection[str]
) -> Rollout:
    """Plan a restart. A rolling one goes in the order of a start, with unready replicas first.

    That way no good replica is stopped while another is down.
    """
    if not rolling:
        return Rollout((tuple(names),), frozenset(were_wanted))
    stages = order.stages(latest_graph(node.services.values()))
    stage = {group: index for index, groups in enumerate(stages) for group in groups}
    ordered = sorted(named(node, names), key=lambda s: (stage[s.spec.group], s.ready))
    return Rollout(tuple((s.spec.name,) for s in ordered), frozenset(were_wanted))


def advance_rollout(rollout: Rollout, node: Node) -> Rollout | None:
    """Move to the next step, or return None at the end. Services stopped meanwhile are skipped."""
    stopped = rollout.were_wanted.difference(wanted(node))
    for index, names in enumerate(rollout.left):
        if step := tuple(name for name in names if name not in stopped):
            old = {service.spec.name: service.number for service in named(node, step)}
            left = rollout.left[index + 1 :]
            return replace(rollout, left=left, step=step, replaced=rollout.replaced | old)
    return None


def awaited_in_rollout(rollout: Rollout, node: Node) -> Awaited:
    """Return what must be ready before the next step. An earlier replica may fail late."""
    names = [s.spec.name for s in named(node, rollout.replaced) if s.wanted]
    return Awaited(names or rollout.step, rollout.replaced)


def halt_rollout(rollout: Rollout, result: Result) -> Result:
    """Return the result of a restart whose current step has failed."""
    left = text.listing([name for step in rollout.left for name in step])
    return result | {"message": f"{result['message']}; halted before {left}"} if left else result
