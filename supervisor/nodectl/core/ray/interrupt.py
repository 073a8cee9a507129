"""Which workers are interrupted as preempted, and which get SIGTERM first.

Tune and Train resume a run for free only if its actor died with a preempted node. But once the
preemption is reported, no worker here can call Ray in its clean-up. So their actors are held
back until the other workers are gone. `stopping.waves` has the order.
"""

import re
from collections.abc import Mapping, Sequence

from nodectl.core.order import StopPlan
from nodectl.core.ray.work import Actor, Work
from nodectl.core.ray_state import Interruption
from nodectl.core.run import Member
from nodectl.core.spec import Interrupt

ENVIRONMENT = {"RAY_raylet_death_check_interval_milliseconds": "600000"}
"""The raylet exits on the report. This keeps its workers from ending themselves when it does."""
REPORT_WITHIN = 1.5
_LIBRARIES = ("ray.tune.", "ray.train.", "ray.air.", "ray.rllib.")
_TITLE = re.compile(r"ray::(ImplicitFunc|RayTrainWorker|TrainController|\S+\.train$)")


def choose(
    work: Work, members: Sequence[Member], role: Mapping[int, str], order: Interrupt, trains: bool
) -> Interruption:
    """Return who is held back. `trains` says whether the cluster has run Tune or Train."""
    known = {worker.pid: worker.actor for worker in work.workers}
    standing = {
        pid for pid, actor in known.items() if actor and (actor.is_proxy or actor.is_controller)
    }

    def is_trainer(member: Member) -> bool:
        actor = known.get(member.pid, Actor())
        if actor == Actor():
            return bool(_TITLE.match(member.argv[0]))
        # A trial's own class, and an actor that a trial starts, show only by their group.
        return actor is not None and (
            actor.module.startswith(_LIBRARIES) or (actor.in_group and trains)
        )

    held = {
        member.pid
        for member in members
        if role[member.pid] in ("worker", "driver")
        and role.get(member.ppid) != "worker"
        and (order == "preempt" or (order == "auto" and is_trainer(member)))
    }
    return Interruption(frozenset(held - standing), frozenset(standing))


def with_descendants(pids: frozenset[int], members: Sequence[Member]) -> set[int]:
    """Return these PIDs and all below them. `members` has parents first."""
    found = set(pids)
    for member in members:
        if member.ppid in found:
            found.add(member.pid)
    return found


def spare(plan: StopPlan) -> float:
    """Return the time before SIGKILL that is kept for Ray's own components."""
    return min((plan.kill_at - plan.term_at) / 5, 1.0)


def report_at(plan: StopPlan) -> float:
    """Return when the preemption is reported even if other workers are left."""
    return plan.term_at + (plan.kill_at - spare(plan) - plan.term_at) * 2 / 3


def look_within(plan: StopPlan) -> float:
    """Return how long SIGTERM may wait for the raylet and the GCS to say what the workers are."""
    return min((plan.kill_at - plan.term_at) / 10, 1.0)
