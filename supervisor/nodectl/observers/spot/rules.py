"""Reads the clouds' notices that a spot machine is about to end, and plans the stop.

Each `from_*` function parses the body of a response. It returns no notice if no machine is ending,
and raises ValueError for anything that its cloud does not document. `now` is wall-clock time.
"""

import datetime
import email.utils
from typing import TypeVar

import msgspec
from msgspec import Struct

from nodectl.core import text
from nodectl.core.order import StopRequest

T = TypeVar("T")

_AWS_NOTICE = 120.0
_STALE_AFTER = 300.0
"""When AWS fails to end a machine, its notice stays, with a time in the past."""
_LONGEST_MARGIN = 10.0


class Notice(Struct, frozen=True):
    action: str
    seconds: float
    """The time until the machine ends."""
    machines: tuple[str, ...] = ()
    """The machines that it is for. Only Azure names them, since it also reports on other VMs."""


class _InstanceAction(Struct):
    action: str
    time: datetime.datetime


class _ScheduledEvent(Struct, rename="pascal"):
    event_type: str
    resources: tuple[str, ...]
    not_before: str


class _ScheduledEvents(Struct, rename="pascal"):
    events: list[_ScheduledEvent]


def from_aws(body: bytes, now: float) -> Notice | None:
    found = _decode(body, _InstanceAction)
    if found.action not in ("terminate", "stop", "hibernate"):
        raise ValueError(f'unknown action "{found.action}"')
    seconds = _seconds_until(found.time, now)
    # Ignore hibernation: it is immediate and keeps all processes, and a node would wake up stopped.
    if found.action == "hibernate" or seconds < -_STALE_AFTER:
        return None
    return Notice(found.action, min(max(seconds, 0), _AWS_NOTICE))


def from_gcp(body: bytes, seconds: float, unwatched: float) -> Notice | None:
    """Return a notice of `seconds`, less the `unwatched` time in which it may have come.

    GCP's answer has no time of its own. At least half is taken to be left, or a long outage
    would turn the stop into a kill.
    """
    if (word := body.strip()) not in (b"TRUE", b"FALSE"):
        raise ValueError("neither TRUE nor FALSE")
    return Notice("preempt", max(seconds - unwatched, seconds / 2)) if word == b"TRUE" else None


def from_azure(body: bytes, now: float) -> list[Notice]:
    """Return the events that end a machine, soonest first. One that has started has 0 seconds."""
    found = [
        Notice(
            event.event_type.lower(),
            max(_seconds_until(http_date(event.not_before), now), 0) if event.not_before else 0,
            event.resources,
        )
        for event in _decode(body, _ScheduledEvents).events
        if event.event_type in ("Preempt", "Terminate")
    ]
    return sorted(found, key=lambda notice: notice.seconds)


def http_date(written: str) -> datetime.datetime:
    try:
        return email.utils.parsedate_to_datetime(written)
    except OverflowError:
        raise ValueError(f'"{written}" is no date') from None


def _seconds_until(moment: datetime.datetime, now: float) -> float:
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() - now


def _decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def stop_for(provider: str, notice: Notice) -> StopRequest:
    """Return a stop that leaves a sixth of the time, up to 10 s, for SIGKILL and the last alert."""
    grace = notice.seconds - min(notice.seconds / 6, _LONGEST_MARGIN)
    reason = f"spot notice ({notice.action} in {text.duration(round(notice.seconds))})"
    return StopRequest(provider, reason, round(grace, 1))
