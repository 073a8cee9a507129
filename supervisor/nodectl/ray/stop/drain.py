"""Asks Ray to drain this node, and waits for as long as real work is left on it."""

import asyncio
import contextlib
import math
import shlex
import signal
import time
from importlib import resources

from msgspec.structs import replace

from nodectl.config import ray_command
from nodectl.core.pacing import backoff
from nodectl.core.records import ServeStop
from nodectl.core.spec import Stop
from nodectl.engine.backend import Command
from nodectl.linux import procfs
from nodectl.ray.messages import Work, Worker
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.settings import LOOPBACK
from nodectl.ray.stop import drain_rules, interrupt, rules
from nodectl.ray.stop.interrupt import WorkReader

_ASK_TIMEOUT = 10.0
_SHORTEST_GAP = 0.2
_LONGEST_GAP = 1.0
_LULL = 2.0
"""With no new task for this long, the drivers are taken to have finished."""
_UNSEEN = "a placement group, or work that is being set up"


class Drain:
    def __init__(self, ray: RayRun, work_reader: WorkReader) -> None:
        self._ray = ray
        self._work_reader = work_reader
        self._began = time.monotonic()

    async def run(self) -> str | None:
        """Drain this node. Return None, or the error if Ray did not accept the drain.

        An idle raylet exits by itself, and this is then cancelled. It returns sooner if the raylet
        is kept alive only by actors or objects that the drain need not wait for.
        """
        ray = self._ray
        if not ray.state.joined:
            return None
        if not ray.is_head:
            return await self._follow()
        is_last = ray.ends_cluster
        with contextlib.suppress(CallError):
            is_last = is_last or not await ray.other_nodes(CALL_TIMEOUT)
        latest = await self._work_reader.look(CALL_TIMEOUT)
        if ray.state.serve == ServeStop():
            planned = drain_rules.plan_serve_stop(latest, ray.ends_cluster, is_last)
            ray.save(replace(ray.state, serve=planned))
        async with asyncio.TaskGroup() as tasks:
            closing = tasks.create_task(close_serve(ray))
            # A request in flight may have to start a task, which a drained node would refuse.
            await asyncio.wait([closing], timeout=(ray.plan.term_at - time.monotonic()) / 2)
            if is_last and ray.state.drain_deadline is None:
                await self._await_lull(latest)
            if ray.state.ends_machines:  # The autoscaler must not see the raylet dead.
                procfs.send_signal(ray.state.components["autoscaler"].identity, signal.SIGTERM)
            fault = await self._follow()
            closing.cancel()
        return fault

    @property
    def _stop(self) -> Stop:
        stop = self._ray.context.service.spec.stop
        return replace(stop, wait_for_objects=False) if self._ray.ends_cluster else stop

    async def _await_lull(self, latest: Work) -> None:
        """Delay the drain until no new tasks start, since no other node could run them."""
        earlier, active_at = None, -math.inf
        while not drain_rules.has_train_run(latest):
            holding = await self._take_in(latest, earlier)
            if self._ray.state.serve.closed:  # Serve stops its replicas only in a drain.
                holding = [w for w in holding if w.busy and not (w.actor and w.actor.is_replica)]
            if drain_rules.is_active(earlier, latest, holding):
                active_at = time.monotonic()
            # Near the deadline, leave time for the drain itself.
            lull = min(_LULL, (self._ray.plan.term_at - active_at) / 4)
            if self._ray.state.serve.released_at or time.monotonic() > active_at + lull:
                return
            await self._pause(holding)
            earlier, latest = latest, await self._work_reader.look(CALL_TIMEOUT)

    async def _follow(self) -> str | None:
        """Ask Ray to drain the node, and poll its work until nothing is left to wait for."""
        ray, earlier, tries = self._ray, None, 0
        _hold(ray, "Ray, which has yet to take the drain")
        while True:
            fault, told = None, ray.state.drain_deadline
            if told is None or told > rules.deadline(ray.state, ray.plan):
                try:
                    await interrupt.mark_draining(ray, _ASK_TIMEOUT)
                except CallError as error:
                    fault = f"the GCS did not take the drain ({error})"
                    ray.save(replace(ray.state, drain_unanswered=True))
            latest = await self._work_reader.look(CALL_TIMEOUT)
            if drain_rules.is_done(earlier, latest, self._stop, ray.state.serve, time.monotonic()):
                return None
            holding = await self._take_in(latest, earlier, fault)
            if fault and latest.complete and not holding:
                return fault
            if fault:
                tries += 1
                await asyncio.sleep(backoff(0.5, 4.0, tries, f"{ray.node_id} {tries}"))
            await self._pause(holding)
            earlier = latest

    async def _take_in(
        self, latest: Work, earlier: Work | None, fault: str | None = None
    ) -> list[Worker]:
        """Store what the drain is waiting for, and return the workers that it waits for."""
        ray, now = self._ray, time.monotonic()
        holding = drain_rules.holders(latest, self._stop, ray.state.serve, now)
        if drain_rules.may_release(ray.state.serve, latest, holding):
            ray.save(replace(ray.state, serve=replace(ray.state.serve, released_at=now)))
        members = await ray.members()
        # While workers hold the drain, list the objects too, even if they alone would not hold it.
        stop = ray.context.service.spec.stop if holding else self._stop
        words = drain_rules.describe(latest, holding, members, ray.roles(members), stop)
        if not words and not latest.workers and not latest.complete:
            words = "a raylet that does not answer"
        elif not words and latest == earlier and ray.state.drain_deadline:
            words = _UNSEEN
        _hold(ray, "; ".join(filter(None, [words, fault])))
        if ray.context.service.stop_plan:  # Update the warden's waves, in case the daemon hangs.
            interrupt.store_choice(ray, latest, members)
            interrupt.send_waves(ray, later=True)
        return holding

    async def _pause(self, holding: list[Worker]) -> None:
        gap = (time.monotonic() - self._began) / 20 if holding else 0.0
        await asyncio.sleep(min(max(gap, _SHORTEST_GAP), _LONGEST_GAP))


