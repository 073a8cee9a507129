"""Starts one of Ray's components again. `core/ray/healing.py` has the steps and the rules."""

import asyncio
import contextlib
import itertools
import os
import signal
import time
from collections.abc import Sequence

from msgspec.structs import replace

from nodectl.config import flags
from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import KILL_WAIT, StopRequest
from nodectl.core.ray import exits, healing, health, interrupt, stopping, work
from nodectl.core.ray_state import Healing, ServeStop
from nodectl.core.reports import ProcessEvidence
from nodectl.core.run import Member
from nodectl.engine.driver import Command
from nodectl.host import procfs, trackers
from nodectl.host.folder import Folder
from nodectl.host.protocol import Started
from nodectl.ray import components, leftovers, logs, messages, survey
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.work import Onlooker

Sent = dict[tuple[int, int], int]
"""The last signal that each process got."""

_ANSWER_WITHIN = 60.0
_NEW_RAYLET = Exit(Kind.ASKED, "stopped, to be started with the new raylet")


def begin(
    ray: RayRun,
    role: str,
    ended: Exit,
    evidence: Sequence[ProcessEvidence] = (),
    request: StopRequest | None = None,
) -> bool:
    """Begin a heal and record its cause. Return False if the component is not to be healed."""
    spec, now = ray.context.service.spec, time.monotonic()
    state = healing.begin(ray.state, role, ended, spec, now)
    if not (state and ray.context.can_start_beside()):
        return False
    if role not in ray.state.lost:  # The end of one that was left down is recorded already.
        record_end(ray, role, ended, evidence)
    ray.save(healing.with_request(state, role, spec.stop, request, now) if request else state)
    ray.report_readiness()
    return True


def record_end(
    ray: RayRun, role: str, ended: Exit, evidence: Sequence[ProcessEvidence] = ()
) -> None:
    quote = logs.quote(ray.state, role) if ended.kind is not Kind.ASKED else ()
    ray.context.record_part(role, exits.titled(role, ended, quote), quote, evidence)


def after_exit(ray: RayRun, role: str, ended: Exit) -> bool:
    """Have the run go on without this component. Return whether it is being healed."""
    healed = healing.is_replacing(ray.state, role) or begin(ray, role, ended)
    if not healed and role == "raylet":
        return False
    state = healing.after_exit(ray.state, role, ended.cause)
    if not healed:
        record_end(ray, role, ended)
        if not why_not_restart(ray, role):
            why = f"{exits.title(role)} is left down, as `restart` and `backoff` say"
            ray.context.record("warning", f"{why} (`nodectl restart ray.{role}`)")
    ray.save(state if healed else healing.end(state, role))
    return healed


def why_not_restart(ray: RayRun, role: str) -> str | None:
    if not ray.context.can_start_beside():
        return "this run was started by an older nodectl"
    return healing.why_impossible(ray.state, role)


def restart(ray: RayRun, role: str, request: StopRequest) -> None:
    """Begin a restart that was asked for, or hasten the one that is under way."""
    if healing.is_replacing(ray.state, role):
        stop = ray.context.service.spec.stop
        ray.save(healing.with_request(ray.state, role, stop, request, time.monotonic()))
    else:
        begin(ray, role, Exit(Kind.ASKED, request.cause), request=request)


def _update(ray: RayRun, role: str, progress: Healing) -> None:
    ray.save(replace(ray.state, healing={**ray.state.healing, role: progress}))


async def run(ray: RayRun, role: str, folder: Folder) -> None:
    """Carry a heal on from where the record says that it stands."""
    if ray.state.healing[role].started:
        await _confirm(ray, role, folder)
        return
    sent: Sent = {}
    if role == "raylet":
        await _retire(ray, sent)
        await _unregister(ray)  # At once, so that its work is retried elsewhere.
    await _sweep(ray, role, sent)
    for tries in itertools.count():
        if role != "raylet" or await _unregister(ray):  # A cluster must never have two heads.
            break
        await asyncio.sleep(health.retry_gap(0.25, tries, f"{ray.node_id} {tries}"))
    await ray.context.until(
        lambda: not ray.state.healing[role].start_at,
        ray.state.healing[role].start_at - time.monotonic(),
    )
    await _start(ray, role)


