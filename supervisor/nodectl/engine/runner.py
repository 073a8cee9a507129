"""Carries out the core's effects for one run, runs its hooks, and turns its journal into events."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import exits, probes, text
from nodectl.core import run as runs
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan
from nodectl.core.reports import ProcessEvidence
from nodectl.core.run import Tally
from nodectl.core.service import Phase, Service
from nodectl.engine import blocking, processes
from nodectl.engine.backend import Backend, Command, RefusedError
from nodectl.engine.context import Context, Shared, result_of
from nodectl.host.protocol import Entry, Signalled
from nodectl.linux import procfs
from nodectl.store import history

T = TypeVar("T")

BEFORE_START = "before_start"
AFTER_STOP = "after_stop"
_RETRY_AFTER = 0.5
_HEAD_START = 0.25
"""The warden's delay of the stop signal, so that the daemon can send it in the right order."""
_KILL_TIMEOUT = 3.0


class Runner:
    def __init__(
        self, shared: Shared, service: Service, make_backend: Callable[[Context], Backend]
    ) -> None:
        self.run = service.run
        self.following = False
        self.caught_up = False
        """Whether every entry that was in the journal when we connected has been acted on."""
        self._shared = shared
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._probing = False
        self._command = Command((), {})
        self._signalled: set[int] = set()
        """The PIDs that have had the stop signal."""
        self._before_kill: dict[int, ProcessEvidence] = {}
        self.context = Context(shared, service, self._update_probes)
        self.backend = make_backend(self.context)

    @property
    def has_keeper(self) -> bool:
        return self.context.service.live and not self.context.service.unlaunched

    # Probes

    def allow_probes(self) -> None:
        self._probing = True
        self._update_probes()

    def _update_probes(self) -> None:
        due = self.backend.probes_due() if self._probing else set()
        for name in self._probes.keys() - due:
            self._probes.pop(name).cancel()
        for name in sorted(due - self._probes.keys()):
            self._probes[name] = self._shared.tasks.spawn(self._probe(name))
        if self._probing and (ended := self.context.state.skipped.keys() - due):
            self.context.mark_skipped(ended.pop(), None)

    def _forget_probe(self, name: str) -> None:
        """Cancel a probe whose settings have changed. If it is still due, it starts again."""
        context = self.context
        if task := self._probes.pop(name, None):
            task.cancel()
        if helper := context.helper(name):
            self._shared.helpers.dismiss(helper)
        context.save(probes.without(context.state, name))

    async def _probe(self, name: str) -> None:
        if (helper := self.context.helper(name)) and helper.dismissed:
            await asyncio.wait([helper.task])
        await blocking.retry(
            partial(self.backend.probe, name), partial(self.context.mark_skipped, name)
        )
        self.context.mark_skipped(name, None)

    # Retries when the daemon lacks a resource

    async def _retry(self, doing: str, work: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `work`, retrying after each shortage or timeout. Warns only once."""
        warned = False

        def warn(why: str) -> None:
            nonlocal warned
            if not warned:
                warning = f"nodectl cannot {doing} for now: {why}"
                self.context.record("warning", text.printable(warning))
            warned = True

        return await blocking.retry(work, warn)

    def _signal(self, step: Callable[[], None]) -> None:
        """Call `step` now. After a shortage or timeout, retry it in a task until the next step."""

        async def again() -> None:
            step()

        if earlier := self._tasks.pop("signal", None):
            earlier.cancel()
        try:
            step()
        except blocking.NO_ANSWER:  # The warden still enforces the deadlines meanwhile.
            self._start("signal", self._retry("signal its processes", again))

    # State changes and effects from the core

    def on_change(self, old: Service, new: Service) -> None:
        context = self.context
        if new.live and old.spec is not new.spec:
            for name in probes.changed(old.spec, new.spec):
                self._forget_probe(name)
            if old.spec.log != new.spec.log:
                self._send_log_cap()
        if old.phase is Phase.STARTING and old.serving and new.stop_plan:
            context.save(replace(context.state, never_ready=old.why_not or None))
        if old.phase is Phase.DRAINING and new.phase is not Phase.DRAINING:
            helper = context.helper(runs.DRAIN)
            command = helper.outcome if helper else None
            if fault := runs.drain_fault(context.state, new.exit, command):
                context.save(replace(context.state, drain_fault=fault))
                context.record("drain", fault)
        context.changed()

    def perform(self, effect: e.Effect) -> None:
        context, keeper = self.context, self.context.keeper
        only_hooks = context.service.unlaunched or context.service.cleaning
        match effect:
            case e.Prepare():
                self._start("prepare", self._prepare())
            case e.Launch():
                argv, env = self._command.argv, {**context.environment(), **self._command.env}
                keeper.request = self._shared.keepers.request(
                    self.run, context.service.spec, argv, env
                )
                keeper.request["directory"] = self._command.directory or keeper.request["directory"]
                keeper.spawn()
                self.follow()
            case e.GiveUp(exit=ended):
                context.give_up(ended)
            case e.ArmDeadlines(plan=plan):
                term_at = min(plan.term_at + _HEAD_START, plan.kill_at)
                if not only_hooks:
                    waves = None
                    with contextlib.suppress(*blocking.NO_ANSWER):
                        waves = self.backend.waves(plan)
                    keeper.stop(context.service.spec.stop.signal, term_at, plan.kill_at, waves)
                for helper in self._shared.helpers.running(self.run):
                    helper.keeper.stop(signal.SIGTERM, term_at, plan.kill_at)
            case e.Drain(plan=plan):
                self._start("drain", self._drain(plan))
            case e.Terminate() if only_hooks:
                self._start("prepare", self._abandon())
            case e.Terminate(plan=plan):
                self._stop_drain()
                self._signal(partial(self.backend.terminate, plan))
                times = plan.term_at, plan.kill_at
                self._start(
                    "look", context.look_before_kill(*times, self._signalled, self._before_kill)
                )
            case e.Kill():
                if not only_hooks:
                    self._stop_drain()
                    self._signal(self.backend.before_kill)
                    keeper.stop_within(0)
                elif not context.service.cleaning:
                    self._start("prepare", self._abandon())
                for helper in self._shared.helpers.running(self.run):
                    helper.keeper.stop_within(0)
                self._start("kill", blocking.retry(self._ensure_kill))
            case e.CleanUp() if "clean up" in self._tasks:
                _arm_after_stop(context)
            case e.CleanUp(exit=ended):
                self._start("clean up", _after_stop(context, ended))
            case e.Report():
                self._report(effect)

    def close(self) -> None:
        self.context.closed, self._probing = True, False
        self._update_probes()
        for task in self._tasks.values():
            task.cancel()
        self.backend.close()

    def _start(self, name: str, work: Coroutine[None, None, None]) -> None:
        if earlier := self._tasks.get(name):
            earlier.cancel()
        self._tasks[name] = self._shared.tasks.spawn(work)

    async def _prepare(self) -> None:
        await self._shared.before_launch(self.context)
        try:
            await _before_start(self.context)
            self._command = await self._retry("launch it", self.backend.prepare)
        except RefusedError as refusal:
            self.context.post(e.Ended(self.run, refusal.exit))
        else:
            self.context.post(e.Prepared(self.run))

    async def _abandon(self) -> None:
        """End a run that was stopped while it was being prepared."""
        await self._shared.helpers.stop_all(self.run)
        self.context.post(e.Emptied(self.run))

    async def _drain(self, plan: StopPlan) -> None:
        fault = await self._retry("drain it", partial(self.backend.drain, plan))
        self.context.save(replace(self.context.state, drained=True, drain_fault=fault))
        self.context.post(e.Drained(self.run))

    def _stop_drain(self) -> None:
        if task := self._tasks.pop("drain", None):
            task.cancel()
        if helper := self.context.helper(runs.DRAIN):
            helper.stop()

    async def _ensure_kill(self) -> None:
        """Send SIGKILL from the daemon, unless the journal soon shows that the warden does."""
        await asyncio.sleep(_KILL_TIMEOUT)
        if not (self.context.service.cleaning or self.context.keeper.is_killing):
            # Only if the launcher is stuck too, and replaces neither warden nor keeper.
            self.context.keeper.kill_cgroup()
            for process in processes.members(self.context.keeper):
                procfs.send_signal(process.identity, signal.SIGKILL)

    def _report(self, end: e.Report) -> None:
        """Record how the run ended, and keep the report for whoever waits for it."""
        context, stored, name = self.context, self._shared.storage.state, self.run.service
        survivors = []
        with contextlib.suppress(*blocking.NO_ANSWER):  # The report then names none.
            survivors = context.evidence_now() if end.survived else []
        output = context.last_lines() if runs.needs_output(context.state, end.exit) else []
        report = runs.report(context.state, end, survivors, context.keeper.proved, output)
        if left := _left_in_shm(context.state.shared):
            report = replace(report, left_in_shm=left)
        stored.reports[name] = replace(report, at=time.monotonic())
        if end.survived:
            pids = text.listing([str(process.pid) for process in survivors])
            message = f"outlasted SIGKILL: {pids}" if survivors else str(report.unproved)
            context.record("survivor", message, report)
            return
        context.record("exit", end.exit.cause, report)
        if report.unproved:
            context.record("warning", f"cannot prove that nothing is left: {report.unproved}")
        stored.tallies[name] = stored.tallies.get(name, Tally()).plus(context.state, end)

    # The journal

    def _send_log_cap(self) -> None:
        cap = self.context.service.spec.log
        self.context.keeper.connection.send({"type": "cap", "size": cap.size, "total": cap.total})

    def follow(self) -> None:
        self.following = True
        self._send_log_cap()  # An earlier daemon may have died between a reload and this message.
        if self._shared.keepers.report_output and not self.context.service.spec.attached:
            self.context.keeper.connection.send({"type": "follow"})
        self._start("follow", self._follow())

    async def _follow(self) -> None:
        context, last, position = self.context, None, 0
        async for message in context.keeper.follow():
            if message["type"] == "watchdog":
                context.fed_watchdog = True
            elif message["type"] == "heard":
                context.heard(message["until"])
            elif message["type"] == "output" or message["type"] == "replayed":
                context.save(replace(context.state, dropped=message["dropped"]))
                self._shared.on_output(self.run.service)
                if message["type"] == "replayed":
                    context.fed_watchdog = True  # An earlier warden or daemon may have had one.
                    self.caught_up = True
                    self._shared.changes.announce()
            elif "at" in message:
                if message["type"] == "began":
                    position = 0
                    if (identity := tuple(message["keeper"])) != context.state.keeper:
                        context.save(replace(context.state, keeper=identity, heard=0))
                elif message["type"] == "ended":
                    last = message["last"]
                    self._shared.on_output(self.run.service)
                elif message["type"] == "signalled":
                    self._signalled.update(pid for pid, _ in message["named"])
                if (position := position + 1) > context.state.heard:
                    await self._retry("follow it", partial(self._act_on, message))
        self._probing = False
        self._update_probes()
        if not context.service.cleaning:
            finish = partial(self.backend.finish, last, context.keeper.proved)
            context.post(e.Ended(self.run, await self._retry("clean up after it", finish)))
            await self._shared.helpers.stop_all(self.run)
            context.post(e.Emptied(self.run))
        self.caught_up = True
        self._shared.changes.announce()

    async def _act_on(self, entry: Entry) -> None:
        """Act on a journal entry that the stored state does not yet count as handled."""
        context, ended = self.context, None
        match entry["type"]:
            case "began" if entry["remains"]:
                ended = Exit(Kind.LOST, "its keeper was killed")
            case "launched":
                pid = entry["leader"][0]
                if context.service.pid is None:
                    context.post(e.LeaderFound(self.run, pid))
                context.record("start", f"started as pid {pid}", history.Start(pid))
            case "refused":
                ended = exits.of_refusal(entry, context.keeper.began is not None)
            case "exited":
                ended = await self.backend.judge(runs.attributed(context.state, entry))
                if not ended and entry["label"] == "leader":
                    context.save(replace(context.state, detached=True))
            case "started":
                self.backend.on_started(entry)
            case "signalled":
                self._record_signal(entry)
        if ended:
            context.post(e.Ended(self.run, ended))
        context.save(runs.after_entry(context.state, entry))

    def _record_signal(self, entry: Signalled) -> None:
        name, targets = text.signal_name(entry["signal"]), runs.targets(entry)
        pids = text.listing([str(target.pid) for target in targets]) or f"{entry['count']} more"
        seen = [self._before_kill[t.pid] for t in targets if t.pid in self._before_kill]
        if entry["signal"] == signal.SIGKILL:
            self.context.record_kill(seen)
        details = history.Signal(name, entry["count"], targets)
        self.context.record("signal", f"{name} to {pids}", details)


# A hook starts only once the state that calls for it is stored, and its journal stays until the run
# is over. So it runs once, however often the daemon is replaced.


async def _before_start(context: Context) -> None:
    """Run the hook, if there is one. Raises `RefusedError` if it fails."""
    hooks = context.service.spec.hooks
    if not (hooks.before_start or context.has_helper(BEFORE_START)):
        return
    await context.stored()
    command = Command(hooks.before_start, {})
    helper = context.start_helper(BEFORE_START, command, time.monotonic() + hooks.timeout)
    await helper.result()
    if (result := result_of(helper)).exit.skipped:
        raise RefusedError(f"cannot run its before_start hook: {result.exit.cause}", skipped=True)
    if result.fault:
        context.save(replace(context.state, quote=tuple(text.last_lines(result.output))))
        raise RefusedError(f"its before_start hook {text.printable(result.exit.cause)}")


async def _after_stop(context: Context, ended: Exit) -> None:
    """Run the hook, note how it failed if it did, and tell the core."""
    hooks = context.service.spec.hooks
    if _time_left(context):
        await context.stored()
    fault: str | None = "was skipped, since the stop left no time"
    while _time_left(context) or context.has_helper(AFTER_STOP):
        command = Command(hooks.after_stop, _variables(ended))
        helper = context.start_helper(AFTER_STOP, command, time.monotonic() + hooks.timeout)
        _arm_after_stop(context)
        fault, tried = (await helper.result()).fault, result_of(helper).exit
        if not (tried.skipped and tried.kind is Kind.NOT_LAUNCHED):
            break
        await context.dismiss_helper(AFTER_STOP)
        await asyncio.sleep(_RETRY_AFTER)
    _conclude(context, fault)


def catch_up_on_hook(context: Context) -> None:
    """Close a run whose `after_stop` hook ended under an earlier daemon, ahead of any later run."""
    if context.service.cleaning and (helper := context.helper(AFTER_STOP)) and helper.task.done():
        _conclude(context, helper.task.result().fault)


def _conclude(context: Context, fault: str | None) -> None:
    if fault:
        fault = text.printable(f"the after_stop hook {fault}")
        context.save(replace(context.state, hook_fault=fault))
        context.record("warning", fault)
    context.post(e.CleanedUp(context.run))


def _arm_after_stop(context: Context) -> None:
    """Give the warden the stop's deadline for the hook, so that it holds if the daemon hangs."""
    if (helper := context.helper(AFTER_STOP)) and (plan := context.service.stop_plan):
        helper.keeper.stop(signal.SIGTERM, plan.hook_kill_at, plan.hook_kill_at)


def _time_left(context: Context) -> bool:
    plan = context.service.stop_plan
    return plan is not None and time.monotonic() < plan.hook_kill_at


def _variables(ended: Exit) -> dict[str, str]:
    return {
        "NODECTL_EXIT_KIND": ended.kind.value,
        "NODECTL_EXIT_CAUSE": ended.cause,
        "NODECTL_EXIT_CODE": "" if ended.code is None else str(ended.code),
        "NODECTL_EXIT_SIGNAL": text.signal_name(ended.signal) if ended.signal else "",
    }


def _left_in_shm(files: Mapping[str, int]) -> list[str]:
    """Return the paths of the files in /dev/shm that still exist with the same inode."""
    found = []
    for name, inode in sorted(files.items()):
        with contextlib.suppress(OSError):
            if os.lstat(path := f"/dev/shm/{name}").st_ino == inode:
                found.append(path)
    return found
