"""What the daemon does for Ray beyond one run: status, metrics, the list of nodes, and pruning.

Every node has this observer. The rest of the package is imported only where there is a Ray.
"""

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING

from msgspec import Struct

from nodectl.core import text
from nodectl.core.ray import exits, health
from nodectl.core.ray_state import RayState, StoreUsage
from nodectl.core.service import Service
from nodectl.engine.driver import Driver, RunContext
from nodectl.engine.engine import Engine
from nodectl.engine.observers import Metric, Observer
from nodectl.ray.deaths import WorkerDeaths

if TYPE_CHECKING:
    from nodectl.ray.nodes import Cluster
    from nodectl.ray.run import RayRun
    from nodectl.ray.settings import Settings

_SHORTEST_PAUSE = 60.0
_LONGEST_PAUSE = 3600.0


class CheckStatus(Struct, frozen=True):
    ok: bool
    detail: str | None


class RayStatus(Struct, frozen=True):
    address: str | None = None
    node_id: str | None = None
    joined: bool = False


class RunningRayStatus(RayStatus, frozen=True):
    head: bool = False
    session_dir: str | None = None
    dashboard: str | None = None
    checks: dict[str, CheckStatus] = {}
    store: StoreUsage | None = None
    restarts: dict[str, int] = {}
    """How often each component has been started again in this run."""


class RayObserver(Observer):
    name = "the observer of Ray"
    section = "ray"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._latest: RayRun | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self.deaths = WorkerDeaths(engine, lambda: self._run)

    @property
    def _service(self) -> Service | None:
        service = self._engine.node.services.get("ray")
        return service if service and service.spec.ray else None

    @property
    def _run(self) -> "RayRun | None":
        """The current run, if there is one."""
        service, latest = self._service, self._latest
        current = service and service.has_run and latest and latest.context.run == service.run
        return latest if current else None

    def driver(self, context: RunContext) -> Driver:
        from nodectl.ray.driver import RayDriver
        from nodectl.ray.rpc import Peers
        from nodectl.ray.run import RayRun

        settings = self._settings(context.service)
        self._latest = RayRun(context, settings, Peers(settings))
        return RayDriver(self._latest, self._engine.folder, self._send)

    def _settings(self, service: Service) -> "Settings":
        from nodectl.ray.settings import Settings

        env = self._engine.state.launch.invocation.env | service.spec.env
        return Settings(env, service.spec.directory)

    def _send(self, call: Coroutine[None, None, None]) -> None:
        from nodectl.ray.rpc import CallError

        async def attempt() -> None:
            with contextlib.suppress(CallError):
                await call

        self._calls.add(task := self._engine.tasks.spawn(attempt()))
        task.add_done_callback(self._calls.discard)

    async def finish(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls)

    # Pruning

    async def run(self) -> None:
        while True:
            await self._engine.changes.until(self._prunes)
            await self._prune()

    def _prunes(self) -> bool:
        ray = self._run
        return bool(ray and ray.state.joined and ray.spec.retention is not None)

    async def _prune(self) -> None:
        """Remove old sessions and logs, and wait until that is due again."""
        from nodectl.ray import leftovers

        ray, folder = self._run, self._engine.folder
        assert ray and ray.spec.retention is not None
        for session in await asyncio.to_thread(
            leftovers.prune, folder, dry_run=False, older_than=ray.spec.retention
        ):
            if session.removed:
                logs = f"the logs of {text.counted(session.workers, 'dead worker')} from"
                what = logs if session.workers else "the old session"
                ray.context.record("pruned", f"removed {what} {session.path}")
        pause = min(max(ray.spec.retention, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        await self._engine.changes.until(lambda: self._run is not ray, pause)

    # Showing

    def status(self) -> RayStatus | None:
        if not (ray := self._run):
            return RayStatus() if self._service else None
        state = ray.state
        # Nothing is checked during a stop, so no results are shown.
        checked = ray.setup.checks if state.settled and ray.context.service.serving else ()
        return RunningRayStatus(
            address=state.raylet.gcs_address if state.raylet else ray.spec.address,
            node_id=ray.node_id,
            joined=health.is_joined(state),
            head=ray.setup.is_head,
            session_dir=state.session,
            dashboard=state.dashboard,
            checks={name: _check_status(state, name) for name in checked},
            store=state.store,
            restarts={r: c.generation for r, c in state.components.items() if r != "gcs"},
        )

    def warnings(self) -> list[str]:
        if not (ray := self._run) or ray.context.service.stop_plan:
            return []
        state = ray.state
        causes = {role: f"its {role} {exits.as_verb(how)}" for role, how in state.lost.items()}
        causes |= {role: f"its {role} is being started again" for role in state.healing}
        causes.pop("raylet", None)  # Without it the node is not ready, which says more.
        lines = [*causes.values(), *health.why_degraded(state, ray.setup, time.monotonic())]
        return [f"ray: {line}" for line in lines]

    def metrics(self) -> list[Metric]:
        return metrics(status) if (status := self.status()) else []

    async def nodes(self) -> "Cluster | str":
        """Return the cluster's nodes, or why they cannot be listed."""
        service, status = self._service, self.status()
        if not (service and service.spec.ray and status):
            return "this node runs no Ray"
        if not (address := service.spec.ray.address or status.address):
            return f"this node is the head, and its Ray is {service.phase}"
        from nodectl.ray import nodes
        from nodectl.ray.rpc import CallError, Gcs

        try:
            return await nodes.fetch(Gcs(address, self._settings(service)), status.node_id)
        except CallError as error:
            return f"the head at {address} does not answer: {error}"


def _check_status(ray: RayState, name: str) -> CheckStatus:
    absent = "the raylet is gone" if "raylet" in ray.lost else "not asked yet"
    fault = ray.checks[name].fault if name in ray.checks else absent
    return CheckStatus(fault is None, fault)


def metrics(status: RayStatus) -> list[Metric]:
    running = status if isinstance(status, RunningRayStatus) else RunningRayStatus()
    up: dict[tuple[str, ...], float] = {(name,): False for name in ("raylet", "plasma", "gcs")}
    up |= {(name,): check.ok for name, check in running.checks.items()}
    found = [
        Metric("ray_joined", "Whether the cluster lists this node alive.", {(): status.joined}),
        Metric("ray_component_up", "Whether it answers.", up, ["component"]),
        Metric(
            "ray_component_restarts",
            "Times that it was started again beside the GCS.",
            {(role,): count for role, count in running.restarts.items()},
            ["component"],
            "counter",
        ),
    ]
    if store := running.store:
        found.append(Metric("ray_store_used_bytes", "Of the plasma store.", {(): store.used}))
        found.append(
            Metric("ray_store_capacity_bytes", "Of the plasma store.", {(): store.capacity})
        )
    return found
