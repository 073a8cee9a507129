"""When one of Ray's components is started again beside the living GCS, and how.

A heal has these steps, and `Healing` records how far it has come:

1. The component exits, is found frozen, or is asked to restart.
2. A raylet that still works is drained, and its workers are interrupted as in a stop. The GCS is
   told that the old raylet is gone.
3. Every process of the component's last generation is stopped.
4. After a backoff, the keeper starts it with its old command. A raylet gets a new node id.
5. The heal is over once the raylet has joined, or the dashboard answers.
"""

import hashlib
import signal
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from nodectl.core import exits, order
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopRequest
from nodectl.core.ray import roles
from nodectl.core.ray_state import Check, Component, Healing, Listing, RayState
from nodectl.core.run import Member
from nodectl.core.spec import ServiceSpec, Stop

HEAL = "heal"
OF_RAYLET = ("raylet", "plasma", "dashboard-agent", "runtime-env-agent")
"""The checks whose subjects come and go with the raylet."""
_MOST_FAILED_RAYLETS = 3


def why_impossible(ray: RayState, role: str) -> str | None:
    """Return why this component cannot be started alone, or None if it can."""
    if role == "gcs":
        return "the cluster lives in it"
    if not ((component := ray.components.get(role)) and component.argv):
        return "its command line was never seen"
    if role == "raylet" and not (ray.raylet and ray.raylet.node_id):
        return "this release of Ray cannot give it a new node id"
    return None


def begin(ray: RayState, role: str, ended: Exit, spec: ServiceSpec, now: float) -> RayState | None:
    """Return the state with a heal of `role` begun, or None if it is not to be healed.

    The service's `restart` and `backoff` apply, except to a restart that was asked for.
    """
    if why_impossible(ray, role):
        return None
    component, earlier = ray.components[role], ray.healing.get(role)
    asked, unfinished = ended.kind is Kind.ASKED, bool(earlier and earlier.started)
    short = unfinished or now - component.began <= spec.backoff.reset
    streak = component.streak + 1 if short and not asked else 0
    failures = earlier.failures + 1 if earlier and unfinished and not asked else 0
    over_limit = spec.backoff.limit is not None and streak > spec.backoff.limit
    hopeless = role == "raylet" and failures >= _MOST_FAILED_RAYLETS
    if not asked and (spec.restart == "never" or over_limit or hopeless):
        return None
    wait = exits.delay(spec.backoff, ended, streak, f"{role} {now}")
    healing = Healing(ended, now + wait, streak, failures)
    return replace(ray, healing={**ray.healing, role: healing})


def with_request(
    ray: RayState, role: str, stop: Stop, request: StopRequest, now: float
) -> RayState:
    """Give a heal the times that a stop of Ray would have. A second request can only hasten it."""
    spec = ServiceSpec(role, role, (), stop=replace(stop, drain=("ray",)))
    plan, healing = order.plan([spec], {role: ()}, request, now)[role], ray.healing[role]
    drain_until, kill_at = plan.term_at if plan.drain_for else 0.0, plan.kill_at
    if healing.kill_at is not None:
        drain_until, kill_at = min(drain_until, healing.drain_until), min(kill_at, healing.kill_at)
    healing = replace(healing, drain_until=drain_until, kill_at=kill_at, start_at=0.0)
    return replace(ray, healing={**ray.healing, role: healing})


def after_exit(ray: RayState, role: str, cause: str) -> RayState:
    """Return the state of a run that goes on without this component."""
    ray = replace(ray, lost={**ray.lost, role: cause})
    if role != "raylet":
        return ray
    kept = {name: check for name, check in ray.checks.items() if name not in OF_RAYLET}
    return replace(ray, joined=None, checks=kept, store=None)


def after_start(ray: RayState, role: str, identity: tuple[int, int], now: float) -> RayState:
    """Return the state once the keeper has started the next generation."""
    healing, old = ray.healing[role], ray.components[role]
    component = replace(
        old,
        identity=identity,
        pgid=identity[0],
        argv=healing.argv,
        began=now,
        streak=healing.streak,
        generation=old.generation + 1,
    )
    ray = replace(
        ray,
        components={**ray.components, role: component},
        healing={**ray.healing, role: replace(healing, started=True)},
        lost={name: how for name, how in ray.lost.items() if name != role},
    )
    if role == "raylet":
        return replace(ray, listing=Listing(), drained_outside=False)
    return replace(ray, checks={**ray.checks, role: Check()}) if role in ray.checks else ray


def end(ray: RayState, role: str) -> RayState:
    return replace(ray, healing={name: h for name, h in ray.healing.items() if name != role})


def is_replacing(ray: RayState, role: str) -> bool:
    """Return whether the component's present generation is on its way out."""
    return role in ray.healing and not ray.healing[role].started


def due(ray: RayState) -> set[str]:
    """Return a probe for each heal. Its name changes when it must start anew from the record."""
    return {
        f"{HEAL} {role} {ray.components[role].generation} {healing.started}"
        for role, healing in ray.healing.items()
    }


def last_generation(
    ray: RayState, role: str, members: Sequence[Member], of_tasks: Collection[int]
) -> list[Member]:
    """Return the processes that must be gone before `role` starts again.

    Those are the component and its descendants, and its orphans. For the raylet that is every
    orphan of the run. Any other component has only those in its process group, less the PIDs
    `of_tasks`, which tasks have left behind.
    """
    component = ray.components[role]
    owners = {c.identity: name for name, c in ray.components.items()}
    pids = {process.pid for process in members}
    found: dict[int, Member] = {}
    for process in members:
        if owner := owners.get(process.identity):
            belongs = owner == role
        elif process.ppid in pids:
            belongs = process.ppid in found
        else:
            in_group = process.pgid == component.pgid and process.pid not in of_tasks
            belongs = role == "raylet" or in_group
        if belongs:
            found[process.pid] = process
    return list(found.values())


def signal_for(role: str, process_role: str, waited: float, timeout: float) -> int:
    """Return the signal that is due to a process of the last generation of `role`.

    Only the raylet's workers and their children hold work. Its agents would take most of a second
    to exit, and the new raylet needs their ports. The autoscaler must not even see SIGTERM, on
    which it may end the workers' machines.
    """
    grace = timeout if role == "raylet" and process_role not in ("raylet", "agent") else 0.0
    return signal.SIGTERM if waited < grace else signal.SIGKILL


def is_unused(
    members: Sequence[Member], role: Mapping[int, str], strangers: int, ray: RayState
) -> bool:
    """Return whether a raylet can be replaced at no cost: no work, no driver and no object.

    `strangers` counts the raylet's clients that are not processes of this run.
    """
    return not (strangers or roles.work(members, role, set()) or (ray.store and ray.store.used))


def next_node_id(node_id: str) -> str:
    """Return the id of a raylet's successor. Ray never lets a dead node's id come back."""
    return hashlib.sha224(bytes.fromhex(node_id)).hexdigest()


def next_argv(component: Component, replacements: Mapping[str, str]) -> tuple[str, ...]:
    """Return the old command with each text replaced, also where one word holds a whole command."""
    argv = component.argv
    for old, new in replacements.items():
        argv = tuple(word.replace(old, new) for word in argv)
    return argv
