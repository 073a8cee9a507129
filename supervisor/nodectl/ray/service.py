"""What the daemon holds of Ray from one run to the next."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

from nodectl.engine.driver import Driver
from nodectl.engine.engine import Engine
from nodectl.engine.runner import Runner
from nodectl.ray import nodes
from nodectl.ray.driver import RayDriver
from nodectl.ray.errors import CallError
from nodectl.ray.rpc import Gcs
from nodectl.ray.settings import Settings

_LAST_WORD = 0.3


class Ray:
    def __init__(self) -> None:
        self._calls: set[asyncio.Task[None]] = set()

    def driver(self, runner: Runner) -> Driver:
        return RayDriver(runner, lambda call: self._send(runner.engine, call))

    def _send(self, engine: Engine, call: Coroutine[None, None, None]) -> None:
        """Make a call that nothing waits for."""

        async def attempt() -> None:
            with contextlib.suppress(CallError):
                await call

        self._calls.add(task := engine.spawn(attempt()))
        task.add_done_callback(self._calls.discard)

    async def finish(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls, timeout=_LAST_WORD)

    async def nodes(self, engine: Engine) -> dict[str, Any]:
        service = next((s for s in engine.node.services.values() if s.spec.ray), None)
        if service is None or service.spec.ray is None:
            return {"error": "this node runs no Ray"}
        runner = engine.runners.get(service.spec.name)
        facts = runner.driver.facts() if runner else {}
        if not (address := service.spec.ray.address or facts.get("address")):
            return {"error": f"this node is the head, and its Ray is {service.phase}"}
        env = engine.state.launch.invocation.env | service.spec.env
        gcs = Gcs(address, Settings(env, service.spec.directory))
        return await nodes.table(gcs, facts.get("node_id"))
