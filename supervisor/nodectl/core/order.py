"""The order in which services start and stop, and the deadlines of a stop."""

import graphlib
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from nodectl.core.spec import ServiceSpec

KILL_WAIT = 5.0
"""How long SIGKILL gets before what is left is called a survivor."""
HELPER_KILL_AFTER = 1.0
"""The time from a helper's SIGTERM to its SIGKILL."""
_HANDOVER = 1.0
"""The longest time from one service's SIGKILL to the SIGTERM of what it depends on."""

Graph = Mapping[str, Collection[str]]


class StopRequest(Struct, frozen=True):
    by: str
    reason: str = ""
    grace: float | None = None
    drain: bool = True

    @property
    def bare(self) -> bool:
        """Whether it keeps the configured times."""
        return self.grace is None and self.drain

    @property
    def cause(self) -> str:
        return f"stopped by {self.by}" + (f": {self.reason}" if self.reason else "")


class StopPlan(Struct, frozen=True):
    """The durations and deadlines of one service's stop."""

    reason: str
    drain_for: float
    term_for: float
    term_at: float
    """The stop signal goes out by then, whatever else is late."""
    kill_at: float
    hook_kill_at: float = 0.0
    """When the `after_stop` hook gets SIGKILL, if there is one."""

    @property
    def end_at(self) -> float:
        """The time of the last SIGKILL."""
        return max(self.kill_at, self.hook_kill_at)

    def joined(self, other: "StopPlan | None") -> "StopPlan":
        """Merge with a stop that is under way. The earlier of each time wins."""
        if other is None:
            return self
        return StopPlan(
            other.reason,
            min(self.drain_for, other.drain_for),
            min(self.term_for, other.term_for),
            min(self.term_at, other.term_at),
            min(self.kill_at, other.kill_at),
            min(self.hook_kill_at, other.hook_kill_at),
        )


def configured(spec: ServiceSpec, reason: str, begin: float, drain: bool) -> StopPlan:
    """Plan one service's stop with the times of its config."""
    drain_for = spec.stop.drain_timeout if spec.drains and drain else 0.0
    kill_at = begin + drain_for + spec.stop.timeout
    hook_kill_at = kill_at + spec.hooks.timeout if spec.hooks.after_stop else 0.0
    return StopPlan(reason, drain_for, spec.stop.timeout, begin + drain_for, kill_at, hook_kill_at)


def graph(specs: Iterable[ServiceSpec]) -> dict[str, tuple[str, ...]]:
    return {spec.group: spec.after for spec in specs}


def stages(after: Graph) -> list[list[str]]:
    """Return the groups that can start together, in order. Raises `graphlib.CycleError`."""
    sorter = graphlib.TopologicalSorter(after)
    sorter.prepare()
    found = []
    while stage := sorter.get_ready():
        found.append(sorted(stage))
        sorter.done(*stage)
    return found


def cycle(after: Graph) -> list[str]:
    """Return one dependency cycle, with its first group repeated at the end, or an empty list."""
    try:
        graphlib.TopologicalSorter(after).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return []


def untangled(after: Graph) -> Graph:
    """Remove one link of each cycle. During a reload, old and new specs can form cycles."""
    links = {group: list(earlier) for group, earlier in after.items()}
    while found := cycle(links):
        links[found[0]].remove(found[1])
    return links


def needed_by(groups: Iterable[str], after: Graph) -> set[str]:
    """Return all that these groups come after, directly or not."""
    found: set[str] = set()
    pending = list(groups)
    while pending:
        fresh = set(after.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found


def with_needs(specs: Collection[ServiceSpec], names: Iterable[str]) -> list[str]:
    """Return these instances, and all that they come after."""
    named = set(names)
    needed = needed_by({spec.group for spec in specs if spec.name in named}, graph(specs))
    return [spec.name for spec in specs if spec.name in named or spec.group in needed]


def at_start(specs: Collection[ServiceSpec]) -> list[str]:
    """Return the instances that start with the node, if none is named."""
    return with_needs(specs, [spec.name for spec in specs if spec.autostart])


def plan(
    specs: Collection[ServiceSpec],
    after: Graph,
    request: StopRequest,
    now: float,
    under_way: Iterable[tuple[str, float]] = (),
) -> dict[str, StopPlan]:
    """Plan the stop of each of `specs`, with deadlines that hold even if no daemon watches.

    `under_way` has the group and the `end_at` of each other service that is stopping.
    """
    if request.grace is not None:
        awaited = needed_by({spec.group for spec in specs}, after).intersection(
            spec.group for spec in specs
        )
        return {
            spec.name: _within(request.grace, spec, request, now, awaited, after) for spec in specs
        }
    members: dict[str, list[ServiceSpec]] = {}
    for spec in specs:
        members.setdefault(spec.group, []).append(spec)
    gone: dict[str, float] = {}
    for group, kill_at in under_way:
        gone[group] = max(gone.get(group, now), kill_at + _HANDOVER)
    plans = {}
    turn: dict[str, float] = {}
    for group in (group for stage in reversed(stages(after)) for group in stage):
        begin = turn.get(group, now)
        end = max(begin, gone.get(group, now))
        for spec in members.get(group, ()):
            plans[spec.name] = configured(spec, request.reason, begin, request.drain)
            end = max(end, plans[spec.name].end_at + _HANDOVER)
        for earlier in after.get(group, ()):
            turn[earlier] = max(turn.get(earlier, now), end)
    return plans


def _within(
    grace: float,
    spec: ServiceSpec,
    request: StopRequest,
    now: float,
    awaited: set[str],
    after: Graph,
) -> StopPlan:
    """Plan one service's stop so that it fits into `grace`."""
    # A service that others wait for keeps its own timeout, so that they have time to drain.
    holds_up = bool(spec.after and awaited & needed_by([spec.group], after))
    hook_kill_at = now + grace if spec.hooks.after_stop else 0.0
    if spec.hooks.after_stop:
        grace -= min(spec.hooks.timeout, grace / 5)
    return StopPlan(
        request.reason,
        drain_for=grace if spec.drains and request.drain else 0.0,
        term_for=spec.stop.timeout if holds_up else grace,
        term_at=now + grace - min(spec.stop.timeout, grace / 3),
        kill_at=now + grace,
        hook_kill_at=hook_kill_at,
    )


def longest_stop(specs: Collection[ServiceSpec]) -> float:
    """Return the longest time from a stop with no options to its last SIGKILL."""
    plans = plan(specs, untangled(graph(specs)), StopRequest(by=""), 0.0)
    return max((one.end_at for one in plans.values()), default=0.0)
