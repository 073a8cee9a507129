"""Starts one of Ray's components again. `ray/health/heal_rules.py` has the steps and the rules."""

import asyncio
import contextlib
import functools
import itertools
import json
import signal
import time
from collections.abc import Awaitable, Callable, Collection, Sequence

from msgspec.structs import replace

from nodectl.config import ray_command
from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import KILL_WAIT, StopRequest
from nodectl.core.pacing import backoff
from nodectl.core.records import Healing
from nodectl.core.reports import ProcessEvidence
from nodectl.core.run import Member
from nodectl.host import trees
from nodectl.host.folder import Folder
from nodectl.host.protocol import Started
from nodectl.host.relay import Relay
from nodectl.linux import procfs
from nodectl.ray import exits, messages
from nodectl.ray.health import heal_rules
from nodectl.ray.health.checks import ask_component, enforce, report_readiness
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.session import access, logs, watch
from nodectl.ray.session import rules as session
from nodectl.ray.start import join
from nodectl.ray.stop import drain, interrupt
from nodectl.ray.stop.drain import Drain
from nodectl.ray.stop.interrupt import WorkReader

_ANSWER_WITHIN = 60.0


def restart(ray: RayRun, role: str, request: StopRequest) -> None:
    """Begin a requested restart of a component, or shorten the deadlines of one under way."""
    spec, state, now = ray.context.service.spec, ray.state, time.monotonic()
    if not state.is_replacing(role):
        ended = Exit(Kind.ASKED, request.cause)
        if role not in state.lost:  # The exit of a component that is down is already recorded.
            ray.context.record_part(role, exits.titled(role, ended, ()), (), ())
        state = heal_rules.begun(state, role, ended, spec, now)
    ray.save(heal_rules.with_request(state, role, spec.stop, request, now))
    report_readiness(ray)


def _update(ray: RayRun, role: str, progress: Healing) -> None:
    ray.save(replace(ray.state, healing={**ray.state.healing, role: progress}))


async def run(ray: RayRun, role: str, folder: Folder) -> None:
    """Run a component's heal, resuming from the step that the stored record has reached."""
    if ray.state.healing[role].started:
        await _confirm(ray, role, folder)
        return
    began = time.time()
    if role == "raylet":
        if ray.state.ends_machines:
            await enforce(ray, "autoscaler")
            await ray.context.until(lambda: "autoscaler" in ray.state.lost)
        await _retire(ray)
    await _sweep(ray, role)

    def is_impossible() -> bool:  # A raylet may die while the autoscaler waits for its start.
        return bool(heal_rules.why_impossible(ray.state, role))

    if role == "raylet" and not (ray.state.healing[role].argv or is_impossible()):
        for tries in itertools.count():
            if await _unregister(ray):  # Retry: a cluster must never have two live heads.
                break
            await asyncio.sleep(backoff(0.25, 10.0, tries, f"{ray.node_id} {tries}"))
        cause = exits.titled(role, ray.state.healing[role].exit, ()).cause
        await _fail_lost_jobs(ray, {ray.node_id}, cause, began - CALL_TIMEOUT)
        await watch.remove_spilled(ray, 0.1)
    await ray.context.until(
        lambda: is_impossible() or not ray.state.healing[role].start_at,
        ray.state.healing[role].start_at - time.monotonic(),
    )
    if is_impossible():
        ray.save(heal_rules.end(ray.state, role))
    else:
        await _start(ray, role)


async def _retire(ray: RayRun) -> None:
    """Take the old raylet out of the cluster, and interrupt its work as a stop does."""
    work_reader, is_asked = WorkReader(ray), ray.state.healing["raylet"].kill_at is not None
    if is_asked and not ray.state.interruption.told:
        await _drain(ray, work_reader)
    await interrupt.choose(ray, work_reader, members := await ray.members())
    if ray.preempts or not is_asked:
        await _end_raylet(ray)  # At once, so that its work is retried elsewhere.
    interrupt.hang_up(ray, members, ray.state.interruption.supervisors)
    await _stop_workers(ray)
    await _end_raylet(ray)


async def _stop_workers(ray: RayRun) -> None:
    """Send SIGTERM to workers and drivers. At the deadline, SIGKILL them and record evidence."""
    context, began = ray.context, time.monotonic()
    relay = Relay(ray.state.interruption.first, signal.SIGTERM, functools.partial(_terminate, ray))
    told, evidence = set[int](), dict[int, ProcessEvidence]()
    kill_at = began + _time_to_stop(ray, "raylet", began)
    looking = asyncio.create_task(context.look_before_kill(began, kill_at, told, evidence))
    try:
        while family := relay.family(ray.processes()):
            if (waited := time.monotonic() - began) > _time_to_stop(ray, "raylet", began):
                for process in family:
                    procfs.send_signal(process.identity, signal.SIGKILL)
                context.record_kill(
                    [evidence[p.pid] for p in family if p.pid in evidence], "raylet"
                )
                break
            is_watching = relay.advance(family)
            told.update(ray.state.interruption.told)
            await asyncio.sleep(0.005 if is_watching else 0.02 + waited / 20)
    finally:
        looking.cancel()


