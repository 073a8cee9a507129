"""Reads what earlier releases stored."""

from typing import Any

import msgspec
from msgspec import Struct

from nodectl.core.ray_state import EXITED_DURING_START, Component, Joined, RayletFlags, RayState
from nodectl.core.run import Run


class _Notes(Struct):
    """What nodectl 0.1 stored of a run of Ray."""

    claims: tuple[str, ...] = ()
    components: dict[str, tuple[int, int]] = {}
    logs: dict[str, tuple[str, ...]] = {}
    settled: bool = False
    stillborn: tuple[str, ...] = ()
    session: str | None = None
    address: str | None = None
    node_ip: str | None = None
    raylet_socket: str | None = None
    store_socket: str | None = None
    node_id: str | None = None
    port: int | None = None
    draining: bool = False


def state(record: dict[str, Any]) -> dict[str, Any]:
    """Turn the "notes" of nodectl 0.1 into "runs". The journals give the rest again."""
    notes = msgspec.convert(record.get("notes", {}), dict[str, _Notes])
    runs = {name: Run(ray=_ray_state(one)) for name, one in notes.items()}
    return {"runs": msgspec.to_builtins(runs), **record}


def _ray_state(notes: _Notes) -> RayState:
    raylet = None
    if notes.address and notes.node_ip and notes.raylet_socket and notes.store_socket:
        raylet = RayletFlags(
            notes.address, notes.node_ip, notes.raylet_socket, notes.store_socket, notes.node_id
        )
    return RayState(
        claims=notes.claims,
        components={
            role: Component(identity, notes.logs.get(role, ()))
            for role, identity in notes.components.items()
        },
        settled=notes.settled,
        lost=dict.fromkeys(notes.stillborn, EXITED_DURING_START),
        session=notes.session,
        raylet=raylet,
        joined=Joined(notes.node_id, notes.port) if notes.node_id and notes.port else None,
        drained_outside=notes.draining,
    )
