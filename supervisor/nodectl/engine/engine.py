"""One mailbox: every event goes through the core, and every effect to the runner of its run."""

import asyncio
import collections
import time
from collections.abc import Callable

from nodectl.core import events as e
from nodectl.core import health, order
from nodectl.core import node as core
from nodectl.core.ids import RunId
from nodectl.core.service import Service
from nodectl.core.spec import ServiceSpec
from nodectl.engine.connections import LauncherConnection
from nodectl.engine.context import Shared
from nodectl.engine.disk import Disk
from nodectl.engine.driver import Driver, RunContext
from nodectl.engine.helpers import Helpers
from nodectl.engine.keepers import Keepers
from nodectl.engine.observers import Observers
from nodectl.engine.recorder import Recorder, request_event
from nodectl.engine.runner import Runner
from nodectl.engine.storage import Storage
from nodectl.engine.tasks import Changes, Tasks
from nodectl.host.folder import Folder
from nodectl.host.protocol import Handover
from nodectl.store.state import State


class Engine:
    """Until `resume` is called, it takes in events, but launches, probes and signals nothing."""

    def __init__(
        self,
        state: State,
        launcher: LauncherConnection,
        handover: Handover,
        make_driver: Callable[[RunContext], Driver],
    ) -> None:
        self.state = state
        self.launcher = launcher
        self.folder = Folder(handover["folder"])
        self.tasks = Tasks()
        self.changes = Changes()
        """Announces every change of what others can see of the node."""
        self.disk = Disk(self.folder, self.changes.announce)
        self.recorder = Recorder(self.folder.events, state, self.disk)
        self.storage = Storage(self.folder.node, state, self.recorder, self.disk)
        self.observers = Observers(self.recorder, self.changes)
        self.keepers = Keepers(self.disk, launcher, state.launch, handover, self.recorder.warn)
        self.helpers = Helpers(self.keepers, self.tasks)
        self.runners: dict[str, Runner] = {}
        """By service."""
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
        )
        self._make_driver = make_driver
        self._mailbox: collections.deque[e.NodeEvent] = collections.deque()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self.resumed = False

    @property
    def node(self) -> core.Node:
        return self.state.node

    def resume(self) -> None:
        self.resumed = True
        for service in self.node.services.values():
            self._arm(service)
        if self.node.shutdown:
            self._announce_shutdown()
        self.post(e.Resumed())
        for runner in self.runners.values():
            runner.allow_probes()
        self.tell_budget()

    def tell_budget(self) -> None:
        specs = [service.spec for service in self.node.services.values()]
        self.launcher.send({"type": "budget", "seconds": order.longest_stop(specs)})

    # Events in

    def post(self, event: e.NodeEvent) -> None:
        self._mailbox.append(event)
        if len(self._mailbox) > 1:  # An effect has called us, and the loop below will get to it.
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
        if shutdown and (not before.shutdown or isinstance(event, e.ShutdownAsked)):
            self._announce_shutdown()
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

    def _announce_shutdown(self) -> None:
        times = [s.stop_plan.end_at for s in self.node.services.values() if s.stop_plan]
        kill_at = max([*times, time.monotonic()])
        self.launcher.send({"type": "stopping", "kill_at": kill_at})
        microseconds = int((kill_at - time.monotonic() + 2 * order.KILL_WAIT) * 1e6)
        text = f"STOPPING=1\nEXTEND_TIMEOUT_USEC={microseconds}"
        self.launcher.send({"type": "notify", "text": text})

    def _arm(self, service: Service) -> None:
        name = service.spec.name
        if timer := self._timers.pop(name, None):
            timer.cancel()
        if service.timer is not None and self.resumed:
            # The loop's clock is coarser than ours, and the core drops a timer that fires early.
            wait = service.timer - time.monotonic() + 0.002
            self._timers[name] = asyncio.get_running_loop().call_later(wait, self._ring, name)

    def _ring(self, name: str) -> None:
        self.post(e.TimePassed(name))
        if service := self.node.services.get(name):
            self._arm(service)

    # Effects out

    def _perform(self, effect: e.Effect) -> None:
        name = effect.run.service
        if isinstance(effect, e.Prepare):
            if not (service := self.node.services.get(name)) or service.run != effect.run:
                return
            self.runner_for(service)
        if not (runner := self.runners.get(name)) or runner.run != effect.run:
            return
        if self.resumed or isinstance(effect, e.Report):  # The others recur on `Resumed`.
            runner.perform(effect)
        if isinstance(effect, e.Abandon) or (isinstance(effect, e.Report) and not effect.survived):
            self._close(runner)

    def runner_for(self, service: Service) -> Runner:
        """Return the runner of the service's current run, which is made if need be."""
        if earlier := self.runners.get(service.spec.name):
            if earlier.run == service.run:
                return earlier
            self._close(earlier)
        runner = self.runners[service.spec.name] = Runner(self._shared, service, self._make_driver)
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
        for group in order.needed_by([spec.group], graph) & self.runners.keys():
            exports |= self.runners[group].driver.exports()
        return exports
