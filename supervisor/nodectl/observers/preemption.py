"""Stops the node in good time when its cloud gives notice that the machine will end."""

import asyncio

from nodectl.core import notices, text
from nodectl.core.notices import Notice
from nodectl.engine.network_probes import ProbeError
from nodectl.engine.observers import Metric, Observer
from nodectl.engine.operations import Operations
from nodectl.engine.shortage import HinderedError
from nodectl.observers import clouds
from nodectl.store.history import Event

_ANSWER_WITHIN = 3.0
_RETRY_AFTER = 1.0
_DEGRADED_AFTER = 3
"""Failures in a row."""


class PreemptionWatch(Observer):
    name = "the watch for spot notices"

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._engine = operations.engine
        self._trouble: str | None = None

    async def run(self) -> None:
        engine, state = self._engine, self._engine.state
        while not state.preempted:
            await engine.changes.until(lambda: state.reactions.preemption)
            if config := state.reactions.preemption:
                notice = await self._watch(clouds.BY_PROVIDER[config.provider](config))
                self._set_trouble(None)
                if notice:
                    await self._stop(config.provider, notice)

    async def _watch(self, cloud: clouds.Cloud) -> Notice | None:
        """Ask until there is a notice, or until a reload changes the config."""
        state, failures = self._engine.state, 0
        while state.reactions.preemption == cloud.config:
            patience = cloud.hold + _ANSWER_WITHIN
            try:
                async with asyncio.timeout(patience):
                    notice = await cloud.notice()
            except (ProbeError, HinderedError, ValueError, TimeoutError) as error:
                if (failures := failures + 1) == _DEGRADED_AFTER:
                    why = str(error) or f"no answer in {text.duration(patience)}"
                    why = text.shorten(text.printable(why), 200)
                    provider = cloud.config.provider
                    self._set_trouble(f"a spot notice from {provider} would be missed: {why}")
            else:
                if notice and state.reactions.preemption == cloud.config:
                    return notice
                failures = 0
                self._set_trouble(None)
            await asyncio.sleep(_RETRY_AFTER if failures else cloud.interval)
        return None

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            self._engine.changes.announce()
            if trouble:
                self._engine.recorder.warn(trouble)

    async def _stop(self, provider: str, notice: Notice) -> None:
        request = notices.stop_for(provider, notice)
        self._engine.state.preempted = True
        self._engine.recorder.add(Event("preemption", None, f"{provider} gave a {request.reason}"))
        await self._operations.shut_down(request, wait=False)

    def warnings(self) -> list[str]:
        return [self._trouble] if self._trouble else []

    def metrics(self) -> list[Metric]:
        preempted = self._engine.state.preempted
        return [Metric("preempted", "Whether a spot notice has come.", {(): preempted})]
