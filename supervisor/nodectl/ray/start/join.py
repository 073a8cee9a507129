"""Finds the components that `ray start` has launched, and this node in the cluster's list."""

import asyncio
import contextlib
import functools
import itertools
import os
from collections.abc import Sequence

from msgspec.structs import replace

from nodectl.config import ray_command
from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Exit, Kind
from nodectl.core.pacing import backoff
from nodectl.core.records import EXITED_DURING_START, Component, Joined, RayletFlags
from nodectl.core.run import Member
from nodectl.host.folder import Folder
from nodectl.linux import procfs
from nodectl.ray import exits, roles
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun
from nodectl.ray.session import watch
from nodectl.ray.start import durable, ports

_JOIN_WITHIN = 60.0
_LOOK_EVERY = 0.25
_NOT_COPIED = ("NODECTL_RUN", "RAY_AUTH_TOKEN")


async def await_ray_start(ray: RayRun, folder: Folder) -> None:
    """Wait for `ray start` to exit, and then track the components that it left running."""
    context = ray.context
    why = "; ".join(filter(None, ["`ray start` is running", ports.node_ip_warning(ray.spec.args)]))
    context.post(e.BecameUnready(context.run, why))
    while not context.state.detached:
        # `ray start` does not say if an optional component has died, so note each that we see.
        running = roles.components(await ray.members())
        ray.save(replace(ray.state, seen=ray.state.seen.union(running)))
        if gcs := running.get("gcs"):  # Restrict the folder seconds before any worker starts.
            await watch.restrict(ray, _session_of(gcs.argv))
        elif ray.state.resumed_session and await durable.look_for_corruption(ray):
            context.post(e.Ended(context.run, durable.CORRUPT))  # `ray start` would wait a minute.
            return
        await context.until(lambda: context.state.detached, _LOOK_EVERY)
    while True:
        members = await look(ray)
        if not (unknown := roles.unidentified(members, ray.state.components)):
            break
        context.post(e.BecameUnready(context.run, f"pid {unknown[0].pid} is waiting for the disk"))
        await asyncio.sleep(0.02)
    await watch.restrict(ray)
    await watch.offer_address(ray)
    await watch.note_sockets(ray, folder)
    components = ray.state.components
    for role in exits.VITAL if ray.is_head else ("raylet",):
        if role not in components:
            cause = f"{exits.title(role)} was gone when `ray start` ended"
            context.post(e.Ended(context.run, Exit(Kind.CRASHED, cause)))
            return
    context.track({component.identity[0]: role for role, component in components.items()})
    context.post(e.LeaderFound(context.run, components["raylet"].identity[0]))
    gone = sorted(ray.state.seen - {*components, *exits.VITAL})
    ray.save(replace(ray.state, settled=True, lost=dict.fromkeys(gone, EXITED_DURING_START)))


async def look(ray: RayRun) -> list[Member]:
    """Return the run's processes. Until the start has settled, also store the components."""
    members = await ray.members()
    if not ray.state.settled:
        alive = {process.identity for process in members}
        components = {r: c for r, c in ray.state.components.items() if c.identity in alive}
        for role, process in roles.components(members).items():
            if role not in components:
                describe = functools.partial(_describe, ray, role, process)
                components[role] = await ray.context.read(describe, CALL_TIMEOUT)
        state = replace(ray.state, components=components)
        if raylet := components.get("raylet"):
            path = ray_command.value(raylet.argv, "--session_dir") or None
            state = replace(state, raylet=raylet_flags(raylet.argv), session=path)
        elif (gcs := components.get("gcs")) and (path := _session_of(gcs.argv)):
            state = replace(state, session=path)
        ray.save(state)
    return members


def _session_of(gcs: Sequence[str]) -> str:
    return os.path.dirname(ray_command.value(gcs, "--log_dir") or "")


