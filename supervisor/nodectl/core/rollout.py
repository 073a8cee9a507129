"""A restart in steps. Each step replaces some services, and waits for all replaced so far.

A plain restart has one step. A rolling restart has one for each instance.
"""

from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from nodectl.core import order, starts, text
from nodectl.core.node import Node, latest_graph
from nodectl.core.reports import Result
from nodectl.core.starts import Awaited

NOTHING_LEFT = Result(1, "nothing to restart: all were stopped")


class Rollout(Struct, frozen=True):
    left: tuple[tuple[str, ...], ...]
    """The steps that are still to come."""
    were_wanted: frozenset[str]
    """The services that had not been stopped by name when the restart was asked for."""
    step: tuple[str, ...] = ()
    """The services to replace now."""
    replaced: dict[str, int] = {}
    """The old run of each service in this step and the earlier ones."""


def begin(node: Node, names: Sequence[str], rolling: bool, were_wanted: Collection[str]) -> Rollout:
    """Plan a restart. A rolling one goes in the order of a start, with unready replicas first.

    That way no good replica is stopped while another is down.
    """
    if not rolling:
        return Rollout((tuple(names),), frozenset(were_wanted))
    stages = order.stages(latest_graph(node.services.values()))
    stage = {group: index for index, groups in enumerate(stages) for group in groups}
    ordered = sorted(starts.named(node, names), key=lambda s: (stage[s.spec.group], s.ready))
    return Rollout(tuple((s.spec.name,) for s in ordered), frozenset(were_wanted))


def advance(rollout: Rollout, node: Node) -> Rollout | None:
    """Move to the next step, or return None at the end. What was stopped meanwhile is skipped."""
    stopped = rollout.were_wanted.difference(starts.wanted(node))
    for index, names in enumerate(rollout.left):
        if step := tuple(name for name in names if name not in stopped):
            old = {service.spec.name: service.number for service in starts.named(node, step)}
            left = rollout.left[index + 1 :]
            return replace(rollout, left=left, step=step, replaced=rollout.replaced | old)
    return None


def awaited(rollout: Rollout, node: Node) -> Awaited:
    """Return what must be ready before the next step. An earlier replica may fail late."""
    names = [s.spec.name for s in starts.named(node, rollout.replaced) if s.wanted]
    return Awaited(names or rollout.step, rollout.replaced)


def halted(rollout: Rollout, failure: Result) -> Result:
    """Return the result of a restart whose current step has failed."""
    left = text.listing([name for step in rollout.left for name in step])
    return replace(failure, message=f"{failure.message}; halted before {left}") if left else failure
