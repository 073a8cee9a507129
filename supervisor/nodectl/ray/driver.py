"""Ray as a service: launched by `ray start`, tracked component by component, drained over gRPC."""

import contextlib
from collections.abc import Callable, Coroutine, Sequence

from msgspec.structs import replace

from nodectl.core.exits import Exit, Kind, of_entry
from nodectl.core.order import StopPlan
from nodectl.core.ray import exits, health, output, stopping
from nodectl.core.run import Member
from nodectl.engine.driver import Command
from nodectl.host.folder import Folder
from nodectl.host.protocol import Exited, Reaped
from nodectl.ray import drain, interrupt, launch, leftovers, logs, messages, survey
from nodectl.ray.checks import Checks
from nodectl.ray.ports import Claims
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.settings import LOOPBACK
from nodectl.ray.work import Onlooker


class RayDriver:
    def __init__(
        self, ray: RayRun, folder: Folder, send: Callable[[Coroutine[None, None, None]], None]
    ) -> None:
        """`send` makes a call that nothing waits for, and that may outlast the run."""
        self._ray = ray
        self._context = ray.context
        self._folder = folder
        self._send = send
        self._checks = Checks(ray)
        self._onlooker = Onlooker(ray)
        self._claims = Claims()
        for name in ray.state.claims:
            self._claims.take(name)

    async def prepare(self) -> Command:
        command = await launch.prepare(self._ray, self._claims, self._folder.path)
        claims = tuple(name for name in self._claims.names if name != launch.JOINING)
        self._ray.save(replace(self._ray.state, claims=claims))
        return command

    # Probing

    def probes_due(self) -> set[str]:
        ray, service = self._ray, self._context.service
        stop = stopping.due(service, ray.state)
        return health.due(service, self._context.state, ray.setup) | stop

    async def probe(self, name: str) -> None:
        if name == health.START:
            await survey.await_ray_start(self._ray, self._folder)
        elif name == health.JOIN:
            await survey.join(self._ray)
            self._claims.release(launch.JOINING)
        elif name == stopping.INTERRUPT:
            await interrupt.run(self._ray, self._onlooker)
        else:
            await self._checks.repeat(name)

    # Exits

    async def judge(self, exited: Exited) -> Exit | None:
        ray, role, ended = self._ray, exited["label"], of_entry(exited)
        if role == "leader":
            return None if ended.kind is Kind.FINISHED else self._failed_launch(ended)
        ray.save(replace(ray.state, lost={**ray.state.lost, role: ended.cause}))
        expected = self._context.service.stop_plan is not None
        if role == "raylet" and ended.code != 0:
            self._report_death(f"the raylet {exits.as_verb(ended.cause)}")
        if role not in exits.VITAL:
            if not expected:
                warning = f"degraded: Ray's {role} {exits.as_verb(ended.cause)}"
                self._context.record("warning", warning)
            return None
        if expected:
            return ended
        self._quote(quote := logs.quote(ray.state, role))
        if role == "raylet" and await self._was_drained(ended):
            return exits.of_outside_drain(ended, ray.setup)
        return exits.of_component(role, ended, quote, ray.setup)

    def _failed_launch(self, ended: Exit) -> Exit:
        survey.look(self._ray, self._context.members(), self._folder)
        lines = output.last_words(self._context.output(output.ENOUGH))
        self._quote(output.without_traceback(lines))
        return exits.of_ray_start(ended, lines)

    def _quote(self, lines: Sequence[str]) -> None:
        self._context.save(replace(self._context.state, quote=tuple(lines)))

    async def _was_drained(self, ended: Exit) -> bool:
        ray = self._ray
        if ray.state.drained_outside or ended.code != 0:
            return ray.state.drained_outside
        with contextlib.suppress(CallError):
            nodes = await ray.gcs.nodes(CALL_TIMEOUT)
            if any(node.id == ray.node_id and node.was_drained for node in nodes):
                return True
        # The GCS may be away, and in Ray 2.9 it keeps no cause of death.
        return logs.tell_of_drain(ray.state)

    def _report_death(self, why: str) -> None:
        """Tell the GCS that our raylet is dead. Left alone, it would take 13 s to notice."""
        ray, asked = self._ray, stopping.was_asked(self._context.service)
        if ray.node_id and not ray.setup.is_head:
            reason = messages.DEATH_PREEMPTED if asked else messages.DEATH_UNEXPECTED
            self._send(ray.gcs.unregister(ray.node_id, reason, f"nodectl: {why}", CALL_TIMEOUT))

    async def finish(self, last: Reaped | None, proved: bool) -> Exit:
        ray, state = self._ray, self._ray.state
        if "raylet" not in state.lost and proved:
            self._report_death("the raylet was swept")
        ray.warn_of_workers()
        if state.session:
            own = [state.raylet.socket, state.raylet.store_socket] if state.raylet else []
            every = leftovers.sockets_of(state.session) if ray.setup.is_head else []
            leftovers.remove_stale_sockets({*every, *own})
            leftovers.record_session(self._folder, state.session)
            if ray.setup.is_head and state.raylet:
                await leftovers.withdraw_address(state.session, state.raylet.gcs_address)
        return Exit(Kind.CRASHED, "`ray start` left no process running")

    def close(self) -> None:
        self._claims.release(*self._claims.names)

    # Stopping

    async def drain(self, plan: StopPlan) -> str | None:
        return await drain.drain(self._ray, self._onlooker, plan)

    def terminate(self, plan: StopPlan) -> None:
        ray = self._ray
        survey.look(ray, self._context.members(), self._folder)
        interrupt.send_waves(ray, plan)
        ray.warn_of_workers()
        if stopping.must_mark_draining(ray.state, plan):
            self._send(interrupt.bar_new_work(ray, plan))

    def before_kill(self) -> None:
        ray = self._ray
        asked = stopping.was_asked(self._context.service)
        if asked and stopping.has_raylet(ray.state) and not ray.ends_cluster:
            interrupt.freeze_raylet(ray)
            self._send(interrupt.report_kill(ray))

    # Showing

    def roles(self, members: Sequence[Member]) -> dict[int, str]:
        return self._ray.roles(members)

    def exports(self) -> dict[str, str]:
        if not (flags := self._ray.state.raylet):
            return {}
        return {"RAY_ADDRESS": flags.gcs_address, **(LOOPBACK if self._ray.spec.private else {})}
