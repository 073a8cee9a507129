"""The stored records of features: event kinds, owners, worker deaths, devices and Ray's state."""

import json
from collections.abc import Collection
from typing import Literal, NamedTuple

from msgspec import Struct, field, to_builtins
from msgspec.structs import replace

from nodectl.core.exits import Exit
from nodectl.core.pacing import RateLimit

EventKind = Literal[
    "node",
    "request",
    "refused",
    "waiting",
    "start",
    "ready",
    "unready",
    "evidence",
    "drain",
    "signal",
    "exit",
    "survivor",
    "backoff",
    "failed",
    "component",
    "healed",
    "worker",
    "job",
    "orphan",
    "disk",
    "pruned",
    "preemption",
    "notice",
    "warning",
    "stopped",
]

Identity = tuple[int, int]


class Owner(Struct, frozen=True):
    """The part of a Ray application that a process came from. What is not known is None."""

    job: str | None = None
    """The id of the submission if the job was submitted, and else `job_id`."""
    job_id: str | None = None
    """The id that Ray gave the job's driver, in hex."""
    actor: str | None = None
    task: str | None = None
    worker: int | None = None
    """The PID of the worker."""

    def __str__(self) -> str:
        work = f"actor {self.actor}" if self.actor else self.task and f"task {self.task}"
        return " of ".join(filter(None, [work, self.job and f"job {self.job}"])) or "a worker"


class Lineage(NamedTuple):
    """A backend's classification of one process: its role, and who owns it."""

    role: str
    owner: Owner | None = None
    abandoned: bool = False
    spared: bool = False
    """It is an orphan whose owner lives, or may live."""


class Traced(Struct, frozen=True, omit_defaults=True):
    """The stored facts about a process that cannot be found out again later."""

    identity: Identity
    owner: Owner | None = None
    since: float | None = None
    """When it was first seen to be abandoned."""
    told: bool = False
    kill_at: float | None = None
    """When it gets SIGKILL. It is set as the stop signal is sent."""


Cause = Literal["memory_monitor", "kernel_oom", "signal", "exit", "unknown"]


class Death(Struct, frozen=True):
    """An unexpected end of a worker."""

    pid: int
    cause: Cause
    how: str
    signal: str | None
    code: int | None
    owner: Owner
    output: list[str]
    died_at: float
    """In seconds since the epoch."""
    skipped: int = 0
    """How many others since the last event were only counted."""

    @property
    def message(self) -> str:
        owner = self.owner
        whose = f" ({owner})" if owner.job or owner.actor or owner.task else ""
        others = f"; {self.skipped} more died since the last such event" if self.skipped else ""
        return f"worker {self.pid}{whose} {self.how}{others}"


class DeathTally(Struct, frozen=True, omit_defaults=True):
    """The deaths of a node's workers, over all its runs of Ray."""

    counts: dict[str, int] = {}
    rate_limit: RateLimit = field(default=RateLimit(), name="allowance")
    untold: Death | None = None
    """The latest death, while the rate limit delays its event."""

    def plus(self, death: Death) -> "DeathTally":
        counts = {**self.counts, death.cause: self.counts.get(death.cause, 0) + 1}
        skipped = self.untold.skipped + 1 if self.untold else 0
        return replace(self, counts=counts, untold=replace(death, skipped=skipped))

    def told(self, now: float) -> "DeathTally":
        return replace(self, rate_limit=self.rate_limit.spent(now), untold=None)


_MOST_PIDS = 256


class Holder(Struct, frozen=True):
    """A process that has accelerators open."""

    pid: int
    started: int
    devices: list[str]
    command: str = ""


class Held(Struct, frozen=True):
    """The accelerators that the processes of one run were seen to have open."""

    run: int
    began: int
    """The start time of the run's keeper, in clock ticks since boot."""
    devices: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    """The latest holders, newest last."""

    def plus(self, holders: Collection[Holder]) -> "Held":
        devices = {*self.devices, *(name for holder in holders for name in holder.devices)}
        now = dict.fromkeys(holder.pid for holder in holders)
        pids = (*(pid for pid in self.pids if pid not in now), *now)[-_MOST_PIDS:]
        return Held(self.run, self.began, tuple(sorted(devices)), pids)


ReportOutcome = Literal["made", "too old", "failed"]
"""The result of reporting a preemption to the GCS. "too old": this Ray has no such call."""

Doing = Literal[
    "busy", "waiting for a disk", "stopped", "traced", "asleep", "in a wait that the kernel hides"
]

EXITED_DURING_START = "exited during the start"
VITAL_CHECKS = ("raylet", "plasma", "gcs", "redis")
"""The checks that must pass for Ray to be ready. The others can only make the node degraded."""


class Component(Struct, frozen=True, omit_defaults=True):
    """A process that `ray start` began, such as the raylet or the dashboard."""

    identity: tuple[int, int]
    logs: tuple[str, ...] = ()
    log_starts: dict[str, int] = {}
    """The offset in each log at which this generation's output begins."""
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
    """A component that is being started again. See `ray/health/heal_rules.py`."""

    exit: Exit
    """How its last generation ended, or why that must end."""
    start_at: float
    streak: int
    failures: int
    """How many generations in a row ended before their heal was over."""
    drain_until: float = 0.0
    kill_at: float | None = None
    """When its processes get SIGKILL at the latest, if the heal was asked for."""
    timeout: float | None = None
    """The time from SIGTERM to SIGKILL, if the heal was asked for."""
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
    """This node's entry in the GCS's node list, which is the only source of the raylet's port."""

    node_id: str
    port: int
    agent_ports: dict[str, int] = {}
    """By the name of the agent's check."""