async def _retire(ray: RayRun, sent: Sent) -> None:
    """Drain a raylet that still works, and stop the workers that do not wait for the report."""
    context, onlooker, earlier = ray.context, Onlooker(ray), None
    stop, progress = context.service.spec.stop, ray.state.healing["raylet"]
    if not (ray.state.joined and progress.kill_at):
        return
    with contextlib.suppress(CallError):
        deadline = max(progress.drain_until, time.monotonic())
        await ray.gcs.drain(ray.state.joined.node_id, progress.exit.cause, deadline, CALL_TIMEOUT)
    while ray.state.joined and ray.state.healing["raylet"].drain_until > time.monotonic():
        latest = await onlooker.look(CALL_TIMEOUT)
        if work.is_done(earlier, latest, stop, ServeStop(), time.monotonic()):
            break
        earlier = latest
        await context.until(lambda: not ray.state.joined, 0.3)
    began = time.monotonic()
    if not (ray.state.joined and _time_to_stop(ray, "raylet", began) > 0):
        return
    latest, members = await onlooker.look(CALL_TIMEOUT), context.members()
    roles = ray.roles(members)
    chosen = interrupt.choose(latest, members, roles, stop.interrupt, onlooker.trains)
    first = stopping.first_to_go(replace(ray.state, interruption=chosen), members, roles)
    _signal(ray, [p for p in members if p.identity in first], signal.SIGTERM, sent)
    share = 0.5 if chosen.held else 1.0
    while any(map(procfs.find, first)):
        if time.monotonic() > began + share * _time_to_stop(ray, "raylet", began):
            return
        await asyncio.sleep(0.05)


def _time_to_stop(ray: RayRun, role: str, began: float) -> float:
    """Return the time from a SIGTERM at `began` to SIGKILL. A second request can shorten it."""
    kill_at, timeout = ray.state.healing[role].kill_at, ray.context.service.spec.stop.timeout
    return timeout if kill_at is None else min(timeout, kill_at - began)


def _signal(ray: RayRun, processes: Sequence[Member], signum: int, sent: Sent) -> None:
    for process in processes:
        if sent.get(process.identity) != signum:
            sent[process.identity] = signum
            ray.context.send_signal(process, signum)
            ray.context.send_signal(process, signal.SIGCONT)


async def _sweep(ray: RayRun, role: str, sent: Sent) -> None:
    """Stop the component's last generation, and wait until all of it is gone."""
    context, began, warned = ray.context, time.monotonic(), False
    while True:
        members = context.members()
        pids, roles = {process.pid for process in members}, ray.roles(members)
        of_tasks = [p.pid for p in members if p.ppid not in pids and _is_of_task(p)]
        doomed = {p.pid for p in healing.last_generation(ray.state, role, members, of_tasks)}
        left = [p for p in members if p.pid in doomed or p.identity in sent]
        if not left and role in ray.state.lost:
            return
        waited, timeout = time.monotonic() - began, _time_to_stop(ray, role, began)
        for process in left:
            if trackers.is_tracker(process.argv) and waited < max(timeout, 0) + trackers.GRACE:
                continue
            signum = healing.signal_for(role, roles[process.pid], waited, timeout)
            _signal(ray, [process], signum, sent)
        if left and waited > max(timeout, 0) + KILL_WAIT and not warned:
            warned, named = True, text.listing([str(process.pid) for process in left])
            why = f"{exits.title(role)} cannot start again while pid {named} outlasts SIGKILL"
            context.record("warning", why)
        await asyncio.sleep(min(0.02 + waited / 10, 1.0))


def _is_of_task(process: Member) -> bool:
    """Return whether an orphan comes from a worker, whose environment the raylet marks."""
    if not process.readable:
        return True
    words = [process.argv[0], *procfs.read_words(f"/proc/{process.pid}/environ")]
    return any(word.startswith(("ray::", "RAY_RAYLET_PID=")) for word in words)


