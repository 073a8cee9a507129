"""Finds the owners of Ray's processes from /proc and their logs, and asks the GCS about jobs."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.records import Identity, Lineage, Owner
from nodectl.core.run import Member
from nodectl.engine import blocking
from nodectl.linux import procfs
from nodectl.ray.messages import Job
from nodectl.ray.rpc import CallError
from nodectl.ray.run import RayRun
from nodectl.ray.session import logs
from nodectl.ray.session import rules as session
from nodectl.ray.workers import rules
from nodectl.ray.workers.rules import Marks

_CALL_TIMEOUT = 1.0
_READ_TIMEOUT = 10.0
_ASK_AGAIN = 1.0
_MOST_JOBS = 1000


def worker_owner(files: session.Output) -> Owner:
    head, tail = logs.head(f"{files.stem}.err"), logs.tail(f"{files.stem}.err")
    # Ray notes the job once, and each task as it starts. After many, a worker may become an actor.
    first, last = (session.owner(files, part) for part in (head.rpartition("\n")[0], tail))
    return replace(first, actor=last.actor or first.actor, task=last.task)


def _streams(pid: int) -> list[str]:
    return [path for fd in (1, 2) if (path := procfs.fd_target(pid, fd))]


def own_output(pid: int) -> session.Output | None:
    """Find a worker's output among its open files. If Ray rotates logs, fds 1 and 2 are pipes."""
    found = map(session.output, procfs.open_files(pid).values())
    return next((files for files in found if files and files.pid == pid), None)


def _submission(config: str) -> str | None:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(config)["metadata"]["job_submission_id"])
    return None


def _marks(process: Member, role: str) -> Marks:
    if role == "worker" and (own := own_output(process.pid)):
        owner, title = worker_owner(own), process.argv[0].strip()
        busy = not owner.actor and title.startswith("ray::") and not title.startswith("ray::IDLE")
        task = session.name(title.removeprefix("ray::")) if busy else None
        return Marks(replace(owner, task=task) if process.readable else owner, True)
    env = procfs.environ(process.pid) if process.readable else {}
    streams, of_raylet = _streams(process.pid), "RAY_RAYLET_PID" in env
    configured = _submission(env.get("RAY_JOB_CONFIG_JSON_ENV_VAR", ""))
    if submission := configured or next(filter(None, map(session.submission, streams)), None):
        return Marks(Owner(session.name(submission)), of_raylet)
    if files := next(filter(None, map(session.output, streams)), None):
        return Marks(worker_owner(files), of_raylet)
    job_id = session.job_id(env.get("RAY_JOB_ID"))
    return Marks(Owner(job_id, job_id) if job_id else None, of_raylet)


def record_ended_jobs(ray: RayRun) -> None:
    """Record, once, which submitted jobs are still running as the first signal is sent."""
    if ray.state.told_jobs or not ray.was_asked:
        return
    paths = [path for p in ray.processes() for path in _streams(p.pid)]
    ray.save(replace(ray.state, told_jobs=True))
    jobs = [*dict.fromkeys(filter(None, map(session.name, map(session.submission, paths))))]
    if jobs:
        named = f"job {jobs[0]}" if len(jobs) == 1 else f"jobs {text.listing(jobs, 20)}"
        cause = f" ({ended.cause})" if (ended := ray.context.service.exit) else ""
        ray.context.record("job", f"nodectl's stop ended the running {named}{cause}")


class Tracer:
    """Finds the owners of one run's processes. It asks the GCS only about their jobs."""

    def __init__(self, ray: RayRun) -> None:
        self._ray = ray
        self._jobs: dict[str, Job] = {}
        self._asked_at: dict[str, float] = {}

    async def trace(
        self, members: Sequence[Member], known: Mapping[Identity, Owner]
    ) -> dict[int, Lineage]:
        ray, role = self._ray, self._ray.roles(members)
        marked = [p for p in members if role[p.pid] in ("worker", "driver", "subprocess", "orphan")]
        marks = await blocking.call(
            "Ray's workers", lambda: {p.pid: _marks(p, role[p.pid]) for p in marked}, _READ_TIMEOUT
        )
        owned, state = rules.owners(members, marks, known), ray.state
        # During a heal, report no orphans: the heal itself stops what the component left.
        steady = state.settled and state.has_raylet and not state.healing
        orphaned = rules.orphans(members, owned, marks, state.components) if steady else set()
        ids = {owner.job_id for owner in owned.values()}
        in_doubt = {owned[pid].job_id for pid in orphaned if pid in owned}
        await asyncio.gather(*(self._learn(job, job in in_doubt) for job in ids if job))
        owned = {pid: self._named(owner) for pid, owner in owned.items()}
        ended = {job_id for job_id, job in self._jobs.items() if job.ended}
        return rules.lineages(members, role, owned, orphaned, ended)

    async def named(self, owner: Owner) -> Owner:
        """Return the owner with `job` set to the job's submission id, if it has one."""
        if owner.job_id:
            await self._learn(owner.job_id, again=False)
        return self._named(owner)

    def _named(self, owner: Owner) -> Owner:
        job = self._jobs.get(owner.job_id or "")
        return replace(owner, job=session.name(job.submission)) if job and job.submission else owner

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
