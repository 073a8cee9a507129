"""Carries out the core's effects for one run, and turns its keeper's journal into events."""

import asyncio
import os
import signal
from collections.abc import Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import Order
from nodectl.core.service import Service
from nodectl.core.spec import ServiceSpec
from nodectl.engine import processes
from nodectl.engine.driver import RefusedError
from nodectl.engine.keepers import Kept, Result
from nodectl.host import procfs
from nodectl.host.procfs import Process
from nodectl.host.wire import Message
from nodectl.store.logs import TAIL, Log

if TYPE_CHECKING:
    from nodectl.engine.engine import Engine

_HEAD_START = 0.25
"""How long a keeper leaves the stop signal to the daemon, which knows the right order."""
_KEEPER_PATIENCE = 1.5
_MOST_LISTED = 50


class Runner:
    def __init__(self, engine: "Engine", service: Service) -> None:
        self.engine = engine
        self.run = service.run
        self.log = Log(engine.folder.logs, self.run.service)
        self._service = service
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._killing = False
        self._fed = False
        self.leader_finished = asyncio.Event()
        self.notified = asyncio.Event()
        self.caught_up = False
        self.dropped = 0
        self.terminated = 0
        self.killed: dict[int, str] = {}
        self.killed_count = 0
        self.drain_fault: str | None = None
        self.never_ready = ""
        """Why it was not ready, if it began to end before it ever was."""
        self.quote: list[str] | None = None
        """Output that explains the run's end better than the end of its log does."""
        self.kept = Kept(engine.keepers, self._request((), {}))
        self.driver = engine.make_driver(self)

    @property
    def service(self) -> Service:
        current = self.engine.node.services.get(self.run.service)
        if current and current.run == self.run and (current.live or current.preparing):
            self._service = current
        return self._service

    @property
    def spec(self) -> ServiceSpec:
        return self.service.spec

    @property
    def notes(self) -> dict[str, Any]:
        """What the driver wants a later daemon to know. Call `engine.touch` after a change."""
        return self.engine.state.notes.setdefault(str(self.run), {})

    def record(self, kind: str, message: str, **details: Any) -> None:
        self.engine.record(kind, self.run.service, message, run=self.run.number, **details)

    # Effects

    def perform(self, effect: e.Effect) -> None:
        match effect:
            case e.Prepare():
                self._start("prepare", self._prepare())
            case e.Launch():
                self.kept.request = self._request(*self.driver.command())
                self.kept.spawn()
                self.follow()
            case e.Forewarn(order=order):
                self._cancel("watch")
                term_at = min(order.term_at + _HEAD_START, order.kill_at)
                self.kept.stop(self.spec.stop.signal, term_at, order.kill_at)
                for helper in self._helpers():
                    helper.stop(signal.SIGTERM, term_at, order.kill_at)
            case e.Drain(order=order):
                self._start("drain", self._drain(order))
            case e.Terminate(order=order):
                self._note_drain_cut()
                self._cancel("watch", "drain")
                self.driver.terminate(order)
            case e.Kill():
                self._note_drain_cut()
                self._cancel("watch", "drain")
                for kept in (self.kept, *self._helpers()):
                    kept.stop_within(0)
                self._start("kill", self._back_up_keeper())

    def close(self) -> None:
        self._cancel(*self._tasks)
        self.driver.close()

    def _start(self, name: str, work: Coroutine[None, None, None]) -> None:
        self._cancel(name)
        self._tasks[name] = self.engine.spawn(work)

    def _cancel(self, *names: str) -> None:
        for name in names:
            if (task := self._tasks.pop(name, None)) and task is not asyncio.current_task():
                task.cancel()

    def _request(self, argv: Sequence[str], env: Mapping[str, str]) -> Message:
        spec = self._service.spec
        log = {"folder": f"{self.engine.folder.logs}/{spec.name}"}
        return self.engine.keepers.request(str(self.run), spec, argv, env) | {
            "cgroup_limits": spec.cgroup_limits,
            "log": None
            if spec.attached
            else {**log, "size": spec.log.size, "total": spec.log.total},
            "attached": spec.attached,
            "notify": any(probe and probe.kind == "notify" for probe in (spec.ready, spec.live)),
        }

    async def _prepare(self) -> None:
        try:
            await self.driver.prepare()
        except RefusedError as refusal:
            self.engine.post(e.Ended(self.run, refusal.exit))
        else:
            self.engine.post(e.Prepared(self.run))

    async def _drain(self, order: Order) -> None:
        await self.driver.drain(order)
        del self._tasks["drain"]
        self.engine.post(e.Drained(self.run))

    def _note_drain_cut(self) -> None:
        ended = self.service.exit
        gone = ended and (ended.code is not None or ended.signal is not None)
        if "drain" in self._tasks and not gone:
            holding = self.driver.holding
            self.drain_failed(
                "the drain was cut short" + (f", held by {holding}" if holding else "")
            )

    def drain_failed(self, why: str) -> None:
        self.drain_fault = why
        self.record("drain", why)

    async def _back_up_keeper(self) -> None:
        """A keeper that is frozen, or stuck on its disk, makes way for one that can sweep."""
        await asyncio.sleep(_KEEPER_PATIENCE)
        keeper = self.kept.keeper or self.engine.recorded_keeper(str(self.run))
        if keeper and not self._killing:
            procfs.send_signal(keeper, signal.SIGKILL)

    # The keeper's journal

    def follow(self) -> None:
        if self.engine.keepers.followed and not self.spec.attached:
            self.kept.link.send("follow")
        self._start("follow", self._follow())

    async def _follow(self) -> None:
        last = None
        async for message in self.kept.follow():
            if message["type"] == "ended":
                last = message["last"]
            await self._hear(message)
        self._cancel("watch")
        ended = await self.driver.finish(last)
        self.engine.post(e.Ended(self.run, ended))
        await self.engine.keepers.clear_helpers(f"{self.run}+")
        self.engine.post(e.Emptied(self.run))

    async def _hear(self, message: Message) -> None:
        post = self.engine.post
        is_news = self.engine.is_news(message)
        self.dropped = message.get("dropped", self.dropped)
        match message["type"]:
            case "began" if self.kept.lost:
                self._killing = False
                post(e.Ended(self.run, Exit(Kind.LOST, "its keeper was killed")))
            case "launched":
                self._on_launch(message["leader"][0], is_news)
            case "refused":
                post(e.Ended(self.run, Exit(Kind.NOT_LAUNCHED, text.printable(message["error"]))))
            case "exited":
                if ended := await self.driver.judge(message):
                    post(e.Ended(self.run, ended))
                elif message["label"] == "leader":
                    self.leader_finished.set()
            case "signalled":
                self._on_signal(message, is_news)
            case "killing":
                self._killing = True
            case "notified":
                self.notified.set()
            case "watchdog":
                self._fed = True
            case "output" | "replayed" | "ended":
                self.engine.on_output(self.run.service)
                if message["type"] == "replayed":
                    self.caught_up = True
                    self.engine.wake()

    def _on_launch(self, pid: int, is_news: bool) -> None:
        if self.service.pid is None:
            self.engine.post(e.LeaderFound(self.run, pid))
        if is_news:
            self.record("start", f"started as pid {pid}", pid=pid)
        if self.service.order is None:
            self._start("watch", self.driver.watch())

    def _on_signal(self, message: Message, is_news: bool) -> None:
        named = {pid: text.shorten(text.command_line(argv), 300) for pid, argv in message["named"]}
        if message["signal"] == signal.SIGKILL:
            self.killed |= named
            self.killed_count += message["count"]
        else:
            self.terminated += message["count"]
        self.engine.wake()
        if is_news:
            name = text.signal_name(message["signal"])
            targets = [{"pid": pid, "command": command} for pid, command in named.items()]
            pids = text.listing([str(pid) for pid in named]) or f"{message['count']} more"
            self.record(
                "signal",
                f"{name} to {pids}",
                signal=name,
                count=message["count"],
                processes=targets,
            )

    # For drivers

    def environment(self) -> dict[str, str]:
        return self.engine.exports_for(self.spec) | self.spec.env

    def take_watchdog(self) -> bool:
        fed, self._fed = self._fed, False
        return fed

    def members(self) -> list[Process]:
        return processes.members(self.kept)

    def _helpers(self) -> list[Kept]:
        return self.engine.keepers.helpers(f"{self.run}+")

    def survivors(self) -> list[dict[str, Any]]:
        found = [p for kept in (self.kept, *self._helpers()) for p in processes.members(kept)]
        return [processes.portrait(process) for process in found[:_MOST_LISTED]]

    def written(self, most: int) -> str:
        """The last bytes that this run wrote."""
        began = self.kept.began
        if not began or self.spec.attached:
            return ""
        return self.log.tail(0 if self.kept.lost else began["offset"], most)

    def output(self) -> list[str]:
        """Its last lines, fit to be shown."""
        return text.last_lines(self.written(TAIL))

    async def run_helper(
        self,
        argv: Sequence[str],
        until: float,
        purpose: str | None = None,
        env: Mapping[str, str] | None = None,
        **overrides: object,
    ) -> Result:
        name = f"{self.run}+{purpose or f'probe{os.urandom(3).hex()}'}"
        env = {**self.environment(), "NODECTL_PID": str(self.service.pid or ""), **(env or {})}
        request = self.engine.keepers.request(name, self.spec, argv, env)
        return await self.engine.keepers.run_helper(request | overrides, until)

    async def give_up(self, cause: str, kind: Kind = Kind.UNRESPONSIVE) -> None:
        """End a run that lives but does not work, after saving the evidence."""
        tree = await asyncio.to_thread(self.survivors)
        self.record(
            "evidence", f"saved before the kill: {cause}", processes=tree, output=self.output()
        )
        self.engine.post(e.Ended(self.run, Exit(kind, cause)))
