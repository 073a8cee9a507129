"""Finds workers that the raylet has leased to a GCS which is gone.

A GCS leases a worker from a raylet for each new actor. If the GCS dies before the worker is ready,
the next GCS leases another, and the first worker keeps the actor's resources for ever (Ray's bug
66199). A placement group has no spare resources, so there the actor never starts.
"""

from collections.abc import Collection

from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.session import access, logs
from nodectl.ray.session import rules as session
from nodectl.ray.session.rules import Output
from nodectl.ray.workers import rules

_REPORT_SIZE = 1 << 20


class Leases:
    def __init__(self, ray: RayRun) -> None:
        self._ray = ray
        self._used: set[Output] = set()
        self._unclaimed: set[Output] = set()

    async def stale(self) -> set[Output]:
        """Return the leased workers that no actor was waiting for, in this call and the last.

        One call proves nothing, since the raylet's reply may still be on its way to the GCS.
        """
        before, self._unclaimed = self._unclaimed, set()
        try:
            if unused := await self._unused(await self._leased()):
                claimed = await self._ray.gcs.workers_of_starting_actors(CALL_TIMEOUT)
                self._unclaimed = await self._unused(
                    [worker for worker in unused if worker.worker_id not in claimed]
                )
        except CallError:
            return set()
        return before & self._unclaimed

    async def _leased(self) -> set[Output]:
        """Return the workers that are leased for actors, and were not yet seen at work."""
        state = self._ray.state
        ours = {files for stem in state.workers if (files := session.output(f"{stem}.out"))}
        self._used &= ours
        if not (unused := ours - self._used) or (self._ray.is_head and not self._ray.keeps_state):
            return set()
        path = f"{state.session}/logs/debug_state.txt"
        leased = rules.actor_leases(await access.on_disk(lambda: logs.tail(path, _REPORT_SIZE), ""))
        return {worker for worker in unused if worker.worker_id in leased}

    async def _unused(self, workers: Collection[Output]) -> set[Output]:
        """Return the workers whose own statistics show that they never had a task or an actor."""
        if not (workers and self._ray.state.joined):
            return set()
        work, actors = await self._ray.raylet.work(CALL_TIMEOUT, None)
        used = {w.pid: bool(w.busy or w.executed or w.pid in actors) for w in work.workers}
        self._used |= {worker for worker in workers if used.get(worker.pid)}
        return {worker for worker in workers if used.get(worker.pid) is False}