def _terminate(ray: RayRun, processes: Sequence[procfs.Process | Member]) -> None:
    """Send SIGTERM once to each process. A new daemon or a stop skips the stored PIDs."""
    chosen = ray.state.interruption
    if fresh := [process for process in processes if process.pid not in chosen.told]:
        told = (*chosen.told, *(process.pid for process in fresh))
        ray.save(replace(ray.state, interruption=replace(chosen, told=told)))
        ray.context.commit()
    for process in fresh:
        ray.context.send_signal(process, signal.SIGTERM)
        ray.context.send_signal(process, signal.SIGCONT)


async def _drain(ray: RayRun, work_reader: WorkReader) -> None:
    def time_left() -> float:
        return ray.state.healing["raylet"].drain_until - time.monotonic() if ray.state.joined else 0

    async with asyncio.TaskGroup() as tasks:
        draining = tasks.create_task(Drain(ray, work_reader).run())
        while time_left() > 0 and not draining.done():
            await asyncio.wait([draining], timeout=min(time_left(), 0.05))
        draining.cancel()
    await ray.context.dismiss_helper(drain.CLOSE_SERVE)


async def _end_raylet(ray: RayRun) -> None:
    """Tell the GCS, and kill the raylet and its agents before they can tell drivers of a crash."""
    interrupt.freeze_raylet(ray)
    await _unregister(ray)
    for identity in (*ray.state.interruption.agents, ray.state.components["raylet"].identity):
        procfs.send_signal(identity, signal.SIGKILL)


def _time_to_stop(ray: RayRun, role: str, began: float) -> float:
    """Return the time from a SIGTERM at `began` to SIGKILL. A second request can shorten it."""
    progress = ray.state.healing[role]
    if progress.kill_at is None or progress.timeout is None:
        return ray.context.service.spec.stop.timeout
    return min(progress.timeout, progress.kill_at - began)


async def _sweep(ray: RayRun, role: str) -> None:
    """Stop the component's last generation, and wait until all of it is gone."""
    context, began, warned = ray.context, time.monotonic(), False
    seen: set[tuple[int, int]] = set()
    while True:
        members = await ray.members()
        roles = ray.roles(members)
        of_tasks = await context.read(functools.partial(_orphans_of_tasks, members))
        seen |= {p.identity for p in heal_rules.last_generation(ray.state, role, members, of_tasks)}
        left = [p for p in members if p.identity in seen]
        if not left and role in ray.state.lost:
            return
        waited, timeout = time.monotonic() - began, _time_to_stop(ray, role, began)
        spared = waited < max(timeout, 0) + trees.TRACKER_GRACE
        due = [p for p in left if not (spared and trees.is_tracker(p.argv))]
        in_time = [
            p
            for p in due
            if heal_rules.gets_sigterm_first(ray.state, role, p, roles) and waited < timeout
        ]
        _terminate(ray, in_time)
        for process in due:
            if process not in in_time:
                context.send_signal(process, signal.SIGKILL)
        if left and waited > max(timeout, 0) + KILL_WAIT and not warned:
            warned, named = True, text.listing([str(process.pid) for process in left])
            why = f"{exits.title(role)} cannot start again while pid {named} outlasts SIGKILL"
            context.record("warning", why)
        await asyncio.sleep(min(0.02 + waited / 10, 1.0))


def _orphans_of_tasks(members: Sequence[Member]) -> list[int]:
    """Return the orphans that may come from a worker, by their environment or their output."""

    def is_of_task(pid: int) -> bool:
        marked = "RAY_RAYLET_PID" in procfs.environ(pid)
        return marked or any(map(session.output, procfs.open_paths(pid)))

    pids = {process.pid for process in members}
    return [p.pid for p in members if p.ppid not in pids and (not p.readable or is_of_task(p.pid))]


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
    old_id = ray_command.value(component.argv, "--node-id")
    if role not in exits.VITAL and old_id:  # The client server belongs to one raylet.
        await context.until(lambda: ray.state.joined and "raylet" not in ray.state.healing)
    if not ray.state.healing[role].argv:
        if role == "raylet":
            changes = await _changes_for_raylet(ray)
        else:
            changes = {old_id: ray.node_id} if old_id and ray.node_id else {}
        if role == "gcs":  # `--port=0` let it choose a port, and its clients know only that one.
            port = text.parse_address(ray.gcs.address)[1]
            changes["--gcs_server_port=0"] = f"--gcs_server_port={port}"
        argv = heal_rules.next_argv(component, changes)
        paths = component.logs
        component = replace(
            component, log_starts=await access.on_disk(lambda: logs.sizes(paths), {})
        )
        _update(ray, role, replace(ray.state.healing[role], argv=argv))
        ray.save(replace(ray.state, components={**ray.state.components, role: component}))
    command = await ray.command(ray.state.healing[role].argv, component.env)
    await context.start_beside(role, component.generation + 1, command, component.streams)


