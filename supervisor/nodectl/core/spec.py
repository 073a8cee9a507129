"""What a node is to run, with every default filled in and every variable expanded."""

import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

ProbeKind = Literal["http", "tcp", "grpc", "exec", "process", "notify"]
ServiceType = Literal["simple", "oneshot", "forking"]
RestartPolicy = Literal["always", "on-failure", "never"]
StopScope = Literal["leader-first", "leader", "all"]
Interrupt = Literal["auto", "preempt", "workers-first"]
Orphans = Literal["warn", "keep", "stop"]
Containment = Literal["auto", "cgroup", "keeper"]
Provider = Literal["aws", "gcp", "azure"]

_FOR_ANY_USER = (
    "PATH|LD_LIBRARY_PATH|LANG|LANGUAGE|LC_[A-Z]+|TZ|PYTHONUNBUFFERED|CUDA_DEVICE_ORDER"
    "|[A-Z_]+_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)"
)
"""The variables that a service with `user` inherits. `*_VISIBLE_*` confines it to some GPUs."""
_FOR_RAY = rf"{_FOR_ANY_USER}|RAY_\w+|TMPDIR|KUBERNETES_SERVICE_\w+"
_FILES_FOR_RAY = 65536
"""The descriptor limit that Ray's manual asks for. GCS and raylet use several for each worker."""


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
    # Only Ray uses the next three.
    interrupt: Interrupt = "auto"
    ignore_actors: tuple[str, ...] = ()
    wait_for_objects: bool = True
    pinned: bool = False
    """The config sets `timeout` or `drain_timeout` explicitly, but to the default value."""

    @property
    def has_times(self) -> bool:
        """Whether the config sets `timeout` or `drain_timeout`."""
        times, default = (self.timeout, self.drain_timeout), Stop()
        return self.pinned or times != (default.timeout, default.drain_timeout)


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
    """A head started with neither `--head` nor `--address`: on loopback, at any free port."""
    watch: Timing = Timing(interval=2.0, timeout=5.0, failures=6)
    watch_is_set: bool = False
    """The config has a `live` table, so `watch` also sets the timeout for a deadlock."""
    retention: float | None = None
    uses_redis: bool = False
    """Its GCS stores its tables in Redis, and exits when it loses that connection."""
    durable: bool | str = False
    """True if the GCS keeps its tables in the state folder, or the path of another folder."""
    interface: str | None = None
    """The network interface whose address is the node's."""
    blocks: bool = False
    """`restart` is "never" only because of `--block`, so all but the raylet are still healed."""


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
    named_ray: bool = False
    """The config names Ray's `executable`. Otherwise nodectl has found it."""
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
        """The name of its table in the config, such as `services.api`."""
        return self.group if self.ray else f"services.{self.group}"

    @property
    def drains(self) -> bool:
        return bool(self.stop.drain) or self.ray is not None

    def soft_file_limit(self, soft: int, hard: int) -> int:
        """Return its soft limit on descriptors, given the node's limits. `limits` overrides it."""
        return max(soft, min(hard, _FILES_FOR_RAY)) if self.ray else soft

    @property
    def notifies(self) -> bool:
        """Whether it gets a NOTIFY_SOCKET."""
        return any(probe and probe.kind == "notify" for probe in (self.ready, self.live))

    @property
    def watchdog(self) -> float | None:
        """The watchdog interval in seconds, which the service gets as WATCHDOG_USEC."""
        return self.live.timing.interval if self.live and self.live.kind == "notify" else None

    @property
    def commands(self) -> dict[str, tuple[str, ...]]:
        """Each command that is run for it, by its key in the config."""
        probes = {"ready.exec": self.ready, "live.exec": self.live}
        found = {
            "command": self.command,
            **{key: p.target for key, p in probes.items() if p and p.kind == "exec"},
            "stop.drain": self.stop.drain,
            "hooks.before_start": self.hooks.before_start,
            "hooks.after_stop": self.hooks.after_stop,
        }
        return {key: argv for key, argv in found.items() if argv}

    def inherited(self, env: Mapping[str, str], uid: int) -> dict[str, str]:
        """Return what this service gets of the environment of a node that runs as `uid`.

        A service of another user gets only a few harmless variables, and those that its commands
        name. Without the latter, `rm -r "$CACHE"/*` would become `rm -r /*`.
        """
        if not self.user or self.user.uid == uid:
            return dict(env)
        words = " ".join(word for argv in self.commands.values() for word in argv)
        named = set(re.findall(r"\$\{?(\w+)", words))
        allowed = re.compile(_FOR_RAY if self.ray else _FOR_ANY_USER)
        return {name: env[name] for name in env if name in named or allowed.fullmatch(name)}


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
    """The command line, folder and environment of a start, kept so that a reload can use them."""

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
    """The prefix of `config` that came from $PWD, if it has a symlink in it. It is resolved again
    each time that the config is read."""
    found: bool = False
    """The config was found, not named by the user, so its owner is checked at each read."""
    durable: bool = False

    @property
    def typed(self) -> list[str]:
        """The arguments for `nodectl start` that would start the same node from any folder."""
        options = {"config": self.config, "http": self.http, "grpc": self.grpc}
        words = [f"--{key}={value}" for key, value in options.items() if value]
        return [*words, *["--durable"] * self.durable, *self.ray_words]
