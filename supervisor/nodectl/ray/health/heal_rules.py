"""When one of Ray's components is started again while the others run on, and how.

A heal has these steps, and `Healing` records how far it has come:

1. The component exits, is asked to restart, or `kill_rules.py` finds a reason to replace it.
2. A raylet that still works is drained, and its workers are interrupted as in a stop. The GCS is
   told that the old raylet is gone.
3. Every process of the component's last generation is stopped.
4. After a backoff, the keeper starts it with its old command. A raylet gets a new node id.
5. The heal is over once the raylet has joined, or the GCS or the dashboard answers.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from nodectl.core import exits, order
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopRequest
from nodectl.core.records import (
    Check,
    Component,
    Healing,
    Interruption,
    Listing,
    RayState,
    ServeStop,
)
from nodectl.core.run import Member
from nodectl.core.spec import ServiceSpec, Stop

HEAL = "heal"
OF_RAYLET = ("raylet", "plasma", "dashboard-agent", "runtime-env-agent")
"""The checks of the raylet and of the parts that end and restart with it."""
OF_GCS = ("gcs", "redis")
_LONGEST_WAIT_OF_GCS = 3.0
"""Every raylet and driver of the cluster gives up after a minute without its GCS."""


def why_impossible(ray: RayState, role: str) -> str | None:
    """Return why this component cannot be started alone, or None if it can."""
    if role == "gcs" and not ray.keeps_state:
        return "the cluster lives in it, since the head is not `durable`"
    if not ((component := ray.components.get(role)) and component.argv):
        return "its command line was never seen"
    if role == "raylet" and not (ray.raylet and ray.raylet.node_id):
        return "this release of Ray cannot give it a new node id"
    if role == "autoscaler" and endangers_machine(ray):
        return "it would end the head's machine, whose first raylet is listed as dead"
    return None


def why_refused(ray: RayState, role: str) -> str | None:
    """Return why a request to restart this component alone is refused, or None if it is not."""
    if role == "raylet" and ray.ends_machines and "autoscaler" not in ray.lost:
        return "Ray's autoscaler would end the head's machine"
    return why_impossible(ray, role)


def endangers_machine(ray: RayState) -> bool:
    """Return whether a cloud autoscaler could see a dead raylet of this head, whose entry stays."""
    raylet = ray.components.get("raylet")
    replaced = "raylet" in (*ray.lost, *ray.healing) or bool(raylet and raylet.generation)
    return replaced and ray.ends_machines


def plan(ray: RayState, role: str, ended: Exit, spec: ServiceSpec, now: float) -> Healing:
    """Return the heal that would follow this end of a component."""
    component, earlier = ray.components[role], ray.healing.get(role)
    asked, unfinished = ended.kind is Kind.ASKED, bool(earlier and earlier.started)
    short = unfinished or now - component.began <= spec.backoff.reset
    streak = component.streak + 1 if short and not asked else 0
    failures = earlier.failures + 1 if earlier and unfinished and not asked else 0
    wait = exits.delay(spec.backoff, ended, streak, f"{role} {now}")
    wait = min(wait, _LONGEST_WAIT_OF_GCS) if role == "gcs" else wait
    return Healing(ended, now + wait, streak, failures)


def begun(ray: RayState, role: str, ended: Exit, spec: ServiceSpec, now: float) -> RayState:
    return replace(ray, healing={**ray.healing, role: plan(ray, role, ended, spec, now)})


def is_allowed(ray: RayState, role: str, ended: Exit, spec: ServiceSpec, now: float) -> bool:
    """Return whether a heal is possible, and wanted by the service's `restart` and `backoff`."""
    despite_block = bool(spec.ray and spec.ray.blocks) and role != "raylet"
    if why_impossible(ray, role) or (spec.restart == "never" and not despite_block):
        return False
    limit = spec.backoff.limit
    return limit is None or plan(ray, role, ended, spec, now).streak <= limit


