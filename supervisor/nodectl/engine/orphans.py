"""Keeps each run's record of its owners and orphans, and takes orphans down the ladder."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from nodectl.core import orphans, text
from nodectl.core.order import KILL_WAIT, StopRequest
from nodectl.core.orphans import Lineage, Traced
from nodectl.core.reports import Orphan, Result
from nodectl.core.run import Member
from nodectl.engine import processes, shortage
from nodectl.engine.engine import Engine
from nodectl.engine.recorder import request_event
from nodectl.engine.runner import Runner
from nodectl.engine.shortage import HinderedError
from nodectl.host import procfs, trackers
from nodectl.store import history

MOST_NAMED = 20
_LOOK_WITHIN = 10.0
_STRAGGLERS_FOR = 1.0
"""How long after SIGKILL a new orphan joins a sweep. It may be the last fork of one just killed."""


async def examine(runner: Runner, members: Sequence[Member]) -> dict[int, Lineage]:
    """Trace these processes of the run, and store what must be remembered of them."""
    context = runner.context
    known = {record.identity: record.owner for record in context.state.traced if record.owner}
    found = await runner.driver.trace(members, known)
    # Another look may have ended meanwhile, and have seen processes that are newer.
    live = [record for record in context.state.traced if procfs.find(record.identity)]
    found = orphans.despite_disk_waits(live, members, found)
    records = orphans.after_look(live, members, found, time.monotonic())
    if records != context.state.traced:
        shortage.check_now()  # With no descriptor free, every process seems to be gone.
    store(runner, records)
    return found


async def look(runner: Runner, children: processes.Children | None = None) -> dict[int, Lineage]:
    """Examine all of the run's processes. Pass `children` to share one scan.

    Raises TimeoutError if that takes too long, as when Ray's disk hangs, and HinderedError if the
    daemon lacks the descriptors for it.
    """
    keeper = runner.context.keeper
    async with asyncio.timeout(_LOOK_WITHIN):
        members = await asyncio.to_thread(
            lambda: [*map(processes.member, processes.members(keeper, children))]
        )
        return await examine(runner, members)


def store(runner: Runner, records: tuple[Traced, ...]) -> None:
    runner.context.save(replace(runner.context.state, traced=records))


def is_watched(runner: Runner) -> bool:
    """Return whether the run goes on. If it is ending, its stop takes the orphans too."""
    return runner.context.service.serving and not runner.context.closed


def describe(runner: Runner, records: Sequence[Traced]) -> list[Orphan]:
    """Return those of these processes that are still alive."""
    found = [(record, procfs.find(record.identity)) for record in records]
    return [
        Orphan(
            pid=process.pid,
            command=text.shorten(text.command_line(procfs.argv(process)), 300),
            service=runner.run.service,
            owner=record.owner,
        )
        for record, process in found
        if process
    ]


class Sweep:
    """One sweep of one run's orphans. Their deadline is stored, so a new daemon can finish it."""

    def __init__(self, runner: Runner, may_record: Callable[[], bool] = lambda: True) -> None:
        self._runner = runner
        self._may_record = may_record
        self._met: dict[orphans.Identity, Orphan] = {}

    async def run(self, timeout: float, abandoned_by: float = float("inf")) -> list[Orphan]:
        """Stop what was abandoned by that time, with SIGKILL after `timeout` at the latest."""
        runner, began = self._runner, time.monotonic()
        kill_at = began + timeout
        # A service that goes on leaking must not keep the sweep from ending.
        abandoned_by = min(abandoned_by, kill_at + _STRAGGLERS_FOR)
        while self._due(abandoned_by):
            await look(runner)
            now, due = time.monotonic(), self._due(abandoned_by)
            if now > kill_at + KILL_WAIT:
                self._note(due, "survived")
                break
            fresh = [record for record in due if record.kill_at is None]
            store(runner, orphans.doomed(runner.context.state.traced, fresh, kill_at))
            late = [record for record in due if now >= min(record.kill_at or kill_at, kill_at)]
            if now < kill_at + trackers.GRACE:
                fresh, late = _without_trackers(fresh), _without_trackers(late)
            self._send(fresh if now < kill_at else [], runner.context.service.spec.stop.signal)
            self._send(late, signal.SIGKILL)
            if due:
                await asyncio.sleep(min(0.02 + (now - began) / 10, max(kill_at - now, 0.05)))
        return sorted(self._met.values(), key=lambda orphan: orphan.pid)

    def _due(self, abandoned_by: float) -> list[Traced]:
        """Return what is left to sweep, oldest first, so that no parent replaces its children."""
        records = self._runner.context.state.traced if is_watched(self._runner) else ()
        due = {*orphans.abandoned(records, abandoned_by), *(r for r in records if r.kill_at)}
        return sorted(due, key=lambda record: record.identity[::-1])

    def _send(self, records: list[Traced], signum: int) -> None:
        news = self._note(records, "killed" if signum == signal.SIGKILL else "terminated")
        for record in records:
            procfs.send_signal(record.identity, signum)
            # A stopped process runs no handler until it is continued.
            procfs.send_signal(record.identity, signal.SIGCONT)
        if news and self._may_record():
            name, pids = text.signal_name(signum), text.listing([str(one.pid) for one in news])
            details = history.Signal(name, len(news), [one.named for one in news[:MOST_NAMED]])
            self._runner.context.record("signal", f"{name} to {pids}, to sweep orphans", details)

    def _note(self, records: list[Traced], outcome: str) -> list[Orphan]:
        """Note how far these processes have come, and return those for which that is new."""
        news = []
        for record in records:
            earlier = self._met.get(record.identity)
            if not earlier or earlier.outcome != outcome:
                for orphan in describe(self._runner, [record]):
                    news.append(replace(orphan, outcome=outcome))
                    self._met[record.identity] = news[-1]
        return news