class Check(Struct, frozen=True, omit_defaults=True):
    """The latest results of one health check."""

    fault: str | None = None
    failures: int = 0
    silent_since: float = 0.0
    doing: Doing | None = None
    """The process's state in /proc at the last failure. None if that failure was not a timeout."""
    progress: tuple[int, ...] = ()
    """How often each thread that should answer had been scheduled, as of the last failure."""
    stalled: int = 0
    """How many unanswered checks count towards a restart."""


class Listing(Struct, frozen=True, omit_defaults=True):
    """What the GCS last said of the cluster."""

    alive: bool = True
    """Whether it lists this node as alive."""
    times_unknown: int = 0
    """How many answers in a row did not list this node at all."""
    times_dead: int = 0
    overdue: bool = False
    """A new raylet has not joined the cluster within the timeout."""


class Dropped(Struct, frozen=True):
    """The head has marked a new, healthy raylet as dead, because it could not reach it."""

    node_id: str
    port: int
    lasted: float
    """For how long that raylet had run."""
    times: int


class StoreUsage(Struct, frozen=True):
    used: int
    capacity: int


class ServeStop(Struct, frozen=True, omit_defaults=True):
    """What a stop does about Serve. See `ray/stop/drain_rules.py`."""

    close: Literal["all", "here"] | None = None
    """Which proxies must refuse new requests."""
    release: bool = False
    """No node could take the replicas, so they need not wait for replacements."""
    closed: bool = False
    """Those proxies have answered their last requests."""
    released_at: float | None = None


class Interruption(Struct, frozen=True, omit_defaults=True):
    """Who gets which signal when a stop ends Ray's work. See `ray/stop/rules.py`."""

    first: tuple[tuple[int, int], ...] = ()
    """The workers and drivers, or their wrappers. They get SIGTERM first, and the most time."""
    last: tuple[tuple[int, int], ...] = ()
    """Serve's controller and proxy, which outlast SIGTERM and so get SIGHUP."""
    supervisors: tuple[tuple[int, int], ...] = ()
    """The watchers of jobs, then their supervisors. They get SIGHUP, or they would kill drivers."""
    agents: tuple[tuple[int, int], ...] = ()
    told: tuple[int, ...] = ()
    """The PIDs to which a heal of the raylet has sent SIGTERM."""
    report: ReportOutcome | None = None
    final: bool = False
    """The daemon has done everything that must come before SIGTERM."""


class RayState(Struct, frozen=True, omit_defaults=True):
    claims: tuple[str, ...] = ()
    """The ports and the tables that are reserved for this run. See `ray/start/ports.py`."""
    flags: str | None = None
    """What `ray start` was given, with secrets masked."""
    keeps_state: bool = False
    """The GCS stores its tables where they outlive it, so it can be started again alone."""
    resumed_session: str | None = None
    """The session folder of the cluster that a durable head carries on."""
    corruption: str | None = None
    """Why Ray cannot read its stored tables, if it cannot."""
    forgot: bool = False
    """A new GCS has found none of the cluster's state."""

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
    """The run's socket files, each with its mtime, so that a replaced file is not removed."""
    raylet: RayletFlags | None = None
    joined: Joined | None = None
    token: str | None = None
    """The token that Ray started with, which it keeps even if the file changes."""
    made_token: bool = False
    ray_timeout: float | None = None
    """How long Ray itself waits for a silent raylet or GCS."""
    dashboard: str | None = None
    """Its address, as the head has published it."""
    workers: dict[str, int] = {}
    """The start time of each worker that is still being watched, by the stem of its log files."""

    checks: dict[str, Check] = {}
    listing: Listing = Listing()
    store: StoreUsage | None = None
    standby: bool = False
    """The GCS is passive, and waits to become the leader."""
    drained_outside: bool = False
    """Somebody else has asked Ray to drain this node."""
    dropped: Dropped | None = None
    gone_files: tuple[str, ...] = ()
    """The raylet's sockets and folders that somebody has removed."""
    short_of_files: dict[str, tuple[int, int]] = {}
    """The open descriptors and the limit of each component that is near that limit, by role."""
    worker_fault: str | None = None
    """The error of the latest workers, if they all died before they had registered."""

    drain_deadline: float | None = None
    """The deadline of the drain that Ray has accepted."""
    serve: ServeStop = ServeStop()
    interruption: Interruption = Interruption()
    drain_unanswered: bool = False
    """The raylet is frozen or has lost its GCS, so it will not exit when told to."""
    counted_workers: bool = False
    told_jobs: bool = False

    @property
    def failing(self) -> list[str]:
        """The vital checks whose last result was a failure, and "gcs" while that is down."""
        found = [name for name in VITAL_CHECKS if self.checks.get(name, Check()).failures]
        return found + ["gcs"] * ("gcs" in (*self.lost, *self.healing) and "gcs" not in found)

    @property
    def has_raylet(self) -> bool:
        return bool(self.joined) and "raylet" not in self.lost

    @property
    def ends_machines(self) -> bool:
        """Whether this head has an autoscaler that ends the machine of any dead raylet.

        That is version 2 with a cloud, as `ray up` starts it. It does not spare the head.
        """
        argv = self.components["autoscaler"].argv if "autoscaler" in self.components else ()
        has_cloud = any(word.startswith("--autoscaling-config") for word in argv)
        return has_cloud and any(word.endswith("/v2/monitor.py") for word in argv)

    def is_replacing(self, role: str) -> bool:
        """Return whether the component is being healed, and its next generation has not started."""
        return role in self.healing and not self.healing[role].started


def to_json(value: object) -> bytes:
    """Encode Structs and plain values. msgspec's own encoder refuses text that is not UTF-8."""
    return json.dumps(value, default=to_builtins, separators=(",", ":")).encode()
