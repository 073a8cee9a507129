"""The order in which Ray's processes get the stop signal."""

from collections.abc import Mapping, Sequence

from nodectl.core.exits import Kind
from nodectl.core.order import StopPlan
from nodectl.core.ray import health, interrupt, roles
from nodectl.core.ray_state import RayState
from nodectl.core.run import Member
from nodectl.core.service import Phase, Service
from nodectl.host.protocol import Identity, Wave

INTERRUPT = "interrupt"


def stuck(ray: RayState) -> tuple[str, ...]:
    """Return the roles that are known not to exit on SIGTERM now.

    Those are a frozen raylet, and a raylet and an autoscaler that have lost their GCS.
    """
    failing = health.failing(ray)
    if ray.drain_unanswered or "gcs" in ray.lost or "gcs" in failing or "redis" in failing:
        return ("raylet", "autoscaler")
    return ("raylet",) if failing else ()


def deadline(ray: RayState, plan: StopPlan) -> float:
    """Return the deadline that Ray must know: the moment at which work is interrupted."""
    released = ray.serve.released_at
    return plan.term_at if released is None else min(released, plan.term_at)


def must_mark_draining(ray: RayState, plan: StopPlan) -> bool:
    """Return whether Ray has yet to be told, and can be told, of the drain or its new deadline."""
    knows = ray.drain_deadline is not None and ray.drain_deadline <= deadline(ray, plan)
    return has_raylet(ray) and not (stuck(ray) or knows or ray.interruption.report)


def has_raylet(ray: RayState) -> bool:
    return bool(ray.joined) and "raylet" not in ray.lost


def was_asked(service: Service) -> bool:
    """Return whether the run ends by a stop or a restart, and not by a fault."""
    return service.exit is not None and service.exit.kind is Kind.ASKED


def due(service: Service, ray: RayState) -> set[str]:
    """Return the probes that a stop needs now."""
    chosen = ray.interruption
    unfinished = not chosen.final or bool(chosen.held and not chosen.report)
    # It runs on if the raylet exits, since it may do so before the report has been answered.
    terminating = service.phase is Phase.TERMINATING and was_asked(service) and ray.joined
    return {INTERRUPT} if terminating and unfinished else set()


def must_look(
    ray: RayState, service: Service, members: Sequence[Member], role: Mapping[int, str]
) -> bool:
    """Return whether SIGTERM must wait for a look at what the workers are."""
    return was_asked(service) and has_raylet(ray) and bool(roles.work(members, role, set()))


def pause_to_look(plan: StopPlan) -> Wave:
    return _pause(interrupt.report_at(plan), interrupt.look_within(plan) * 1.5)


def _pause(until: float, seconds: float) -> Wave:
    """Return a wait for the daemon, which cuts it short with new waves."""
    return {"members": [], "until": until, "within": seconds, "pause": True, "kill": False}


def first_to_go(
    ray: RayState, members: Sequence[Member], role: Mapping[int, str]
) -> list[Identity]:
    """Return the workers and drivers that get SIGTERM before a preemption is reported."""
    held = interrupt.with_descendants(ray.interruption.held, members)
    return [identity for identity in _workers(ray, members, role) if identity[0] not in held]


def _workers(ray: RayState, members: Sequence[Member], role: Mapping[int, str]) -> list[Identity]:
    return [
        p.identity
        for p in members
        if role[p.pid] in ("worker", "driver") and p.pid not in ray.interruption.standing
    ]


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


def waves(
    ray: RayState, members: Sequence[Member], role: Mapping[int, str], plan: StopPlan
) -> list[Wave]:
    """Return the waves of a stop: workers and drivers, the raylet, the rest, and the GCS.

    A raylet that gets SIGTERM kills its workers at once, so they go first and have nearly all of
    the time. Some processes get only a moment before SIGKILL: those that are `stuck`, an agent
    or one of Serve's standing actors whose raylet was killed, and a GCS that other nodes are
    connected to.

    While workers are held back, a pause for the report follows the other workers. If no report
    is made, the raylet's SIGTERM comes next, which during a drain also reads as a preemption.
    """
    spare, chosen = interrupt.spare(plan), ray.interruption

    def wave(wanted: Sequence[str] | None, until: float, kill: bool = False) -> Wave:
        found: list[Identity] = [p.identity for p in members if role[p.pid] in (wanted or ())]
        return {"members": found if wanted else None, "until": until, "kill": kill}

    def brief(wanted: Sequence[str] | None, until: float, seconds: float) -> Wave:
        return {**wave(wanted, until, kill=True), "within": seconds}

    workers_until, raylet_until = plan.kill_at - spare, plan.kill_at - spare / 2
    workers: Wave = {"members": _workers(ray, members, role), "until": workers_until, "kill": True}
    if not ray.joined and "raylet" not in (*ray.lost, *ray.healing):
        # Half-started components wait for each other, ignore SIGTERM, and still spawn more.
        return [workers, brief(None, plan.kill_at, 2.0), brief(None, plan.kill_at, 1.0)]
    raylet = brief(stuck(ray), raylet_until, 1.0) if stuck(ray) else wave(("raylet",), raylet_until)
    first = [workers, raylet]
    if chosen.held and chosen.report in (None, "too old"):
        report_at = interrupt.report_at(plan)
        others: Wave = {
            "members": first_to_go(ray, members, role),
            "until": report_at,
            "kill": False,
        }
        pause = _pause((report_at + workers_until) / 2, interrupt.REPORT_WITHIN + 1.0)
        first = [others, *([] if chosen.report else [pause]), raylet, workers]
    standing: list[Identity] = [p.identity for p in members if p.pid in chosen.standing]
    return [
        *first,
        {"members": standing, "until": raylet_until, "within": 0.5, "kill": True},
        brief(("agent",), raylet_until, 1.0),
        wave(None, plan.kill_at - spare / 4),
        brief(("gcs",), plan.kill_at, 2.0),
    ]
