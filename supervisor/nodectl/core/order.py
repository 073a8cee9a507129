"""The order in which services start and stop, and the deadlines of a stop."""

import graphlib
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from nodectl.core import text
from nodectl.core.spec import ServiceSpec

KILL_WAIT = 5.0
"""How long to wait after SIGKILL before the remaining processes are reported as survivors."""
HELPER_KILL_AFTER = 1.0
"""The time from a helper's SIGTERM to its SIGKILL."""
RAY_TEARDOWN = 1.0
"""The time that Ray's own processes get, after its workers have had all of `stop.timeout`."""
_HANDOVER = 1.0
"""The longest time from one service's SIGKILL to the SIGTERM of what it depends on."""

Graph = Mapping[str, Collection[str]]


class StopRequest(Struct, frozen=True):
    by: str
    reason: str = ""
    grace: float | None = None
    drain: bool = True

    @classmethod
    def from_options(
        cls, by: str, grace_period: float | None, force: bool, drain: bool, reason: str
    ) -> "StopRequest":
        """Return the request for the options of `stop`, with its text made safe to print."""
        reason = text.shorten(text.printable(reason), 1000)
        return cls(text.printable(by), reason, 0.0 if force else grace_period, drain)

    @property
    def bare(self) -> bool:
        """Whether it has no option that overrides the configured stop times."""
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
    """The latest time for the stop signal, even if the drain or a dependent has not finished."""
    kill_at: float
    hook_kill_at: float = 0.0
    """When the `after_stop` hook gets SIGKILL, if there is one."""
    drain_at: float | None = None
    """When the drain begins even if services that come after this one are still stopping."""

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
            min(filter(None, (self.drain_at, other.drain_at)), default=None),
        )


def configured(spec: ServiceSpec, reason: str, begin: float, drain: bool) -> StopPlan:
    """Plan one service's stop with the times of its config."""
    drain_for = spec.stop.drain_timeout if spec.drains and drain else 0.0
    term_for = spec.stop.timeout + (RAY_TEARDOWN if spec.ray else 0.0)
    kill_at = begin + drain_for + term_for
    hook_kill_at = kill_at + spec.hooks.timeout if spec.hooks.after_stop else 0.0
    return StopPlan(reason, drain_for, term_for, begin + drain_for, kill_at, hook_kill_at)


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


def dependencies_of(groups: Iterable[str], after: Graph) -> set[str]:
    """Return the direct and indirect dependencies of these groups."""
    found: set[str] = set()
    pending = list(groups)
    while pending:
        fresh = set(after.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found


def with_needs(specs: Collection[ServiceSpec], names: Iterable[str]) -> list[str]:
    """Return these instances, and all their direct and indirect dependencies."""
    named = set(names)
    needed = dependencies_of({spec.group for spec in specs if spec.name in named}, graph(specs))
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
        return _within(request.grace, specs, after, request, now)
    members = _by_group(specs)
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
    grace: float, specs: Collection[ServiceSpec], after: Graph, request: StopRequest, now: float
) -> dict[str, StopPlan]:
    """Plan a stop in which every service may use all of `grace`.

    A service that drains, or waits for others to stop, gets its stop signal at the latest
    `stop.timeout` before its SIGKILL. That interval is capped at a share of `grace`, which is
    smaller for a longer chain of `after`. Its dependents are signalled earlier still.
    """
    groups = [group for stage in stages(after) for group in stage]
    members = _by_group(specs)
    late = dependencies_of(members, after) | {s.group for s in specs if s.drains and request.drain}
    depth: dict[str, int] = {}
    for group in groups:
        behind = max((depth[earlier] for earlier in after.get(group, ())), default=0)
        depth[group] = behind + (group in late and group in members)
    share = grace / (max([1, *depth.values()]) + 2)
    plans = {}
    signal_at: dict[str, float] = {}
    for group in groups:
        by = min((signal_at[earlier] for earlier in after.get(group, ())), default=now + grace)
        signal_at[group] = by
        for spec in members.get(group, ()):
            has_hook = bool(spec.hooks.after_stop)
            kill_at = now + grace - (min(spec.hooks.timeout, grace / 5) if has_hook else 0.0)
            term_at = max(min(by, kill_at) - min(spec.stop.timeout, share), now)
            signal_at[group] = min(signal_at[group], term_at)
            drain_for = grace if spec.drains and request.drain else 0.0
            hook_kill_at = now + grace if has_hook else 0.0
            drain_at = max((now + term_at) / 2, term_at - spec.stop.drain_timeout)
            plans[spec.name] = StopPlan(
                request.reason, drain_for, grace, term_at, kill_at, hook_kill_at, drain_at
            )
    return plans


def _by_group(specs: Iterable[ServiceSpec]) -> dict[str, list[ServiceSpec]]:
    members: dict[str, list[ServiceSpec]] = {}
    for spec in specs:
        members.setdefault(spec.group, []).append(spec)
    return members


def longest_stop(specs: Collection[ServiceSpec]) -> float:
    """Return the longest time from a stop with no options to its last SIGKILL."""
    plans = plan(specs, untangled(graph(specs)), StopRequest(by=""), 0.0)
    return max((one.end_at for one in plans.values()), default=0.0)


def container_stop(specs: Collection[ServiceSpec], env: Mapping[str, str]) -> StopRequest | None:
    """Return the stop request for a SIGTERM to PID 1, or None to use the configured times.

    With the default times, the container runtime's SIGKILL would come during a drain, before the
    dependencies of the draining service had any signal.
    """
    in_pod = "KUBERNETES_SERVICE_HOST" in env
    runtime, limit, grace = ("Kubernetes", 30, 28.0) if in_pod else ("Docker", 10, 9.0)
    is_set = any(s.stop.has_times and (s.drains or s.stop.timeout > grace) for s in specs)
    if is_set or not any(s.drains and s.after for s in specs):
        return None
    reason = f"no stop time is set, so all must end within the {limit}s that {runtime} gives"
    return StopRequest("SIGTERM", reason, grace)


def describe_container_stop(request: StopRequest) -> str:
    return f"SIGKILL comes {request.grace:.0f}s after SIGTERM: {request.reason} by default"
