"""Reads what Ray's processes show of their owners, and asks the GCS about their jobs."""

import asyncio
import contextlib
import json
import math
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.orphans import Identity, Lineage, Owner
from nodectl.core.ray import owners, stopping, worker_logs
from nodectl.core.ray.owners import Marks
from nodectl.core.run import Member
from nodectl.host import procfs
from nodectl.ray import logs
from nodectl.ray.rpc import CallError, Job
from nodectl.ray.run import RayRun

_CALL_TIMEOUT = 1.0
_ASK_AGAIN = 1.0
_MOST_JOBS = 1000


def worker_owner(files: worker_logs.Output) -> Owner:
    head, tail = logs.head(f"{files.stem}.err"), logs.tail(f"{files.stem}.err")
    # Ray names the job once and a task each time. A worker may become an actor after many tasks.
    first, last = (worker_logs.owner(files, part) for part in (head.rpartition("\n")[0], tail))
    return replace(first, actor=last.actor or first.actor, task=last.task)


def open_files(pid: int, fds: Collection[int | str] = (1, 2)) -> Iterator[str]:
    for fd in fds:
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/{pid}/fd/{fd}")


def own_output(pid: int) -> worker_logs.Output | None:
    """Return a worker's files. If Ray rotates them, its standard streams are pipes."""
    with contextlib.suppress(OSError):
        for path in open_files(pid, os.listdir(f"/proc/{pid}/fd")):
            if (files := worker_logs.output(path)) and files.pid == pid:
                return files
    return None


def _submission(config: str) -> str | None:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(config)["metadata"]["job_submission_id"])
    return None


def _marks(process: Member, role: str) -> Marks:
    if role == "worker" and (own := own_output(process.pid)):
        owner, title = worker_owner(own), process.argv[0].strip()
        busy = not owner.actor and title.startswith("ray::") and not title.startswith("ray::IDLE")
        task = worker_logs.name(title.removeprefix("ray::")) if busy else None
        return Marks(replace(owner, task=task) if process.readable else owner, True)
    words = procfs.read_words(f"/proc/{process.pid}/environ") if process.readable else []
    env = dict(word.partition("=")[::2] for word in words)
    streams, of_raylet = list(open_files(process.pid)), "RAY_RAYLET_PID" in env
    configured = _submission(env.get("RAY_JOB_CONFIG_JSON_ENV_VAR", ""))
    if submission := configured or next(filter(None, map(worker_logs.submission, streams)), None):
        return Marks(Owner(worker_logs.name(submission)), of_raylet)
    if files := next(filter(None, map(worker_logs.output, streams)), None):
        return Marks(worker_owner(files), of_raylet)
    job_id = worker_logs.job_id(env.get("RAY_JOB_ID"))
    return Marks(Owner(job_id, job_id) if job_id else None, of_raylet)


def record_ended_jobs(ray: RayRun, members: Sequence[Member] = ()) -> None:
    """Record, once, which submitted jobs are still running as the first signal is sent."""
    if ray.state.told_jobs or not stopping.was_asked(service := ray.context.service):
        return
    ray.save(replace(ray.state, told_jobs=True))
    members = members or ray.context.members()
    role = ray.roles(members)
    paths = (path for p in members if role[p.pid] == "driver" for path in open_files(p.pid))
    jobs = [*dict.fromkeys(filter(None, map(worker_logs.name, map(worker_logs.submission, paths))))]
    if jobs:
        named = f"job {jobs[0]}" if len(jobs) == 1 else f"jobs {text.listing(jobs, 20)}"
        cause = f" ({service.exit.cause})" if service.exit else ""
        ray.context.record("job", f"nodectl's stop ended the running {named}{cause}")


class Tracer:
    """Traces the processes of one run. It asks the GCS only about jobs that have some here."""

    def __init__(self, ray: RayRun) -> None:
        self._ray = ray
        self._jobs: dict[str, Job] = {}
        self._asked_at: dict[str, float] = {}

    async def trace(
        self, members: Sequence[Member], known: Mapping[Identity, Owner]
    ) -> dict[int, Lineage]:
        ray, role = self._ray, self._ray.roles(members)
        marked = [p for p in members if role[p.pid] in ("worker", "driver", "subprocess", "orphan")]
        marks = await logs.off_loop(lambda: {p.pid: _marks(p, role[p.pid]) for p in marked})
        owned, state = owners.owners(members, marks, known), ray.state
        # While a component is replaced, what it left is the business of that heal.
        steady = state.settled and stopping.has_raylet(state) and not state.healing
        orphaned = owners.orphans(members, owned, marks, state.components) if steady else set()
        ids = {owner.job_id for owner in owned.values()}
        in_doubt = {owned[pid].job_id for pid in orphaned if pid in owned}
        await asyncio.gather(*(self._learn(job, job in in_doubt) for job in ids if job))
        owned = {pid: self._named(owner) for pid, owner in owned.items()}
        ended = {job_id for job_id, job in self._jobs.items() if job.ended}
        return owners.lineages(members, role, owned, orphaned, ended)

    async def named(self, owner: Owner) -> Owner:
        """Return the owner with its job under the name by which it was submitted."""
        if owner.job_id:
            await self._learn(owner.job_id, again=False)
        return self._named(owner)

    def _named(self, owner: Owner) -> Owner:
        job = self._jobs.get(owner.job_id or "")
        return (
            replace(owner, job=worker_logs.name(job.submission))
            if job and job.submission
            else owner
        )

    async def _learn(self, job_id: str, again: bool) -> None:
        job, now = self._jobs.get(job_id), time.monotonic()
        if job and (job.ended or not again):
            return
        if now < self._asked_at.get(job_id, -math.inf) + _ASK_AGAIN:
            return
        if len(self._asked_at) > _MOST_JOBS:
            self._jobs, self._asked_at = {}, {}
        self._asked_at[job_id] = now
        with contextlib.suppress(CallError):
            if job := await self._ray.gcs.job(job_id, _CALL_TIMEOUT):
                self._jobs[job_id] = job
