"""Passes each event through the core, in order, and each effect to the runner of its run."""

import asyncio
import collections
import math
import time
from collections.abc import Callable

from nodectl.core import events as e
from nodectl.core import health, order
from nodectl.core import node as core
from nodectl.core.ids import RunId
from nodectl.core.service import Service
from nodectl.core.spec import ServiceSpec
from nodectl.engine.backend import Backend
from nodectl.engine.connections import LauncherConnection
from nodectl.engine.context import Context, Shared
from nodectl.engine.keepers import Helpers, Keepers
from nodectl.engine.observer import Observers
from nodectl.engine.runner import Runner
from nodectl.engine.stacks import Dumper
from nodectl.engine.storage import Disk, Recorder, Storage, request_event
from nodectl.engine.tasks import Changes, Pauses, Tasks
from nodectl.host.folder import Folder
from nodectl.host.protocol import Handover
from nodectl.store.state import State

_RECHECK_AFTER = 1.0


class Engine:
    """Runs the core. Until `resume`, it takes events but launches, probes and signals nothing."""

    def __init__(
        self,
        state: State,
        launcher: LauncherConnection,
        handover: Handover,
        make_backend: Callable[[Context], Backend],
    ) -> None:
        self.state = state
        self.launcher = launcher
        self.folder = Folder(handover["folder"])
        self.tasks = Tasks()
        self.changes = Changes()
        """Announces every change that could show in the node's status."""
        self.disk = Disk(self.folder, self.changes.announce)
        self.recorder = Recorder(self.folder.events, state, self.disk)
        self.storage = Storage(self.folder.node, state, self.recorder, self.disk)
        self.observers = Observers(self.recorder, self.changes)
        self.keepers = Keepers(self.disk, launcher, state.launch, handover, self.recorder.warn)
        self.helpers = Helpers(self.keepers, self.tasks)
        self.runners: dict[str, Runner] = {}
        """By service."""
        self.pauses = Pauses(lambda seconds: self.post(e.Paused(seconds)))
        self._shared = Shared(
            self.storage,
            self.recorder,
            self.keepers,
            self.helpers,
            self.tasks,
            self.changes,
            self.post,
            self._exports_for,
            self.observers.on_output,
            self.observers.before_launch,
            self.pauses,
            Dumper(self.helpers, state.launch.invocation.env),
        )
        self.told_ready = False
        """Whether this daemon has sent READY=1 to systemd."""
        self.flushing = False
        """Whether `nodectl run` still has output to write to the console."""
        self.deadline = math.inf
        """When a stop that was asked for must be over."""
        self._make_backend = make_backend
        self._mailbox: collections.deque[e.NodeEvent] = collections.deque()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self.resumed = False

    @property
    def node(self) -> core.Node:
        return self.state.node

    @property
    def is_done(self) -> bool:
        return self.node.over and not self.flushing

    def resume(self) -> None:
        self.resumed = True
        for service in self.node.services.values():
            self._arm(service)
        if shutdown := self.node.shutdown:
            self.announce_shutdown()
            if not shutdown.culprit:
                self._limit_stop(shutdown.request, shutdown.began)
        self.post(e.Resumed())
        for runner in self.runners.values():
            runner.allow_probes()
        self.tell_budget()

    def tell_budget(self) -> None:
        self.launcher.send({"type": "budget", "seconds": self._longest_stop()})

    def _longest_stop(self) -> float:
        return order.longest_stop([service.spec for service in self.node.services.values()])

    def _limit_stop(self, request: order.StopRequest, began: float) -> None:
        if request.grace is not None:
            self.deadline = min(self.deadline, began + request.grace)
        elif self.deadline == math.inf:
            self.deadline = began + self._longest_stop()

    # Events in

    def post(self, event: e.NodeEvent) -> None:
        self._mailbox.append(event)
        if len(self._mailbox) > 1:  # Re-entered from an effect: the outer call's loop handles it.
            return
        try:
            while self._mailbox:
                self._step(self._mailbox[0])
                self._mailbox.popleft()
        except Exception as error:
            self.tasks.fail(error)

    def _step(self, event: e.NodeEvent) -> None:
        before = self.node
        outcome = core.step(before, event, time.monotonic())
        self.state.node = outcome.node
        if (shutdown := outcome.node.shutdown) and not before.shutdown:
            self.recorder.add_once(request_event("stop", "the node", shutdown.request))
        if isinstance(event, e.ShutdownAsked):
            self._limit_stop(event.request, time.monotonic())
        if shutdown and (not before.shutdown or isinstance(event, e.ShutdownAsked)):
            self.announce_shutdown()
        for effect in outcome.effects:
            self._perform(effect)
        changes = [(old, new) for old, new in outcome.changes if old != new]
        for old, new in changes:
            self._note_change(old, new)
        if changes or not isinstance(event, e.RunEvent):
            self.changes.announce()
            self.storage.touch()
        if before.strict_until and not outcome.node.strict_until:
            self.storage.save()  # So that a new daemon does not take a crash for a failed start.

    def _note_change(self, old: Service, new: Service) -> None:
        self._arm(new)
        if told := health.transition(old, new):
            self.recorder.of_run(new.run, *told)
            if old.ready != new.ready and old.phase is new.phase:
                self.storage.save_within(0)  # No journal would tell a new daemon of this change.
        if (runner := self.runners.get(new.spec.name)) and runner.run == new.run:
            runner.on_change(old, new)

    def announce_shutdown(self) -> None:
        times = [s.stop_plan.end_at for s in self.node.services.values() if s.stop_plan]
        kill_at = max([*times, time.monotonic()])
        self.launcher.send({"type": "stopping", "kill_at": kill_at})
        microseconds = int((kill_at - time.monotonic() + 2 * order.KILL_WAIT) * 1e6)
        # After STOPPING=1, a recent systemd ignores the READY=1 that a clean exit needs.
        text = "STOPPING=1\n" * self.told_ready + f"EXTEND_TIMEOUT_USEC={microseconds}"
        self.launcher.send({"type": "notify", "text": text})

    def _arm(self, service: Service, at_least: float = 0.0) -> None:
        name = service.spec.name
        if timer := self._timers.pop(name, None):
            timer.cancel()
        if service.timer is not None and self.resumed:
            # The loop's clock is coarser than ours, and the core drops a timer that fires early.
            wait = max(service.timer - time.monotonic(), at_least) + 0.002
            self._timers[name] = asyncio.get_running_loop().call_later(wait, self._on_timer, name)

    def _on_timer(self, name: str) -> None:
        self.pauses.last()  # A pause that has just ended moves the timer.
        run = runner.context if (runner := self.runners.get(name)) else None
        # Put off the start timeout while probes are skipped: the service may be ready.
        unprobed = run and run.service.serving and run.state.skipped
        if not unprobed:
            self.post(e.TimePassed(name))
        if service := self.node.services.get(name):
            self._arm(service, at_least=_RECHECK_AFTER if unprobed else 0.0)

    # Effects out

    def _perform(self, effect: e.Effect) -> None:
        name = effect.run.service
        if isinstance(effect, e.Prepare):
            if not (service := self.node.services.get(name)) or service.run != effect.run:
                return
            self.runner_for(service)
        if not (runner := self.runners.get(name)) or runner.run != effect.run:
            return
        if self.resumed or isinstance(effect, e.Report):  # `Resumed` repeats the other effects.
            runner.perform(effect)
        if isinstance(effect, e.Abandon) or (isinstance(effect, e.Report) and not effect.survived):
            self._close(runner)

    def runner_for(self, service: Service) -> Runner:
        """Return the runner of the service's current run, which is made if need be."""
        if earlier := self.runners.get(service.spec.name):
            if earlier.run == service.run:
                return earlier
            self._close(earlier)
        runner = self.runners[service.spec.name] = Runner(self._shared, service, self._make_backend)
        if self.resumed:
            runner.allow_probes()
        return runner

    def _close(self, runner: Runner) -> None:
        del self.runners[runner.run.service]
        runner.close()
        self.state.runs.pop(str(runner.run), None)
        self.storage.after_save(lambda: self._forget(runner.run))

    def _forget(self, run: RunId) -> None:
        for helper in self.helpers.of(run):
            self.helpers.dismiss(helper)
        self.keepers.forget(run)

    def _exports_for(self, spec: ServiceSpec) -> dict[str, str]:
        if not spec.after:
            return {}
        graph = order.graph(service.spec for service in self.node.services.values())
        exports: dict[str, str] = {}
        for group in order.dependencies_of([spec.group], graph) & self.runners.keys():
            exports |= self.runners[group].backend.exports(spec)
        return exports
