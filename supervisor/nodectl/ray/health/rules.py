"""Which checks a Ray node gets, and when their results make it unready or degraded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.pacing import backoff
from nodectl.core.records import VITAL_CHECKS, Check, Doing, Dropped, Listing, RayState
from nodectl.core.run import Run
from nodectl.core.service import Service
from nodectl.core.spec import Timing
from nodectl.ray import exits
from nodectl.ray.health import heal_rules
from nodectl.ray.messages import NodeInfo

START = "start"
"""The probe that waits for `ray start`, and finds the components that it launched."""
SESSION = "session"
"""The probe that looks after the session folder."""
JOIN = "join"
"""The probe that finds this node in the cluster's list."""

STATELESS = ("dashboard", "log-monitor", "autoscaler")
"""The components that hold no work, and so are replaced when they stop answering."""
_AT_WORK = (None, "busy", "waiting for a disk")
_DEADLOCK = 300.0
_SHORT_OF_FILES = 0.9

_RARELY = 5
"""A costly or less urgent check runs once in this many intervals."""
_DEPENDS_ON = {"plasma": "raylet", "redis": "gcs"}
"""Each key fails while its value is down, so only the value is then reported."""


class Setup(Struct, frozen=True):
    """What the rules need to know of the config."""

    head: str | None
    """The address of the head to join, or None if this node is the head."""
    uses_redis: bool
    timing: Timing
    uses_rocksdb: bool = False
    timing_is_set: bool = False

    @property
    def is_head(self) -> bool:
        return self.head is None

    @property
    def keeps_state(self) -> bool:
        """Whether the GCS stores its tables where they outlive it."""
        return self.uses_redis or self.uses_rocksdb

    @property
    def checks(self) -> tuple[str, ...]:
        return VITAL_CHECKS if self.is_head and self.uses_redis else VITAL_CHECKS[:-1]


class Thread(NamedTuple):
    """What the kernel says of one thread of a process that did not answer."""

    answers: bool
    """Whether the answer has to come from this thread."""
    state: str
    wchan: str
    runs: int
    """Its count of context switches, which grows whenever it runs."""


class Failure(NamedTuple):
    why: str
    threads: Sequence[Thread] = ()
    """Set only for a timeout. Another error, such as a refused connection, proves no hang."""


def due(service: Service, run: Run, setup: Setup) -> set[str]:
    """Return the probes that should be running now."""
    ray = run.ray or RayState()
    always = {SESSION} if ray.session else set()
    if not (run.launched and service.serving):
        return always
    if not ray.settled:
        return {START}
    always |= heal_rules.due(ray)
    down = {*ray.lost, *ray.healing}
    down.update(heal_rules.OF_GCS if "gcs" in down else ())
    if not ray.joined and "raylet" not in ray.lost and not ray.is_replacing("raylet"):
        return {JOIN, *always, *({"gcs"} - down if "raylet" in ray.healing else ())}
    checks = {*setup.checks, *ray.components, *(ray.joined.agent_ports if ray.joined else ())}
    return always | (checks - down - set(heal_rules.OF_RAYLET if "raylet" in down else ()))


def interval(ray: RayState, name: str, setup: Setup, seed: str) -> float:
    """Return the time from the start of one check to the start of the next."""
    failures, usual = ray.checks.get(name, Check()).failures, setup.timing.interval
    if not failures and name in ray.checks:
        return usual * (1 if name in ("raylet", "gcs", "redis") else _RARELY)
    if failures and name == "gcs" and not setup.is_head:  # Thousands of nodes may be polling it.
        return backoff(usual, usual * _RARELY, failures, seed)
    return usual


def needs_listing(ray: RayState, setup: Setup, age: float) -> bool:
    """Return whether the check of the GCS should fetch this node's entry, last seen `age` ago."""
    in_doubt = ray.joined and (ray.failing or not ray.listing.alive or "gcs" not in ray.checks)
    return bool(in_doubt) or age >= setup.timing.interval * _RARELY


