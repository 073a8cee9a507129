"""Notices the processes that outlive their owners, and sweeps them where the config says so.

Every orphan becomes a child of its run's keeper. So an idle run costs one small read, of that
list of children, and its tree is walked only when there is a reason. Each kind of look is also
spaced by what the last one cost, which bounds the share of a core on a host of any size.
"""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable

from nodectl.core import orphans, text
from nodectl.core.allowance import Allowance
from nodectl.core.ids import RunId
from nodectl.core.reports import Orphan
from nodectl.engine import orphans as tracing
from nodectl.engine import processes
from nodectl.engine.engine import Engine
from nodectl.engine.observers import Metric, Observer
from nodectl.engine.runner import Runner
from nodectl.engine.shortage import HinderedError
from nodectl.host import procfs
from nodectl.store import history

_SHORTEST_PAUSE = 1.0
_QUIET_PAUSE = 5.0
"""The pause grows to this while nothing changes. Each waking has a cost of its own."""
_IDLE_SHARE = 0.0003
_BUSY_SHARE = 0.01
"""Of a core, for walking a tree in which processes come and go."""


@dataclasses.dataclass
class _Watch:
    """What the last look at one run saw."""

    children: object = None
    last_pid: bytes = b""
    pids: frozenset[int] = frozenset()
    has_spared: bool = False
    again_at: float = 0.0
    sweep: asyncio.Task[list[Orphan]] | None = None
    swept: frozenset[orphans.Identity] = frozenset()
    allowance: Allowance = dataclasses.field(default_factory=Allowance)

    def may_record(self) -> bool:
        if allowed := (now := time.monotonic()) >= self.allowance.next_at:
            self.allowance = self.allowance.spent(now)
        return allowed