async def _unregister(ray: RayRun) -> bool:
    """Try to have the GCS list the old raylet as dead, and return whether it does."""
    assert ray.node_id
    ended = ray.state.healing["raylet"].exit
    reason = messages.DEATH_UNEXPECTED if ended.failed else messages.DEATH_PREEMPTED
    why = f"nodectl: {exits.titled('raylet', ended, ()).cause}"
    try:
        # The GCS does not answer this call for a node that is dead already.
        if (entry := await ray.gcs.node(ray.node_id, CALL_TIMEOUT)) and entry.state != "dead":
            await ray.gcs.unregister(ray.node_id, reason, why, CALL_TIMEOUT)
    except CallError:
        return False
    return True


async def _start(ray: RayRun, role: str) -> None:
    context, component = ray.context, ray.state.components[role]
    old_id = flags.value(component.argv, "--node-id")
    if role != "raylet" and old_id:  # The client server belongs to one raylet.
        await context.until(lambda: ray.state.joined and "raylet" not in ray.state.healing)
    if not ray.state.healing[role].argv:
        if role == "raylet":
            changes = _changes_for_raylet(ray)
        else:
            changes = {old_id: ray.node_id} if old_id and ray.node_id else {}
        argv = healing.next_argv(component, changes)
        _update(ray, role, replace(ray.state.healing[role], argv=argv))
        component = replace(component, log_starts=logs.sizes(component.logs))
        ray.save(replace(ray.state, components={**ray.state.components, role: component}))
    command = Command(ray.state.healing[role].argv, component.env)
    await context.start_beside(role, component.generation + 1, command, component.streams)


def _changes_for_raylet(ray: RayRun) -> dict[str, str]:
    old = ray.state.raylet
    assert old and old.node_id
    node_id = healing.next_node_id(old.node_id)
    paths = (old.socket, old.store_socket)
    leftovers.remove_sockets({p: born for p, born in ray.state.sockets.items() if p in paths})
    # Another node that shares the session folder may have taken a name since.
    taken = {path: f"{path}.{node_id[:2]}" for path in paths if os.path.lexists(path)}
    return {old.node_id: node_id, **taken}


def on_started(ray: RayRun, entry: Started) -> None:
    role, (pid, started) = entry["label"], entry["process"]
    if not ((progress := ray.state.healing.get(role)) and progress.argv):
        # Only after a full disk and a new daemon. Nothing else tells what this process was given.
        ray.context.give_up(Exit(Kind.LOST, f"the record of {exits.title(role)}'s heal was lost"))
        return
    ended = progress.exit
    state = healing.after_start(ray.state, role, (pid, started), entry["at"])
    if role == "raylet":
        state = replace(state, raylet=survey.raylet_flags(state.components[role].argv))
        ray.context.post(e.LeaderReplaced(ray.context.run, pid, exits.titled(role, ended, ())))
    ray.save(state)
    ray.context.record("healed", f"{exits.title(role)} was started again as pid {pid}")


async def _confirm(ray: RayRun, role: str, folder: Folder) -> None:
    context = ray.context
    if role == "raylet":
        await context.until(lambda: ray.state.joined)
        for other, component in ray.state.components.items():
            tied = flags.value(component.argv, "--node-id") not in (None, ray.node_id)
            if tied and other not in ray.state.lost and other not in ray.state.healing:
                begin(ray, other, _NEW_RAYLET)
    elif role == "dashboard":
        await _await_dashboard(ray)
    survey.note_sockets(ray, folder)
    ray.save(healing.end(ray.state, role))
    ray.report_readiness()


async def _await_dashboard(ray: RayRun) -> None:
    """Wait a while for its first answer. After that, its ordinary check decides."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_ANSWER_WITHIN):
            while "dashboard" in ray.state.checks:
                if not await components.ask(ray.state, "dashboard", CALL_TIMEOUT):
                    return
                await asyncio.sleep(0.1)