def after_check(ray: RayState, name: str, failure: Failure | None, asked_at: float) -> RayState:
    """Return the state after the result of a check.

    A check that is not vital counts only once it has passed: before, there may be nothing to ask.
    """
    if not failure:
        return replace(ray, checks={**ray.checks, name: Check()})
    if name not in VITAL_CHECKS and name not in ray.checks:
        return ray
    earlier, threads = ray.checks.get(name, Check()), failure.threads
    progress = tuple(thread.runs for thread in threads if thread.answers)
    stuck = any(now == then for now, then in zip(progress, earlier.progress, strict=False))
    doing = _doing(threads, moved=bool(earlier.progress) and not stuck) if progress else None
    counts = doing not in _AT_WORK if name in STATELESS else doing == "asleep"
    # Any component may only be waiting for the GCS, and the GCS for its Redis.
    excused = ("redis" if name == "gcs" else "gcs") in ray.failing
    excused |= ("raylet" if name == "plasma" else name) in ray.short_of_files
    # Other threads run now and then even in a deadlock, so "busy" alone only pauses the count.
    goes_on = stuck and (counts or doing == "busy")
    stalled = 0 if excused else (earlier.stalled if goes_on else 0) + counts
    since = earlier.silent_since if earlier.failures else asked_at
    check = Check(failure.why, earlier.failures + 1, since, doing, progress, stalled)
    return replace(ray, checks={**ray.checks, name: check})


def _doing(threads: Sequence[Thread], moved: bool) -> Doing:
    """Return what the process is doing, by all its threads: one may wait for another's lock."""
    states, channels = {t.state for t in threads}, " ".join(t.wchan for t in threads)
    if "T" in states or "freezer" in channels or "refrigerator" in channels:
        return "stopped"
    if "t" in states:
        return "traced"
    if "D" in states or "request_wait_answer" in channels or "fuse" in channels:
        return "waiting for a disk"
    if moved or "R" in states:
        return "busy"
    # Without ptrace access, wchan is hidden, so a wait for FUSE or a freezer looks like any sleep.
    is_hidden = all(thread.wchan in ("", "0") for thread in threads)
    return "in a wait that the kernel hides" if is_hidden else "asleep"


def after_listing(ray: RayState, state: str | None, drained: bool, stopping: bool) -> RayState:
    """Return `ray` updated with the node's `state`: alive, draining, dead, or None if unlisted.

    `drained` says whether the entry gives a drain as the cause of death.
    """
    unknown = 0 if state else ray.listing.times_unknown + 1
    dead = ray.listing.times_dead + 1 if state == "dead" else 0
    ours = stopping or ray.is_replacing("raylet")
    outside = ray.drained_outside or ((drained or state == "draining") and not ours)
    listing = Listing(state in ("alive", "draining"), unknown, dead)
    return replace(ray, listing=listing, drained_outside=outside)


def after_drop(ray: RayState, entry: NodeInfo, lasted: float) -> RayState:
    """Return the state with `dropped` updated from this node's entry. `lasted` is the raylet's age.

    The head cannot reach us if its health check has failed a new raylet that passed all of ours.
    """
    if entry.state != "dead":
        return (
            replace(ray, dropped=None) if ray.dropped and lasted > 2 * ray.dropped.lasted else ray
        )
    was_well = "raylet" in ray.checks and not ray.failing
    is_new = lasted < 2 * (ray.ray_timeout or 0)
    is_known = ray.dropped and ray.dropped.node_id == entry.id
    if is_known or not (was_well and is_new and "health check failed" in entry.death_text):
        return ray
    times = ray.dropped.times + 1 if ray.dropped else 1
    return replace(ray, dropped=Dropped(entry.id, entry.port, lasted, times))


def why_dropped(ray: RayState, setup: Setup) -> str:
    assert ray.dropped and ray.raylet
    address = text.join_address(ray.raylet.node_ip, ray.dropped.port)
    return (
        f"the head at {setup.head} cannot reach this node's raylet at {address}, and has dropped"
        f" the node {text.counted(ray.dropped.times, 'time')} (check that address, and that no"
        " firewall closes --node-manager-port, --object-manager-port or the workers' ports, by"
        " default 10002 to 19999; the first two are random unless they are set)"
    )


def after_count(ray: RayState, role: str, used: int, limit: int) -> RayState:
    """Return the state with `short_of_files` updated from a component's count of descriptors."""
    others = {name: counts for name, counts in ray.short_of_files.items() if name != role}
    is_short = used >= limit * (_SHORT_OF_FILES - 0.05 * (role in ray.short_of_files)) > 0
    return replace(ray, short_of_files=others | ({role: (used, limit)} if is_short else {}))


