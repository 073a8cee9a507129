"""Gets the figures of `nvml.py`, without ever waiting long for them."""

import asyncio
import math
import time

from nodectl.core.devices import Memory, read_memory
from nodectl.engine import devices
from nodectl.engine.engine import Engine

_PATIENCE = 1.5
_KILL_AFTER = 10.0
_STALE_AFTER = 5.0


class GpuMemory:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = self._answered_at = -math.inf
        self._answer: Memory = {}

    async def read(self, fresh_for: float) -> Memory:
        """Return NVML's answer, or nothing. It is asked again if that is older than `fresh_for`.

        While one helper is stuck in the driver, no other is started and nobody waits.
        """
        now, idle = time.monotonic(), not self._asking or self._asking.done()
        if idle and now >= self._answered_at + fresh_for and (argv := devices.nvml_command()):
            self._asked_at, self._answer = now, self._answer if fresh_for else {}
            self._asking = asyncio.create_task(self._ask(argv))
        if self._asking:
            await asyncio.wait([self._asking], timeout=max(self._asked_at + _PATIENCE - now, 0))
        return self._answer if time.monotonic() < self._answered_at + _STALE_AFTER else {}

    async def _ask(self, argv: list[str]) -> None:
        helpers = self._engine.helpers
        helper = helpers.start_for_node("nvml", argv, time.monotonic() + _KILL_AFTER)
        result = await helper.result()
        helpers.dismiss(helper)
        self._answer, self._answered_at = read_memory(result.output), time.monotonic()
