"""What the exit of `ray start`, or of one of Ray's components, means for the run."""

from collections.abc import Sequence

from msgspec.structs import replace

from nodectl.core.exits import Exit, Kind
from nodectl.core.ray import output
from nodectl.core.ray.health import Setup
from nodectl.core.ray_state import RayState

VITAL = ("raylet", "gcs")
"""The components without which the node cannot work."""

_STATE_LOST = "the cluster's state goes with the head, unless the GCS stores it outside"
HEAD_DRAINED = "was drained from outside; the GCS lives on, and `nodectl start ray` brings it back"
_DRAINED = "was drained from outside, so only `nodectl start ray` brings it back"


def title(role: str) -> str:
    return "the GCS" if role == "gcs" else f"the {role}"


def as_verb(cause: str) -> str:
    """Return a cause in the form that can follow its subject."""
    return cause if cause.startswith(("exited", "was")) else f"was {cause}"


def of_ray_start(ended: Exit, lines: Sequence[str]) -> Exit:
    """Explain a `ray start` that failed, by the last lines of its output."""
    if mismatch := output.mismatch(lines):
        return replace(ended, kind=Kind.REJECTED, cause=mismatch)
    if why := output.reason(lines) if ended.code else None:
        return replace(ended, kind=Kind.NOT_LAUNCHED, cause=f"`ray start` failed: {why}")
    return replace(ended, cause=f"`ray start` {as_verb(ended.cause)}")


def missing_at_start(ray: RayState, setup: Setup) -> Exit | None:
    """Return the run's end if `ray start` has left no raylet, or on a head no GCS."""
    for role in VITAL if setup.is_head else ("raylet",):
        if role not in ray.components:
            return Exit(Kind.CRASHED, f"{title(role)} was gone when `ray start` ended")
    return None


def titled(role: str, ended: Exit, last_lines: Sequence[str]) -> Exit:
    """Name the component in its exit, with the reason that it gave. Even code 0 is a crash."""
    if ended.cause.startswith("the "):
        return ended
    fatal = output.fatal(last_lines)
    cause = f"{title(role)} {as_verb(ended.cause)}" + (f": {fatal}" if fatal else "")
    kind = Kind.CRASHED if ended.kind is Kind.FINISHED else ended.kind
    return replace(ended, kind=kind, cause=cause.rstrip("."))


def of_component(role: str, ended: Exit, last_lines: Sequence[str], setup: Setup) -> Exit:
    """Explain the end of a run by the exit of a vital component."""
    ended = titled(role, ended, last_lines)
    return replace(ended, cause=_with_loss(ended.cause, setup))


def of_outside_drain(ended: Exit, setup: Setup) -> Exit:
    return replace(ended, kind=Kind.DRAINED, cause=_with_loss(_DRAINED, setup))


def of_failed_checks(why: str, ray: RayState, setup: Setup) -> Exit:
    if ray.drained_outside and not setup.is_head:
        return Exit(Kind.DRAINED, _with_loss(f"{_DRAINED}; {why}", setup))
    return Exit(Kind.UNRESPONSIVE, _with_loss(why, setup))


def _with_loss(cause: str, setup: Setup) -> str:
    return f"{cause}; {_STATE_LOST}" if setup.is_head and not setup.keeps_state else cause