class Orphans(Observer):
    name = "the watch for orphans"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._watches: dict[RunId, _Watch] = {}

    async def run(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            await self._act_for(pause)
            pause = await self._survey(pause)

    async def _act_for(self, seconds: float) -> None:
        """Keep the deadlines of the known orphans until the next survey, however far off."""
        until = time.monotonic() + seconds
        runners = [r for r in self._engine.runners.values() if r.context.state.traced]
        # The loop's timers may fire a millisecond early.
        while (left := until - time.monotonic()) > 0.01:
            runners = [r for r in runners if r.run in self._watches and _abandoned(r)]
            for runner in runners:
                self._act(runner)
            await asyncio.sleep(min(left, _SHORTEST_PAUSE) if runners else left)

    async def _survey(self, last_pause: float) -> float:
        """Look at each run that may have changed, and return the next pause."""
        began = time.thread_time()
        runners = [runner for runner in self._engine.runners.values() if _can_have_orphans(runner)]
        self._watches = {r.run: self._watches.get(r.run) or _Watch() for r in runners}
        table, cost = None, 0.0
        if runners and not procfs.LISTS_CHILDREN:
            cost = time.thread_time() - began
            table, scanning = await asyncio.to_thread(_scan)
            began, cost = time.thread_time(), cost + scanning
        last_pid = procfs.read_file("/proc/loadavg").rpartition(b" ")[2]
        due = [runner for runner in runners if self._is_due(runner, table, last_pid)]
        cost += time.thread_time() - began
        pause = min(2 * last_pause, _QUIET_PAUSE)
        for runner in due:
            try:
                if await self._look(runner, table):
                    pause = _SHORTEST_PAUSE
            except (TimeoutError, HinderedError):  # The other runs must still get their look.
                self._watches[runner.run].children = None
        return max(pause, cost / _IDLE_SHARE)

    def _is_due(self, runner: Runner, table: processes.Children | None, last_pid: bytes) -> bool:
        watch, service = self._watches[runner.run], runner.context.service
        # The raylet's children are the workers, which come and go with jobs and actors.
        parents = (runner.context.state.keeper[0], service.pid if service.spec.ray else None)
        children = [_children(pid, table) for pid in parents if pid]
        # Ray's processes must be seen while their parents live, to learn their owners.
        may_have_forked = service.spec.ray and last_pid != watch.last_pid
        again = (may_have_forked or watch.has_spared) and time.monotonic() >= watch.again_at
        if due := bool(again or children != watch.children):
            watch.children, watch.last_pid = children, last_pid
        return due

    async def _look(self, runner: Runner, table: processes.Children | None) -> bool:
        """Trace the run's processes, and return whether any have come or gone."""
        watch, began = self._watches[runner.run], time.process_time()
        found = await tracing.look(runner, table)
        changed = found.keys() != watch.pids
        share = _BUSY_SHARE if changed else _IDLE_SHARE
        watch.again_at = time.monotonic() + (time.process_time() - began) / share
        watch.pids = frozenset(found)
        watch.has_spared = any(lineage.spared for lineage in found.values())
        return changed

    def _act(self, runner: Runner) -> None:
        watch, spec, now = self._watches[runner.run], runner.context.service.spec, time.monotonic()
        if watch.sweep and watch.sweep.done():
            ended, watch.sweep = watch.sweep, None
            with contextlib.suppress(TimeoutError, HinderedError):
                ended.result()  # Its failure is this observer's.
        by = now - spec.orphan_grace if spec.orphans == "stop" else -math.inf
        _tell(runner, max(now - orphans.LINGER, by), watch.may_record)
        records = _abandoned(runner)
        ripe = any(record.kill_at is None for record in orphans.abandoned(records, by))
        # Those that an earlier daemon began to sweep. One that outlasts SIGKILL is tried once.
        overdue = {r.identity for r in records if r.kill_at and r.kill_at + _SHORTEST_PAUSE < now}
        if not watch.sweep and (ripe or overdue - watch.swept):
            watch.swept = frozenset(overdue)
            sweep = tracing.Sweep(runner, watch.may_record)
            watch.sweep = asyncio.create_task(sweep.run(spec.stop.timeout, by))

    def metrics(self) -> list[Metric]:
        counts: dict[tuple[str, ...], float] = {(name,): 0 for name in self._engine.node.services}
        for name, runner in self._engine.runners.items():
            if runner.context.state.traced and runner.context.service.spec.orphans != "keep":
                counts[name,] = sum(bool(procfs.find(r.identity)) for r in _abandoned(runner))
        meaning = "Processes that have outlived their owners."
        return [Metric("service_orphans", meaning, counts, ["service"])]


def _abandoned(runner: Runner) -> list[orphans.Traced]:
    return orphans.abandoned(runner.context.state.traced) if tracing.is_watched(runner) else []


def _can_have_orphans(runner: Runner) -> bool:
    spec = runner.context.service.spec
    can_have = spec.ray or spec.type != "forking"
    return bool(can_have and runner.context.state.keeper and tracing.is_watched(runner))


def _scan() -> tuple[processes.Children, float]:
    began = time.thread_time()
    return procfs.by_parent(procfs.scan()), time.thread_time() - began


def _children(pid: int, table: processes.Children | None) -> object:
    if table is None:
        return procfs.read_file(f"/proc/{pid}/task/{pid}/children")
    return [process.pid for process in table.get(pid, [])]


def _tell(runner: Runner, abandoned_by: float, may_record: Callable[[], bool]) -> None:
    """Record one event for all that is new. What may not be recorded now waits for the next."""
    context = runner.context
    untold = [r for r in orphans.abandoned(context.state.traced, abandoned_by) if not r.told]
    if context.service.spec.orphans == "keep" or not untold or not may_record():
        return
    if found := tracing.describe(runner, untold):
        first, more = found[0], f", along with {len(found) - 1} more" if found[1:] else ""
        command = text.shorten(first.command, 60)
        message = f"pid {first.pid} ({command}) has outlived {first.owner or 'its parent'}{more}"
        context.record("orphan", message, history.Orphans(len(found), found[: tracing.MOST_NAMED]))
    tracing.store(runner, orphans.told(context.state.traced, untold))
