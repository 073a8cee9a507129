"""Finds out what `ray start` has begun, and finds this node in the cluster's list."""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Sequence

from msgspec.structs import replace

from nodectl.config import flags
from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.ray import exits, health, roles
from nodectl.core.ray_state import EXITED_DURING_START, Component, Joined, RayletFlags
from nodectl.core.run import Member
from nodectl.engine import shortage
from nodectl.host import procfs
from nodectl.host.folder import Folder
from nodectl.ray import leftovers
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun

_JOIN_WITHIN = 60.0
_LOOK_EVERY = 0.25
_NOT_COPIED = ("NODECTL_RUN", "RAY_AUTH_TOKEN")


async def await_ray_start(ray: RayRun, folder: Folder) -> None:
    """Wait for `ray start` to exit, and have the components that it leaves tracked."""
    context = ray.context
    context.post(e.BecameUnready(context.run, "`ray start` is running"))
    while not context.state.detached:
        # `ray start` does not say if an optional component has died, so note each that we see.
        ray.save(replace(ray.state, seen=ray.state.seen.union(roles.components(context.members()))))
        await context.until(lambda: context.state.detached, _LOOK_EVERY)
    while True:
        look(ray, members := context.members(), folder)
        if not (unknown := roles.unidentified(members, ray.state.components)):
            break
        context.post(e.BecameUnready(context.run, f"pid {unknown[0].pid} is waiting for the disk"))
        await asyncio.sleep(0.02)
    if ended := exits.missing_at_start(ray.state, ray.setup):
        context.post(e.Ended(context.run, ended))
        return
    components = ray.state.components
    context.track({component.identity[0]: role for role, component in components.items()})
    context.post(e.LeaderFound(context.run, components["raylet"].identity[0]))
    gone = sorted(ray.state.seen - {*components, *exits.VITAL})
    ray.save(replace(ray.state, settled=True, lost=dict.fromkeys(gone, EXITED_DURING_START)))


def look(ray: RayRun, members: Sequence[Member], folder: Folder) -> None:
    """Store which components run now, what their command lines say, and which sockets are ours."""
    if not ray.state.settled:
        alive = {process.identity for process in members}
        components = {r: c for r, c in ray.state.components.items() if c.identity in alive}
        found = roles.components(members).items()
        components |= {role: _describe(ray, p) for role, p in found if role not in components}
        state = replace(ray.state, components=components)
        if raylet := components.get("raylet"):
            session = flags.value(raylet.argv, "--session_dir") or None
            state = replace(state, raylet=raylet_flags(raylet.argv), session=session)
        elif (gcs := components.get("gcs")) and (logs := flags.value(gcs.argv, "--log_dir")):
            state = replace(state, session=os.path.dirname(logs))
        ray.save(state)
    if not (ray.state.settled and ray.state.sockets):
        note_sockets(ray, folder)


def note_sockets(ray: RayRun, folder: Folder) -> None:
    """Store which socket files of the session our processes have bound, to remove them later."""
    if session := ray.state.session:
        bound = leftovers.sockets_bound_by(
            [process.pid for process in ray.context.members()], session
        )
        ray.save(replace(ray.state, sockets=ray.state.sockets | bound))
        sockets, components = ray.state.sockets, ray.state.components
        ray.context.store(lambda: leftovers.record_session(folder, session, sockets, components))


def _describe(ray: RayRun, process: Member) -> Component:
    """Return all that is needed to start this process again."""
    argv = procfs.read_words(f"/proc/{process.pid}/cmdline") or process.argv
    ours = ray.context.environment()
    pairs = (word.partition("=")[::2] for word in procfs.read_words(f"/proc/{process.pid}/environ"))
    streams = tuple(_stream(process.pid, fd) for fd in (1, 2))
    # Older releases redirect their output, and have no flags for it.
    named = (flags.value(argv, f"--std{s}{dash}filepath") for s in ("out", "err") for dash in "_-")
    logs = [path for path in (*named, *streams) if path and os.path.isfile(path)]
    # Those written in Python log to a third file beside them.
    logs += filter(os.path.isfile, [f"{os.path.splitext(path)[0]}.log" for path in logs[:1]])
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
    with contextlib.suppress(OSError):
        if os.path.isfile(path := os.readlink(f"/proc/{pid}/fd/{fd}")):
            return path
    return None


def raylet_flags(argv: Sequence[str]) -> RayletFlags:
    return RayletFlags(
        gcs_address=flags.value(argv, "--gcs-address") or "",
        node_ip=flags.value(argv, "--node_ip_address") or "",
        socket=flags.value(argv, "--raylet_socket_name") or "",
        store_socket=flags.value(argv, "--store_socket_name") or "",
        node_id=flags.value(argv, "--node_id") or None,
    )


async def join(ray: RayRun, folder: Folder) -> bool:
    """Wait until the cluster lists our raylet and the raylet answers. Return whether it did."""
    deadline = time.monotonic() + _JOIN_WITHIN
    for tries in itertools.count():
        if joined := await _find_entry(ray):
            break
        if "gcs" in health.failing(ray.state) or shortage.current():  # Not the raylet's fault.
            deadline = time.monotonic() + _JOIN_WITHIN
        elif time.monotonic() > deadline:
            return False
        await asyncio.sleep(health.retry_gap(0.05, tries // 8, f"{ray.node_id} {tries}", 2.0))
    note_sockets(ray, folder)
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
    ray.save(replace(ray.state, joined=joined))
    return True


async def _find_entry(ray: RayRun) -> Joined | None:
    own = ray.state.raylet
    assert own
    with contextlib.suppress(CallError):
        if own.node_id:
            listed = [node] if (node := await ray.gcs.node(own.node_id, CALL_TIMEOUT)) else []
        else:
            listed = await ray.gcs.nodes(CALL_TIMEOUT)
        ours = [
            node
            for node in listed
            if (node.raylet_socket, node.address) == (own.socket, own.node_ip)
            and node.state != "dead"
        ]
        # Where the raylet's flags name no id, a killed predecessor may still be listed.
        if newest := max(ours, key=lambda node: node.started_ms, default=None):
            await ray.raylet_at(newest.port).check(CALL_TIMEOUT)
            return Joined(newest.id, newest.port, newest.agent_ports)
    return None
