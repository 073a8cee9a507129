"""Watches each worker of one run of Ray to its end, and finds out whether that was unexpected.

A worker is known by the output file that it makes as it starts, and is then waited for through a
pidfd. So nothing is polled, and a worker that dies in its first task is not missed.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

from msgspec.structs import replace

from nodectl.core.orphans import Owner
from nodectl.core.ray import deaths, stopping, worker_logs
from nodectl.core.ray.deaths import Death, WorkerEntry
from nodectl.core.ray.worker_logs import Output
from nodectl.core.service import Phase
from nodectl.host import procfs
from nodectl.ray import kernel, logs, owners
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun

_TICK = 5.0
_RAYLET_LOG_END = 2 << 20
_REPORTED_WITHIN = (0.01, 0.04, 0.2, 0.75, 2.0)
"""The pauses before each question to the GCS. It hears of a death a moment after we do."""


class Workers:
    """The workers of one run. Those that are not yet judged are stored, for a new daemon."""

    def __init__(self, ray: RayRun, cgroup: str | None, take: Callable[[Death], None]) -> None:
        self._ray = ray
        self._cgroup = cgroup and f"{cgroup}/{ray.context.run}"
        self._take = take
        self._tracer = owners.Tracer(ray)
        self._group = asyncio.TaskGroup()
        self._missed = True
        self._dismissed: set[str] = set()
        self._oom_kills = [kernel.oom_kills(self._cgroup)] * 2
        """The counts at the last two ticks."""

    async def watch(self, on_tick: Callable[[], None]) -> None:
        async with self._group:
            for stem, started in self._ray.state.workers.items():
                if files := worker_logs.output(f"{stem}.out"):
                    self._group.create_task(self._follow(files, started))
            with kernel.new_files(f"{self._ray.state.session}/logs", self._on_file) as notified:
                while True:
                    if self._missed or not notified:
                        self._missed = False
                        await self._look()
                    await asyncio.sleep(_TICK)
                    self._oom_kills = [self._oom_kills[1], kernel.oom_kills(self._cgroup)]
                    on_tick()

    async def _look(self) -> None:
        members = await asyncio.to_thread(self._ray.context.members)
        for files in await logs.off_loop(lambda: [owners.own_output(p.pid) for p in members]):
            if files and procfs.read(files.pid):
                self._add(files)

    def _on_file(self, path: str | None) -> None:
        self._missed |= path is None
        if path and path.endswith(".out") and (files := worker_logs.output(path)):
            self._add(files)

    def _add(self, files: Output) -> None:
        state, process = self._ray.state, procfs.read(files.pid)
        # Several nodes of a machine can share the folder. Of a dead worker, the GCS says whose.
        if files.stem not in state.workers and (not process or self._is_ours(process)):
            started = process.started if process else 0
            self._ray.save(replace(state, workers={**state.workers, files.stem: started}))
            self._group.create_task(self._follow(files, started))

    def _is_ours(self, process: procfs.Process | None) -> bool:
        while process and process.identity != self._ray.context.state.keeper:
            process = procfs.read(process.ppid)
        return process is not None

    async def _follow(self, files: Output, started: int) -> None:
        ray, raylet = self._ray, self._ray.state.components["raylet"].identity
        status = await kernel.exit_status((files.pid, started))
        died_at, oom_kill = time.time(), kernel.oom_kills(self._cgroup) > self._oom_kills[0]
        death = None
        if self._is_undisturbed(raylet):
            entry = await self._entry(files)
            ours = entry.node_id == ray.node_id if entry else bool(started)
            # The worker may have been the first sign that its raylet is going.
            if ours and ((entry and not entry.alive) or self._is_undisturbed(raylet)):
                death = await self._explain(files, entry, status, oom_kill, died_at)
        left = {stem: at for stem, at in ray.state.workers.items() if stem != files.stem}
        ray.save(replace(ray.state, workers=left))
        if death:
            self._take(death)

    def _is_undisturbed(self, raylet: tuple[int, int]) -> bool:
        """Return whether workers should live: neither we nor their raylet's end are the cause."""
        service, state = self._ray.context.service, self._ray.state
        up = service.phase in (Phase.STARTING, Phase.RUNNING, Phase.DRAINING)
        healing = state.healing.get("raylet")
        ending = healing and not healing.started and time.monotonic() >= healing.drain_until
        return bool(up and stopping.has_raylet(state) and not ending and procfs.find(raylet))

    async def _entry(self, files: Output) -> WorkerEntry | None:
        entry = None
        for pause in _REPORTED_WITHIN:
            await asyncio.sleep(pause)
            with contextlib.suppress(CallError):
                entry = await self._ray.gcs.worker(files.worker_id, CALL_TIMEOUT)
            if entry and not entry.alive:
                break
        return entry

    async def _was_dismissed(self, files: Output) -> bool:
        paths = self._ray.state.components["raylet"].logs

        def read() -> bool:
            # A job's end can dismiss hundreds at once, and one reading finds them all.
            if files.worker_id not in self._dismissed:
                ends = (logs.tail(path, _RAYLET_LOG_END) for path in paths)
                self._dismissed = deaths.dismissed("".join(ends))
            return files.worker_id in self._dismissed

        return await logs.off_loop(read)

    async def _explain(
        self, files: Output, entry: WorkerEntry | None, status: int | None, oom: bool, at: float
    ) -> Death | None:
        def read() -> tuple[str, str, Owner]:
            out, err = (logs.tail(f"{files.stem}.{end}") for end in ("out", "err"))
            return out, err, owners.worker_owner(files)

        out, err, owner = await logs.off_loop(read)
        crash = deaths.crash_signal(err, files.pid)
        if not (verdict := deaths.judge(entry, status, oom, crash)):
            return None
        if verdict.may_be_raylets and await self._was_dismissed(files):
            return None
        return Death(
            pid=files.pid,
            cause=verdict.cause,
            how=verdict.words,
            signal=verdict.signal,
            code=verdict.code,
            owner=await self._tracer.named(owner),
            output=deaths.last_output(out, err, crashed=bool(crash)),
            died_at=at,
        )
