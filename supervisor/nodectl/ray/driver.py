"""Ray as a service: launched by `ray start`, tracked component by component, drained over gRPC."""

import contextlib
from collections.abc import Callable, Coroutine, Mapping, Sequence

from msgspec.structs import replace

from nodectl.core.exits import Exit, Kind, of_entry
from nodectl.core.order import StopPlan, StopRequest
from nodectl.core.orphans import Identity, Lineage, Owner
from nodectl.core.ray import exits, healing, health, output, stopping
from nodectl.core.run import Member
from nodectl.engine.driver import Command, PartState
from nodectl.host.folder import Folder
from nodectl.host.protocol import Exited, Reaped, Started
from nodectl.ray import drain, heal, interrupt, launch, leftovers, logs, messages, survey
from nodectl.ray.checks import Checks
from nodectl.ray.owners import Tracer, record_ended_jobs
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
        self._tracer = Tracer(ray)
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
            await self._join()
        elif name.startswith(healing.HEAL):
            await heal.run(self._ray, name.split()[1], self._folder)
        elif name == stopping.INTERRUPT:
            await interrupt.run(self._ray, self._onlooker)
        else:
            await self._checks.repeat(name)

    async def _join(self) -> None:
        ray, ended = self._ray, Exit(Kind.UNRESPONSIVE, "the raylet did not join the cluster")
        if await survey.join(ray, self._folder):
            self._claims.release(launch.JOINING)
        elif not ("raylet" in ray.state.healing and heal.begin(ray, "raylet", ended)):
            self._context.give_up(ended)

    # Exits and heals

    async def judge(self, exited: Exited) -> Exit | None:
        ray, role, ended = self._ray, exited["label"], of_entry(exited)
        if role == "leader":
            return None if ended.kind is Kind.FINISHED else self._failed_launch(ended)
        if role == "raylet" and ended.code != 0:
            self._report_death(f"the raylet {exits.as_verb(ended.cause)}")
        verdict: Exit | None = None
        if not self._context.service.serving:
            verdict = ended if role in exits.VITAL else None
        elif role == "raylet" and not healing.is_replacing(ray.state, role):
            verdict = await self._judge_raylet(ended)
        elif role == "gcs":
            verdict = self._end_of_run(role, ended)
        else:
            heal.after_exit(ray, role, ended)
        if role not in ray.state.lost:
            ray.save(replace(ray.state, lost={**ray.state.lost, role: ended.cause}))
        return verdict

    async def _judge_raylet(self, ended: Exit) -> Exit | None:
        ray, entry = self._ray, None
        with contextlib.suppress(CallError):
            entry = await ray.gcs.node(ray.node_id or "", CALL_TIMEOUT)
        if not self._context.service.serving:
            return ended
        # The GCS may be away, and in Ray 2.9 it keeps no cause of death.
        told = (entry and entry.was_drained) or (ended.code == 0 and logs.tell_of_drain(ray.state))
        if ray.state.drained_outside or (told and ended.code == 0):
            if not ray.setup.is_head:
                self._quote(logs.quote(ray.state, "raylet"))
                return exits.of_outside_drain(ended, ray.setup)
            drained = replace(ended, kind=Kind.DRAINED, cause=exits.HEAD_DRAINED)
            heal.record_end(ray, "raylet", drained)
            ray.save(healing.after_exit(ray.state, "raylet", drained.cause))
            ray.report_readiness()
            return None
        # A worker whose head is away or replaced has to wait for one, and then start afresh.
        same_cluster = ray.setup.is_head or entry is not None
        if same_cluster and heal.after_exit(ray, "raylet", ended):
            return None
        return self._end_of_run("raylet", ended)

    def _end_of_run(self, role: str, ended: Exit) -> Exit:
        self._quote(quote := logs.quote(self._ray.state, role))
        return exits.of_component(role, ended, quote, self._ray.setup)

    def on_started(self, entry: Started) -> None:
        heal.on_started(self._ray, entry)

    def parts(self) -> dict[str, PartState]:
        state = self._ray.state
        return {
            role: "restarting" if role in state.healing else "down" if role in state.lost else "up"
            for role in (*state.components, *state.lost)
            if state.settled
        }

    def restart_part(self, part: str, request: StopRequest) -> None:
        heal.restart(self._ray, part, request)

    def why_not_restart(self, part: str) -> str | None:
        return heal.why_not_restart(self._ray, part)

    def _failed_launch(self, ended: Exit) -> Exit:
        survey.look(self._ray, self._context.members(), self._folder)
        lines = output.last_words(self._context.output(output.ENOUGH))
        self._quote(output.without_traceback(lines))
        return exits.of_ray_start(ended, lines)

    def _quote(self, lines: Sequence[str]) -> None:
        self._context.save(replace(self._context.state, quote=tuple(lines)))

    def _report_death(self, why: str) -> None:
        """Tell the GCS that our raylet is dead. Left alone, it would take 13 s to notice."""
        ray, asked = self._ray, stopping.was_asked(self._context.service)
        # The GCS never answers this call for a node that it knows to be dead.
        if ray.node_id and not ray.setup.is_head and ray.state.interruption.report != "made":
            reason = messages.DEATH_PREEMPTED if asked else messages.DEATH_UNEXPECTED
            self._send(ray.gcs.unregister(ray.node_id, reason, f"nodectl: {why}", CALL_TIMEOUT))

    async def finish(self, last: Reaped | None, proved: bool) -> Exit:
        ray, state = self._ray, self._ray.state
        if "raylet" not in state.lost and proved:
            self._report_death("the raylet was swept")
        if session := state.session:
            leftovers.remove_sockets(state.sockets)
            ray.context.store(
                lambda: leftovers.record_session(
                    self._folder, session, state.sockets, state.components
                )
            )
            if ray.setup.is_head and state.raylet:
                await leftovers.withdraw_address(session, state.raylet.gcs_address)
        return Exit(Kind.CRASHED, "`ray start` left no process running")

    def close(self) -> None:
        self._claims.release(*self._claims.names)

    # Stopping

    async def drain(self, plan: StopPlan) -> str | None:
        self._send(self._ray.warn_of_worker_nodes())
        return await drain.drain(self._ray, self._onlooker, plan)

    def waves(self, plan: StopPlan) -> None:
        """Ray's waves are not known before its drain, which sends them itself."""

    def terminate(self, plan: StopPlan) -> None:
        ray = self._ray
        survey.look(ray, members := self._context.members(), self._folder)
        record_ended_jobs(ray, members)
        for process in stopping.with_nothing_to_save(members, ray.roles(members), ray.settings.env):
            self._context.hang_up(process)
        interrupt.send_waves(ray, plan)
        if stopping.was_asked(self._context.service):
            self._send(ray.warn_of_worker_nodes())
        if stopping.must_mark_draining(ray.state, plan):
            self._send(interrupt.bar_new_work(ray, plan))

    def before_kill(self) -> None:
        ray = self._ray
        record_ended_jobs(ray)
        asked = stopping.was_asked(self._context.service)
        unreported = stopping.has_raylet(ray.state) and ray.state.interruption.report != "made"
        if asked and unreported and not ray.ends_cluster:
            interrupt.freeze_raylet(ray)
            self._send(interrupt.report_kill(ray))

    # Showing

    def roles(self, members: Sequence[Member]) -> dict[int, str]:
        return self._ray.roles(members)

    async def trace(
        self, members: Sequence[Member], known: Mapping[Identity, Owner]
    ) -> dict[int, Lineage]:
        return await self._tracer.trace(members, known)

    def exports(self) -> dict[str, str]:
        if not (flags := self._ray.state.raylet):
            return {}
        return {"RAY_ADDRESS": flags.gcs_address, **(LOOPBACK if self._ray.spec.private else {})}
