"""Asks Ray to drain this node, and finds out what holds the drain."""

import asyncio
import contextlib
import itertools

from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.order import StopPlan
from nodectl.core.ray import roles
from nodectl.ray.rpc import CallError, NodeInfo
from nodectl.ray.run import CALL_TIMEOUT, RayRun

_ASK_TIMEOUT = 10.0


async def drain(ray: RayRun, plan: StopPlan) -> str | None:
    """Ask Ray to drain this node, and return why it would not.

    If it does, this runs until it is cancelled: the raylet exits by itself once it is idle.
    """
    if not ray.state.joined:
        return None
    if not ray.state.drain_accepted and (fault := await _ask(ray, plan)):
        return fault
    _hold(ray, "")
    for turn in itertools.count():
        with contextlib.suppress(CallError):
            node = await ray.fetch_listing(CALL_TIMEOUT)
            ray.warn_of_workers()
            # Not at once: most drains are over by then, and these questions are costly.
            await asyncio.sleep(min(0.3 + turn / 2, 5.0))
            _hold(ray, await _what_holds(ray, node))
            continue
        await asyncio.sleep(1.0)
    return None


async def mark_draining(ray: RayRun, plan: StopPlan, timeout: float) -> None:
    """Have Ray start no more work here. Raises `CallError`."""
    assert ray.node_id
    await ray.gcs.drain(ray.node_id, plan.reason or "stopped by nodectl", plan.kill_at, timeout)


async def _ask(ray: RayRun, plan: StopPlan) -> str | None:
    """Ask until Ray accepts. While the head is away, give up only once no work is running."""
    _hold(ray, "Ray, which has yet to take the drain")
    while True:
        try:
            await mark_draining(ray, plan, _ASK_TIMEOUT)
        except CallError as error:
            fault = f"the GCS did not take the drain ({error})"
            ray.save(replace(ray.state, drain_unanswered=True))
        else:
            ray.save(replace(ray.state, drain_unanswered=False, drain_accepted=True))
            return None
        try:
            await ray.raylet.check(CALL_TIMEOUT)
        except CallError as error:  # The GCS waits for the raylet before it answers.
            return f"the raylet did not take the drain ({error})"
        if not (work := _work(ray, actors=set())):
            return fault
        _hold(ray, f"{', '.join(work)}; {fault}")
        await asyncio.sleep(0.5)


async def _what_holds(ray: RayRun, node: NodeInfo | None) -> str:
    assert ray.node_id
    holds = _work(ray, await ray.gcs.actor_pids(ray.node_id, CALL_TIMEOUT))
    if stored := (await ray.raylet.store_usage(CALL_TIMEOUT)).used:
        holds.append(f"objects ({text.size(stored)})")
    activities = node.activity if node else ()
    return ", ".join(holds or (text.printable(line).rstrip(".") for line in activities))


def _work(ray: RayRun, actors: set[int]) -> list[str]:
    members = ray.context.members()
    return roles.work(members, ray.roles(members), actors)


def _hold(ray: RayRun, holding: str) -> None:
    ray.context.save(replace(ray.context.state, holding=holding))
