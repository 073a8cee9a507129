"""Interrupts the work that a drain has left, and tells the GCS that the node was preempted."""

import asyncio
import signal
import time

from msgspec.structs import replace

from nodectl.core.order import StopPlan
from nodectl.core.ray import interrupt, stopping
from nodectl.core.ray.work import Work
from nodectl.core.ray_state import Interruption, ReportOutcome
from nodectl.host import procfs
from nodectl.ray import messages
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.work import Onlooker

_POLL = 0.02
_FALLBACKS = {
    "too old": "this Ray is too old to be told of a preemption, so its raylet is stopped instead,"
    " and the actors that were held back get no time to clean up",
    "failed": "the GCS could not be told of the preemption ({}), so Tune and Train may count"
    " the interruption as a failure",
}


def _plan(ray: RayRun) -> StopPlan:
    """Return the plan as it is now. A second stop may bring it forward at any moment."""
    plan = ray.context.service.stop_plan
    assert plan
    return plan


async def mark_draining(ray: RayRun, plan: StopPlan, timeout: float) -> None:
    """Have Ray start no more work here, and tell it the deadline. Raises `CallError`."""
    assert ray.node_id
    deadline = stopping.deadline(ray.state, plan)
    await ray.gcs.drain(ray.node_id, _reason(plan), deadline, timeout)
    if ray.state.joined:  # The run may have ended meanwhile.
        ray.save(replace(ray.state, drain_unanswered=False, drain_deadline=deadline))


def _reason(plan: StopPlan) -> str:
    return plan.reason or "stopped by nodectl"


async def bar_new_work(ray: RayRun, plan: StopPlan) -> None:
    """Mark the node as draining, so that interrupted tasks are not retried here."""
    # An idle raylet would exit and kill its workers, so wait for their SIGTERM or a busy one.
    await ray.context.until(lambda: ray.context.state.terminated or ray.state.interruption.held, 2)
    if ray.state.joined:
        await mark_draining(ray, plan, CALL_TIMEOUT)


def prepare(ray: RayRun, plan: StopPlan, work: Work, trains: bool) -> None:
    """Store who is held back, and give the warden that order in case the daemon hangs."""
    _choose(ray, work, trains, final=False)
    members = ray.context.members()
    waves = stopping.waves(ray.state, members, ray.roles(members), plan)
    # The warden has the time of the signal already, and a later one does not replace it.
    ray.context.signal(replace(plan, term_at=plan.kill_at), waves)


def _choose(ray: RayRun, work: Work, trains: bool, final: bool) -> None:
    members, earlier = ray.context.members(), ray.state.interruption
    order = "workers-first" if ray.ends_cluster else ray.context.service.spec.stop.interrupt
    chosen = interrupt.choose(work, members, ray.roles(members), order, trains)
    if not work.complete:
        chosen = Interruption(chosen.held | earlier.held, chosen.standing | earlier.standing)
    ray.save(replace(ray.state, interruption=replace(chosen, final=final)))


def send_waves(ray: RayRun, plan: StopPlan) -> None:
    """Have the warden send the stop signal, in the order that follows from what is known now."""
    members = ray.context.members()
    role = ray.roles(members)
    if not ray.state.interruption.final and not stopping.must_look(
        ray.state, ray.context.service, members, role
    ):
        settled = replace(ray.state.interruption, held=frozenset(), final=True)
        ray.save(replace(ray.state, interruption=settled))
    waves = stopping.waves(ray.state, members, role, plan)
    looking = [] if ray.state.interruption.final else [stopping.pause_to_look(plan)]
    ray.context.signal(plan, [*looking, *waves])


async def run(ray: RayRun, onlooker: Onlooker) -> None:
    """Choose who is held back, wait for the others, and report the preemption."""
    if not ray.state.interruption.final:
        work = await onlooker.look(interrupt.look_within(_plan(ray)))
        _choose(ray, work, onlooker.trains, final=True)
        send_waves(ray, _plan(ray))
    if not ray.state.interruption.held:
        return
    members = ray.context.members()
    others = stopping.first_to_go(ray.state, members, ray.roles(members))
    while time.monotonic() < interrupt.report_at(_plan(ray)) and any(map(procfs.find, others)):
        await asyncio.sleep(_POLL)
    report, why = await _report(ray)
    if report != "made":
        ray.context.record("warning", _FALLBACKS[report].format(why))
    reported = replace(ray.state.interruption, report=report)
    ray.save(replace(ray.state, interruption=reported, drain_unanswered=report == "failed"))
    send_waves(ray, _plan(ray))


async def _report(ray: RayRun) -> tuple[ReportOutcome, str]:
    try:
        try:
            await _unregister(ray, interrupt.REPORT_WITHIN)
        except CallError as error:
            if not error.unknown:
                raise
            # In a Ray without that call, a node that ends during a drain counts as preempted.
            await mark_draining(ray, _plan(ray), interrupt.REPORT_WITHIN)
            return "too old", ""
    except CallError as error:
        return "failed", str(error)
    return "made", ""


async def _unregister(ray: RayRun, timeout: float) -> None:
    assert ray.node_id
    await ray.gcs.unregister(ray.node_id, messages.DEATH_PREEMPTED, _reason(_plan(ray)), timeout)


def freeze_raylet(ray: RayRun) -> None:
    """Keep the raylet from reporting, as failures, the workers that SIGKILL reaches before it."""
    procfs.send_signal(ray.state.components["raylet"].identity, signal.SIGSTOP)


async def report_kill(ray: RayRun) -> None:
    await _unregister(ray, CALL_TIMEOUT)
    if ray.state.joined:  # The run may have ended meanwhile.
        made = replace(ray.state.interruption, report="made")
        ray.save(replace(ray.state, interruption=made))