def why_left_down(ray: RayState, role: str) -> str:
    if why := why_impossible(ray, role):
        return f"the {role} is left down: {why} (`nodectl restart ray`)"
    return f"the {role} is left down, as `restart` and `backoff` say (`nodectl restart ray.{role}`)"


def with_request(
    ray: RayState, role: str, stop: Stop, request: StopRequest, now: float
) -> RayState:
    """Give a heal the deadlines of a stop of Ray. A second request can only shorten them."""
    spec = ServiceSpec(role, role, (), stop=replace(stop, drain=("ray",)))
    plan, healing = order.plan([spec], {role: ()}, request, now)[role], ray.healing[role]
    drain_until, kill_at = plan.term_at if plan.drain_for else 0.0, plan.kill_at
    timeout = min(plan.term_for, healing.timeout or plan.term_for)
    if healing.kill_at is not None:
        drain_until, kill_at = min(drain_until, healing.drain_until), min(kill_at, healing.kill_at)
    healing = replace(
        healing, drain_until=drain_until, kill_at=kill_at, timeout=timeout, start_at=0.0
    )
    return replace(ray, healing={**ray.healing, role: healing})


def after_exit(ray: RayState, role: str, cause: str) -> RayState:
    """Return the state of a run that goes on without this component."""
    ray = replace(ray, lost={**ray.lost, role: cause})
    gone = {"raylet": OF_RAYLET, "gcs": OF_GCS}.get(role, ())
    kept = {name: check for name, check in ray.checks.items() if name not in gone}
    if role != "raylet":
        return replace(ray, checks=kept)
    return replace(ray, joined=None, checks=kept, store=None, gone_files=(), worker_fault=None)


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
        ray = replace(ray, listing=Listing(), drained_outside=False, drain_unanswered=False)
        return replace(ray, drain_deadline=None, serve=ServeStop(), interruption=Interruption())
    if role == "gcs":  # The node is ready only once the new GCS has passed its checks.
        return replace(ray, checks={n: c for n, c in ray.checks.items() if n not in OF_GCS})
    return replace(ray, checks={**ray.checks, role: Check()}) if role in ray.checks else ray


def end(ray: RayState, role: str) -> RayState:
    return replace(ray, healing={name: h for name, h in ray.healing.items() if name != role})


def due(ray: RayState) -> set[str]:
    """Return a probe name for each heal. The name changes with the step, restarting the probe."""
    return {
        f"{HEAL} {role} {ray.components[role].generation} {healing.started}"
        for role, healing in ray.healing.items()
    }


def last_generation(
    ray: RayState, role: str, members: Sequence[Member], of_tasks: Collection[int]
) -> list[Member]:
    """Return the processes that must be gone before `role` starts again.

    Those are the component and its descendants, and its orphans. For the raylet that is every
    orphan of the run. The GCS forks nothing. For any other component it is the orphans in its
    process group, except the PIDs in `of_tasks`, which tasks have left behind.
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
            belongs = role == "raylet" or (in_group and role != "gcs")
        if belongs:
            found[process.pid] = process
    return list(found.values())


def gets_sigterm_first(ray: RayState, role: str, process: Member, roles: Mapping[int, str]) -> bool:
    """Return whether a process of the last generation of `role` gets SIGTERM before SIGKILL.

    Only the raylet's workers and their children hold work. Its agents would take most of a second
    to exit, and the new raylet needs their ports. The autoscaler must not even see SIGTERM, on
    which it may end the workers' machines.
    """
    outlasts_it = (
        roles[process.pid] in ("raylet", "agent") or process.identity in ray.interruption.last
    )
    return role == "raylet" and not outlasts_it


def next_node_id(node_id: str) -> str:
    """Return the id of a raylet's successor. Ray never lets a dead node's id come back."""
    return hashlib.sha224(bytes.fromhex(node_id)).hexdigest()


def next_argv(component: Component, replacements: Mapping[str, str]) -> tuple[str, ...]:
    """Return the old command with each substring replaced, also inside a nested command line."""
    argv = component.argv
    for old, new in replacements.items():
        argv = tuple(word.replace(old, new) for word in argv)
    return argv
