"""Finds out what `ray start` has begun, and finds this node in the cluster's list."""

import asyncio
import contextlib
import os
from collections.abc import Sequence

from msgspec.structs import replace

from nodectl.config import flags
from nodectl.core import events as e
from nodectl.core.exits import Exit, Kind
from nodectl.core.ray import exits, roles
from nodectl.core.ray_state import Component, Joined, RayletFlags
from nodectl.core.run import Member
from nodectl.host.folder import Folder
from nodectl.ray import leftovers
from nodectl.ray.rpc import CallError
from nodectl.ray.run import CALL_TIMEOUT, RayRun

_JOIN_WITHIN = 60.0
_LOOK_EVERY = 0.25


async def await_ray_start(ray: RayRun, folder: Folder) -> None:
    """Wait for `ray start` to exit, and have the components that it leaves tracked."""
    context = ray.context
    context.post(e.BecameUnready(context.run, "`ray start` is running"))
    while not context.state.detached:
        # `ray start` does not say if a lesser component has died, so note each that we see.
        ray.save(replace(ray.state, seen=ray.state.seen.union(roles.components(context.members()))))
        await context.until(lambda: context.state.detached, _LOOK_EVERY)
    look(ray, context.members(), folder)
    if ended := exits.missing_at_start(ray.state, ray.setup):
        context.post(e.Ended(context.run, ended))
        return
    components = ray.state.components
    context.track({component.identity[0]: role for role, component in components.items()})
    context.post(e.LeaderFound(context.run, components["raylet"].identity[0]))
    gone = sorted(ray.state.seen - {*components, *exits.VITAL})
    ray.save(replace(ray.state, settled=True, lost=dict.fromkeys(gone, exits.EXITED_DURING_START)))


def look(ray: RayRun, members: Sequence[Member], folder: Folder) -> None:
    """Store which components run now, and what their command lines say."""
    if ray.state.settled:
        return
    found = roles.components(members)
    components = {role: Component(p.identity, _log_files(p)) for role, p in found.items()}
    state = replace(ray.state, components=components)
    if raylet := found.get("raylet"):
        session = _flag(raylet, "--session_dir") or None
        state = replace(state, raylet=_raylet_flags(raylet), session=session)
    elif (gcs := found.get("gcs")) and (logs := _flag(gcs, "--log_dir")):
        state = replace(state, session=os.path.dirname(logs))
    ray.save(state)
    if state.session:
        leftovers.record_session(folder, state.session)


def _flag(process: Member, name: str) -> str:
    return flags.value(process.argv, name) or ""


def _raylet_flags(raylet: Member) -> RayletFlags:
    return RayletFlags(
        gcs_address=_flag(raylet, "--gcs-address"),
        node_ip=_flag(raylet, "--node_ip_address"),
        socket=_flag(raylet, "--raylet_socket_name"),
        store_socket=_flag(raylet, "--store_socket_name"),
        node_id=_flag(raylet, "--node_id") or None,
    )


def _log_files(process: Member) -> tuple[str, ...]:
    paths = [_flag(process, "--stdout_filepath"), _flag(process, "--stderr_filepath")]
    for fd in (1, 2):  # Older releases redirect, and have no such flags.
        with contextlib.suppress(OSError):
            paths.append(os.readlink(f"/proc/{process.pid}/fd/{fd}"))
    return tuple(dict.fromkeys(path for path in paths if os.path.isfile(path)))


async def join(ray: RayRun) -> None:
    """Wait until the cluster lists our raylet and the raylet answers."""
    try:
        async with asyncio.timeout(_JOIN_WITHIN):
            while not (joined := await _find_entry(ray)):
                await asyncio.sleep(0.05)
    except TimeoutError:
        ray.context.give_up(Exit(Kind.UNRESPONSIVE, "the raylet did not join the cluster"))
    else:
        ray.save(replace(ray.state, joined=joined))


async def _find_entry(ray: RayRun) -> Joined | None:
    own = ray.state.raylet
    assert own
    with contextlib.suppress(CallError):
        ours = [
            node
            for node in await ray.gcs.nodes(CALL_TIMEOUT)
            if (node.raylet_socket, node.address) == (own.socket, own.node_ip)
            and node.state != "dead"
            and own.node_id in (None, node.id)
        ]
        # Where the raylet's flags name no id, a killed predecessor may still be listed.
        if newest := max(ours, key=lambda node: node.started_ms, default=None):
            await ray.raylet_at(newest.port).check(CALL_TIMEOUT)
            return Joined(newest.id, newest.port)
    return None
