"""The order in which Ray's processes get the stop signal."""

from collections.abc import Mapping, Sequence

from nodectl.core.order import StopPlan
from nodectl.core.ray import health
from nodectl.core.ray_state import RayState
from nodectl.core.run import Member
from nodectl.host.protocol import Identity, Wave


def stuck(ray: RayState) -> tuple[str, ...]:
    """Return the roles that are known not to exit on SIGTERM now.

    Those are a frozen raylet, and a raylet and an autoscaler that have lost their GCS.
    """
    failing = health.failing(ray)
    if ray.drain_unanswered or "gcs" in ray.lost or "gcs" in failing or "redis" in failing:
        return ("raylet", "autoscaler")
    return ("raylet",) if failing else ()


def must_mark_draining(ray: RayState) -> bool:
    """Return whether Ray has yet to be told, and can be told, to start no more work here."""
    return bool(ray.joined and "raylet" not in ray.lost and not (stuck(ray) or ray.drain_accepted))


def waves(
    ray: RayState, members: Sequence[Member], role: Mapping[int, str], plan: StopPlan
) -> list[Wave]:
    """Return the waves of a stop: workers and drivers, the raylet, the rest, and the GCS.

    A raylet that gets SIGTERM kills its workers at once, so they go first and have nearly all of
    the time. Some processes get only a moment before SIGKILL: those that are `stuck`, an agent
    whose raylet was killed, and a GCS that other nodes are connected to.
    """
    spare = min((plan.kill_at - plan.term_at) / 5, 1.0)

    def wave(roles: Sequence[str] | None, until: float, kill: bool = False) -> Wave:
        chosen: list[Identity] = [p.identity for p in members if role[p.pid] in (roles or ())]
        return {"members": chosen if roles else None, "until": until, "kill": kill}

    def brief(roles: Sequence[str] | None, until: float, seconds: float) -> Wave:
        return {**wave(roles, until, kill=True), "within": seconds}

    workers = wave(("worker", "driver"), plan.kill_at - spare, kill=True)
    if not ray.joined:
        # Half-started components wait for each other, ignore SIGTERM, and still spawn more.
        return [workers, brief(None, plan.kill_at, 2.0), brief(None, plan.kill_at, 1.0)]
    raylet_until = plan.kill_at - spare / 2
    return [
        workers,
        brief(stuck(ray), raylet_until, 1.0) if stuck(ray) else wave(("raylet",), raylet_until),
        brief(("agent",), raylet_until, 1.0),
        wave(None, plan.kill_at - spare / 4),
        brief(("gcs",), plan.kill_at, 2.0),
    ]
