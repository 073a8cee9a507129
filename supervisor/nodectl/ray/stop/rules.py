"""Which of Ray's processes get the stop signal, and in what order, so that each gets it once.

Where the cluster outlives the node, the GCS is first told that the node was preempted. Ray then
retries its tasks and actors without counting a failure, and Tune and Train move their runs. The
price is that no worker here can call Ray in its clean-up. `waves` has the order of the signals.
"""

import signal
from collections.abc import Mapping, Sequence

from nodectl.core.order import RAY_TEARDOWN, StopPlan
from nodectl.core.records import Interruption, RayState
from nodectl.core.run import Member
from nodectl.core.service import Phase, Service
from nodectl.host.protocol import Wave
from nodectl.linux import Identity
from nodectl.ray import roles
from nodectl.ray.messages import Work

LOOK_TIMEOUT = 1.0
REPORT_TIMEOUT = 1.5


def choose_interrupted(
    work: Work, members: Sequence[Member], role: Mapping[int, str]
) -> Interruption:
    """Return who gets which signal.

    A worker or driver may run below a wrapper, such as `uv run` or a shell. The topmost process
    is named here, and `host/relay.py` passes the signal down from there to the program.
    """
    watchers = [p for p in members if roles.is_job_watcher(p.argv)]
    supervisors = [p for p in members if p.pid in {watcher.ppid for watcher in watchers}]
    standing = {
        w.pid for w in work.workers if w.actor and (w.actor.is_proxy or w.actor.is_controller)
    }
    for process in reversed(members):  # Children first, so that nested wrappers are added too.
        if process.pid in standing and role.get(process.ppid) == "worker":
            standing.add(process.ppid)
    working = {p.pid for p in members if role[p.pid] in ("worker", "driver")}
    working -= {p.pid for p in supervisors}
    tops = [p for p in members if p.pid in working and p.ppid not in working and p not in watchers]
    return Interruption(
        first=tuple(p.identity for p in tops if p.pid not in standing),
        last=tuple(p.identity for p in members if p.pid in standing),
        supervisors=tuple(p.identity for p in (*watchers, *supervisors)),
        agents=tuple(p.identity for p in members if role[p.pid] == "agent"),
    )


INTERRUPT = "interrupt"
_DAEMONS_TURN = LOOK_TIMEOUT + REPORT_TIMEOUT + 1.0


def stuck(ray: RayState) -> tuple[str, ...]:
    """Return the roles that are known not to exit on SIGTERM now.

    Those are a frozen raylet, and a raylet and an autoscaler that have lost their GCS.
    """
    failing = ray.failing
    if ray.drain_unanswered or "gcs" in ray.lost or "gcs" in failing or "redis" in failing:
        return ("raylet", "autoscaler")
    return ("raylet",) if failing else ()


def deadline(ray: RayState, plan: StopPlan) -> float:
    """Return the drain deadline to give Ray: the time at which work is interrupted."""
    released = ray.serve.released_at
    return plan.term_at if released is None else min(released, plan.term_at)


def must_mark_draining(ray: RayState, plan: StopPlan) -> bool:
    """Return whether Ray has yet to be told, and can be told, of the drain or its new deadline."""
    knows = ray.drain_deadline is not None and ray.drain_deadline <= deadline(ray, plan)
    return ray.has_raylet and not (stuck(ray) or knows or ray.interruption.report)


def due(service: Service, ray: RayState) -> set[str]:
    """Return the probes that a stop needs now."""
    return (
        {INTERRUPT} if service.phase is Phase.TERMINATING and not ray.interruption.final else set()
    )


def with_nothing_to_save(
    members: Sequence[Member], role: Mapping[int, str], env: Mapping[str, str]
) -> list[Member]:
    """Return the autoscaler, if it manages no machines.

    On SIGTERM it would take 0.8 s, only to tell every driver that it has failed. So it gets SIGHUP,
    for which it has no handler.
    """
    if env.get("RAY_AUTOSCALER_FATESHARE_WORKERS") == "1":
        return []
    return [
        p
        for p in members
        if role[p.pid] == roles.component(p.argv) == "autoscaler"
        and not any(word.startswith("--autoscaling-config") for word in p.argv)
    ]


def waves(ray: RayState, plan: StopPlan, preempts: bool) -> list[Wave]:
    """Return the waves of a stop: workers and drivers, the raylet, the rest, and the GCS.

    A raylet that gets SIGTERM kills its workers at once, so they go first and have all of the
    time but a second. Some processes get only a moment before SIGKILL: those that are `stuck`,
    Serve's controller and proxy, agents, and a GCS that other nodes are connected to. Those actors
    outlast SIGTERM, and have nothing to save once the replicas are gone, so they get SIGHUP.

    Until `interrupt.run` is done, the waves begin with a pause. If the preemption is unreported by
    then, the raylet goes first as under `ray start --block`, which Ray also counts as a preemption.
    """
    chosen = ray.interruption
    needed = RAY_TEARDOWN / 4 if chosen.report == "made" else RAY_TEARDOWN  # The raylet is gone.
    spare = min((plan.kill_at - plan.term_at) / 5, needed)
    workers_until, raylet_until = plan.kill_at - spare, plan.kill_at - spare / 2

    def of(*wanted: str) -> list[Identity]:
        return [ray.components[role].identity for role in wanted if role in ray.components]

    def wave(members: Sequence[Identity] | None, until: float, kill: bool = False) -> Wave:
        return {"members": None if members is None else list(members), "until": until, "kill": kill}

    def brief(members: Sequence[Identity] | None, until: float, seconds: float) -> Wave:
        return {**wave(members, until, kill=True), "within": seconds}

    pause = wave([], (plan.term_at + plan.kill_at) / 2) | {"within": _DAEMONS_TURN, "pause": True}
    # An autoscaler that terminates machines goes first: it must not see the head's raylet dead.
    early = [brief(of("autoscaler"), workers_until, 2.0)] if ray.ends_machines else []
    early += [] if chosen.final else [pause]
    workers = wave(chosen.first, workers_until, kill=True)
    if chosen.first:
        workers |= {"relay": True, "family": True, "told": chosen.told}
    if not ray.joined and "raylet" not in (*ray.lost, *ray.healing):
        # Half-started components wait for each other, ignore SIGTERM, and still spawn more.
        return [*early, workers, brief(None, plan.kill_at, 2.0), brief(None, plan.kill_at, 1.0)]
    raylet = wave(of("raylet"), raylet_until)
    if stuck(ray):
        raylet = brief(of(*stuck(ray)), raylet_until, 1.0)
    unreported = preempts and chosen.report in (None, "too old") and ray.has_raylet
    return [
        *early,
        *([raylet, workers] if unreported else [workers, raylet]),
        brief(chosen.last, raylet_until, 0.5) | {"signal": signal.SIGHUP},
        brief(chosen.agents, raylet_until, 1.0),
        wave(None, plan.kill_at - spare / 4),
        brief(of("gcs"), plan.kill_at, 2.0),
    ]
