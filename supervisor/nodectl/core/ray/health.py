"""Which checks a Ray node gets, and when their results make it unready or call for a restart."""

import zlib
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.ray import healing
from nodectl.core.ray_state import Check, Listing, RayState
from nodectl.core.run import Run
from nodectl.core.service import Service
from nodectl.core.spec import Timing

START = "start"
"""Waits for `ray start`, and finds the components that it began."""
JOIN = "join"
"""Finds this node in the cluster's list."""

VITAL = ("raylet", "plasma", "gcs", "redis")
"""The checks that must pass for the node to be ready. The others can only make it degraded."""
AGENTS = ("dashboard-agent", "runtime-env-agent")

_RARELY = 5
"""A costly or less urgent question is asked once in this many intervals."""
_DEPENDS_ON = {"plasma": "raylet", "redis": "gcs"}
"""The first cannot answer while the second is down, so only the second is then named."""


class Setup(Struct, frozen=True):
    """What the rules need to know of the config."""

    head: str | None
    """The address of the head to join, or None if this node is the head."""
    uses_redis: bool
    timing: Timing
    uses_rocksdb: bool = False

    @property
    def is_head(self) -> bool:
        return self.head is None

    @property
    def keeps_state(self) -> bool:
        """Whether the GCS stores its tables where they outlive it."""
        return self.uses_redis or self.uses_rocksdb

    @property
    def checks(self) -> tuple[str, ...]:
        return VITAL if self.is_head and self.uses_redis else VITAL[:-1]


class Activity(NamedTuple):
    """What the kernel says of a process that did not answer."""

    cpu: int
    runnable: bool
    """Whether it is running, or waits only for a core or for the disk."""
    noise: int = 0
    """How many clock ticks it may use between two checks without doing any work."""


class Verdict(NamedTuple):
    role: str
    """The component to replace. For "gcs", that is all of Ray."""
    why: str


def due(service: Service, run: Run, setup: Setup) -> set[str]:
    """Return the probes that should be running now."""
    ray = run.ray or RayState()
    if not (run.launched and service.serving):
        return set()
    if not ray.settled:
        return {START}
    heals = healing.due(ray)
    if not ray.joined and "raylet" not in ray.lost and not healing.is_replacing(ray, "raylet"):
        return {JOIN, *heals, *(["gcs"] if "raylet" in ray.healing else [])}
    checks = {*setup.checks, *ray.components, *(ray.joined.agent_ports if ray.joined else ())}
    down = {*ray.lost, *ray.healing}
    return heals | (checks - down - set(healing.OF_RAYLET if "raylet" in down else ()))


def retry_gap(first: float, failures: int, seed: str, longest: float = 10.0) -> float:
    """Return a wait that doubles with each failure. Jitter takes up to half off it."""
    full = min(first * 2.0 ** min(failures, 32), longest)
    return full * (1 - zlib.crc32(seed.encode()) / 2**33)


def interval(ray: RayState, name: str, setup: Setup, seed: str) -> float:
    """Return the time from the start of one check to the start of the next."""
    failures, usual = ray.checks.get(name, Check()).failures, setup.timing.interval
    if not failures and name in ray.checks:  # The plasma store logs a line for each check.
        return usual * (1 if name in ("raylet", "gcs", "redis") else _RARELY)
    if failures and name == "gcs" and not setup.is_head:  # Thousands of workers may be asking.
        return retry_gap(usual, failures, seed, usual * _RARELY)
    return usual


def needs_listing(ray: RayState, setup: Setup, age: float) -> bool:
    """Return whether the check of the GCS should fetch this node's entry, last seen `age` ago."""
    return setup.is_head or not is_joined(ray) or age >= setup.timing.interval * _RARELY


def after_check(
    ray: RayState, name: str, fault: str | None, asked_at: float, activity: Activity | None = None
) -> RayState:
    """Take in the result of a check.

    With `activity`, a process that is at work is slow and not frozen, so its failures so far are
    excused. A check that is not vital counts only once it has passed: it may be asking in vain.
    """
    earlier, check = ray.checks.get(name, Check()), Check()
    if fault and name not in VITAL and name not in ray.checks:
        return ray
    if fault:
        since = earlier.silent_since if earlier.failures else asked_at
        used = activity.cpu - earlier.cpu if activity and earlier.cpu is not None else 0
        working = activity and (activity.runnable or used > activity.noise)
        excused = earlier.failures + 1 if working else earlier.excused
        check = Check(
            fault, earlier.failures + 1, since, activity.cpu if activity else None, excused
        )
    return replace(ray, checks={**ray.checks, name: check})


def after_listing(ray: RayState, state: str | None, stopping: bool) -> RayState:
    """Take in this node's `state` in the cluster: alive, draining, dead, or None if unknown."""
    unknown = 0 if state else ray.listing.times_unknown + 1
    ours = stopping or "raylet" in ray.healing
    outside = ray.drained_outside or (state == "draining" and not ours)
    listing = Listing(state in ("alive", "draining"), unknown)
    return replace(ray, listing=listing, drained_outside=outside)


