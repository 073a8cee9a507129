"""When nodectl may end one of Ray's processes without being asked to.

A check may make the node unready or degraded. Only one of these facts may end a process:

1. A component has exited. The processes that it leaves are stopped, and it is started again.
2. The GCS lists this node as dead, or does not know it. Ray has given its work up already.
3. The raylet, the plasma store or the GCS has slept with no progress for minutes: a deadlock.
4. The dashboard, log monitor or autoscaler, which hold no work, has stopped answering.
5. The GCS's tables are corrupt, or a new GCS has found them empty. The cluster is lost already.
6. A worker that has never run anything is leased to a GCS which is gone: see `workers/leases.py`.

A living GCS is never ended for the sake of a raylet while another node is alive in its cluster.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from nodectl.core.exits import Exit, Kind
from nodectl.core.records import VITAL_CHECKS, RayState
from nodectl.core.spec import ServiceSpec
from nodectl.ray import exits
from nodectl.ray.health import heal_rules, rules
from nodectl.ray.health.rules import Setup

_MOST_FAILED_RAYLETS = 3
_DRAINED = "was drained from outside, so only `nodectl start ray` brings it back"
_HEAD_DRAINED = "was drained from outside; the GCS lives on, and `nodectl start ray` brings it back"
_STATE_LOST = "the cluster's state goes with the head, unless `durable = true` is set in [ray]"
_FORGOT = "the GCS was started again, and found none of the cluster's state in its storage"
_FOR_THE_MACHINE = (
    "was stopped, since it would end the head's machine once a raylet of it is listed as dead;"
    " only `nodectl restart ray` brings it back"
)


class Verdict(NamedTuple):
    action: Literal["replace", "leave down", "end ray"]
    reason: Exit


def decide(
    ray: RayState,
    setup: Setup,
    spec: ServiceSpec,
    role: str,
    exited: Exit | None,
    alone: bool,
    now: float,
) -> Verdict | None:
    """Return what to do about a component and why, or None to leave it alone.

    `exited` is its exit, if that has just happened. `alone` says that no other node is alive.
    """
    if role == "gcs" and (ray.corruption or ray.forgot):
        return Verdict("end ray", exited or Exit(Kind.CRASHED, _FORGOT))
    if ray.is_replacing(role):
        return None
    if role == "autoscaler" and role not in ray.lost and heal_rules.endangers_machine(ray):
        return Verdict("replace", exited or Exit(Kind.SIGNALLED, _FOR_THE_MACHINE))
    if role == "client-server" and not exited and _has_lost_its_raylet(ray):
        return Verdict("replace", Exit(Kind.ASKED, "stopped, to be started with the new raylet"))
    if not (reason := exited or _reason_to_end(ray, setup, role, now)):
        return None
    if role == "gcs":
        may_heal = heal_rules.is_allowed(ray, role, reason, spec, now)
        return Verdict("replace" if may_heal else "end ray", reason)
    if role == "raylet":
        # `ray start --block` too ends all of Ray with the raylet.
        may_end = alone or not setup.is_head or (spec.essential and spec.restart == "never")
        return _of_raylet(ray, setup, spec, reason, exited is not None, may_end, now)
    if role not in ray.lost and heal_rules.is_allowed(ray, role, reason, spec, now):
        return Verdict("replace", reason)
    return Verdict("leave down", reason) if exited else None


def _has_lost_its_raylet(ray: RayState) -> bool:
    """Return whether the client server runs, and was given the id of an earlier raylet."""
    server = ray.components.get("client-server")
    if not (server and ray.joined) or "client-server" in (*ray.lost, *ray.healing):
        return False
    command = " ".join(server.argv)
    return "--node-id" in command and ray.joined.node_id not in command


def _reason_to_end(ray: RayState, setup: Setup, role: str, now: float) -> Exit | None:
    """Return the reason to end a component that has not just exited, if there is one."""
    if role in ray.lost:
        return Exit(Kind.CRASHED, ray.lost[role]) if role == "raylet" else None
    why = None
    if role == "raylet" and not ray.standby:
        # Require two answers: one could come just after a raylet unregisters, before it exits.
        if ray.listing.times_dead > 1:
            why = "the GCS has given this node up, and lists it as dead"
        elif ray.listing.times_unknown > 1 and not setup.is_head:
            why = f"the head at {setup.head} was replaced, and does not know this node"
        elif ray.listing.overdue:
            why = "the raylet did not join the cluster"
    for name in ("raylet", "plasma") if role == "raylet" else (role,):
        if rules.failures_left(ray, setup, name) == 0:
            deadlock = ", which is a deadlock" * (name in VITAL_CHECKS)
            why = why or rules.silence(ray, setup, name, now) + deadlock
    return Exit(Kind.UNRESPONSIVE, why) if why else None


def _of_raylet(
    ray: RayState,
    setup: Setup,
    spec: ServiceSpec,
    reason: Exit,
    exited: bool,
    may_end: bool,
    now: float,
) -> Verdict | None:
    if ray.drained_outside:
        drained = replace(reason, kind=Kind.DRAINED, cause=_DRAINED)
        if not setup.is_head:
            return Verdict("end ray", drained)
        return Verdict("leave down", replace(drained, cause=_HEAD_DRAINED)) if exited else None
    if ray.dropped and ray.joined and ray.dropped.node_id == ray.joined.node_id:
        # This kind of exit is retried at the slowest pace.
        reason = replace(reason, kind=Kind.REJECTED, cause=rules.why_dropped(ray, setup))
    may_heal = heal_rules.is_allowed(ray, "raylet", reason, spec, now)
    # If the head is unreachable or was replaced, a worker node must restart all of Ray to rejoin.
    has_cluster = setup.is_head or not (ray.listing.times_unknown or "gcs" in ray.failing)
    failures = heal_rules.plan(ray, "raylet", reason, spec, now).failures
    if may_end and not (may_heal and has_cluster and failures < _MOST_FAILED_RAYLETS):
        return Verdict("end ray", reason)
    if may_heal and "raylet" not in ray.lost:
        return Verdict("replace", reason)
    return Verdict("leave down", reason) if exited else None


def explain_end(role: str, ended: Exit, last_lines: Sequence[str], setup: Setup) -> Exit:
    """Return the exit of a run that ends because the raylet or the GCS has."""
    if ended.kind is not Kind.DRAINED:
        ended = exits.titled(role, ended, last_lines)
    loses_state = setup.is_head and not setup.keeps_state
    return replace(ended, cause=f"{ended.cause}; {_STATE_LOST}") if loses_state else ended