def is_joined(ray: RayState) -> bool:
    listed = ray.joined is not None and ray.listing.alive
    return listed and "gcs" not in ray.failing and "raylet" not in ray.lost


def is_ready(ray: RayState, setup: Setup, now: float) -> bool:
    return ray.checks.keys() >= set(setup.checks) and not why_not_ready(ray, setup, now)


def why_not_ready(ray: RayState, setup: Setup, now: float) -> str | None:
    for role in ("gcs", "raylet"):
        if role in ray.healing:
            return f"{exits.title(role)} is being started again"
        if role in ray.lost:
            return f"{exits.title(role)} {ray.lost[role]}"
    words = []
    if found := ray.failing:
        words = [_trouble(ray, setup, [n for n in found if _DEPENDS_ON.get(n) not in found], now)]
    if ray.gone_files:
        words.append(
            f"no new worker or driver can start without {text.listing(ray.gone_files, 3)}"
            " (`nodectl restart ray.raylet`)"
        )
    if words:
        return text.printable("; ".join(words))
    if ray.standby:
        return "this head is a standby, and takes no work until its GCS becomes the leader"
    if not ray.listing.alive:
        return "the cluster does not list this node as alive"
    return "it is being drained from outside" if ray.drained_outside else None


def why_degraded(ray: RayState, setup: Setup, now: float) -> list[str]:
    """Return a line for each fault that leaves the node ready."""
    lines = [
        f"{exits.title(role)} has {used} of its {limit} descriptors open, and takes no connection"
        " without one (raise `limits.nofile` in [ray], or the hard limit)"
        for role, (used, limit) in ray.short_of_files.items()
    ]
    if ray.worker_fault:
        lines.append(f"every new worker dies as it starts: {ray.worker_fault}")
    if ray.dropped:
        lines.append(why_dropped(ray, setup))
    for name, check in ray.checks.items():
        if check.failures and name not in (*VITAL_CHECKS, *ray.lost, *ray.healing):
            part = "raylet" if name in heal_rules.OF_RAYLET else name
            whole = "" if heal_rules.why_refused(ray, part) else f".{part}"
            remedy = f"; `nodectl restart ray{whole}` replaces it" * (name not in STATELESS)
            lines.append(silence(ray, setup, name, now) + remedy)
    return lines


def failures_left(ray: RayState, setup: Setup, name: str) -> int | None:
    """Return how many more timeouts without progress cause a restart, or None if none ever do."""
    allowed, timing = setup.timing.failures, setup.timing
    if name in ("raylet", "plasma") or (name == "gcs" and setup.is_head):
        if not setup.timing_is_set:
            seconds = max(_DEADLOCK, 2 * (ray.ray_timeout or 0))
            allowed = math.ceil(seconds / max(timing.timeout, timing.interval))
        elif name == "gcs":
            allowed *= 2
    elif name not in STATELESS:
        return None
    return max(allowed - ray.checks.get(name, Check()).stalled, 0)


def _trouble(ray: RayState, setup: Setup, names: list[str], now: float) -> str:
    words = [silence(ray, setup, name, now) for name in names]
    if "gcs" not in names and not setup.is_head:
        words.append("the head is reachable")
    asleep = [n for n in names if ray.checks[n].stalled and ray.checks[n].doing == "asleep"]
    if left := [n for name in asleep if (n := failures_left(ray, setup, name))]:
        each = max(setup.timing.timeout, setup.timing.interval)
        words.append(f"with no progress for {text.duration(min(left) * each)} more, it is replaced")
    return "; ".join(words)


def silence(ray: RayState, setup: Setup, name: str, now: float) -> str:
    """Describe a failing check: what has not answered, for how long, and what it is doing."""
    check = ray.checks[name]
    subject = {
        "raylet": "the raylet's main thread",
        "plasma": "the plasma store",
        "gcs": "the GCS" if setup.is_head else f"the head at {setup.head}",
        "redis": "the GCS's Redis",
    }.get(name, f"the {name}")
    silent = f"{subject} has not answered for {text.duration(round(now - check.silent_since))}"
    if check.doing:
        return f"{silent}; it is {check.doing}"
    if name == "redis" or (name == "gcs" and not setup.is_head):
        return f"{silent} ({check.fault})"
    return f"cannot tell whether {subject} works: {check.fault}"