def failing(ray: RayState) -> list[str]:
    """Return the vital checks whose last result was a failure."""
    return [name for name in VITAL if ray.checks.get(name, Check()).failures]


def is_joined(ray: RayState) -> bool:
    listed = ray.joined is not None and ray.listing.alive
    return listed and "gcs" not in failing(ray) and "raylet" not in ray.lost


def is_ready(ray: RayState, setup: Setup, now: float) -> bool:
    return ray.checks.keys() >= set(setup.checks) and not why_not_ready(ray, setup, now)


def why_not_ready(ray: RayState, setup: Setup, now: float) -> str | None:
    if "raylet" in ray.healing:
        return "the raylet is being started again"
    if "raylet" in ray.lost:
        return f"the raylet {ray.lost['raylet']}"
    if found := failing(ray):
        return _trouble(ray, setup, [n for n in found if _DEPENDS_ON.get(n) not in found], now)
    if ray.standby:
        return "this head is a standby, and takes no work until its GCS becomes the leader"
    if not ray.listing.alive:
        return "the cluster does not list this node as alive"
    return "it is being drained from outside" if ray.drained_outside else None


def why_degraded(ray: RayState, setup: Setup, now: float) -> list[str]:
    """Return a line for each check that is not vital and has failed."""
    lines = []
    for name, check in ray.checks.items():
        if check.failures and name not in (*VITAL, *ray.lost, *ray.healing):
            overdue = name in AGENTS and _failures_left(ray, setup, name) == 0
            remedy = "; the raylet is replaced once it is idle, or by `nodectl restart ray.raylet`"
            lines.append(_silence(ray, setup, name, now) + (remedy if overdue else ""))
    return lines


def verdict(ray: RayState, setup: Setup, now: float) -> Verdict | None:
    """Return what must be replaced and why, or None if nothing need be."""
    for name in ray.checks:
        role = "raylet" if name in healing.OF_RAYLET else name
        if name in VITAL and role not in ray.healing and _failures_left(ray, setup, name) == 0:
            return Verdict(role, _silence(ray, setup, name, now))
    # Left alone, the raylet may go on trying for a minute.
    if ray.listing.times_unknown > 1 and not (ray.drained_outside or setup.is_head):
        return Verdict("gcs", f"the head at {setup.head} was replaced, and does not know this node")
    return None


def may_heal_raylet(ray: RayState, setup: Setup) -> bool:
    """Return whether a new raylet could join the same cluster, and is wanted there."""
    unwanted = ray.listing.times_unknown or ray.drained_outside
    return "gcs" not in failing(ray) and (setup.is_head or not unwanted)


def why_frozen(ray: RayState, setup: Setup, name: str, now: float) -> str | None:
    """Return why the subject of a check that is not vital should be replaced, if it should."""
    return _silence(ray, setup, name, now) if _failures_left(ray, setup, name) == 0 else None


def _failures_left(ray: RayState, setup: Setup, name: str) -> int | None:
    """Return how many more failures lead to a restart, or None if a restart would not help."""
    gcs_fails, check = "gcs" in failing(ray), ray.checks.get(name, Check())
    if name == "redis" or (name == "gcs" and not setup.is_head):
        return None
    # Any other component may only be waiting for the GCS. On a head, the GCS's own check decides.
    if gcs_fails and name != "gcs" and (setup.is_head or name not in VITAL):
        return None
    allowed = setup.timing.failures * (2 if gcs_fails else 1)
    return max(allowed - (check.failures - check.excused), 0)


def _trouble(ray: RayState, setup: Setup, names: list[str], now: float) -> str:
    words = [_silence(ray, setup, name, now) for name in names]
    if "gcs" not in names and not setup.is_head:
        words.append("the head is reachable")
    gcs = ray.checks.get("gcs", Check())
    if gcs.failures and gcs.excused == gcs.failures:
        words.append("it is at work, so it is left alone")
    elif left := [n for name in names if (n := _failures_left(ray, setup, name)) is not None]:
        each = max(setup.timing.timeout, setup.timing.interval)
        words.append(f"restart in {text.duration(min(left) * each)} at most")
    return "; ".join(words)


def _silence(ray: RayState, setup: Setup, name: str, now: float) -> str:
    check = ray.checks[name]
    subject = {
        "raylet": "the raylet's main thread",
        "plasma": "the plasma store",
        "gcs": "the GCS" if setup.is_head else f"the head at {setup.head}",
        "redis": "the GCS's Redis",
    }.get(name, f"the {name}")
    silent = text.duration(round(now - check.silent_since))
    how = "" if str(check.fault).startswith("no answer") else f" ({check.fault})"
    return f"{subject} has not answered for {silent}{how}"