async def _changes_for_raylet(ray: RayRun) -> dict[str, str]:
    old = ray.state.raylet
    assert old and old.node_id
    node_id = heal_rules.next_node_id(old.node_id)
    taken = {path: f"{path}.{node_id[:2]}" for path in await watch.clear_raylet(ray)}
    return {old.node_id: node_id, **taken}


def on_started(ray: RayRun, entry: Started) -> None:
    role, (pid, started) = entry["label"], entry["process"]
    if not ((progress := ray.state.healing.get(role)) and progress.argv):
        # The heal was not stored (a full disk, then a new daemon), so read the process's argv.
        argv = tuple(procfs.exact_argv(pid)) or ray.state.components[role].argv
        earlier = progress or Healing(Exit(Kind.LOST, "exited while the disk was full"), 0, 0, 0)
        ray.save(heal_rules.after_exit(ray.state, role, earlier.exit.cause))
        _update(ray, role, progress := replace(earlier, argv=argv))
    ended = progress.exit
    state = heal_rules.after_start(ray.state, role, (pid, started), entry["at"])
    if role == "raylet":
        state = replace(state, raylet=join.raylet_flags(state.components[role].argv))
        ray.context.post(e.LeaderReplaced(ray.context.run, pid, exits.titled(role, ended, ())))
    ray.save(state)
    ray.context.record("healed", f"{exits.title(role)} was started again as pid {pid}")


async def _confirm(ray: RayRun, role: str, folder: Folder) -> None:
    context = ray.context
    if role == "raylet":
        await context.until(lambda: ray.state.joined)
        await _point_jobs_at_head(ray)
        await enforce(ray, "client-server")
    elif role == "gcs":
        await _await_answer(lambda: ray.gcs.check_main_thread(CALL_TIMEOUT))
    elif role == "dashboard" and role in ray.state.checks:
        await _await_answer(lambda: ask_component(ray.state, role, CALL_TIMEOUT))
    elif role == "autoscaler":
        await enforce(ray, role)  # The raylet may have died since its start was asked for.
    await watch.note_sockets(ray, folder)
    ray.save(heal_rules.end(ray.state, role))
    report_readiness(ray)


async def _await_answer(ask: Callable[[], Awaitable[None]]) -> None:
    """Retry `ask` until it succeeds or times out. After that, the ordinary check decides."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_ANSWER_WITHIN):
            while True:
                with contextlib.suppress(CallError):
                    return await ask()
                await asyncio.sleep(0.1)


_SPACE, _PREFIX = b"job", b"_ray_internal_job_info_"
_BATCH = 200


async def fail_jobs_of_earlier_heads(ray: RayRun) -> None:
    """Record which jobs have died with the head, if its cluster has outlived it."""
    with contextlib.suppress(CallError):
        nodes = await ray.gcs.nodes(CALL_TIMEOUT) if ray.is_head and ray.keeps_state else []
        if ended := {node.id for node in nodes if node.is_head and node.state == "dead"}:
            await _fail_lost_jobs(ray, ended, "the head was restarted", time.time())


async def _fail_lost_jobs(
    ray: RayRun, nodes: Collection[str | None], cause: str, since: float
) -> None:
    """Record which jobs have died with these raylets, which ended at the wall-clock time `since`.

    Normally the head's dashboard agent marks a job as failed. But it dies with its raylet, and the
    next agent looks at an old job only when asked about it. So on a head, we mark them.
    """
    lost = []
    with contextlib.suppress(CallError, ValueError):
        keys = await ray.gcs.keys(_SPACE, _PREFIX, CALL_TIMEOUT)
        for start in range(0, len(keys), _BATCH):
            found = await ray.gcs.values(_SPACE, keys[start : start + _BATCH], CALL_TIMEOUT)
            for key, job in zip(found, map(json.loads, found.values()), strict=True):
                running = job.get("status") == "RUNNING"
                failed = job.get("status") == "FAILED" and (job.get("end_time") or 0) > since * 1000
                if job.get("driver_node_id") not in nodes or not (running or failed):
                    continue
                lost.append(session.name(key.removeprefix(_PREFIX).decode()) or "")
                if running and ray.is_head:
                    job |= {"status": "FAILED", "end_time": int(time.time() * 1000)}
                    job["message"] = f"The job's driver died with its node: {cause}"
                    await ray.gcs.put(_SPACE, key, json.dumps(job).encode(), CALL_TIMEOUT)
    if lost:
        named = f"job {lost[0]}" if len(lost) == 1 else f"jobs {text.listing(lost, 20)}"
        ray.context.record("job", f"the running {named} died with the raylet")


async def _point_jobs_at_head(ray: RayRun) -> None:
    """Have new jobs run on the head's new raylet. Up to Ray 2.48, its id is stored only once."""
    if ray.is_head and ray.node_id:
        with contextlib.suppress(CallError):
            await ray.gcs.put(_SPACE, b"head_node_id", ray.node_id.encode(), CALL_TIMEOUT)