def _describe(ray: RayRun, role: str, process: Member) -> Component:
    """Return all that is needed to start this process again."""
    argv = procfs.exact_argv(process.pid) or process.argv
    ours = ray.context.environment()
    pairs = procfs.environ(process.pid).items()
    streams = tuple(_stream(process.pid, fd) for fd in (1, 2))
    # Older releases redirect their output, and have no flags for it.
    named = (
        ray_command.value(argv, f"--std{s}{dash}filepath") for s in ("out", "err") for dash in "_-"
    )
    logs = [path for path in (*named, *streams) if path and _is_file(path)]
    if role not in exits.VITAL:  # Those written in Python log to a third file beside them.
        logs += [f"{os.path.splitext(path)[0]}.log" for path in logs[:1]]
    return Component(
        identity=process.identity,
        logs=tuple(dict.fromkeys(logs)),
        pgid=process.pgid,
        argv=tuple(argv),
        env={k: v for k, v in pairs if k and ours.get(k) != v and k not in _NOT_COPIED},
        streams=streams,
        began=ray.context.service.began,
    )


def _stream(pid: int, fd: int) -> str | None:
    return path if _is_file(path := procfs.fd_target(pid, fd) or "") else None


def _is_file(path: str) -> bool:
    """Return whether the path is a log, not a pipe or device. No `stat`: its disk may hang."""
    return path.startswith("/") and path.endswith((".out", ".err", ".log"))


def raylet_flags(argv: Sequence[str]) -> RayletFlags:
    return RayletFlags(
        gcs_address=ray_command.value(argv, "--gcs-address") or "",
        node_ip=ray_command.value(argv, "--node_ip_address") or "",
        socket=ray_command.value(argv, "--raylet_socket_name") or "",
        store_socket=ray_command.value(argv, "--store_socket_name") or "",
        node_id=ray_command.value(argv, "--node_id") or None,
    )


async def join(ray: RayRun, folder: Folder) -> bool:
    """Wait until the GCS lists our raylet. Return False after a minute of answers without it."""
    denied_for = 0.0
    for tries in itertools.count():
        gap = backoff(0.05, 2.0, tries // 8, f"{ray.node_id} {tries}")
        try:
            if joined := await _find_entry(ray):
                break
            denied_for += gap
        except CallError as error:
            why = f"cannot tell whether the raylet has joined: {error}"
            ray.context.post(e.BecameUnready(ray.context.run, why))
        if denied_for > _JOIN_WITHIN:
            return False
        await asyncio.sleep(gap)
    await watch.note_sockets(ray, folder)
    if escaped := ray.context.outside_cgroup():
        ray.context.record(
            "warning",
            f"Ray has moved {text.counted(len(escaped), 'process')} out of this node's cgroup, as"
            " --enable-resource-isolation does. They are still tracked and stopped, but the"
            " cgroup no longer limits them or shows their OOM kills",
        )
    with contextlib.suppress(CallError):
        dashboard = await ray.gcs.dashboard(CALL_TIMEOUT)
        ray.save(replace(ray.state, dashboard=dashboard))
    if ray.state.made_token and await _wants_token(ray):
        made = f"Ray generated a token in {ray.settings.token_source}"
        ray.context.record("notice", f"{made}; nodes that join need a copy")
    ray.save(replace(ray.state, joined=joined, made_token=False))
    return True


async def _wants_token(ray: RayRun) -> bool:
    """Return whether the GCS requires a token. Some releases generate one but do not check it."""
    try:
        await ray.anonymous_gcs.has_nodes(CALL_TIMEOUT)
    except CallError as error:
        return error.refused
    return False


async def _find_entry(ray: RayRun) -> Joined | None:
    own = ray.state.raylet
    assert own
    if own.node_id:
        listed = [node] if (node := await ray.gcs.node(own.node_id, CALL_TIMEOUT)) else []
    else:
        listed = await ray.gcs.nodes(CALL_TIMEOUT)
    ours = [node for node in listed if node.is_of(own) and node.state != "dead"]
    if not (newest := max(ours, key=lambda node: node.started_ms, default=None)):
        return None
    if not own.node_id:  # The entry may be that of an earlier raylet that was killed.
        await ray.raylet_at(newest.port).check(CALL_TIMEOUT)
    return Joined(newest.id, newest.port, newest.agent_ports)
