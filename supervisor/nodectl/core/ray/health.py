"""Which checks a Ray node gets, and when their results make it unready or call for a restart."""

from msgspec import Struct
from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.ray_state import Check, Listing, RayState
from nodectl.core.run import Run
from nodectl.core.service import Service
from nodectl.core.spec import Timing

START = "start"
"""Waits for `ray start`, and finds the components that it began."""
JOIN = "join"
"""Finds this node in the cluster's list."""

_RARELY = 5
"""A costly question is asked once in this many intervals."""
_DEPENDS_ON = {"plasma": "raylet", "redis": "gcs"}
"""The first cannot answer while the second is down, so only the second is then named."""


class Setup(Struct, frozen=True):
    """What the rules need to know of the config."""

    head: str | None
    """The address of the head to join, or None if this node is the head."""
    uses_redis: bool
    timing: Timing

    @property
    def is_head(self) -> bool:
        return self.head is None

    @property
    def checks(self) -> tuple[str, ...]:
        return ("raylet", "plasma", "gcs", *(["redis"] if self.is_head and self.uses_redis else []))


def due(service: Service, run: Run, setup: Setup) -> set[str]:
    """Return the probes that should be running now."""
    ray = run.ray or RayState()
    if not (run.launched and service.serving):
        return set()
    if not ray.settled:
        return {START}
    return set(setup.checks) if ray.joined else {JOIN}


def interval(ray: RayState, name: str, timing: Timing) -> float:
    """Return the time from the start of one check to the start of the next."""
    # Each check of the plasma store puts a line in the raylet's log.
    return timing.interval * (_RARELY if name == "plasma" and name not in failing(ray) else 1)


def needs_listing(ray: RayState, setup: Setup, age: float) -> bool:
    """Return whether the check of the GCS should fetch the list of nodes, last seen `age` ago."""
    return setup.is_head or not is_joined(ray) or age >= setup.timing.interval * _RARELY


def after_check(ray: RayState, name: str, fault: str | None, asked_at: float) -> RayState:
    earlier = ray.checks.get(name, Check())
    since = earlier.silent_since if earlier.failures else asked_at
    check = Check(fault, earlier.failures + 1, since) if fault else Check()
    return replace(ray, checks={**ray.checks, name: check})


def after_listing(ray: RayState, state: str | None, others: int, stopping: bool) -> RayState:
    """Take in this node's `state` in the cluster: alive, draining, dead, or None if unknown."""
    unknown = 0 if state else ray.listing.times_unknown + 1
    listing = Listing(state in ("alive", "draining"), unknown, others)
    outside = ray.drained_outside or (state == "draining" and not stopping)
    return replace(ray, listing=listing, drained_outside=outside)


def failing(ray: RayState) -> list[str]:
    return [name for name, check in ray.checks.items() if check.failures]


def is_joined(ray: RayState) -> bool:
    listed = ray.joined is not None and ray.listing.alive
    return listed and "gcs" not in failing(ray) and "raylet" not in ray.lost


def is_ready(ray: RayState, setup: Setup, now: float) -> bool:
    return ray.checks.keys() >= set(setup.checks) and not why_not_ready(ray, setup, now)


def why_not_ready(ray: RayState, setup: Setup, now: float) -> str | None:
    if found := [name for name in setup.checks if name in failing(ray)]:
        return _trouble(ray, setup, [n for n in found if _DEPENDS_ON.get(n) not in found], now)
    if not ray.listing.alive:
        return "the cluster does not list this node as alive"
    return "it is being drained from outside" if ray.drained_outside else None


def why_restart(ray: RayState, setup: Setup, now: float) -> str | None:
    """Return why Ray must be restarted, or None if it need not be."""
    for name in setup.checks:
        if (left := _failures_left(ray, setup, name)) is not None and left <= 0:
            return _silence(ray, setup, name, now)
    # Left alone, the raylet may go on trying for a minute.
    if ray.listing.times_unknown > 1 and not ray.drained_outside:
        address = setup.head or (ray.raylet and ray.raylet.gcs_address)
        return f"the head at {address} was replaced, and does not know this node"
    return None


def _failures_left(ray: RayState, setup: Setup, name: str) -> int | None:
    """Return how many more failures lead to a restart, or None if a restart would not help."""
    if name == "redis" or (name == "gcs" and not setup.is_head):
        return None
    # A raylet may be blocked on its absent GCS, and a head's restart costs the whole cluster.
    allowed = setup.timing.failures * (2 if "gcs" in failing(ray) else 1)
    return allowed - ray.checks.get(name, Check()).failures


def _trouble(ray: RayState, setup: Setup, names: list[str], now: float) -> str:
    words = [_silence(ray, setup, name, now) for name in names]
    if "gcs" not in names and not setup.is_head:
        words.append("the head is reachable")
    if left := [n for name in names if (n := _failures_left(ray, setup, name)) is not None]:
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
    }[name]
    silent = text.duration(round(now - check.silent_since))
    how = "" if str(check.fault).startswith("no answer") else f" ({check.fault})"
    return f"{subject} has not answered for {silent}{how}"
