"""Asks Ray to drain this node, and waits for as long as real work holds the drain."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from nodectl.core.order import StopPlan
from nodectl.core.ray import health, roles, stopping, work
from nodectl.core.ray import serve as serve_rules
from nodectl.core.ray.work import Work
from nodectl.ray import interrupt, serve
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.work import Onlooker

_ASK_TIMEOUT = 10.0
_SHORTEST_GAP = 0.2
_LONGEST_GAP = 1.0
_UNSEEN = "a placement group, or work that is being set up"


async def drain(ray: RayRun, onlooker: Onlooker, plan: StopPlan) -> str | None:
    """Drain this node, and return why Ray would not.

    An idle raylet exits by itself, and this is then cancelled. It returns sooner if all that
    keeps the raylet may be let go.
    """
    if not ray.state.joined:
        return None
    async with asyncio.TaskGroup() as tasks:
        closing = tasks.create_task(serve.close(ray, onlooker, plan))
        # A request in flight may have to start a task, which a drained node would refuse.
        halfway = (ray.context.service.since + plan.term_at) / 2
        await asyncio.wait([closing], timeout=max(halfway - time.monotonic(), 0))
        fault = await _ask(ray, plan) if ray.state.drain_deadline is None else None
        if not fault:
            await _follow(ray, onlooker)
        closing.cancel()
    return fault


async def _ask(ray: RayRun, plan: StopPlan) -> str | None:
    """Ask until Ray accepts. While the head is away, give up only once no work is running."""
    _hold(ray, "Ray, which has yet to take the drain")
    tries = 0
    while True:
        try:
            await interrupt.mark_draining(ray, plan, _ASK_TIMEOUT)
        except CallError as error:
            fault = f"the GCS did not take the drain ({error})"
            ray.save(replace(ray.state, drain_unanswered=True))
        else:
            return None
        try:
            await ray.raylet.check(CALL_TIMEOUT)
        except CallError as error:  # The GCS waits for the raylet before it answers.
            return f"the raylet did not take the drain ({error})"
        members = ray.context.members()
        if not (running := roles.work(members, ray.roles(members), set())):
            return fault
        _hold(ray, f"{', '.join(running)}; {fault}")
        tries += 1
        await asyncio.sleep(health.retry_gap(0.5, tries, f"{ray.node_id} {tries}", 4.0))


async def _follow(ray: RayRun, onlooker: Onlooker) -> None:
    """Look at the node's work again and again, until none of it holds the drain."""
    _hold(ray, "")
    earlier: Work | None = None
    while True:
        latest = await onlooker.look(CALL_TIMEOUT)
        service, state, now = ray.context.service, ray.state.serve, time.monotonic()
        stop, plan = service.spec.stop, service.stop_plan
        assert plan
        if work.is_done(earlier, latest, stop, state, now):
            return
        holding = work.holders(latest, stop, state, now)
        if serve_rules.may_release(state, latest, holding):
            ray.save(replace(ray.state, serve=replace(state, released_at=now)))
        members = ray.context.members()
        words = work.describe(latest, holding, members, ray.roles(members), stop)
        _hold(ray, words or (_UNSEEN if latest == earlier and latest.complete else ""))
        interrupt.prepare(ray, plan, latest, onlooker.trains)
        if stopping.must_mark_draining(ray.state, plan):
            with contextlib.suppress(CallError):
                await interrupt.mark_draining(ray, plan, CALL_TIMEOUT)
        gap = (now - service.since) / 20 if words else 0.0
        await asyncio.sleep(min(max(gap, _SHORTEST_GAP), _LONGEST_GAP))
        earlier = latest


def _hold(ray: RayRun, holding: str) -> None:
    ray.context.save(replace(ray.context.state, holding=holding))
