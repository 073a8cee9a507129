"""The node as others see it: health, status, processes and usage."""

import asyncio
import contextlib
import os
import time
from functools import partial

from msgspec import to_builtins

from nodectl.core import answers, health, probes
from nodectl.core.health import Health
from nodectl.core.reports import ExitReport
from nodectl.core.run import Member, Run, Tally
from nodectl.core.service import Service
from nodectl.engine import blocking, processes
from nodectl.engine.engine import Engine
from nodectl.engine.processes import Usage
from nodectl.linux import procfs

_CPU_SAMPLE = 0.25
_CONFIG_TIMEOUT = 1.0


class Views:
    def __init__(self, engine: Engine, version: str) -> None:
        self.engine = engine
        self.version = version
        self.endpoints: dict[str, str | None] = {"http": None, "grpc": None}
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

    def service(self, service: Service) -> answers.Service:
        name, now, state = service.spec.name, time.monotonic(), self.engine.state
        return answers.Service(
            name=name,
            state=service.phase.value,
            ready=service.ready,
            required=service.spec.required,
            pid=service.pid,
            restarts=service.restarts,
            seconds=round(now - service.since, 3),
            seconds_left=service.timer and round(max(service.timer - now, 0), 3),
            detail=health.detail(state.node, state.runs, service),
            last_exit=to_builtins(service.last_exit and ExitReport.of(service.last_exit)),
            dropped_bytes=self.dropped(service),
        )

    def status(self) -> answers.Status:
        engine, found = self.engine, self.health()
        launch = engine.state.launch
        return answers.Status(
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
            ray=engine.observers.sections().get("ray"),
            services=[self.service(service) for service in engine.node.services.values()],
        )

    async def changed_files(self) -> list[str]:
        """Return the config's files that differ from what was read, or none if that is unknown."""
        from nodectl.config import files  # Imported late, so that launches come first.

        state, changed = self.engine.state, []
        if (config := state.launch.invocation.config) and (then := state.sources):
            with contextlib.suppress(*blocking.NO_ANSWER):
                look = partial(files.changed, config, then)
                changed = await blocking.call("the config's files", look, _CONFIG_TIMEOUT)
        # Out of descriptors, a file that could not be opened only looks changed.
        return changed if changed and state.sources is then and not blocking.shortage() else []

    async def processes(self, own: bool) -> list[answers.Process]:
        """Return every process, parents first. With `own`, those of nodectl are included."""
        began = time.monotonic()
        rows = await self._rows(own)
        earlier = {row["pid"]: row["cpu_seconds"] for row in rows}
        await asyncio.sleep(_CPU_SAMPLE)
        span = time.monotonic() - began
        rows = await self._rows(own)
        for row in rows:
            used = row["cpu_seconds"] - earlier.get(row["pid"], 0.0)
            row["cpu_percent"] = round(max(100 * used / span, 0), 1)
        await self.engine.observers.describe(rows)
        return rows

    async def _rows(self, own: bool) -> list[answers.Process]:
        engine = self.engine
        children = await processes.scan()
        listed: list[tuple[procfs.Process | None, str | None, str]] = []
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
                roles = {}
                if not purpose:
                    roles = runner.backend.roles(await runner.context.read(partial(_members, tree)))
                other = "probe" if purpose in (probes.READY, probes.LIVE) else "hook"
                listed += [(process, name, roles.get(process.pid, other)) for process in tree]
        return await blocking.call(
            "the processes' command lines",
            lambda: [processes.row(p, name, role) for p, name, role in listed if p],
            processes.SCAN_TIMEOUT,
        )

    async def usage(self) -> dict[str, Usage]:
        """Return what the current run of each service uses."""
        handles = ((name, runner.context.keeper) for name, runner in self.engine.runners.items())
        keepers = {name: keeper.identity for name, keeper in handles if keeper.identity}
        return await blocking.call(
            "/proc", partial(processes.usage_of_trees, keepers), processes.SCAN_TIMEOUT
        )


def _members(tree: list[procfs.Process]) -> list[Member]:
    return [*map(processes.member, tree)]
