"""Tracks which processes hold which accelerators, and delays a restart until they are released."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.answers import Process
from nodectl.core.ids import RunId
from nodectl.core.pacing import CpuBudget
from nodectl.core.records import Held, Holder
from nodectl.engine import blocking, processes
from nodectl.engine.context import Context
from nodectl.engine.engine import Engine
from nodectl.engine.keepers import KeeperHandle
from nodectl.engine.observer import Observer
from nodectl.linux import procfs
from nodectl.observers.accelerators import holders as devices
from nodectl.observers.accelerators import rules
from nodectl.observers.accelerators.rules import Memory, read_memory
from nodectl.store.history import Event

T = TypeVar("T")

RELEASE_WITHIN = 10.0
_ASK_AGAIN_AFTER = 0.25
_SCAN_WITHIN = 2.0
_FRESH_FOR = 2.0
_SHORTEST_PAUSE = 5.0
_PAUSE_WITH_NONE = 60.0
_IDLE = CpuBudget(0.0003)
_BUSY = CpuBudget(0.02)
"""The CPU budgets for periodic scans (`_IDLE`), and for scans that events trigger (`_BUSY`)."""


class Accelerators(Observer):
    name = "the watch on accelerators"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._memory = GpuMemory(engine)
        self._due = asyncio.Event()

    async def _scan(self, work: Callable[[], T], default: T) -> T:
        with contextlib.suppress(TimeoutError):
            return await blocking.call("accelerators", work, _SCAN_WITHIN)
        return default

    # What each run holds

    def on_event(self, event: Event) -> None:
        if event.kind in ("ready", "unready", "request"):
            self._due.set()

    async def run(self) -> None:
        while True:
            self._due.clear()
            cost = 0.0
            if present := devices.present():
                keepers = {r.run: r.context.keeper for r in self._engine.runners.values()}
                nothing = dict[RunId, list[Holder]](), 0.0
                found, cost = await self._scan(partial(_holders_by_run, keepers, present), nothing)
                for run, holders in found.items():
                    self._note(run, keepers[run], holders)
            await asyncio.sleep(_BUSY.pause_after(cost, time.monotonic()))
            least = _SHORTEST_PAUSE if present else _PAUSE_WITH_NONE
            pause = max(least, _IDLE.pause_after(cost, time.monotonic()))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), pause)

    def _note(self, run: RunId, keeper: KeeperHandle, holders: list[Holder]) -> None:
        if not (holders and keeper.identity):
            return
        known = self._engine.state.devices
        earlier = known.get(run.service)
        held = earlier if earlier and earlier.run == run.number else None
        known[run.service] = (held or Held(run.number, keeper.identity[1])).plus(holders)
        if known[run.service] != earlier:
            self._engine.storage.touch()

    # Restarting

    async def before_launch(self, context: Context) -> None:
        if not (held := self._engine.state.devices.get(context.run.service)):
            return
        while faults := await self._unreleased(held):
            why = text.listing(faults, 3)
            if time.monotonic() >= context.service.began + RELEASE_WITHIN:
                context.record("warning", f"starts after {RELEASE_WITHIN:.0f}s although {why}")
                break
            context.post(e.Delayed(context.run, f"waits for its accelerators: {why}"))
            await asyncio.sleep(_ASK_AGAIN_AFTER)
        self._engine.state.devices.pop(context.run.service, None)

    async def _unreleased(self, held: Held) -> list[str]:
        engine = self._engine
        keepers = [runner.context.keeper for runner in engine.runners.values()]
        keepers += [helper.keeper for helper in engine.helpers.running()]
        roots = [keeper.identity[0] for keeper in keepers if keeper.identity]
        foreign_holders = await self._scan(
            lambda: devices.foreign_holders(procfs.scan(), roots, set(held.devices)), list[Holder]()
        )
        if faults := rules.unreleased(held, foreign_holders, {}):
            return faults
        memory = await self._memory.read(0) if rules.has_nvidia(held.devices) else {}
        listed = [pid for users in memory.values() for pid in users if devices.sees_host_pids()]
        return rules.unreleased(held, [], memory, [pid for pid in listed if not procfs.exists(pid)])

    # Showing

    async def describe(self, rows: Sequence[Process]) -> None:
        if not (present := devices.present()):
            return
        every = await self._scan(lambda: devices.holders(procfs.scan(), present), list[Holder]())
        held = {holder.pid: holder.devices for holder in every}
        for row in rows:
            row["devices"] = dict.fromkeys(held.get(row["pid"], ()))
        if rules.has_nvidia(name for row in rows for name in row["devices"]):
            memory = await self._memory.read(_FRESH_FOR)
            memory = rules.believable(memory, every, devices.sees_host_pids())
            for row in rows:
                row["devices"] = {
                    name: memory.get(name, {}).get(row["pid"]) for name in row["devices"]
                }


def _holders_by_run(
    keepers: Mapping[RunId, KeeperHandle], present: set[str]
) -> tuple[dict[RunId, list[Holder]], float]:
    """Return the holders of each run, and the CPU time that the scan took."""
    began, children = time.thread_time(), procfs.by_parent(procfs.scan())
    found = {
        run: devices.holders(processes.members(keeper, children), present)
        for run, keeper in keepers.items()
    }
    return found, time.thread_time() - began


_NVML_TIMEOUT = 1.5
_KILL_AFTER = 10.0
_STALE_AFTER = 5.0


class GpuMemory:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = self._answered_at = -math.inf
        self._answer: Memory = {}

    async def read(self, fresh_for: float) -> Memory:
        """Return NVML's figures, or {}. They are cached for `fresh_for` seconds.

        While one helper is stuck in the driver, no other is started and later calls do not wait.
        """
        now, idle = time.monotonic(), not self._asking or self._asking.done()
        if idle and now >= self._answered_at + fresh_for:
            self._asked_at, self._answer = now, self._answer if fresh_for else {}
            self._asking = asyncio.create_task(self._ask())
        if self._asking:
            await asyncio.wait([self._asking], timeout=max(self._asked_at + _NVML_TIMEOUT - now, 0))
        return self._answer if time.monotonic() < self._answered_at + _STALE_AFTER else {}

    async def _ask(self) -> None:
        argv = None
        with contextlib.suppress(*blocking.NO_ANSWER):
            argv = await blocking.call("Python's packages", devices.nvml_command, _NVML_TIMEOUT)
        if not argv:
            return
        helpers = self._engine.helpers
        helper = helpers.start_for_node("nvml", argv, time.monotonic() + _KILL_AFTER)
        result = await helper.result()
        helpers.dismiss(helper)
        self._answer, self._answered_at = read_memory(result.output), time.monotonic()
