"""The node as others see it: health, status, processes and usage."""

import asyncio
import contextlib
import logging
import os
import time

from msgspec import Struct

from nodectl.core import health, probes
from nodectl.core.health import Health
from nodectl.core.orphans import Lineage
from nodectl.core.reports import ExitReport
from nodectl.core.run import Member, Run, Tally
from nodectl.core.service import Phase, Service
from nodectl.engine import orphans, processes, usage
from nodectl.engine.config_watch import ConfigWatch
from nodectl.engine.engine import Engine
from nodectl.engine.processes import Row
from nodectl.engine.runner import Runner
from nodectl.engine.shortage import HinderedError
from nodectl.engine.usage import Usage
from nodectl.host import procfs

_CPU_SAMPLE = 0.25
_TRACE_WITHIN = 2.0

_Trees = list[tuple[Runner, list[Member]]]


class Endpoints(Struct):
    http: str | None = None
    grpc: str | None = None


class ServiceStatus(Struct, frozen=True):
    name: str
    state: Phase
    ready: bool
    required: bool
    pid: int | None
    restarts: int
    seconds: float
    seconds_left: float | None
    detail: str
    last_exit: ExitReport | None
    dropped_bytes: int


class Status(Struct, frozen=True):
    """`docs/api.md` explains each field. In the JSON, the observers' sections stand beside them."""

    name: str
    running: bool
    ready: bool
    degraded: bool
    stopping: bool
    reasons: list[str]
    warnings: list[str]
    seconds: float
    version: str
    config: str | None
    state_dir: str
    containment: str
    containment_note: str
    pids: dict[str, int]
    endpoints: Endpoints
    services: list[ServiceStatus]


class Views:
    def __init__(self, engine: Engine, version: str) -> None:
        self.engine = engine
        self.version = version
        self.endpoints = Endpoints()
        self.config = ConfigWatch(engine.state)
        self._health: tuple[int, Health] | None = None

    def health(self) -> Health:
        engine = self.engine
        if not self._health or self._health[0] != engine.changes.revision:
            warnings = [*engine.disk.warnings(), *engine.observers.warnings()]
            found = health.of(engine.node, engine.state.runs, warnings)
            self._health = engine.changes.revision, found
        return self._health[1]

    def reasons(self, unready: list[Service]) -> list[str]:
        return health.reasons(self.engine.node, self.engine.state.runs, unready)

    def unready(self, name: str) -> list[Service] | None:
        """Return the instances of a service that are not ready, or None for an unknown name."""
        if (names := self.health().groups.get(name)) is None:
            return None
        return [s for s in map(self.engine.node.services.__getitem__, names) if not s.ready]

    def dropped(self, service: Service) -> int:
        """Return how many bytes of the service's output have been lost."""
        name, state = service.spec.name, self.engine.state
        counts: list[Tally | Run | None] = [
            state.tallies.get(name),
            state.runs.get(str(service.run)),
        ]
        return sum(count.dropped for count in counts if count) + self.engine.observers.dropped(name)

    def service(self, service: Service) -> ServiceStatus:
        name, now, state = service.spec.name, time.monotonic(), self.engine.state
        return ServiceStatus(
            name=name,
            state=service.phase,
            ready=service.ready,
            required=service.spec.required,
            pid=service.pid,
            restarts=service.restarts,
            seconds=round(now - service.since, 3),
            seconds_left=service.timer and round(max(service.timer - now, 0), 3),
            detail=health.detail(state.node, state.runs, service),
            last_exit=ExitReport.of(service.last_exit) if service.last_exit else None,
            dropped_bytes=self.dropped(service),
        )

    def status(self) -> Status:
        engine, found = self.engine, self.health()
        launch = engine.state.launch
        return Status(
            name=launch.invocation.name,
            running=True,
            ready=found.ready,
            degraded=bool(found.warnings),
            stopping=engine.node.shutdown is not None,
            reasons=found.reasons,
            warnings=found.warnings,
            seconds=round(time.monotonic() - launch.began, 3),
            version=self.version,
            config=launch.invocation.config,
            state_dir=engine.folder.path,
            containment="cgroup" if launch.cgroup else "keeper",
            containment_note=launch.containment_note,
            pids={"launcher": engine.keepers.launcher_identity[0], "daemon": os.getpid()},
            endpoints=self.endpoints,
            services=[self.service(service) for service in engine.node.services.values()],
        )

    async def processes(self, own: bool) -> list[Row]:
        """Return every process, parents first. With `own`, those of nodectl are included."""
        began = time.monotonic()
        rows, _ = await self._rows(own)
        earlier = {row.pid: row.cpu_seconds for row in rows}
        await asyncio.sleep(_CPU_SAMPLE)
        span = time.monotonic() - began
        rows, trees = await self._rows(own)
        lineages = await self._trace(trees)
        for row in rows:
            if found := lineages.get(row.pid):
                row.role, row.owner, row.abandoned = found.role, found.owner, found.abandoned
            used = row.cpu_seconds - earlier.get(row.pid, 0.0)
            row.cpu_percent = round(max(100 * used / span, 0), 1)
        await self.engine.observers.describe(rows)
        return rows

    async def _trace(self, trees: _Trees) -> dict[int, Lineage]:
        """Return what can be learnt of the owners in time. The table is of use without them."""
        found: dict[int, Lineage] = {}
        for runner, members in trees:
            try:
                with contextlib.suppress(TimeoutError, HinderedError):
                    async with asyncio.timeout(_TRACE_WITHIN):
                        found |= await orphans.examine(runner, members)
            except Exception:
                logging.exception("the owners of processes could not be traced")
        return found

    async def _rows(self, own: bool) -> tuple[list[Row], _Trees]:
        """Return the table, and the processes of each run without its helpers."""
        engine = self.engine
        children = procfs.by_parent(await asyncio.to_thread(procfs.scan))
        listed: list[tuple[procfs.Process | None, str | None, str]] = []
        trees: _Trees = []
        if own:
            listed.append((procfs.find(engine.keepers.launcher_identity), None, "launcher"))
            listed.append((procfs.read(engine.launcher.warden.pid or 0), None, "warden"))
            listed.append((procfs.read(os.getpid()), None, "daemon"))
        for runner in sorted(engine.runners.values(), key=lambda r: r.context.service.began):
            name = runner.run.service
            helpers = [(h.keeper, h.run.helper) for h in engine.helpers.running(runner.run)]
            for keeper, purpose in [(runner.context.keeper, ""), *helpers]:
                if own and keeper.identity:
                    listed.append((procfs.find(keeper.identity), name, "keeper"))
                tree = processes.members(keeper, children)
                if not purpose:
                    trees.append((runner, [*map(processes.member, tree)]))
                roles = {} if purpose else runner.driver.roles(trees[-1][1])
                other = "probe" if purpose in (probes.READY, probes.LIVE) else "hook"
                listed += [(process, name, roles.get(process.pid, other)) for process in tree]
        rows = await asyncio.to_thread(
            lambda: [processes.row(p, name, role) for p, name, role in listed if p]
        )
        return rows, trees

    async def usage(self) -> dict[str, Usage]:
        """Return what the current run of each service uses."""
        handles = ((name, runner.context.keeper) for name, runner in self.engine.runners.items())
        keepers = {name: keeper.identity for name, keeper in handles if keeper.identity}
        return await asyncio.to_thread(usage.of_trees, keepers)
