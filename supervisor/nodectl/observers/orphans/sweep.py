"""Records each run's owners and orphans, and stops orphans: the stop signal, then SIGKILL."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Sequence

from msgspec import to_builtins
from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.answers import Result, failure
from nodectl.core.order import KILL_WAIT, StopRequest
from nodectl.core.records import Identity, Lineage, Traced
from nodectl.core.reports import Orphan
from nodectl.engine import processes
from nodectl.engine.engine import Engine
from nodectl.engine.runner import Runner
from nodectl.engine.storage import request_event
from nodectl.host import trees
from nodectl.linux import procfs
from nodectl.linux.fs import OutOfResourcesError
from nodectl.observers.orphans import rules
from nodectl.store import history

MOST_NAMED = 20
_LOOK_WITHIN = 10.0
_STRAGGLERS_FOR = 1.0
"""How long after SIGKILL a new orphan joins a sweep. It may be the last fork of one just killed."""


async def look(runner: Runner, children: processes.Children | None = None) -> dict[int, Lineage]:
    """Return the lineage of each of the run's processes, and store their owners and deadlines.

    Pass `children` to share one scan of /proc. Raises TimeoutError if it takes too long, as when
    Ray's disk hangs, and OutOfResourcesError if the daemon lacks the descriptors for it.
    """
    context, keeper = runner.context, runner.context.keeper
    async with asyncio.timeout(_LOOK_WITHIN):
        members = await context.read(
            lambda: [*map(processes.member, processes.members(keeper, children))], _LOOK_WITHIN
        )
        known = {record.identity: record.owner for record in context.state.traced if record.owner}
        if (found := await runner.backend.trace(members, known)) is None:
            found = rules.by_parents(context.service, members, runner.backend.roles(members))
    # Read the records again: a concurrent `look` may have stored newer processes meanwhile.
    live = [record for record in context.state.traced if procfs.find(record.identity)]
    found = rules.despite_disk_waits(live, members, found)
    store(runner, rules.after_look(live, members, found, time.monotonic()))
    return found


def store(runner: Runner, records: tuple[Traced, ...]) -> None:
    runner.context.save(replace(runner.context.state, traced=records))


def is_watched(runner: Runner) -> bool:
    """Return whether to watch the run for orphans. If it is ending, its stop ends them too."""
    return runner.context.service.serving and not runner.context.closed


def describe(runner: Runner, records: Sequence[Traced]) -> list[Orphan]:
    """Return an `Orphan` for each of these processes that is still alive."""
    found = [(record, procfs.find(record.identity)) for record in records]
    return [
        Orphan(
            pid=process.pid,
            command=text.shorten(text.command_line(procfs.safe_argv(process)), 300),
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
        self._met: dict[Identity, Orphan] = {}

    async def run(self, timeout: float, abandoned_by: float = float("inf")) -> list[Orphan]:
        """Stop the processes abandoned by `abandoned_by`. SIGKILL follows within `timeout`."""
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
            store(runner, rules.doomed(runner.context.state.traced, fresh, kill_at))
            late = [record for record in due if now >= min(record.kill_at or kill_at, kill_at)]
            if now < kill_at + trees.TRACKER_GRACE:
                fresh, late = _without_trackers(fresh), _without_trackers(late)
            self._send(fresh if now < kill_at else [], runner.context.service.spec.stop.signal)
            self._send(late, signal.SIGKILL)
            if due:
                await asyncio.sleep(min(0.02 + (now - began) / 10, max(kill_at - now, 0.05)))
        return sorted(self._met.values(), key=lambda orphan: orphan.pid)

    def _due(self, abandoned_by: float) -> list[Traced]:
        """Return what is left to sweep, oldest first, so that no parent replaces its children."""
        records = self._runner.context.state.traced if is_watched(self._runner) else ()
        due = {*rules.abandoned(records, abandoned_by), *(r for r in records if r.kill_at)}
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
        """Set the outcome of these processes, and return those for which it has changed."""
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
    return [record for record, p in found if not (p and trees.is_tracker_process(p))]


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
        children = await processes.scan()
        each = await asyncio.gather(*(_sweep_run(r, children, request, dry_run) for r in runners))
    except TimeoutError:
        return failure(f"the processes could not be read within {text.duration(_LOOK_WITHIN)}")
    except (OutOfResourcesError, OSError) as error:
        return failure(f"the processes could not be read: {error}")
    except Exception as error:  # As in an observer, a bug here must not harm the node.
        logging.exception("the sweep failed")
        return failure(f"the sweep failed: {text.printable(repr(error))}")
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
        return describe(runner, rules.abandoned(runner.context.state.traced)) + kept
    timeout = runner.context.service.spec.stop.timeout if request.grace is None else request.grace
    return await Sweep(runner).run(timeout) + kept


def _result(found: list[Orphan], dry_run: bool) -> Result:
    if survived := sum(orphan.outcome == "survived" for orphan in found):
        return Result(
            code=4,
            message=f"{text.counted(survived, 'orphan')} outlasted SIGKILL",
            orphans=to_builtins(found),
        )
    if not (count := sum(orphan.outcome != "spared" for orphan in found)):
        return Result(code=0, message="nothing to sweep", orphans=to_builtins(found))
    verb = "would sweep" if dry_run else "swept"
    return Result(
        code=0, message=f"{verb} {text.counted(count, 'orphan')}", orphans=to_builtins(found)
    )
