"""Asks Ray to drain this node, and tells what holds the drain."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from nodectl.core import text
from nodectl.core.order import Order
from nodectl.engine.driver import Driver
from nodectl.ray import processes
from nodectl.ray.errors import CallError
from nodectl.ray.health import Health

_CALL_TIMEOUT = 2.0
_ASK_TIMEOUT = 10.0


async def request(health: Health, order: Order, timeout: float) -> None:
    reason = order.reason or "stopped by nodectl"
    await health.gcs.drain(health.node_id.hex(), reason, order.kill_at, timeout)


class Drain:
    def __init__(self, driver: Driver, health: Health) -> None:
        self._driver = driver
        self._runner = driver.runner
        self._health = health
        self.unanswered = False
        """The raylet is frozen or has lost its GCS, and so will not exit when told to."""

    async def ask(self, order: Order) -> bool:
        """Return whether Ray took it. While the head is away, work that is running may finish."""
        self._tell("Ray, which has yet to take the drain")
        while True:
            try:
                await request(self._health, order, _ASK_TIMEOUT)
            except CallError as error:
                fault, self.unanswered = f"the GCS did not take the drain ({error})", True
            else:
                self.unanswered = False
                return True
            try:
                await self._health.raylet.check(_CALL_TIMEOUT)
            except CallError as error:  # The GCS waits for the raylet before it answers.
                fault, work = f"the raylet did not take the drain ({error})", []
            else:
                work = self._work(actors=set())
            if not work:
                self._runner.drain_failed(fault)
                return False
            self._tell(f"{', '.join(work)}; {fault}")
            await asyncio.sleep(0.5)

    async def follow(self, on_listing: Callable[[], None]) -> None:
        """Until it is cancelled."""
        self._tell("")
        for turn in itertools.count():
            with contextlib.suppress(CallError):
                node = await self._health.list_nodes(_CALL_TIMEOUT)
                on_listing()
                # Not at once: most drains are over by then, and these questions are costly.
                await asyncio.sleep(min(0.3 + turn / 2, 5.0))
                self._tell(await self._what_holds(node))
                continue
            await asyncio.sleep(1.0)

    async def _what_holds(self, node: Any | None) -> str:
        health = self._health
        holds = self._work(await health.gcs.actor_pids(health.node_id.hex(), _CALL_TIMEOUT))
        if stored := (await health.raylet.stats(_CALL_TIMEOUT)).store.used:
            holds.append(f"objects ({text.size(stored)})")
        activities = node.snapshot.activity if node else ()
        return ", ".join(holds or (text.printable(line).rstrip(".") for line in activities))

    def _work(self, actors: set[int]) -> list[str]:
        members = self._runner.members()
        return processes.work(members, self._driver.roles(members), actors)

    def _tell(self, holding: str) -> None:
        self._driver.holding = holding
        self._runner.engine.wake()
