"""Ray's part of the record of a run."""

from typing import Literal

from msgspec import Struct

Report = Literal["made", "too old", "failed"]


class Component(Struct, frozen=True, omit_defaults=True):
    """A process that `ray start` began, such as the raylet or the dashboard."""

    identity: tuple[int, int]
    logs: tuple[str, ...] = ()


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


class Check(Struct, frozen=True, omit_defaults=True):
    """The latest results of one health check."""

    fault: str | None = None
    failures: int = 0
    silent_since: float = 0.0


class Listing(Struct, frozen=True, omit_defaults=True):
    """What the GCS last said of the cluster."""

    alive: bool = True
    """Whether it lists this node as alive."""
    times_unknown: int = 0
    """How many answers in a row did not list this node at all."""
    others: int = 0
    """How many other nodes are alive."""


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
    report: Report | None = None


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
    session: str | None = None
    raylet: RayletFlags | None = None
    joined: Joined | None = None

    checks: dict[str, Check] = {}
    listing: Listing = Listing()
    store: StoreUsage | None = None
    drained_outside: bool = False
    """Somebody else has asked Ray to drain this node."""

    drain_deadline: float | None = None
    """The deadline of the drain that Ray has accepted."""
    serve: ServeStop = ServeStop()
    interruption: Interruption = Interruption()
    drain_unanswered: bool = False
    """The raylet is frozen or has lost its GCS, so it will not exit when told to."""
    warned_of_workers: bool = False