def _hold(ray: RayRun, holding: str) -> None:
    ray.context.save(replace(ray.context.state, holding=holding))


CLOSE_SERVE = "serve"
# The script is passed as text, since Ray's user may not be able to read our files. It is read at
# import, since an upgrade may replace the file.
_SCRIPT = resources.files(__package__).joinpath("close_serve.py").read_text()
_RUN_IT = "import os; exec(os.environ.pop('NODECTL_SCRIPT'))"


async def close_serve(ray: RayRun) -> None:
    """Return once the proxies that must be closed have answered their last requests."""
    if not ray.state.serve.close or ray.state.serve.closed or not (command := await _command(ray)):
        return
    ray.context.save(replace(ray.context.state, holding="Serve's requests in flight"))
    result = await ray.context.run_helper(CLOSE_SERVE, command, ray.plan.term_at)
    if result.fault:
        ray.save(replace(ray.state, serve=replace(ray.state.serve, close=None)))
        ray.context.record("warning", f"Serve's proxy stays open: the script {result.fault}")
        return
    ray.save(replace(ray.state, serve=replace(ray.state.serve, closed=True)))
    if "deleted" in result.output.splitlines():
        ray.context.record("warning", "Serve's proxy could not be closed, so its apps were deleted")


async def _command(ray: RayRun) -> Command | None:
    """Return the command that runs the script, unless the raylet has just exited."""
    own, raylet = ray.state.raylet, ray.state.components["raylet"]
    if not (
        ray.state.joined and (workers := ray_command.value(raylet.argv, "--python_worker_command"))
    ):
        return None
    assert own and ray.node_id
    only = [ray.node_id] if ray.state.serve.close == "here" else []
    argv = [shlex.split(workers)[0], "-c", _RUN_IT, own.gcs_address, own.node_ip, *only]
    env = {"NODECTL_SCRIPT": _SCRIPT, **(LOOPBACK if ray.spec.private else {})}
    return await ray.command(argv, env)
