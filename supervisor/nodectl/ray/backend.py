"""Ray as a service: launched by `ray start`, tracked component by component, drained over gRPC."""

import time
from collections.abc import Callable, Coroutine, Mapping, Sequence

from msgspec import to_builtins
from msgspec.structs import replace

from nodectl.config import ray_command
from nodectl.core import text
from nodectl.core.answers import RayCheck, RayStatus
from nodectl.core.exits import Exit, Kind, of_entry
from nodectl.core.order import StopPlan, StopRequest
from nodectl.core.records import Identity, Lineage, Owner, RayState
from nodectl.core.run import Member
from nodectl.core.spec import ServiceSpec
from nodectl.engine.backend import Backend, Command, PartState
from nodectl.host.folder import Folder
from nodectl.host.protocol import Exited, Reaped, Started, Wave
from nodectl.ray import exits, messages
from nodectl.ray.health import heal, heal_rules
from nodectl.ray.health import rules as health
from nodectl.ray.health.checks import Checks, enforce, note_drop, setup_of
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.session import files, logs, watch
from nodectl.ray.settings import FOR_DRIVERS, LOOPBACK
from nodectl.ray.start import durable, join, launch
from nodectl.ray.start.ports import Claims
from nodectl.ray.stop import interrupt
from nodectl.ray.stop import rules as stop_rules
from nodectl.ray.stop.drain import Drain
from nodectl.ray.stop.interrupt import WorkReader
from nodectl.ray.workers.owners import Tracer, record_ended_jobs


