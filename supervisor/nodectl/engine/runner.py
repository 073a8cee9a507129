"""Carries out the core's effects for one run, and turns its journal into events."""

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import exits, text
from nodectl.core import run as runs
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan
from nodectl.core.run import Tally
from nodectl.core.service import Phase, Service
from nodectl.engine import hooks, shared_memory
from nodectl.engine.context import Context, Shared
from nodectl.engine.driver import Command, Driver, RefusedError, RunContext
from nodectl.host.protocol import Entry, Signalled
from nodectl.store import history

_HEAD_START = 0.25
"""How long the warden leaves the stop signal to the daemon, which knows the right order."""
_KEEPER_PATIENCE = 1.5


class Runner:
    def __init__(
        self, shared: Shared, service: Service, make_driver: Callable[[RunContext], Driver]
    ) -> None:
        self.run = service.run
        self.following = False
        self.caught_up = False
        """Whether all that its journal held when we connected has been acted on."""
        self._shared = shared
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._probing = False
        self._command = Command((), {})
        self.context = Context(shared, service, self._update_probes)
        self.driver = make_driver(self.context)

    @property
    def has_keeper(self) -> bool:
        return self.context.service.live and not self.context.service.unlaunched

    # Probes

    def allow_probes(self) -> None:
        self._probing = True
        self._update_probes()

    def _update_probes(self) -> None:
        due = self.driver.probes_due() if self._probing else set()
        for name in self._probes.keys() - due:
            self._probes.pop(name).cancel()
        for name in sorted(due - self._probes.keys()):
            self._probes[name] = self._shared.tasks.spawn(self.driver.probe(name))
        if self._probing and (ended := self.context.state.hindered.keys() - due):
            self.context.hindered(ended.pop(), None)

    # What the core has decided

    def on_change(self, old: Service, new: Service) -> None:
        context = self.context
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
                keeper.spawn()
                self.follow()
            case e.GiveUp(exit=ended):
                context.give_up(ended)
            case e.ArmDeadlines(plan=plan):
                term_at = min(plan.term_at + _HEAD_START, plan.kill_at)
                if not only_hooks:
                    waves = self.driver.waves(plan)
                    keeper.stop(context.service.spec.stop.signal, term_at, plan.kill_at, waves)
                for helper in self._shared.helpers.running(self.run):
                    helper.keeper.stop(signal.SIGTERM, term_at, plan.kill_at)
            case e.Drain(plan=plan):
                self._start("drain", self._drain(plan))
            case e.Terminate() if only_hooks:
                self._start("prepare", self._abandon())
            case e.Terminate(plan=plan):
                self._stop_drain()
                self.driver.terminate(plan)
            case e.Kill():
                if not only_hooks:
                    self._stop_drain()
                    self.driver.before_kill()
                    keeper.stop_within(0)
                elif not context.service.cleaning:
                    self._start("prepare", self._abandon())
                for helper in self._shared.helpers.running(self.run):
                    helper.keeper.stop_within(0)
                self._start("kill", self._ensure_kill())
            case e.CleanUp() if "clean up" in self._tasks:
                hooks.arm_after_stop(context)
            case e.CleanUp(exit=ended):
                self._start("clean up", hooks.after_stop(context, ended))
            case e.Report():
                self._report(effect)

    def close(self) -> None:
        self.context.closed, self._probing = True, False
        self._update_probes()
        for task in self._tasks.values():
            task.cancel()
        self.driver.close()

    def _start(self, name: str, work: Coroutine[None, None, None]) -> None:
        if earlier := self._tasks.get(name):
            earlier.cancel()
        self._tasks[name] = self._shared.tasks.spawn(work)

    async def _prepare(self) -> None:
        await self._shared.before_launch(self.context)
        try:
            await hooks.before_start(self.context)
            self._command = await self.driver.prepare()
        except RefusedError as refusal:
            self.context.post(e.Ended(self.run, refusal.exit))
        else:
            self.context.post(e.Prepared(self.run))

    async def _abandon(self) -> None:
        """End a run that was stopped while it was being prepared."""
        await self._shared.helpers.stop_all(self.run)
        self.context.post(e.Emptied(self.run))

    async def _drain(self, plan: StopPlan) -> None:
        fault = await self.driver.drain(plan)
        self.context.save(replace(self.context.state, drained=True, drain_fault=fault))
        self.context.post(e.Drained(self.run))

    def _stop_drain(self) -> None:
        if task := self._tasks.pop("drain", None):
            task.cancel()
        if helper := self.context.helper(runs.DRAIN):
            helper.stop()

    async def _ensure_kill(self) -> None:
        """Step in if the journal does not soon say that SIGKILL is being sent."""
        await asyncio.sleep(_KEEPER_PATIENCE)
        if not self.context.service.cleaning:
            self.context.keeper.kill_unless_killing()
        for helper in self._shared.helpers.running(self.run):
            helper.keeper.kill_unless_killing()
        await asyncio.sleep(_KEEPER_PATIENCE)
        if not (self.context.service.cleaning or self.context.keeper.is_killing):
            # Only if the launcher is stuck too, and replaces neither warden nor keeper.
            self.context.keeper.kill_cgroup()
            for process in self.context.members():
                self.context.send_signal(process, signal.SIGKILL)

    def _report(self, end: e.Report) -> None:
        """Record how the run ended, and keep the report for whoever waits for it."""
        context, stored, name = self.context, self._shared.storage.state, self.run.service
        survivors = context.evidence_now() if end.survived else []
        output = context.last_lines() if runs.needs_output(context.state, end.exit) else []
        report = runs.report(context.state, end, survivors, context.keeper.proved, output)
        if left := shared_memory.still_there(context.state.shared):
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

    def follow(self) -> None:
        self.following = True
        if self._shared.keepers.report_output and not self.context.service.spec.attached:
            self.context.keeper.connection.send({"type": "follow"})
        self._start("follow", self._follow())

    async def _follow(self) -> None:
        context, last, position = self.context, None, 0
        async for message in context.keeper.follow():
            if message["type"] == "watchdog":
                context.fed_watchdog = True
            elif message["type"] == "output" or message["type"] == "replayed":
                context.save(replace(context.state, dropped=message["dropped"]))
                self._shared.on_output(self.run.service)
                if message["type"] == "replayed":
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
                if (position := position + 1) > context.state.heard:
                    await self._act_on(message)
        self._probing = False
        self._update_probes()
        if not context.service.cleaning:
            context.post(e.Ended(self.run, await self.driver.finish(last, context.keeper.proved)))
            await self._shared.helpers.stop_all(self.run)
            context.post(e.Emptied(self.run))
        self.caught_up = True
        self._shared.changes.announce()

    async def _act_on(self, entry: Entry) -> None:
        """Act on an entry that no daemon has acted on, as far as the stored state knows."""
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
                ended = exits.of_refusal(entry["error"], context.keeper.began is not None)
            case "exited":
                ended = await self.driver.judge(runs.attributed(context.state, entry))
                if not ended and entry["label"] == "leader":
                    context.save(replace(context.state, detached=True))
            case "started":
                self.driver.on_started(entry)
            case "signalled":
                self._record_signal(entry)
        if ended:
            context.post(e.Ended(self.run, ended))
        context.save(runs.after_entry(context.state, entry))

    def _record_signal(self, entry: Signalled) -> None:
        name, targets = text.signal_name(entry["signal"]), runs.targets(entry)
        pids = text.listing([str(target.pid) for target in targets]) or f"{entry['count']} more"
        details = history.Signal(name, entry["count"], targets)
        self.context.record("signal", f"{name} to {pids}", details)
