"""The node as others see it: health, status, processes and usage."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from nodectl.core import order, text
from nodectl.core.service import Phase, Service
from nodectl.engine import processes, reports
from nodectl.engine.engine import Engine
from nodectl.host import procfs

_CPU_SAMPLE = 0.25
_MOST_REASONS = 20
_VERBS = {Phase.BACKOFF: "is backing off", Phase.FAILED: "has failed"}


class Health(Struct, frozen=True):
    ready: bool
    reasons: list[str]
    warnings: list[str]
    groups: dict[str, list[str]]
    """The instances that each name stands for: a service, or one replica of it."""


class Views:
    def __init__(self, engine: Engine, version: str, endpoints: dict[str, str | None]) -> None:
        self.engine = engine
        self.version = version
        self.endpoints = endpoints
        self.unmirrored: Callable[[str], int] = lambda service: 0
        self._health: tuple[int, Health] | None = None

    def health(self) -> Health:
        if not self._health or self._health[0] != self.engine.revision:
            self._health = self.engine.revision, self._work_out_health()
        return self._health[1]

    def _work_out_health(self) -> Health:
        node = self.engine.node
        groups: dict[str, list[str]] = {}
        for name, service in node.services.items():
            if not service.retired:
                groups.setdefault(service.spec.group, []).append(name)
                groups[name] = groups.get(name) or [name]
        unready = [
            s for s in node.services.values() if not (s.ready or s.retired or s.spec.attached)
        ]
        reasons = self.reasons(s for s in unready if s.spec.required)
        if node.shutdown:
            reasons.insert(0, f"the node is being {node.shutdown.request.cause}")
        optional = [s for s in unready if not s.spec.required and s.wanted]
        warnings = self.reasons(s for s in optional if s.phase is not Phase.DONE)
        for name, runner in self.engine.runners.items():
            warnings += [f"{name}: {warning}" for warning in runner.driver.warnings()]
        return Health(not reasons, reasons, warnings, groups)

    def reasons(self, unready: Iterable[Service]) -> list[str]:
        services = list(unready)
        found = [
            ": ".join(
                filter(
                    None,
                    [
                        f"{s.spec.name} {_VERBS.get(s.phase, f'is {s.phase}')}",
                        self._standing_detail(s),
                    ],
                )
            )
            for s in services[:_MOST_REASONS]
        ]
        more = len(services) - _MOST_REASONS
        return found + ([f"and {more} more"] if more > 0 else [])

    def unready(self, name: str) -> list[Service] | None:
        """The instances of a service that are not ready, or None if there is no such service."""
        if (names := self.health().groups.get(name)) is None:
            return None
        return [s for s in map(self.engine.node.services.__getitem__, names) if not s.ready]

    def only_waits_outside(self) -> bool:
        """Whether all that is not ready waits for something beyond this node, such as a head."""
        services = [s for s in self.engine.node.services.values() if s.wanted]
        held = {s.spec.group for s in services if s.preparing and s.why_not}
        graph = order.graph(s.spec for s in services)
        return bool(held) and all(
            s.ready
            or not s.spec.required
            or s.spec.group in held
            or (s.awaits_start and not held.isdisjoint(order.needed_by([s.spec.group], graph)))
            for s in services
        )

    def _standing_detail(self, service: Service) -> str:
        last = service.last_exit
        if service.phase in (Phase.BACKOFF, Phase.DONE, Phase.FAILED, Phase.STOPPED):
            return "; ".join(filter(None, [last.cause if last else "", service.why_not]))
        if service.survived:
            return "processes have outlasted SIGKILL"
        if service.awaits_start:
            services = self.engine.node.services.values()
            unready = {s.spec.group for s in services if not s.ready}
            return f"waits for {text.listing([g for g in service.spec.after if g in unready])}"
        if service.awaits_stop:
            return "stops after the services that need it"
        runner = self.engine.runners.get(service.spec.name)
        if service.phase is Phase.DRAINING and runner and runner.driver.holding:
            return f"held by {runner.driver.holding}"
        return service.exit.cause if service.exit and service.exit.failed else service.why_not

    def service(self, service: Service) -> dict[str, Any]:
        name, now = service.spec.name, time.monotonic()
        runner = self.engine.runners.get(name)
        tally = self.engine.state.tallies.get(name)
        dropped = (tally.dropped if tally else 0) + (runner.dropped if runner else 0)
        return {
            "name": name,
            "state": service.phase.value,
            "ready": service.ready,
            "required": service.spec.required,
            "pid": service.pid,
            "restarts": service.restarts,
            "seconds": round(now - service.since, 3),
            "seconds_left": service.timer and round(max(service.timer - now, 0), 3),
            "detail": self._standing_detail(service),
            "last_exit": service.last_exit and reports.exit_fields(service.last_exit),
            "dropped_bytes": dropped + self.unmirrored(name),
        }

    def facts(self) -> dict[str, Any]:
        """What drivers have to add, by service."""
        services = self.engine.node.services.values()
        runners = self.engine.runners
        named = [s.spec.name for s in services if s.spec.ray]
        idle = {"address": None, "node_id": None, "joined": False}
        return {"ray": None} | {
            name: runners[name].driver.facts() if name in runners else idle for name in named
        }

    def status(self) -> dict[str, Any]:
        engine, health = self.engine, self.health()
        launch = engine.state.launch
        return {
            "name": launch.invocation.name,
            "running": True,
            "ready": health.ready,
            "degraded": bool(health.warnings),
            "stopping": engine.node.shutdown is not None,
            "reasons": health.reasons,
            "warnings": health.warnings,
            "seconds": round(time.monotonic() - launch.began, 3),
            "version": self.version,
            "config": launch.invocation.config,
            "state_dir": engine.folder.path,
            "containment": "cgroup" if launch.cgroup else "keeper",
            "containment_note": launch.containment_note,
            "pids": {"launcher": engine.keepers.launcher_identity[0], "daemon": os.getpid()},
            "endpoints": self.endpoints,
            **self.facts(),
            "services": [self.service(service) for service in engine.node.services.values()],
        }

    async def processes(self, own: bool) -> list[dict[str, Any]]:
        """Every process, parents first. With `own`, nodectl's too."""
        began = time.monotonic()
        earlier = {row["pid"]: row["cpu_seconds"] for row in await self._rows(own)}
        await asyncio.sleep(_CPU_SAMPLE)
        span = time.monotonic() - began
        rows = await self._rows(own)
        for row in rows:
            used = row["cpu_seconds"] - earlier.get(row["pid"], 0.0)
            row["cpu_percent"] = round(max(100 * used / span, 0), 1)
        return rows

    async def _rows(self, own: bool) -> list[dict[str, Any]]:
        engine = self.engine
        children = procfs.by_parent(await asyncio.to_thread(procfs.scan))
        listed: list[tuple[procfs.Process | None, str | None, str]] = []
        if own:
            listed.append((procfs.find(engine.keepers.launcher_identity), None, "launcher"))
            listed.append((procfs.read(os.getpid()), None, "daemon"))
        for name, runner in sorted(engine.runners.items(), key=lambda item: item[1].service.began):
            for kept in (runner.kept, *engine.keepers.helpers(f"{runner.run}+")):
                if own and kept.keeper:
                    listed.append((procfs.find(kept.keeper), name, "keeper"))
                tree = processes.members(kept, children)
                roles = runner.driver.roles(tree) if kept is runner.kept else {}
                helper = "probe" if "+probe" in kept.run else "hook"
                listed += [(process, name, roles.get(process.pid, helper)) for process in tree]
        return await asyncio.to_thread(
            lambda: [
                processes.row(process, name, role) for process, name, role in listed if process
            ]
        )

    async def usage(self) -> dict[str, tuple[float, int, int]]:
        """CPU seconds, resident bytes and process count of each service's whole tree."""
        runs = {name: runner.kept for name, runner in self.engine.runners.items()}

        def measure() -> dict[str, tuple[float, int, int]]:
            children = procfs.by_parent(procfs.scan())
            trees = {name: processes.members(kept, children) for name, kept in runs.items()}
            return {
                name: (*processes.tree_usage(runs[name], tree), len(tree))
                for name, tree in trees.items()
            }

        return await asyncio.to_thread(measure)
