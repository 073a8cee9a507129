"""Counts the unexpected ends of workers over all runs of Ray, and records them in the history."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, get_args

from nodectl.core.ray import deaths
from nodectl.core.ray.deaths import Cause, Death
from nodectl.engine.engine import Engine
from nodectl.engine.observers import Metric, Observer
from nodectl.store.history import Event

if TYPE_CHECKING:
    from nodectl.ray.run import RayRun


class WorkerDeaths(Observer):
    name = "the watch on Ray's workers"

    def __init__(self, engine: Engine, current: Callable[[], "RayRun | None"]) -> None:
        self._engine = engine
        self._current = current

    def _joined(self) -> "RayRun | None":
        ray = self._current()
        return ray if ray and ray.state.joined and ray.state.session else None

    async def run(self) -> None:
        changes = self._engine.changes
        while True:
            await changes.until(self._joined)
            if ray := self._joined():
                from nodectl.ray.workers import Workers

                workers = Workers(ray, self._engine.state.launch.cgroup, self._take)
                async with asyncio.TaskGroup() as group:
                    watch = group.create_task(workers.watch(self._tell_in_turn))
                    await changes.until(lambda: self._current() is not ray)
                    watch.cancel()
                self._tell()

    def _take(self, death: Death) -> None:
        self._engine.state.deaths = self._engine.state.deaths.plus(death)
        self._engine.storage.touch()
        self._tell_in_turn()

    def _tell_in_turn(self) -> None:
        if time.monotonic() >= self._engine.state.deaths.allowance.next_at:
            self._tell()

    def _tell(self) -> None:
        engine, tally = self._engine, self._engine.state.deaths
        if death := tally.untold:
            service = engine.node.services.get("ray")
            number = service.number if service else None
            engine.recorder.add_once(Event("worker", "ray", death.message, number, death))
            engine.state.deaths = tally.told(time.monotonic())
            engine.storage.save_within(0)

    async def finish(self) -> None:
        self._tell()

    def metrics(self) -> list[Metric]:
        service = self._engine.node.services.get("ray")
        return [metric(self._engine.state.deaths)] if service and service.spec.ray else []


def metric(tally: deaths.DeathTally) -> Metric:
    counts: dict[tuple[str, ...], float] = {(c,): tally.counts.get(c, 0) for c in get_args(Cause)}
    return Metric("ray_worker_deaths", "Unexpected ends of workers.", counts, ["cause"], "counter")