def _without_trackers(records: list[Traced]) -> list[Traced]:
    found = ((record, procfs.find(record.identity)) for record in records)
    return [record for record, p in found if not (p and trackers.is_tracker(procfs.argv(p)))]


async def sweep(
    engine: Engine, names: Sequence[str], request: StopRequest, dry_run: bool
) -> Result:
    """Stop the abandoned processes of these services, or of all that do not keep theirs."""
    runners = [
        runner
        for name, runner in engine.runners.items()
        if is_watched(runner)
        and (name in names if names else runner.context.service.spec.orphans != "keep")
    ]
    if not dry_run:
        what = "the orphans of " + (text.listing(names) or "the node")
        engine.recorder.add(request_event("sweep", what, request))
    try:
        children = procfs.by_parent(await asyncio.to_thread(procfs.scan))
        each = await asyncio.gather(*(_sweep_run(r, children, request, dry_run) for r in runners))
    except TimeoutError:
        return Result(1, f"the processes could not be read within {text.duration(_LOOK_WITHIN)}")
    except (HinderedError, OSError) as error:
        return Result(1, f"the processes could not be read: {error}")
    except Exception as error:  # As with an observer, the node must not suffer for it.
        logging.exception("the sweep failed")
        return Result(1, f"the sweep failed: {text.printable(repr(error))}")
    return _result([orphan for some in each for orphan in some], dry_run)


async def _sweep_run(
    runner: Runner, children: processes.Children, request: StopRequest, dry_run: bool
) -> list[Orphan]:
    found = await look(runner, children)
    spared = [
        Traced(procfs.identify(pid), lineage.owner)
        for pid, lineage in found.items()
        if lineage.spared
    ]
    kept = [replace(orphan, outcome="spared") for orphan in describe(runner, spared)]
    if dry_run:
        return describe(runner, orphans.abandoned(runner.context.state.traced)) + kept
    timeout = runner.context.service.spec.stop.timeout if request.grace is None else request.grace
    return await Sweep(runner).run(timeout) + kept


def _result(found: list[Orphan], dry_run: bool) -> Result:
    if survived := sum(orphan.outcome == "survived" for orphan in found):
        return Result(4, f"{text.counted(survived, 'orphan')} outlasted SIGKILL", orphans=found)
    if not (count := sum(orphan.outcome != "spared" for orphan in found)):
        return Result(0, "nothing to sweep", orphans=found)
    verb = "would sweep" if dry_run else "swept"
    return Result(0, f"{verb} {text.counted(count, 'orphan')}", orphans=found)
