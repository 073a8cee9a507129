"""What the daemon does for Ray beyond one run: status, metrics, the list of nodes, and pruning.

Every node has this observer, so it imports the rest of the package lazily, only if there is a Ray.
"""

import asyncio
import contextlib
import functools
import os
import shlex
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, get_args

from nodectl.core import records, text
from nodectl.core.answers import Cluster, RayStatus
from nodectl.core.records import Cause, Death
from nodectl.core.service import Service
from nodectl.engine import blocking
from nodectl.engine.backend import Backend
from nodectl.engine.context import Context
from nodectl.engine.engine import Engine
from nodectl.engine.observer import Metric, Observer
from nodectl.host.folder import remove_file, write_json
from nodectl.linux import procfs
from nodectl.store.history import Event

if TYPE_CHECKING:
    from nodectl.ray.backend import RayBackend
    from nodectl.ray.run import RayRun
    from nodectl.ray.settings import Settings


_NODES_TIMEOUT = 3.0
_SHORTEST_PAUSE = 60.0
_LONGEST_PAUSE = 3600.0


class RayObserver(Observer):
    name = "the observer of Ray"
    section = "ray"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._backend: RayBackend | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self.deaths = WorkerDeaths(engine, lambda: self._run)

    @property
    def _service(self) -> Service | None:
        service = self._engine.node.services.get("ray")
        return service if service and service.spec.ray else None

    @property
    def _run(self) -> "RayRun | None":
        """The current run, if there is one."""
        service, latest = self._service, self._backend.ray if self._backend else None
        current = service and service.has_run and latest and latest.context.run == service.run
        return latest if current else None

    def backend(self, context: Context) -> Backend:
        from nodectl.ray.backend import RayBackend
        from nodectl.ray.rpc import Login, Peers
        from nodectl.ray.run import RayRun

        settings = self._settings(context.service)
        token = context.state.ray.token if context.state.ray else None
        ray = RayRun(context, settings, Peers(Login(settings, token)), self._users)
        self._backend = RayBackend(ray, self._engine.folder, self._send)
        return self._backend

    def _users(self) -> set[int]:
        accounts = (service.spec.user for service in self._engine.node.services.values())
        return {os.geteuid(), *(account.uid for account in accounts if account)}

    async def before_launch(self, context: Context) -> None:
        if context.service.spec.user and (ray := self._run):  # A reload may have added the user.
            from nodectl.ray.session import watch

            await watch.restrict(ray)

    def _settings(self, service: Service) -> "Settings":
        from nodectl.ray.settings import Settings

        env = self._engine.state.launch.invocation.env | service.spec.env
        return Settings(env, service.spec.directory)

    def _send(self, call: Coroutine[None, None, None]) -> None:
        from nodectl.ray.rpc import CallError

        async def attempt() -> None:
            with contextlib.suppress(CallError, *blocking.NO_ANSWER):
                await call

        self._calls.add(task := self._engine.tasks.spawn(attempt()))
        task.add_done_callback(self._calls.discard)

    async def finish(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls)

    def _remember_cluster(self) -> None:
        """Record how this node joins its head, so a later `start` can notice forgotten flags."""
        how, path = self._engine.state.launch.invocation, self._engine.folder.joined
        # The cluster of a batch job ends with the job, so there is nothing to join again.
        if not (service := self._service) or how.command or "SLURM_JOB_ID" in how.env:
            return
        if head := service.spec.ray and service.spec.ray.address:
            options = text.printable(text.mask(shlex.join(how.typed)))
            by_flag = any(word.startswith("--address") for word in how.ray_words)
            options = options.replace("***", "YOUR_SECRET")
            write_json(path, {"head": head, "options": options, "by_flag": by_flag})
        else:
            remove_file(path)

    # Pruning

    async def run(self) -> None:
        self._engine.disk.attempt(self._remember_cluster, None)
        await self._engine.changes.until(lambda: self._service)
        await blocking.load("nodectl.ray.backend")  # Load now: Ray may be started later.
        while True:
            await self._engine.changes.until(self._prunes)
            await self._prune()

    def _prunes(self) -> bool:
        ray = self._run
        return bool(ray and ray.state.joined and ray.spec.retention is not None)

    async def _prune(self) -> None:
        """Remove old sessions and logs, and wait until that is due again."""
        from nodectl.ray.session import files

        ray, folder = self._run, self._engine.folder
        assert ray and ray.spec.retention is not None
        retention, pruned = ray.spec.retention, []
        work = functools.partial(files.prune, folder, dry_run=False, older_than=retention)
        with contextlib.suppress(TimeoutError):
            pruned = await blocking.call("Ray's old sessions", work, _LONGEST_PAUSE)
        for session in pruned:
            if session.removed:
                logs = f"the logs of {text.counted(session.workers, 'dead worker')} from"
                what = logs if session.workers else "the old session"
                ray.context.record("pruned", f"removed {what} {session.path}")
        pause = min(max(retention, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        await self._engine.changes.until(
            lambda: self._run is not ray or ray.spec.retention != retention, pause
        )

    # Showing

    def status(self) -> RayStatus | None:
        if self._run and self._backend:
            return self._backend.status()
        return RayStatus(address=None, node_id=None, joined=False) if self._service else None

    def warnings(self) -> list[str]:
        return self._backend.warnings() if self._run and self._backend else []

    def metrics(self) -> list[Metric]:
        components = self._run.state.components if self._run else {}
        return metrics(status) + usage_metrics(components) if (status := self.status()) else []

    async def nodes(self) -> Cluster | str:
        """Return the cluster's nodes, or why they cannot be listed."""
        service, status = self._service, self.status()
        if not (service and service.spec.ray and status):
            return "this node runs no Ray"
        if not (address := service.spec.ray.address or status["address"]):
            return f"this node is the head, and its Ray is {service.phase}"
        from nodectl.ray.rpc import CallError, Gcs, Login

        login = Login(self._settings(service), self._run.state.token if self._run else None)
        try:
            return await Gcs(address, login).cluster(status["node_id"], _NODES_TIMEOUT)
        except CallError as error:
            return f"the head at {address} does not answer: {error}"


def metrics(status: RayStatus) -> list[Metric]:
    up: dict[tuple[str, ...], float] = {(name,): False for name in ("raylet", "plasma", "gcs")}
    up |= {(name,): check["ok"] for name, check in status.get("checks", {}).items()}
    found = [
        Metric("ray_joined", "Whether the cluster lists this node alive.", {(): status["joined"]}),
        Metric("ray_component_up", "Whether it answers.", up, ["component"]),
        Metric(
            "ray_component_restarts",
            "Times that it was started again alone.",
            {(role,): count for role, count in status.get("restarts", {}).items()},
            ["component"],
            "counter",
        ),
    ]
    if store := status.get("store"):
        found.append(Metric("ray_store_used_bytes", "Of the plasma store.", {(): store["used"]}))
        found.append(
            Metric("ray_store_capacity_bytes", "Of the plasma store.", {(): store["capacity"]})
        )
    return found


def usage_metrics(components: Mapping[str, records.Component]) -> list[Metric]:
    pids = {(role,): c.identity[0] for role, c in components.items() if procfs.find(c.identity)}
    files = {labels: procfs.descriptors(pid) for labels, pid in pids.items()}
    table: dict[str, tuple[str, dict[tuple[str, ...], float]]] = {
        "memory_bytes": ("Its resident memory.", {k: procfs.memory_bytes(pids[k]) for k in pids}),
        "descriptors": ("Its open descriptors.", {k: used for k, (used, _) in files.items()}),
        "descriptor_limit": ("Its limit on those.", {k: limit for k, (_, limit) in files.items()}),
    }
    return [
        Metric(f"ray_component_{name}", meaning, samples, ["component"])
        for name, (meaning, samples) in table.items()
    ]


class WorkerDeaths(Observer):
    name = "the watch on Ray's workers"

    def __init__(self, engine: Engine, current: Callable[[], "RayRun | None"]) -> None:
        self._engine = engine
        self._current = current

    def _joined(self) -> "RayRun | None":
        ray = self._current()
        return ray if ray and ray.state.joined and ray.state.session else None

    async def run(self) -> None:
        changes = self._engine.changes
        while True:
            await changes.until(self._joined)
            await blocking.load("nodectl.ray.workers.deaths")
            if ray := self._joined():
                from nodectl.ray.workers.deaths import Workers

                workers = Workers(ray, self._engine.state.launch.cgroup, self._take)
                async with asyncio.TaskGroup() as group:
                    watch = group.create_task(workers.watch(self._tell_in_turn))
                    await changes.until(lambda: self._current() is not ray)
                    watch.cancel()
                self._tell()

    def _take(self, death: Death) -> None:
        self._engine.state.deaths = self._engine.state.deaths.plus(death)
        self._engine.storage.touch()
        self._tell_in_turn()

    def _tell_in_turn(self) -> None:
        if time.monotonic() >= self._engine.state.deaths.rate_limit.next_at:
            self._tell()

    def _tell(self) -> None:
        engine, tally = self._engine, self._engine.state.deaths
        if death := tally.untold:
            service = engine.node.services.get("ray")
            number = service.number if service else None
            engine.recorder.add_once(Event("worker", "ray", death.message, number, death))
            engine.state.deaths = tally.told(time.monotonic())
            engine.storage.save_within(0)

    async def finish(self) -> None:
        self._tell()

    def metrics(self) -> list[Metric]:
        service = self._engine.node.services.get("ray")
        return [_deaths_metric(self._engine.state.deaths)] if service and service.spec.ray else []


def _deaths_metric(tally: records.DeathTally) -> Metric:
    counts: dict[tuple[str, ...], float] = {(c,): tally.counts.get(c, 0) for c in get_args(Cause)}
    return Metric("ray_worker_deaths", "Unexpected ends of workers.", counts, ["cause"], "counter")
