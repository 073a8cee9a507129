"""Ray's part of the record of a run."""

from typing import Literal

from msgspec import Struct

from nodectl.core.exits import Exit

ReportOutcome = Literal["made", "too old", "failed"]
"""What came of telling the GCS of a preemption. "too old": this Ray has no such call."""

EXITED_DURING_START = "exited during the start"


class Component(Struct, frozen=True, omit_defaults=True):
    """A process that `ray start` began, such as the raylet or the dashboard."""

    identity: tuple[int, int]
    logs: tuple[str, ...] = ()
    log_starts: dict[str, int] = {}
    """Where this generation's part of each log begins."""
    pgid: int = 0
    argv: tuple[str, ...] = ()
    env: dict[str, str] = {}
    """The variables that it has beyond those of the run."""
    streams: tuple[str | None, ...] = ()
    """The files that are its standard output and error, where those are files."""
    began: float = 0.0
    generation: int = 0
    """How often it has been started again."""
    streak: int = 0
    """How many generations in a row were too short to reset the backoff."""


class Healing(Struct, frozen=True, omit_defaults=True):
    """A component that is being started again. See `core/ray/healing.py`."""

    exit: Exit
    """How its last generation ended, or why that must end."""
    start_at: float
    streak: int
    failures: int
    """How many generations in a row ended before their heal was over."""
    drain_until: float = 0.0
    kill_at: float | None = None
    """When its processes get SIGKILL at the latest, if a grace period was given."""
    argv: tuple[str, ...] = ()
    """The command of the next generation, once it has been chosen."""
    started: bool = False


class RayletFlags(Struct, frozen=True):
    """What the raylet's command line says."""

    gcs_address: str
    node_ip: str
    socket: str
    store_socket: str
    node_id: str | None
    """Ray 2.9 does not put it there."""


class Joined(Struct, frozen=True):
    """This node's entry in the cluster's list, which alone has the raylet's port."""

    node_id: str
    port: int
    agent_ports: dict[str, int] = {}
    """By the name of the agent's check."""


class Check(Struct, frozen=True, omit_defaults=True):
    """The latest results of one health check."""

    fault: str | None = None
    failures: int = 0
    silent_since: float = 0.0
    cpu: int | None = None
    """The CPU time of the process at the last failure."""
    excused: int = 0
    """How many of the failures do not count, since the process was at work meanwhile."""


class Listing(Struct, frozen=True, omit_defaults=True):
    """What the GCS last said of the cluster."""

    alive: bool = True
    """Whether it lists this node as alive."""
    times_unknown: int = 0
    """How many answers in a row did not list this node at all."""


class StoreUsage(Struct, frozen=True):
    used: int
    capacity: int


class ServeStop(Struct, frozen=True, omit_defaults=True):
    """What a stop does about Serve. See `core/ray/serve.py`."""

    close: Literal["all", "here"] | None = None
    """Which proxies must refuse new requests."""
    release: bool = False
    """The replicas have nowhere to go, so they need not wait for replacements."""
    closed: bool = False
    """Those proxies have answered their last requests."""
    released_at: float | None = None


class Interruption(Struct, frozen=True, omit_defaults=True):
    """Which workers do not get SIGTERM with the others. See `core/ray/interrupt.py`."""

    held: frozenset[int] = frozenset()
    """The PIDs that get it only after the preemption is reported."""
    standing: frozenset[int] = frozenset()
    """Those of Serve's controller and proxy, which outlast it. The raylet ends them."""
    final: bool = False
    report: ReportOutcome | None = None


class RayState(Struct, frozen=True, omit_defaults=True):
    claims: tuple[str, ...] = ()
    """The ports that are reserved for this run. See `ray/ports.py`."""

    seen: frozenset[str] = frozenset()
    """The roles of the components that were seen while `ray start` ran."""
    components: dict[str, Component] = {}
    """By role."""
    settled: bool = False
    """`ray start` has exited, so `components` is complete."""
    lost: dict[str, str] = {}
    """How each component that is gone exited, by role."""
    healing: dict[str, Healing] = {}
    session: str | None = None
    sockets: dict[str, int] = {}
    """The socket files that are ours, each with the time at which it was made."""
    raylet: RayletFlags | None = None
    joined: Joined | None = None
    dashboard: str | None = None
    """Its address, as the head has published it."""
    workers: dict[str, int] = {}
    """The start time of each worker whose end is not yet judged, by the stem of its logs."""

    checks: dict[str, Check] = {}
    listing: Listing = Listing()
    store: StoreUsage | None = None
    standby: bool = False
    """The GCS is passive, and waits to become the leader."""
    drained_outside: bool = False
    """Somebody else has asked Ray to drain this node."""

    drain_deadline: float | None = None
    """The deadline of the drain that Ray has accepted."""
    serve: ServeStop = ServeStop()
    interruption: Interruption = Interruption()
    drain_unanswered: bool = False
    """The raylet is frozen or has lost its GCS, so it will not exit when told to."""
    counted_workers: bool = False
    told_jobs: bool = False
