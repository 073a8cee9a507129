"""Ray as a service: launched by `ray start`, tracked component by component, drained over gRPC."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import text, units
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import Order
from nodectl.core.service import UP
from nodectl.engine.driver import Driver
from nodectl.engine.keepers import exit_of
from nodectl.engine.runner import Runner
from nodectl.host.procfs import Process
from nodectl.host.wire import Message
from nodectl.ray import drain, errors, launch, leftovers, processes
from nodectl.ray.drain import Drain
from nodectl.ray.errors import CallError
from nodectl.ray.health import Health
from nodectl.ray.messages import DEATH_DRAINED, NODE_DEAD
from nodectl.ray.ports import Claims
from nodectl.ray.rpc import Gcs, Raylet
from nodectl.ray.settings import LOOPBACK, Settings

_CALL_TIMEOUT = 2.0
_REGISTER_WITHIN = 60.0
_PRUNE_EVERY = 3600.0
_STATE_LOST = "the cluster's state goes with the head, unless the GCS stores it outside"
_DRAINED = "was drained from outside, so only `nodectl start ray` brings it back"


class RayDriver(Driver):
    def __init__(self, runner: Runner, send: Callable[[Coroutine[None, None, None]], None]) -> None:
        """`send` makes a call that nothing waits for, and that may outlast the run."""
        super().__init__(runner)
        spec = runner.spec
        assert spec.ray
        self._send = send
        self._spec = spec.ray
        self._is_head = spec.ray.address is None
        self._settings = Settings(
            runner.engine.state.launch.invocation.env | spec.env, spec.directory
        )
        self._notes = runner.notes
        self._claims = Claims()
        for name in self._notes.get("claims", ()):
            self._claims.take(name)
        self._command: tuple[tuple[str, ...], dict[str, str]] = ((), {})
        self._health: Health | None = None
        self._drain: Drain | None = None
        self._lost: dict[str, str] = {}
        """Components that have exited, and how."""
        self._told: set[str] = set()

    def _note(self, **facts: object) -> None:
        self._notes.update(facts)
        self.runner.engine.touch()

    def _gcs(self) -> Gcs:
        return Gcs(self._spec.address or self._notes["address"], self._settings)

    def _once(self, what: str) -> bool:
        first = what not in self._told
        self._told.add(what)
        return first

    # Launching

    async def prepare(self) -> None:
        self._command = await launch.prepare(self.runner, self._spec, self._settings, self._claims)
        self._note(claims=[name for name in self._claims.names if name != launch.JOINING])

    def command(self) -> tuple[tuple[str, ...], dict[str, str]]:
        return self._command[0], self.runner.environment() | self._command[1]

    def _survey(self, members: list[Process]) -> None:
        """Learn what `ray start` has begun. It is settled once that has exited."""
        if self._notes.get("settled"):
            return
        components: dict[str, Process] = {}
        for process in sorted(members, key=lambda process: process.started):
            if role := processes.component(process):
                components.setdefault(role, process)
        self._note(
            components={role: process.identity for role, process in components.items()},
            logs={r: processes.log_files(p) for r, p in components.items() if r in processes.VITAL},
            settled=self.runner.leader_finished.is_set(),
        )
        if raylet := components.get("raylet"):
            wanted = {
                "address": "--gcs-address",
                "session": "--session_dir",
                "raylet_socket": "--raylet_socket_name",
                "store_socket": "--store_socket_name",
                "node_ip": "--node_ip_address",
                "node_id": "--node_id",
            }
            self._note(**{key: processes.flag(raylet, flag) for key, flag in wanted.items()})
        elif (gcs := components.get("gcs")) and (logs := processes.flag(gcs, "--log_dir")):
            self._note(session=os.path.dirname(logs))
        if session := self._notes.get("session"):
            leftovers.record_session(self.runner.engine.folder, session)

    # Watching

    async def watch(self) -> None:
        if not self.runner.service.ready:
            self.post(e.BecameUnready(self.run, "`ray start` is running"))
        seen = await self._await_ray_start()
        self._survey(self.runner.members())
        components = self._notes["components"]
        if stillborn := sorted(seen - {*components, *processes.VITAL}):
            self._note(stillborn=stillborn)
        for role in self._notes.get("stillborn", ()):
            self._lost[role] = "exited during the start"
        for role in processes.VITAL if self._is_head else ("raylet",):
            if role not in components:
                cause = f"{_TITLES[role]} was gone when `ray start` ended"
                self.post(e.Ended(self.run, Exit(Kind.CRASHED, cause)))
                return
        watched = [[identity[0], role] for role, identity in components.items()]
        self.runner.kept.link.send("watch", processes=watched)
        self.post(e.LeaderFound(self.run, components["raylet"][0]))
        try:
            async with asyncio.timeout(None if "port" in self._notes else _REGISTER_WITHIN):
                health = await self._find_node()
        except TimeoutError:
            await self.runner.give_up("the raylet did not join the cluster")
            return
        self._claims.release(launch.JOINING)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(health.run())
            tasks.create_task(self._prune_now_and_then())
            await self._judge_health(health)

    async def _await_ray_start(self) -> set[str]:
        """Return the components seen meanwhile. It does not say if a lesser one has died."""
        seen: set[str] = set()
        while not self.runner.leader_finished.is_set():
            seen.update(filter(None, map(processes.component, self.runner.members())))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.runner.leader_finished.wait(), 0.25)
        return seen

    async def _find_node(self) -> Health:
        """Our entry in the cluster's list, which alone has the raylet's port."""
        notes, gcs = self._notes, self._gcs()
        while "port" not in notes:
            with contextlib.suppress(CallError):
                ours = [
                    node
                    for node in await gcs.nodes(_CALL_TIMEOUT)
                    if (node.raylet_socket, node.address)
                    == (notes["raylet_socket"], notes["node_ip"])
                    and node.state != NODE_DEAD
                    and notes["node_id"] in (None, node.id.hex())
                ]
                # Where the raylet's flags name no id, a killed predecessor may still be listed.
                for node in sorted(ours, key=lambda node: node.started_ms)[-1:]:
                    await Raylet(units.join_address(node.address, node.port), self._settings).check(
                        _CALL_TIMEOUT
                    )
                    self._note(node_id=node.id.hex(), port=node.port)
            await asyncio.sleep(0 if "port" in notes else 0.05)
        raylet = Raylet(units.join_address(notes["node_ip"], notes["port"]), self._settings)
        self._health = Health(
            gcs, notes["node_id"], raylet, notes["store_socket"], self._spec.watch, self._is_head
        )
        if self._is_head and self._settings.uses_redis:
            self._health.include_redis()
        return self._health

    async def _judge_health(self, health: Health) -> None:
        while not (verdict := health.verdict()):
            await health.changed.wait()
            health.changed.clear()
            if health.draining and not self._notes.get("draining"):
                self._note(draining=True)
            if why := health.why_not_ready():
                self.post(e.BecameUnready(self.run, why))
            elif not any(check.fault for check in health.checks.values()):
                if not self.runner.service.ready:
                    self.post(e.BecameReady(self.run))
                if self._is_head:
                    leftovers.offer_address(self._notes["session"], self._notes["address"])
            self.runner.engine.wake()
        self._quote("gcs" if "GCS" in verdict else "raylet")
        if self._notes.get("draining"):
            await self.runner.give_up(self._with_loss(f"{_DRAINED}; {verdict}"), Kind.DRAINED)
        else:
            await self.runner.give_up(self._with_loss(verdict))

    def _with_loss(self, cause: str) -> str:
        lost = self._is_head and not self._settings.uses_redis
        return f"{cause}; {_STATE_LOST}" if lost else cause

    async def _prune_now_and_then(self) -> None:
        while (age := self._spec.retention) is not None:
            folder = self.runner.engine.folder
            for told in await asyncio.to_thread(
                leftovers.prune, folder, dry_run=False, older_than=age
            ):
                if told["removed"]:
                    self.runner.record("pruned", f"removed the old session {told['path']}")
            await asyncio.sleep(_PRUNE_EVERY)

    async def judge(self, exited: Message) -> Exit | None:
        role, ended = exited["label"], exit_of(exited)
        if role == "leader":
            return None if ended.kind is Kind.FINISHED else self._failed_launch(ended)
        self._lost[role] = ended.cause
        expected = self.runner.service.order is not None
        if role == "raylet" and exited["code"] != 0:
            self._report_death(f"{_TITLES[role]} {_verb(ended.cause)}")
        if role not in processes.VITAL:
            if not expected and self.runner.engine.is_news(exited):
                self.runner.record("warning", f"degraded: Ray's {role} {_verb(ended.cause)}")
            return None
        if expected:
            return ended
        self._quote(role)
        if role == "raylet" and await self._was_drained(exited["code"] == 0):
            return replace(ended, kind=Kind.DRAINED, cause=self._with_loss(_DRAINED))
        fatal = errors.fatal(self.runner.quote or ())
        cause = f"{_TITLES[role]} {_verb(ended.cause)}" + (f": {fatal}" if fatal else "")
        cause = self._with_loss(cause.rstrip("."))
        return replace(ended, kind=ended.kind if ended.failed else Kind.CRASHED, cause=cause)

    def _failed_launch(self, ended: Exit) -> Exit:
        self._survey(self.runner.members())
        output = errors.last_words(self.runner.written(errors.ENOUGH))
        self.runner.quote = errors.without_traceback(output)
        if mismatch := errors.mismatch(output):
            return replace(ended, kind=Kind.REJECTED, cause=mismatch)
        why = errors.reason(output) if ended.code else None
        cause = f"`ray start` failed: {why}" if why else f"`ray start` {_verb(ended.cause)}"
        return replace(ended, kind=Kind.NOT_LAUNCHED if why else ended.kind, cause=cause)

    def _quote(self, role: str) -> None:
        self.runner.quote = errors.quote(self._notes.get("logs", {}).get(role, ()))

    async def _was_drained(self, exited_cleanly: bool) -> bool:
        if self._notes.get("draining") or not exited_cleanly:
            return bool(self._notes.get("draining"))
        with contextlib.suppress(CallError):
            for node in await self._gcs().nodes(_CALL_TIMEOUT):
                drained = node.death.reason in DEATH_DRAINED or errors.REMOVED in node.death.text
                if drained and node.id.hex() == self._notes.get("node_id"):
                    return True
        # The GCS may be away, and in Ray 2.9 it keeps no cause of death.
        return errors.tells_of_drain(self._notes.get("logs", {}).get("raylet", ()))

    def _report_death(self, why: str) -> None:
        """Our raylet is certainly dead. Left alone, the GCS would take 13 s to notice."""
        if (node_id := self._notes.get("node_id")) and not self._is_head and self._once("death"):
            ended = self.runner.service.exit
            asked = ended is not None and ended.kind is Kind.ASKED
            call = self._gcs().unregister(node_id, asked, f"nodectl: {why}", _CALL_TIMEOUT)
            self._send(call)

    async def finish(self, last: Message | None) -> Exit:
        notes = self._notes
        if "raylet" not in self._lost and self.runner.kept.proved:
            self._report_death("the raylet was swept")
        self._warn_of_workers()
        if session := notes.get("session"):
            own = [notes.get("raylet_socket"), notes.get("store_socket")]
            every = leftovers.sockets_of(session) if self._is_head else []
            leftovers.remove_stale_sockets({*every, *filter(None, own)})
            leftovers.record_session(self.runner.engine.folder, session)
            if self._is_head and notes.get("address"):
                await leftovers.withdraw_address(session, notes["address"])
        return Exit(Kind.CRASHED, "`ray start` left no process running")

    def close(self) -> None:
        self._claims.release(*self._claims.names)

    # Stopping

    async def drain(self, order: Order) -> None:
        """It ends with the raylet, which exits once it is idle."""
        if "port" not in self._notes:
            return
        self._drain = Drain(self, self._health or await self._find_node())
        if await self._drain.ask(order):
            self._told.add("drain")
            await self._drain.follow(self._warn_of_workers)

    def terminate(self, order: Order) -> None:
        members = self.runner.members()
        self._survey(members)
        stuck, joined = self._stuck(), "port" in self._notes
        waves = processes.waves(members, self.roles(members), order, stuck, joined)
        self.runner.kept.stop(signal.SIGTERM, order.term_at, order.kill_at, waves)
        self._warn_of_workers()
        if joined and "raylet" not in self._lost and not stuck and self._once("drain"):
            self._send(self._bar_new_work(order))

    def _stuck(self) -> tuple[str, ...]:
        """The roles that would not exit on SIGTERM now."""
        failing = self._health.failing if self._health else []
        unanswered = self._drain is not None and self._drain.unanswered
        if unanswered or "gcs" in self._lost or "gcs" in failing or "redis" in failing:
            return ("raylet", "autoscaler")
        return ("raylet",) if failing else ()

    async def _bar_new_work(self, order: Order) -> None:
        """Or the raylet would retry the tasks that we interrupt on fresh workers."""
        # Not before the workers have their SIGTERM: an idle raylet would exit and kill them.
        await self.runner.engine.until(lambda: self.runner.terminated, 1.0)
        await drain.request(self._health or await self._find_node(), order, _CALL_TIMEOUT)

    def _warn_of_workers(self) -> None:
        others = self._health.others if self._health and self._is_head else 0
        if others and self.runner.service.order and self._once("workers"):
            attached = text.counted(others, "worker node")
            self.runner.record("warning", f"this is the head, with {attached} still attached")

    # Telling

    def roles(self, members: list[Process]) -> dict[int, str]:
        components = dict(self._notes.get("components", {}))
        began = self.runner.kept.began
        if not self._notes.get("settled") and began and began.get("leader"):
            components |= {r: p.identity for p in members if (r := processes.component(p))}
            components["ray-start"] = began["leader"]
        return processes.roles(members, components)

    def exports(self) -> dict[str, str]:
        address = self._notes.get("address")
        return (
            {"RAY_ADDRESS": address, **(LOOPBACK if self._spec.private else {})} if address else {}
        )

    def facts(self) -> dict[str, Any]:
        health, service = self._health, self.runner.service
        # Nothing is probed during a stop, so nothing is claimed.
        checks = health.checks if health and service.phase in UP and not service.order else {}
        return {
            "address": self._notes.get("address") or self._spec.address,
            "node_id": self._notes.get("node_id"),
            "joined": bool(health and health.joined and "raylet" not in self._lost),
            "head": self._is_head,
            "session_dir": self._notes.get("session"),
            "checks": {name: check.describe() for name, check in checks.items()},
            "store": health and health.store,
        }

    def warnings(self) -> list[str]:
        if self.runner.service.order:
            return []
        return [f"its {role} {_verb(cause)}" for role, cause in self._lost.items()]


_TITLES = {"raylet": "the raylet", "gcs": "the GCS"}


def _verb(cause: str) -> str:
    """A cause, fit to follow its subject."""
    return cause if cause.startswith("exited") else f"was {cause}"
