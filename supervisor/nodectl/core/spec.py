"""What a node is to run, with every default filled in and every variable expanded."""

from typing import Literal

from msgspec import Struct, structs

ProbeKind = Literal["http", "tcp", "grpc", "exec", "process", "notify"]
ServiceType = Literal["simple", "oneshot", "forking"]
RestartPolicy = Literal["always", "on-failure", "never"]
StopScope = Literal["leader-first", "leader", "all"]
Interrupt = Literal["auto", "preempt", "workers-first"]
Orphans = Literal["warn", "keep", "stop"]
Containment = Literal["auto", "cgroup", "keeper"]
Provider = Literal["aws", "gcp", "azure"]


class Timing(Struct, frozen=True):
    interval: float
    timeout: float
    failures: int


class Probe(Struct, frozen=True):
    kind: ProbeKind
    target: tuple[str, ...]
    """A URL, an address, a command or a pattern."""
    timing: Timing


class Stop(Struct, frozen=True):
    signal: int = 15
    timeout: float = 10.0
    drain: tuple[str, ...] = ()
    drain_timeout: float = 30.0
    scope: StopScope = "leader-first"
    # These are Ray's alone.
    interrupt: Interrupt = "auto"
    ignore_actors: tuple[str, ...] = ()
    wait_for_objects: bool = True


class Hooks(Struct, frozen=True):
    """Commands that run around every run."""

    before_start: tuple[str, ...] = ()
    after_stop: tuple[str, ...] = ()
    timeout: float = 30.0


class Backoff(Struct, frozen=True):
    first: float = 0.1
    max: float = 30.0
    reset: float = 10.0
    limit: int | None = None


class LogCap(Struct, frozen=True):
    size: int = 10 << 20
    total: int = 50 << 20


class Account(Struct, frozen=True):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]


class RaySpec(Struct, frozen=True):
    args: tuple[str, ...]
    """The words after `ray start`."""
    address: str | None = None
    """The head to join. Without one, this node is the head."""
    private: bool = False
    """The head of a bare `start`: on loopback, at any free port."""
    watch: Timing = Timing(interval=2.0, timeout=5.0, failures=6)
    retention: float | None = None


class ServiceSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    """The name of this instance, such as `api.0`."""
    group: str
    """The name that all its replicas share, such as `api`."""
    command: tuple[str, ...]
    env: dict[str, str] = {}
    """Variables that are added to the node's environment."""
    directory: str = "/"
    user: Account | None = None
    umask: int | None = None
    limits: dict[str, int | None] = {}
    """Resource limits by name. None stands for the hard limit."""
    cgroup_limits: dict[str, str] = {}
    """The content of each cgroup file that sets a limit."""
    log: LogCap = LogCap()
    attached: bool = False
    """It is the COMMAND of `run`, and shares the launcher's standard streams."""
    type: ServiceType = "simple"
    pid_file: str | None = None
    ready: Probe | None = None
    ready_after: float | None = None
    """How long a run must have lived before it can be ready."""
    live: Probe | None = None
    ray: RaySpec | None = None
    after: tuple[str, ...] = ()
    restart_with: tuple[str, ...] = ()
    """Each of these is in `after` too."""
    essential: bool = False
    required: bool = True
    restart: RestartPolicy = "on-failure"
    backoff: Backoff = Backoff()
    stop: Stop = Stop()
    orphans: Orphans = "warn"
    orphan_grace: float = 10.0
    hooks: Hooks = Hooks()
    start_timeout: float | None = None
    autostart: bool = True

    @property
    def table(self) -> str:
        """Where the config describes it."""
        return self.group if self.ray else f"services.{self.group}"

    @property
    def drains(self) -> bool:
        return bool(self.stop.drain) or self.ray is not None

    def differences(self, other: "ServiceSpec") -> list[str]:
        theirs = structs.asdict(other)
        return [key for key, value in structs.asdict(self).items() if value != theirs[key]]


POLICY = frozenset(
    {"after", "essential", "required", "restart", "restart_with", "backoff", "stop"}
    | {"hooks", "start_timeout", "autostart", "orphans", "orphan_grace"}
)
"""The fields that a reload can change without a restart."""


class OnEvent(Struct, frozen=True):
    command: tuple[str, ...]
    directory: str
    kinds: tuple[str, ...] = ()
    """Empty for all kinds."""
    timeout: float = 10.0


class Preemption(Struct, frozen=True):
    provider: Provider
    endpoint: str = "169.254.169.254:80"
    """All three clouds serve their metadata there."""
    notice: float = 30.0
    """The seconds from GCP's notice until the machine ends."""


class Reactions(Struct, frozen=True):
    """The keys of `[node]` that observers follow. A reload changes them in place."""

    on_event: OnEvent | None = None
    preemption: Preemption | None = None
    disk_full: float = 0.9


class NodeSpec(Struct, frozen=True):
    services: tuple[ServiceSpec, ...]
    http: str = "127.0.0.1:0"
    grpc: str = "127.0.0.1:0"
    containment: Containment = "auto"
    reactions: Reactions = Reactions()


class Sources(Struct, frozen=True):
    """The files that a config was read from, as they were then."""

    folder: str
    """The config's folder, with every link resolved."""
    files: dict[str, int | None]
    """The checksum of each, by its path. None for an optional env file that was missing."""


class Invocation(Struct, frozen=True):
    """What was typed, and where. A node keeps it, to read its config the same way again."""

    name: str
    config: str | None
    cwd: str
    env: dict[str, str]
    ray_words: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    http: str | None = None
    grpc: str | None = None
    log_format: str | None = None
    ray: str | None = None
    """The `ray` command that the shim stood in for."""
    link: str | None = None
    """The start of `config` that came from the shell's name for the current folder, if a symlink
    is in it. It is resolved each time that the config is read."""
