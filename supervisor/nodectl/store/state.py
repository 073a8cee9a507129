"""node.json: all that a new daemon needs, beside the journals, to carry on."""

import contextlib
from collections.abc import Callable

from msgspec import Struct, field

from nodectl.core.devices import Held
from nodectl.core.node import Node
from nodectl.core.ray.deaths import DeathTally
from nodectl.core.reports import Report
from nodectl.core.run import Run, Tally
from nodectl.core.spec import Invocation, NodeSpec, Reactions, Sources
from nodectl.host import records
from nodectl.host.folder import Folder
from nodectl.store import files, migrations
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
    heard_until: float = 0.0
    """When this was stored. If an upgrade is undone, nodectl 0.1 records only later entries."""
    reactions: Reactions = Reactions()
    """The reactions of the config as it was last read."""
    sources: Sources | None = None
    """The files of that config. None without one, or if nodectl 0.1 was the last to read it."""
    alerts: AlertQueue = field(default_factory=AlertQueue)
    preempted: bool = False
    """A spot notice has been acted on."""
    disks: dict[str, str | None] = {}
    """By folder, the trouble with its disk that the history last told of."""
    devices: dict[str, Held] = {}
    """By service, the accelerators of its current or last run."""


def read(folder: Folder) -> State | None:
    """Return the stored state, or None if there is none that can be read. Nothing is changed."""
    with contextlib.suppress(records.UnreadableError):
        return require(folder)
    return None


def require(folder: Folder) -> State:
    """Return the stored state, or raise `records.UnreadableError`."""
    if state := files.read(folder.node, State, migrations.state):
        return state
    raise records.UnreadableError(f"there is no {folder.node}")


def load(folder: Folder, complain: Callable[[str], None]) -> State | None:
    """Return the stored state. One that cannot be trusted is set aside, and counts as none."""
    return files.load(folder.node, State, complain, migrations.state)
