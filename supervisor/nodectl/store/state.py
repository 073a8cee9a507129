"""node.json: all that a new daemon needs, beside the journals, to carry on."""

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct, field

from nodectl.core.node import Node
from nodectl.core.records import (
    EXITED_DURING_START,
    Component,
    DeathTally,
    Held,
    Joined,
    RayletFlags,
    RayState,
)
from nodectl.core.reports import Report
from nodectl.core.run import Run, Tally
from nodectl.core.spec import Invocation, NodeSpec, Reactions, Sources
from nodectl.host import folder as state_folder
from nodectl.host.folder import Folder
from nodectl.store import files
from nodectl.store.history import Position


class Launch(Struct, frozen=True):
    """What stays the same from a node's start to its stop."""

    token: str
    """A random text that tells this start of the node from every other."""
    boot: str
    began: float
    invocation: Invocation
    spec: NodeSpec
    umask: int
    limits: tuple[tuple[int, int, int], ...]
    cgroup: str | None
    containment_note: str
    http: str | None
    """The address that HTTP was first bound to."""
    wanted: tuple[str, ...]
    strict_for: float
    sources: Sources | None = None


class AlertQueue(Struct):
    waiting: list[str] = []
    """The JSON of each event for which the command of `on_event` has not yet ended."""
    counts: dict[str, int] = {}
    """By outcome."""


class State(Struct):
    launch: Launch
    node: Node
    runs: dict[str, Run] = {}
    """The record of each current run, by the text of its id."""
    grpc: str | None = None
    """The address that gRPC was first bound to."""
    tallies: dict[str, Tally] = {}
    deaths: DeathTally = DeathTally()
    mirrored: dict[str, int] = {}
    """How far each log has been copied to standard output."""
    reports: dict[str, Report] = {}
    """The report of each service's last run."""
    history: Position | None = None
    """Where the history ended when this state was stored."""
    recorded_early: dict[str, list[str]] = {}
    """By run, the events that an earlier daemon wrote after its last save. Repeats are skipped."""
    reactions: Reactions = Reactions()
    """The keys of `[node]` that a reload applies, as they were last read."""
    sources: Sources | None = None
    """The files of that config. None without one, or if nodectl 0.1 was the last to read it."""
    alerts: AlertQueue = field(default_factory=AlertQueue)
    preempted: bool = False
    """A spot notice has been acted on."""
    disks: dict[str, str | None] = {}
    """By folder, the last disk trouble that was recorded in the history."""
    devices: dict[str, Held] = {}
    """By service, the accelerators of its current or last run."""


def read(folder: Folder) -> State | None:
    """Return the stored state, or None if there is none that can be read. Nothing is changed."""
    with contextlib.suppress(state_folder.UnreadableError):
        return require(folder)
    return None


def require(folder: Folder) -> State:
    """Return the stored state, or raise `UnreadableError`."""
    if state := files.read(folder.node, State, _migrate):
        return state
    raise state_folder.UnreadableError(f"there is no {folder.node}")


def load(folder: Folder, complain: Callable[[str], None]) -> State | None:
    """Return the stored state or None. An unreadable file is renamed, and counts as missing."""
    return files.load(folder.node, State, complain, _migrate)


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


def _migrate(record: dict[str, Any]) -> dict[str, Any]:
    """Convert the "notes" of nodectl 0.1 to "runs". The rest is rebuilt from the journals."""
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
