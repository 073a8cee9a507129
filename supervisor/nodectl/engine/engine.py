"""One mailbox: every event goes through the core, and every effect to the runner of its run."""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from nodectl.core import events as e
from nodectl.core import node as core
from nodectl.core import order
from nodectl.core.order import StopRequest
from nodectl.core.service import Service
from nodectl.core.spec import ServiceSpec
from nodectl.engine import reports
from nodectl.engine.driver import Driver
from nodectl.engine.keepers import Keepers
from nodectl.engine.links import LauncherLink
from nodectl.engine.runner import Runner
from nodectl.host import procfs, records
from nodectl.host.folder import Folder
from nodectl.host.launcher import Handover
from nodectl.host.procfs import Identity
from nodectl.host.wire import Message
from nodectl.store import history
from nodectl.store import state as stored
from nodectl.store.state import State, Tally

T = TypeVar("T")

_SAVE_AFTER = 0.05
_SYNC_AFTER = 1.0
_RETRY_SAVE_AFTER = 2.0


class Engine:
    def __init__(
        self,
        folder: Folder,
        state: State,
        launcher: LauncherLink,
        handover: Handover,
        make_driver: Callable[[Runner], Driver],
    ) -> None:
        self.folder = folder
        self.state = state
        self.launcher = launcher
        self.make_driver = make_driver
        self.keepers = Keepers(folder, launcher, state.launch, handover, self.warn)
        self.runners: dict[str, Runner] = {}
        self.revision = 0
        """Counts changes, for whoever caches something about the node."""
        self.on_output: Callable[[str], None] = lambda service: None
        self.broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done when a task has failed, after which nothing here can be trusted."""
        self._loop = asyncio.get_running_loop()
        self._mailbox: collections.deque[e.NodeEvent] = collections.deque()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._changed = asyncio.Event()
        self._history = history.Writer(folder.events)
        self._listeners: list[Callable[[history.Event], None]] = []
        self._heard_until = state.heard_until
        self._saving: asyncio.TimerHandle | None = None
        self._syncing: asyncio.TimerHandle | None = None
        self._save_cost = 0.0
        self._finished_runs: list[str] = []
        self._held = True
        self._closed = False

    @property
    def node(self) -> core.Node:
        return self.state.node

    # Events in

    def post(self, event: e.NodeEvent) -> None:
        self._mailbox.append(event)
        if len(self._mailbox) > 1:  # We were called by an effect: the loop below will get to it.
            return
        try:
            while self._mailbox:
                self._step(self._mailbox[0])
                self._mailbox.popleft()
        except Exception as error:
            self._break(error)

    def _step(self, event: e.NodeEvent) -> None:
        before = self.node
        outcome = core.step(before, event, time.monotonic())
        self.state.node = outcome.node
        if outcome.node.shutdown and (not before.shutdown or isinstance(event, e.ShutdownAsked)):
            self._announce_shutdown(first=not before.shutdown)
        if not self._held:
            for effect in outcome.effects:
                self._perform(effect)
        for old, new in outcome.changes:
            self._arm(new)
            reports.note_change(self, old, new)
        self.touch()
        if before.strict_until and not outcome.node.strict_until:
            self.save()  # Or a new daemon would take the next crash for a failed start.

    def _announce_shutdown(self, first: bool) -> None:
        times = [s.order.kill_at for s in self.node.services.values() if s.order]
        kill_at = max([*times, time.monotonic()])
        self.launcher.send("stopping", kill_at=kill_at)
        seconds = kill_at - time.monotonic() + 2 * order.KILL_WAIT
        self.launcher.send("notify", text=f"STOPPING=1\nEXTEND_TIMEOUT_USEC={int(seconds * 1e6)}")
        if first and (shutdown := self.node.shutdown):
            self.record_request("stop", "the node", shutdown.request)

    def _arm(self, service: Service) -> None:
        name = service.spec.name
        if timer := self._timers.pop(name, None):
            timer.cancel()
        if service.timer is not None:
            # The loop's clock is coarser than ours, and a timer that fires early is dropped.
            wait = service.timer - time.monotonic() + 0.002
            self._timers[name] = self._loop.call_later(wait, self._ring, name)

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
            self.runners[name] = Runner(self, service)
        if not (runner := self.runners.get(name)) or runner.run != effect.run:
            return
        runner.perform(effect)
        if isinstance(effect, e.Report):
            reports.note_end(runner, effect)
        if isinstance(effect, e.Abandon) or (isinstance(effect, e.Report) and not effect.survived):
            self.runners.pop(name).close()
            self.state.notes.pop(str(effect.run), None)
            self._finished_runs.append(str(effect.run))

    # Taking over

    def adopt(self) -> None:
        """Match the stored state with the keepers that exist. Nothing is done until `resume`."""
        latest: dict[str, int] = {}
        known = self.folder.known_runs()
        for run in known:
            name, _, number = run.partition("@")
            if number.isdigit():
                latest[name] = max(latest.get(name, 0), int(number))
        for name, newest in latest.items():
            self.post(e.Discovered(e.Run(name, newest)))
        for name, service in self.node.services.items():
            if service.live:
                self.runners[name] = Runner(self, service)
                self.runners[name].follow()
        current = {str(runner.run) for runner in self.runners.values()}
        draining = {f"{s.run}+drain" for s in self.node.services.values() if s.phase == "draining"}
        for run in set(known) - current:
            request = self.keepers.request(run, ServiceSpec(run, run, ()), (), {})
            kept = self.keepers.follow_helper(request, spawn=False)
            if run not in draining:
                kept.stop_within(0)

    def resume(self) -> None:
        self._held = False
        for service in self.node.services.values():
            self._arm(service)
        if self.node.shutdown:
            self._announce_shutdown(first=False)
        self.post(e.Resumed())
        self.tell_budget()

    def tell_budget(self) -> None:
        specs = [service.spec for service in self.node.services.values()]
        self.launcher.send("budget", seconds=order.longest_stop(specs))

    def recorded_keeper(self, run: str) -> Identity | None:
        """For a keeper that has been frozen since before this daemon began."""
        with contextlib.suppress(records.UnreadableError, LookupError, TypeError):
            began = (records.read(self.folder.journal(run)) or {})["entries"][0]
            if procfs.is_this_boot(began["boot"]):
                return began["keeper"][0], began["keeper"][1]
        return None

    def is_news(self, message: Message) -> bool:
        """Whether no daemon has heard this message from a keeper before."""
        at: float = message.get("at", 0.0)
        self.state.heard_until = max(self.state.heard_until, at)
        return at > self._heard_until

    # Tasks and waiting

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._break(error)

    def _break(self, error: BaseException) -> None:
        logging.error("the daemon failed", exc_info=error)
        if not self.broken.done():
            self.broken.set_result(None)

    def wake(self) -> None:
        """What others see of the node has changed."""
        self.revision += 1
        self._changed.set()
        self._changed.clear()

    def touch(self) -> None:
        """The state has changed."""
        self.wake()
        self.save_within(_SAVE_AFTER + 10 * self._save_cost)

    async def changed(self, timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    # Storing

    def save_within(self, seconds: float) -> None:
        if self._saving and self._saving.when() > self._loop.time() + seconds:
            self._saving.cancel()
            self._saving = None
        self._saving = self._saving or self._loop.call_later(seconds, self.save)

    def save_if_changed(self) -> None:
        if self._saving:
            self.save()

    def save(self) -> bool:
        if self._saving:
            self._saving.cancel()
        self._saving = None
        if self._closed:
            return False
        began = time.monotonic()
        self._history.flush()
        saved = stored.save(self.folder.node, self.state)
        self._save_cost = min(time.monotonic() - began, 0.2)
        # Only now: a daemon that starts from the older state needs their journals. On a full
        # disk they go all the same, or a crash loop would use up the launcher's descriptors.
        self._forget_finished_runs()
        if not saved:
            self.save_within(_RETRY_SAVE_AFTER)
        return saved

    def _forget_finished_runs(self) -> None:
        while self._finished_runs:
            self.keepers.forget(self._finished_runs.pop())

    def close(self) -> None:
        """After a shutdown. The state stays only for the sake of survivors."""
        if self.runners or self.keepers.helpers():
            self.save()
        else:
            records.remove(self.folder.node)
            self._forget_finished_runs()
        self._closed = True
        self._history.flush()

    # History

    def record(self, kind: str, service: str | None, message: str, **details: Any) -> None:
        event = self._history.add(kind, service, message, **details)
        self._syncing = self._syncing or self._loop.call_later(_SYNC_AFTER, self._sync)
        for listener in self._listeners:
            listener(event)

    def _sync(self) -> None:
        self._syncing = None
        self._loop.run_in_executor(None, self._history.sync)

    def warn(self, message: str) -> None:
        self.record("warning", None, message)

    def record_request(self, verb: str, what: str, request: StopRequest) -> None:
        message = f"{request.by} asked to {verb} {what}"
        message += f": {request.reason}" if request.reason else ""
        self.record(
            "request", None, message, by=request.by, reason=request.reason, grace=request.grace
        )

    @contextlib.contextmanager
    def listening(self, listener: Callable[[history.Event], None]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    # For runners

    def tally(self, name: str) -> Tally:
        return self.state.tallies.setdefault(name, Tally())

    def exports_for(self, spec: ServiceSpec) -> dict[str, str]:
        if not spec.after:
            return {}
        graph = order.graph(service.spec for service in self.node.services.values())
        exports: dict[str, str] = {}
        for group in order.needed_by([spec.group], graph) & self.runners.keys():
            exports |= self.runners[group].driver.exports()
        return exports
