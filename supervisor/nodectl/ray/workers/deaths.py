"""Watches each worker of one run of Ray to its end, and finds out whether that was unexpected.

A worker is detected by the output file that it creates as it starts, and is then awaited through a
pidfd. So nothing is polled, and a worker that dies in its first task is not missed.
"""

import asyncio
import contextlib
import os
import re
import signal
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from nodectl.core.records import Death, Owner
from nodectl.core.service import Phase
from nodectl.engine import blocking
from nodectl.host.loop import until_tick
from nodectl.linux import Identity, cgroups, fs, procfs, syscalls
from nodectl.ray import exits
from nodectl.ray.messages import WorkerEntry
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.session import access, logs
from nodectl.ray.session import rules as session
from nodectl.ray.session.rules import Output
from nodectl.ray.workers import owners, rules
from nodectl.ray.workers.leases import Leases

_TICK = 5.0
_POLL = 2.0
_RETRIED_WITHIN = 90.0
"""While a task waits for a worker, the raylet starts another every minute."""
_MOST_UNREGISTERED = 200
_MOST_JUDGED = 2000
_RAYLET_LOG_END = 2 << 20
_REPORTED_WITHIN = (0.01, 0.04, 0.2, 0.75, 2.0)
"""The pauses before each query to the GCS, which learns of a death a moment after we do."""


class Workers:
    """Watches one run's workers. Each is stored until its end is judged, for a new daemon."""

    def __init__(self, ray: RayRun, cgroup: str | None, take: Callable[[Death], None]) -> None:
        self._ray = ray
        self._cgroup = cgroup and f"{cgroup}/{ray.context.run}"
        self._take = take
        self._tracer = owners.Tracer(ray)
        self._leases = Leases(ray)
        self._released: set[Output] = set()
        self._group = asyncio.TaskGroup()
        self._missed = False
        self._dismissed: set[str] = set()
        self._judged = deque[str](maxlen=_MOST_JUDGED)
        """The latest deaths, whose files may be made again by someone who restores the logs."""
        self._oom_kills = [_oom_kills(self._cgroup)] * 2
        """The OOM kill counter at the last two ticks."""
        self._read_to: dict[str, int] = {}
        self._unregistered: list[int] = []
        """The PIDs that the raylet has started since a worker last registered."""
        self._errors = ""
        self._saw_worker = self._had_worker = False
        self._started_at = 0.0

    async def watch(self, on_tick: Callable[[], None]) -> None:
        folder = f"{self._ray.state.session}/logs"
        files_made = access.watching(folder, syscalls.IN_CREATE, self._on_file, self._ray.watches)
        async with self._group, files_made as renew:
            for stem, started in self._ray.state.workers.items():
                if files := session.output(f"{stem}.out"):
                    self._group.create_task(self._follow(files, started))
            while True:
                await renew()
                if self._missed:
                    self._missed = False
                    self._look()
                await self._look_at_starts()
                await self._release_stale_leases()
                await asyncio.sleep(until_tick(_TICK))
                self._oom_kills = [self._oom_kills[1], _oom_kills(self._cgroup)]
                on_tick()

    def _look(self) -> None:
        for files in (owners.own_output(p.pid) for p in self._ray.processes()):
            if files and procfs.read(files.pid):
                self._add(files)

    async def _look_at_starts(self) -> None:
        """Detect workers that die before they have a log, from the raylet's logs and stderr."""
        ray, paths = self._ray, self._ray.state.components["raylet"].logs
        news = await access.on_disk(lambda: logs.news(paths, self._read_to), dict[str, str]())
        started, now = rules.started_pids("".join(news.values())), time.monotonic()
        self._started_at = now if started else self._started_at
        self._had_worker |= self._saw_worker
        # If workers started earlier, the fault may have been one job's runtime_env, so it expires.
        is_over = self._had_worker and now > self._started_at + _RETRIED_WITHIN
        if self._saw_worker or is_over or not ray.state.has_raylet:
            self._unregistered, self._errors, self._saw_worker = [], "", False
            ray.save(replace(ray.state, worker_fault=None))
            return
        if started or self._unregistered:
            errors = "".join(new for path, new in news.items() if path.endswith(".err"))
            self._errors = (self._errors + errors)[-exits.LOG_TAIL :]
        dead = [pid for pid in self._unregistered if not _runs(pid)]
        self._unregistered = [*self._unregistered, *started][-_MOST_UNREGISTERED:]
        if fault := rules.start_fault(len(dead), self._errors):
            if not ray.state.worker_fault:
                ray.context.record("warning", f"every new worker dies as it starts: {fault}")
            ray.save(replace(ray.state, worker_fault=fault))

    async def _release_stale_leases(self) -> None:
        for files in await self._leases.stale():
            if started := self._ray.state.workers.get(files.stem):
                self._released.add(files)
                why = (
                    "it held the resources of an actor, and the GCS has no actor that waits for it"
                )
                self._ray.context.record("warning", f"ended unused worker {files.pid}: {why}")
                procfs.send_signal((files.pid, started), signal.SIGKILL)

    def _on_file(self, path: str | None) -> None:
        self._missed |= path is None
        # Workers in Java or C++ have only this log.
        self._saw_worker |= bool(path and re.search(r"/(java|cpp)-core-worker-", path))
        if path and path.endswith(".out") and (files := session.output(path)):
            self._add(files)

    def _add(self, files: Output) -> None:
        state, process = self._ray.state, procfs.read(files.pid)
        # Nodes of one machine can share the folder. For a dead worker, `_follow` asks the GCS.
        if files.stem not in state.workers and (not process or self._is_ours(process)):
            started, self._saw_worker = process.started if process else 0, True
            self._ray.save(replace(state, workers={**state.workers, files.stem: started}))
            self._group.create_task(self._follow(files, started))

    def _is_ours(self, process: procfs.Process | None) -> bool:
        while process and process.identity != self._ray.context.state.keeper:
            process = procfs.read(process.ppid)
        return process is not None

    async def _follow(self, files: Output, started: int) -> None:
        ray, raylet = self._ray, self._ray.state.components["raylet"].identity
        status = await exit_status((files.pid, started))
        died_at, oom_kill = time.time(), _oom_kills(self._cgroup) > self._oom_kills[0]
        death = None
        if files not in self._released and self._is_undisturbed(raylet):
            entry = await self._entry(files)
            ours = entry.node_id == ray.node_id if entry else bool(started)
            # Check again: the death may have been the first sign that the raylet is ending.
            if ours and ((entry and not entry.alive) or self._is_undisturbed(raylet)):
                death = await self._explain(files, entry, status, oom_kill, died_at)
        left = {stem: at for stem, at in ray.state.workers.items() if stem != files.stem}
        ray.save(replace(ray.state, workers=left))
        if death:
            self._take(death)

    def _is_undisturbed(self, raylet: tuple[int, int]) -> bool:
        """Return whether workers should be alive: their raylet runs, and we are not ending them."""
        service, state = self._ray.context.service, self._ray.state
        up = service.phase in (Phase.STARTING, Phase.RUNNING, Phase.DRAINING)
        ending = state.interruption.told
        return bool(up and state.has_raylet and not ending and procfs.find(raylet))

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
        """Return whether the raylet's log says that it ended the worker, or is out of our reach."""
        raylet = self._ray.state.components["raylet"]

        def read() -> bool:
            # When a job ends, the raylet may kill hundreds of workers. One read finds them all.
            if files.worker_id in self._dismissed:
                return True
            ends = [logs.tail(path, _RAYLET_LOG_END) for path in raylet.logs]
            if not any(files.worker_id in end for end in ends):
                ends += [logs.tail(path, _RAYLET_LOG_END) for path in logs.moved(raylet)]
            self._dismissed = rules.dismissed("".join(ends))
            return files.worker_id in self._dismissed or not (any(ends) or logs.sizes(raylet.logs))

        return await access.on_disk(read, False, _TICK)

    async def _explain(
        self, files: Output, entry: WorkerEntry | None, status: int | None, oom: bool, at: float
    ) -> Death | None:
        def read() -> tuple[str, str, Owner]:
            out, err = (logs.tail(f"{files.stem}.{end}") for end in ("out", "err"))
            return out, err, owners.worker_owner(files)

        out, err, owner = await access.on_disk(read, ("", "", Owner()), _TICK)
        crash = rules.crash_signal(err, files.pid)
        if not (verdict := rules.judge(entry, status, oom, crash)) or files.stem in self._judged:
            return None
        self._judged.append(files.stem)
        if verdict.may_be_raylets and await self._was_dismissed(files):
            return None
        return Death(
            pid=files.pid,
            cause=verdict.cause,
            how=verdict.words,
            signal=verdict.signal,
            code=verdict.code,
            owner=await self._tracer.named(owner),
            output=rules.last_output(out, err, crashed=bool(crash)),
            died_at=at,
        )