class RayBackend(Backend):
    def __init__(
        self, ray: RayRun, folder: Folder, send: Callable[[Coroutine[None, None, None]], None]
    ) -> None:
        """`send` runs a call in the background. Nothing awaits it, and it may outlast the run."""
        self.ray = ray
        self._context = ray.context
        self._folder = folder
        self._send = send
        self._checks = Checks(ray)
        self._work_reader = WorkReader(ray)
        self._tracer = Tracer(ray)
        self._claims = Claims()
        for name in ray.state.claims:
            self._claims.take(name)

    async def prepare(self) -> Command:
        command = await launch.prepare(self.ray, self._claims, self._folder)
        claims = tuple(name for name in self._claims.names if name != launch.JOINING)
        self.ray.save(replace(self.ray.state, claims=claims))
        return command

    # Probing

    def probes_due(self) -> set[str]:
        ray, service = self.ray, self._context.service
        stop = stop_rules.due(service, ray.state)
        return health.due(service, self._context.state, setup_of(ray)) | stop

    async def probe(self, name: str) -> None:
        if name == health.START:
            await join.await_ray_start(self.ray, self._folder)
        elif name == health.SESSION:
            await watch.watch(self.ray)
        elif name == health.JOIN:
            await self._join()
        elif name.startswith(heal_rules.HEAL):
            await heal.run(self.ray, name.split()[1], self._folder)
        elif name == stop_rules.INTERRUPT:
            await interrupt.run(self.ray, self._work_reader, self._folder)
        else:
            await self._checks.repeat(name)

    async def _join(self) -> None:
        ray = self.ray
        while not await join.join(ray, self._folder):
            ray.save(replace(ray.state, listing=replace(ray.state.listing, overdue=True)))
            await enforce(ray, "raylet")
        self._claims.release(launch.JOINING)
        if not ray.state.components["raylet"].generation:
            self._send(heal.fail_jobs_of_earlier_heads(ray))

    # Exits and heals

    async def judge(self, exited: Exited) -> Exit | None:
        ray, role, ended = self.ray, exited["label"], of_entry(exited)
        if role == "leader":
            return None if ended.kind is Kind.FINISHED else await self._failed_launch(ended)
        if role == "raylet":
            await self._learn_of_raylet(ended)
        elif role == "gcs" and ray.uses_rocksdb:
            await durable.look_for_corruption(ray)
        verdict = await enforce(ray, role, ended)
        if role not in ray.state.lost:
            ray.save(replace(ray.state, lost={**ray.state.lost, role: ended.cause}))
        return verdict

    async def _learn_of_raylet(self, ended: Exit) -> None:
        """Record whether the raylet that exited was drained, and whether the GCS still knows it."""
        ray = self.ray
        if not ray.state.joined:
            await watch.note_sockets(ray, self._folder)
        if ray.context.service.serving and not ray.state.is_replacing("raylet"):
            try:
                entry = await ray.gcs.node(ray.node_id or "", CALL_TIMEOUT)
            except CallError:
                entry = None
            note_drop(ray, entry)
            # Also read the log: the GCS may be unreachable, and Ray 2.9 keeps no cause of death.
            drained = ended.code == 0 and (
                bool(entry and entry.was_drained) or await logs.raylet_logged_drain(ray.state)
            )
            # A raylet that died before it joined has no entry, even if the head is the same one.
            known = entry or (ray.state.healing.get("raylet") and not ray.state.failing)
            ray.save(health.after_listing(ray.state, "dead" if known else None, drained, False))
        if ended.code != 0:
            self._report_death(f"the raylet {exits.as_verb(ended.cause)}")

    def on_started(self, entry: Started) -> None:
        heal.on_started(self.ray, entry)

    def parts(self) -> dict[str, PartState]:
        state = self.ray.state
        return {
            role: "restarting" if role in state.healing else "down" if role in state.lost else "up"
            for role in (*state.components, *state.lost)
            if state.settled
        }

    def restart_part(self, part: str, request: StopRequest) -> None:
        heal.restart(self.ray, part, request)

    def why_not_restart(self, part: str) -> str | None:
        return heal_rules.why_refused(self.ray.state, part)

    async def _failed_launch(self, ended: Exit) -> Exit:
        await join.look(self.ray)
        await watch.note_sockets(self.ray, self._folder)
        lines = exits.last_words(self._context.output(exits.LOG_TAIL))
        if self.ray.state.resumed_session:
            if any(exits.OTHER_SESSION in line for line in lines):
                self.ray.save(replace(self.ray.state, corruption="they are of another session"))
            if await durable.look_for_corruption(self.ray):
                return durable.CORRUPT
        quote = tuple(exits.without_traceback(lines))
        self._context.save(replace(self._context.state, quote=quote))
        return exits.of_ray_start(ended, lines)

    def _report_death(self, why: str) -> None:
        """Tell the GCS that our raylet is dead. Left alone, it would take 13 s to notice."""
        ray = self.ray
        # The GCS never answers this call for a node that it knows to be dead.
        if ray.node_id and not ray.is_head and ray.state.interruption.report != "made":
            reason = messages.DEATH_PREEMPTED if ray.was_asked else messages.DEATH_UNEXPECTED
            self._send(ray.gcs.unregister(ray.node_id, reason, f"nodectl: {why}", CALL_TIMEOUT))

    async def finish(self, last: Reaped | None, proved: bool) -> Exit:
        ray, state = self.ray, self.ray.state
        if "raylet" not in state.lost and proved:
            self._report_death("the raylet was swept")
        await watch.leave(ray, self._folder)
        await durable.set_aside_if_corrupt(ray, self._folder)
        return Exit(Kind.CRASHED, "`ray start` left no process running")

    def close(self) -> None:
        self._claims.release(*self._claims.names)

    # Stopping

    async def drain(self, plan: StopPlan) -> str | None:
        self._send(self.ray.warn_of_worker_nodes())
        return await Drain(self.ray, self._work_reader).run()

    def waves(self, plan: StopPlan) -> list[Wave]:
        return stop_rules.waves(self.ray.state, plan, self.ray.preempts)

    def terminate(self, plan: StopPlan) -> None:
        ray = self.ray
        record_ended_jobs(ray)
        interrupt.send_waves(ray)
        if ray.was_asked:
            self._send(ray.warn_of_worker_nodes())
        if stop_rules.must_mark_draining(ray.state, plan):
            self._send(interrupt.bar_new_work(ray))

    def before_kill(self) -> None:
        ray = self.ray
        record_ended_jobs(ray)
        unreported = ray.state.has_raylet and ray.state.interruption.report != "made"
        if ray.was_asked and unreported and not ray.ends_cluster:
            interrupt.freeze_raylet(ray)
            self._send(interrupt.report_kill(ray))

    # Showing

    def status(self) -> RayStatus:
        ray, state = self.ray, self.ray.state
        # Nothing is checked during a stop, so no results are shown.
        checked = setup_of(ray).checks if state.settled and ray.context.service.serving else ()
        return RayStatus(
            address=state.raylet.gcs_address if state.raylet else ray.spec.address,
            node_id=ray.node_id,
            joined=health.is_joined(state),
            head=ray.is_head,
            session_dir=state.session,
            dashboard=state.dashboard,
            checks={name: _check_status(state, name) for name in checked},
            store=to_builtins(state.store),
            restarts={
                role: component.generation
                for role, component in state.components.items()
                if role != "gcs" or ray.keeps_state
            },
            flags=state.flags or text.command_line(ray.spec.args),
            tables=files.tables_path(ray.spec, self._folder),
            store_on_disk=self._store_on_disk(),
        )

    def _store_on_disk(self) -> str | None:
        """Return the folder that Ray has chosen for its object store in place of /dev/shm."""
        raylet = self.ray.state.components.get("raylet")
        place = ray_command.value(raylet.argv, "--plasma_directory") if raylet else None
        was_asked = ray_command.value(self.ray.spec.args, "--plasma-directory")
        return None if was_asked or place == "/dev/shm" else place

    def warnings(self) -> list[str]:
        if self._context.service.stop_plan:
            return []
        ray, state = self.ray, self.ray.state
        causes = {role: f"its {role} {exits.as_verb(how)}" for role, how in state.lost.items()}
        causes |= {role: f"its {role} is being started again" for role in state.healing}
        for role in exits.VITAL:  # Their loss is reported as "not ready" instead.
            causes.pop(role, None)
        lines = [*causes.values(), *health.why_degraded(state, setup_of(ray), time.monotonic())]
        return [f"ray: {line}" for line in lines]

    def roles(self, members: Sequence[Member]) -> dict[int, str]:
        return self.ray.roles(members)

    async def trace(
        self, members: Sequence[Member], known: Mapping[Identity, Owner]
    ) -> dict[int, Lineage]:
        return await self._tracer.trace(members, known)

    def exports(self, later: ServiceSpec) -> dict[str, str]:
        if not (flags := self.ray.state.raylet):
            return {}
        env = {k: v for k, v in FOR_DRIVERS.items() if k not in self.ray.settings.env}
        if later.user:
            own_token = "RAY_AUTH_TOKEN_PATH" in later.env
            env |= self.ray.settings.for_another_user(None if own_token else self.ray.state.token)
        return (
            env | {"RAY_ADDRESS": flags.gcs_address} | (LOOPBACK if self.ray.spec.private else {})
        )


def _check_status(ray: RayState, name: str) -> RayCheck:
    role = "gcs" if name in heal_rules.OF_GCS else "raylet"
    absent = f"{exits.title(role)} is gone" if role in ray.lost else "not asked yet"
    fault = ray.checks[name].fault if name in ray.checks else absent
    return RayCheck(ok=fault is None, detail=fault)
