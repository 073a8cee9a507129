"""The JSON that the daemon's control API answers with. The manual explains each field.

These are TypedDicts and not Structs because `Client` returns plain dictionaries, and because
importing msgspec would slow `status` and `stop` down.
"""

from typing import Literal, NotRequired, TypedDict

# GET /v1/status


class Exit(TypedDict):
    """How a run ended. If both `code` and `signal` are None, its status is unknown."""

    code: int | None
    signal: str | None
    cause: str
    kind: str


class Service(TypedDict):
    """The status of one service, or of one replica."""

    name: str
    state: str
    ready: bool
    required: bool
    pid: int | None
    restarts: int
    seconds: float
    seconds_left: float | None
    detail: str
    last_exit: Exit | None
    dropped_bytes: int


class RayCheck(TypedDict):
    ok: bool
    detail: str | None


class ObjectStore(TypedDict):
    used: int
    capacity: int


class RayStatus(TypedDict):
    """Ray's part of the status. The optional keys are there only during a run."""

    address: str | None
    node_id: str | None
    joined: bool
    head: NotRequired[bool]
    session_dir: NotRequired[str | None]
    dashboard: NotRequired[str | None]
    checks: NotRequired[dict[str, RayCheck]]
    store: NotRequired[ObjectStore | None]
    restarts: NotRequired[dict[str, int]]
    flags: NotRequired[str]
    tables: NotRequired[str | None]
    store_on_disk: NotRequired[str | None]


class Status(TypedDict):
    """The status of a running node."""

    name: str
    running: bool
    ready: bool
    degraded: bool
    stopping: bool
    reasons: list[str]
    warnings: list[str]
    seconds: float
    version: str
    config: str | None
    changed_files: NotRequired[list[str]]
    state_dir: str
    containment: str
    containment_note: str
    pids: dict[str, int]
    endpoints: dict[str, str | None]
    ray: RayStatus | None
    services: list[Service]


# GET /v1/processes


class Owner(TypedDict):
    """The part of a Ray application that a process came from. What is not known is None."""

    job: str | None
    job_id: str | None
    actor: str | None
    task: str | None
    worker: int | None


class Process(TypedDict):
    """One process, with its role and usage. `service` is None for launcher, warden and daemon."""

    pid: int
    ppid: int
    pgid: int
    service: str | None
    role: str
    state: str
    threads: int
    cpu_seconds: float
    cpu_percent: float
    devices: NotRequired[dict[str, int | None]]
    memory_bytes: int
    command: str
    seconds: NotRequired[float]
    owner: NotRequired[Owner | None]
    abandoned: NotRequired[bool]


# GET /v1/nodes


class Amount(TypedDict):
    used: float
    total: float


class ClusterNode(TypedDict):
    node_id: str
    address: str
    hostname: str
    head: bool
    self: bool
    state: str
    cause: str | None
    resources: dict[str, Amount]


class Cluster(TypedDict):
    """The nodes of a Ray cluster, and the summed resources of those that are not dead."""

    nodes: list[ClusterNode]
    totals: dict[str, Amount]


# The last line of the answer to a POST


class NamedProcess(TypedDict):
    pid: int
    command: str


class Orphan(NamedProcess):
    service: str
    owner: Owner | None
    outcome: str


class Thread(TypedDict):
    name: str
    state: str
    wchan: str | None


class PythonStack(TypedDict):
    threads: list[str]
    frames: list[str]
    holds_gil: bool


class StuckProcess(NamedProcess):
    """Where a process was waiting: before it was killed, after SIGKILL, or now."""

    ppid: int
    state: str
    wchan: str | None
    threads: list[Thread]
    signal: NotRequired[str]
    stacks: NotRequired[list[PythonStack]]
    missing: NotRequired[str]


class Ending(TypedDict):
    """How a run ended, and what it took to stop it. Reports and exit events share these keys."""

    exit: Exit
    steps: dict[str, float]
    drain_fault: str | None
    terminated: int
    killed_count: int
    killed: list[NamedProcess]
    survivors: list[StuckProcess]
    survived: bool
    unproved: str | None
    never_ready: str | None
    output: list[str]
    hook_fault: NotRequired[str]
    left_in_shm: NotRequired[list[str]]


class Report(Ending):
    """The ending of one run of a service."""

    service: str
    run: int


class Changes(TypedDict):
    """What a reload changes. `restarted` and `updated` list each service's differing keys.

    `waiting` has the keys that were held back so as not to end a cluster: none for a removal.
    """

    added: list[str]
    removed: list[str]
    restarted: dict[str, list[str]]
    updated: dict[str, list[str]]
    ignored: list[str]
    waiting: NotRequired[dict[str, list[str]]]


class Result(TypedDict):
    """How an operation went. `code` is what the command would exit with: check it."""

    code: int
    message: str
    services: NotRequired[list[Report]]
    failures: NotRequired[list[Report]]
    changes: NotRequired[Changes]
    faults: NotRequired[list[str]]
    changed_files: NotRequired[list[str]]
    signalled: NotRequired[dict[str, list[int]]]
    seconds: NotRequired[float]
    warnings: NotRequired[list[str]]
    version: NotRequired[str]
    orphans: NotRequired[list[Orphan]]
    ended: NotRequired[bool]
    """The node has ended. The client removes this key, and waits for the launcher's exit."""


def failure(message: str) -> Result:
    return Result(code=1, message=message)


# The earlier lines of the answer to a POST


class Event(TypedDict):
    """An event of the history. The optional keys are those of the kind `signal`."""

    time: float
    kind: str
    service: str | None
    message: str
    signal: NotRequired[str]
    processes: NotRequired[list[NamedProcess]]


class Accepted(TypedDict):
    type: Literal["accepted"]
    launcher: list[int]
    """The launcher's PID and start time."""


class EventMessage(TypedDict):
    type: Literal["event"]
    event: Event


class Progress(TypedDict):
    type: Literal["progress"]
    count: int
    services: list[Service]


Message = Accepted | EventMessage | Progress