async def exit_status(identity: Identity) -> int | None:
    """Wait for a process to end. Return its exit code or the negative of its signal, if known."""
    try:
        pidfd = syscalls.pidfd_open(identity[0])
    except OSError:  # The process is gone, Linux is older than 5.3, or seccomp forbids the call.
        while _may_live(identity):
            await asyncio.sleep(_POLL)
        return None
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    try:
        if not _may_live(identity):
            return None
        loop.add_reader(pidfd, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(pidfd)
        for _ in range(20):  # The status is there once the parent has reaped the process.
            if (status := syscalls.pidfd_wait_status(pidfd)) is not None:
                return os.waitstatus_to_exitcode(status)
            await asyncio.sleep(0.01)
    except OSError:  # Before Linux 6.15.
        pass
    finally:
        os.close(pidfd)
    return None


def _runs(pid: int) -> bool:
    return bool((process := procfs.read(pid)) and process.alive)


def _may_live(identity: Identity) -> bool:
    """Return whether the process is alive, or the daemon is too short of descriptors to tell."""
    return bool(procfs.find(identity) or blocking.shortage())


def _oom_kills(cgroup: str | None) -> int:
    """Return the count of OOM kills in the cgroup if it keeps one, and else on the machine."""
    own = fs.read_or_empty(f"{cgroup}/memory.events") if cgroup else b""
    return cgroups.counter(own or fs.read_or_empty("/proc/vmstat"), "oom_kill")
