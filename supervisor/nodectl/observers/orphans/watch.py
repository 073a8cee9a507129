"""Notices the processes that outlive their owners, and sweeps them where the config says so.

Every orphan becomes a child of its run's keeper. So an idle run costs one small read, of that
list of children, and its tree is walked only if it may have changed. The pause after a scan grows
with the CPU time that it took, which bounds the share of a core on a host of any size.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence

from msgspec import to_builtins

from nodectl.core import records, text
from nodectl.core.answers import Process
from nodectl.core.ids import RunId
from nodectl.core.pacing import CpuBudget, RateLimit
from nodectl.core.reports import Orphan
from nodectl.engine import blocking, processes
from nodectl.engine.engine import Engine
from nodectl.engine.observer import Metric, Observer
from nodectl.engine.runner import Runner
from nodectl.host.loop import until_tick
from nodectl.linux import fs, procfs
from nodectl.observers.orphans import rules
from nodectl.observers.orphans import sweep as tracing
from nodectl.store import history

_SHORTEST_PAUSE = 1.0
_QUIET_PAUSE = 5.0
"""The pause grows to this while nothing changes, since even waking up costs CPU time."""
_IDLE = CpuBudget(0.0003)
_BUSY = CpuBudget(0.01)
"""The larger budget, for a tree in which processes come and go."""


@dataclasses.dataclass
class _Watch:
    """What the last look at one run saw."""

    children: object = None
    last_pid: bytes = b""
    pids: frozenset[int] = frozenset()
    has_spared: bool = False
    again_at: float = 0.0
    sweep: asyncio.Task[list[Orphan]] | None = None
    swept: frozenset[records.Identity] = frozenset()
    rate_limit: RateLimit = dataclasses.field(default_factory=RateLimit)

    def may_record(self) -> bool:
        if allowed := (now := time.monotonic()) >= self.rate_limit.next_at:
            self.rate_limit = self.rate_limit.spent(now)
        return allowed


class Orphans(Observer):
    name = "the watch for orphans"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._watches: dict[RunId, _Watch] = {}

    async def run(self) -> None:
        pause = _SHORTEST_PAUSE
        for watch in self._watches.values():  # After an error, scan every run again.
            watch.children = None
        while True:
            await self._act_for(pause - 1 + until_tick(1.0))
            pause = await self._survey(pause)

    async def _act_for(self, seconds: float) -> None:
        """Report and sweep the known orphans on time, while waiting for the next survey."""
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
            table, scanning = await blocking.call("/proc", _scan, processes.SCAN_TIMEOUT)
            began, cost = time.thread_time(), cost + scanning
        last_pid = fs.read_or_empty("/proc/loadavg").rpartition(b" ")[2]
        due = [runner for runner in runners if self._is_due(runner, table, last_pid)]
        cost += time.thread_time() - began
        pause = min(2 * last_pause, _QUIET_PAUSE)
        for runner in due:
            try:
                if await self._look(runner, table):
                    pause = _SHORTEST_PAUSE
            except blocking.NO_ANSWER:  # Retry it next time, and go on with the other runs.
                self._watches[runner.run].children = None
        return max(pause, _IDLE.pause_after(cost, time.monotonic()))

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
        budget, now = _BUSY if changed else _IDLE, time.monotonic()
        watch.again_at = now + budget.pause_after(time.process_time() - began, now)
        watch.pids = frozenset(found)
        watch.has_spared = any(lineage.spared for lineage in found.values())
        return changed

    def _act(self, runner: Runner) -> None:
        watch, spec, now = self._watches[runner.run], runner.context.service.spec, time.monotonic()
        if watch.sweep and watch.sweep.done():
            ended, watch.sweep = watch.sweep, None
            with contextlib.suppress(*blocking.NO_ANSWER):
                ended.result()  # Raise the sweep's error as this observer's.
        _tell(runner, rules.to_report(spec, _abandoned(runner), now), watch.may_record)
        ripe, overdue = rules.to_stop(spec, _abandoned(runner), now)
        if not watch.sweep and (ripe or overdue - watch.swept):
            watch.swept = overdue  # Retry only once for a process that outlasts SIGKILL.
            sweep = tracing.Sweep(runner, watch.may_record)
            watch.sweep = asyncio.create_task(
                sweep.run(spec.stop.timeout, rules.stop_by(spec, now))
            )

    async def describe(self, rows: Sequence[Process]) -> None:
        by_pid, table = {row["pid"]: row for row in rows}, await processes.scan()

        async def add_owners(runner: Runner) -> None:
            with contextlib.suppress(*blocking.NO_ANSWER):  # The other runs may still answer.
                for pid, found in (await tracing.look(runner, table)).items():
                    if row := by_pid.get(pid):
                        row["role"], row["abandoned"] = found.role, found.abandoned
                        row["owner"] = to_builtins(found.owner)

        await asyncio.gather(*map(add_owners, list(self._engine.runners.values())))

    def metrics(self) -> list[Metric]:
        counts: dict[tuple[str, ...], float] = {(name,): 0 for name in self._engine.node.services}
        for name, runner in self._engine.runners.items():
            if runner.context.state.traced and runner.context.service.spec.orphans != "keep":
                counts[name,] = sum(bool(procfs.find(r.identity)) for r in _abandoned(runner))
        meaning = "Processes that have outlived their owners."
        return [Metric("service_orphans", meaning, counts, ["service"])]


def _abandoned(runner: Runner) -> list[records.Traced]:
    return rules.abandoned(runner.context.state.traced) if tracing.is_watched(runner) else []


def _can_have_orphans(runner: Runner) -> bool:
    spec = runner.context.service.spec
    can_have = spec.ray or spec.type != "forking"
    return bool(can_have and runner.context.state.keeper and tracing.is_watched(runner))


def _scan() -> tuple[processes.Children, float]:
    began = time.thread_time()
    return procfs.by_parent(procfs.scan()), time.thread_time() - began


def _children(pid: int, table: processes.Children | None) -> object:
    if table is None:
        return procfs.children_of_thread(pid, pid)
    return [process.pid for process in table.get(pid, [])]


def _tell(runner: Runner, untold: list[records.Traced], may_record: Callable[[], bool]) -> None:
    """Record one event for all new orphans. If rate-limited, they are left for a later call."""
    context = runner.context
    if not untold or not may_record():
        return
    if found := tracing.describe(runner, untold):
        first, more = found[0], f", along with {len(found) - 1} more" if found[1:] else ""
        command = text.shorten(first.command, 60)
        message = f"pid {first.pid} ({command}) has outlived {first.owner or 'its parent'}{more}"
        context.record("orphan", message, history.Orphans(len(found), found[: tracing.MOST_NAMED]))
    tracing.store(runner, rules.told(context.state.traced, untold))
