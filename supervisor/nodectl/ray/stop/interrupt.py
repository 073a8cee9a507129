"""Interrupts the work that a drain has left, and tells the GCS that the node was preempted."""

import asyncio
import contextlib
import signal
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from nodectl.core.records import ReportOutcome
from nodectl.core.run import Member
from nodectl.host.folder import Folder
from nodectl.linux import procfs
from nodectl.ray import messages
from nodectl.ray.messages import Actor, Work
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.session import watch
from nodectl.ray.start import join
from nodectl.ray.stop import drain_rules, rules


class WorkReader:
    """Asks the raylet about its workers, and the GCS once about each of their actors."""

    def __init__(self, ray: RayRun) -> None:
        self._ray = ray
        self._actors: dict[bytes, Actor] = {}
        self._controller: int | None = None

    async def look(self, timeout: float) -> Work:
        """Return the node's work. It is incomplete if the raylet does not answer in time."""
        until = asyncio.get_running_loop().time() + timeout
        if not self._ray.state.joined:
            return Work(complete=False)
        try:
            work, ids = await self._ray.raylet.work(timeout, self._controller)
        except CallError:
            return Work(complete=False)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await self._learn(set(ids.values()) - self._actors.keys(), timeout)
        workers = (
            replace(w, actor=self._actors.get(ids[w.pid], Actor())) if w.pid in ids else w
            for w in work.workers
        )
        work = replace(work, workers=tuple(workers))
        self._controller = drain_rules.controller_with_objects(work) or self._controller
        return work

    async def _learn(self, ids: set[bytes], timeout: float) -> None:
        gcs = self._ray.gcs

        async def learn(actor_id: bytes) -> None:
            with contextlib.suppress(CallError):
                self._actors[actor_id] = await gcs.actor(actor_id, timeout)

        await asyncio.gather(*map(learn, ids))


_FALLBACKS = {
    "too old": "this Ray is too old to be told of a preemption, so its raylet is stopped instead,"
    " and its workers get no time to clean up",
    "failed": "the GCS could not be told of the preemption ({}), so Ray may count"
    " the interruption as a failure",
}


async def run(ray: RayRun, work_reader: WorkReader, folder: Folder) -> None:
    """Do all that comes before the stop signal, and then have the warden send it."""
    members = await join.look(ray)
    if ray.state.healing or not ray.state.sockets:
        await watch.note_sockets(ray, folder)
    for process in rules.with_nothing_to_save(members, ray.roles(members), ray.settings.env):
        ray.context.hang_up(process)
    if not ray.state.interruption.report:
        await choose(ray, work_reader, members)
        if _preempts(ray) and ray.state.has_raylet:
            await _preempt(ray, members)
    hang_up(ray, members, ray.state.interruption.supervisors)
    ray.save(replace(ray.state, interruption=replace(ray.state.interruption, final=True)))
    send_waves(ray)


def send_waves(ray: RayRun, later: bool = False) -> None:
    """Give the warden the order of the signals. With `later`, do not bring SIGTERM forward."""
    waves = rules.waves(ray.state, plan := ray.plan, _preempts(ray))
    ray.context.signal(replace(plan, term_at=plan.kill_at) if later else plan, waves)


def _preempts(ray: RayRun) -> bool:
    return ray.preempts and ray.was_asked


async def choose(ray: RayRun, work_reader: WorkReader, members: Sequence[Member]) -> None:
    """Store which process gets which signal, asking the raylet about its workers if possible."""
    if ray.state.has_raylet and "worker" in ray.roles(members).values():
        store_choice(ray, await work_reader.look(rules.LOOK_TIMEOUT), members)
        ray.context.commit()  # Without the raylet, only process titles identify its workers.
    elif not any(process.identity in ray.state.interruption.first for process in members):
        store_choice(ray, Work(complete=False), members)


def store_choice(ray: RayRun, work: Work, members: Sequence[Member]) -> None:
    chosen, earlier = (
        rules.choose_interrupted(work, members, ray.roles(members)),
        ray.state.interruption,
    )
    chosen = replace(chosen, told=earlier.told, report=earlier.report)
    ray.save(replace(ray.state, interruption=chosen))


def hang_up(ray: RayRun, members: Sequence[Member], targets: Iterable[tuple[int, int]]) -> None:
    """End the targets at once and in order, with SIGHUP. None of them has a handler for it."""
    by_identity = {process.identity: process for process in members}
    for process in filter(None, map(by_identity.get, targets)):
        ray.context.hang_up(process)
        ray.context.send_signal(process, signal.SIGCONT)


async def _preempt(ray: RayRun, members: Sequence[Member]) -> None:
    """Report the preemption, and end the raylet and its agents before they can react to it.

    Otherwise the raylet would abort, and its agent would tell every driver of a crash.
    """
    raylet, why = ray.state.components["raylet"].identity, ""
    report: ReportOutcome = "made"
    freeze_raylet(ray)
    try:
        await _unregister(ray, rules.REPORT_TIMEOUT)
    except CallError as error:
        report, why = "too old" if error.unknown else "failed", str(error)
        procfs.send_signal(raylet, signal.SIGCONT)
        ray.context.record("warning", _FALLBACKS[report].format(why))
    if report == "too old":  # Such a Ray counts a node that ends during a drain as preempted.
        with contextlib.suppress(CallError):
            await mark_draining(ray, rules.REPORT_TIMEOUT)
    reported = replace(ray.state.interruption, report=report)
    ray.save(replace(ray.state, interruption=reported, drain_unanswered=report == "failed"))
    if report == "made":
        hang_up(ray, members, [*reported.agents, raylet])


async def _unregister(ray: RayRun, timeout: float) -> None:
    assert ray.node_id
    await ray.gcs.unregister(ray.node_id, messages.DEATH_PREEMPTED, _reason(ray), timeout)


async def mark_draining(ray: RayRun, timeout: float) -> None:
    """Have Ray start no more work here, and tell it the deadline. Raises `CallError`."""
    assert ray.node_id
    deadline = rules.deadline(ray.state, ray.plan)
    await ray.gcs.drain(ray.node_id, _reason(ray), deadline, timeout)
    if ray.state.joined:  # The run may have ended meanwhile.
        ray.save(replace(ray.state, drain_unanswered=False, drain_deadline=deadline))


def _reason(ray: RayRun) -> str:
    return ray.plan.reason or "stopped by nodectl"


async def bar_new_work(ray: RayRun) -> None:
    """Mark the node as draining, so that interrupted tasks are not retried here."""
    # Once drained, an idle raylet would exit and kill its workers, so wait for their SIGTERM.
    await ray.context.until(lambda: ray.context.state.terminated, 2 * CALL_TIMEOUT)
    if rules.must_mark_draining(ray.state, ray.plan):
        await mark_draining(ray, CALL_TIMEOUT)


def freeze_raylet(ray: RayRun) -> None:
    """SIGSTOP the raylet, so that it cannot report the workers that end before it as failures."""
    procfs.send_signal(ray.state.components["raylet"].identity, signal.SIGSTOP)


async def report_kill(ray: RayRun) -> None:
    await _unregister(ray, CALL_TIMEOUT)
    if ray.state.joined:  # The run may have ended meanwhile.
        made = replace(ray.state.interruption, report="made")
        ray.save(replace(ray.state, interruption=made))
