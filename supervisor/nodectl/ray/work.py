"""Finds out what is at work on this node, with calls that do not grow with the cluster."""

import asyncio
import contextlib

from msgspec.structs import replace

from nodectl.core.ray import serve
from nodectl.core.ray.work import Actor, Work
from nodectl.ray.rpc import CallError
from nodectl.ray.run import RayRun


class Onlooker:
    """Asks the raylet about its workers, and the GCS once about each of their actors."""

    def __init__(self, ray: RayRun) -> None:
        self._ray = ray
        self._actors: dict[bytes, Actor] = {}
        self._controller: int | None = None
        self.trains = False
        """Whether Tune or Train has been used. It is asked only if a placement group is here."""

    async def look(self, timeout: float) -> Work:
        """Return the work here. What gets no answer in time is marked as unknown."""
        until = asyncio.get_running_loop().time() + timeout
        try:
            work, ids = await self._ray.raylet.work(timeout, self._controller)
        except CallError:
            return Work(complete=False)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await self._learn(set(ids.values()) - self._actors.keys(), timeout)
        workers = (
            replace(w, actor=self._actors.get(ids[w.pid], Actor())) if w.pid in ids else w
            for w in work.workers
        )
        work = replace(work, workers=tuple(workers))
        self._controller = serve.controller_with_objects(work) or self._controller
        return work

    async def _learn(self, ids: set[bytes], timeout: float) -> None:
        gcs = self._ray.gcs

        async def learn(actor_id: bytes) -> None:
            with contextlib.suppress(CallError):
                actor = await gcs.actor(actor_id, timeout)
                if actor.in_group and not self.trains:
                    self.trains = await gcs.has_used(("tune", "train"), timeout)
                self._actors[actor_id] = actor

        await asyncio.gather(*map(learn, ids))
