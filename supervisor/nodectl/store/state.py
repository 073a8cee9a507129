"""node.json: all that a new daemon needs, beside the keepers, to carry on."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from nodectl.core.node import Node
from nodectl.core.spec import Invocation, NodeSpec
from nodectl.host import records

T = TypeVar("T")


class Launch(Struct, frozen=True):
    """What holds from a node's start to its stop."""

    token: str
    """Tells this life of the node from every other."""
    boot: str
    began: float
    invocation: Invocation
    spec: NodeSpec
    umask: int
    limits: tuple[tuple[int, int, int], ...]
    cgroup: str | None
    containment_note: str
    http: str | None
    """The address that HTTP was first bound to."""
    wanted: tuple[str, ...]
    strict_for: float


class Tally(Struct, omit_defaults=True):
    """A service's counters."""

    exits: dict[str, int] = {}
    stops: int = 0
    stop_seconds: float = 0.0
    forced_kills: int = 0
    dropped: int = 0
    """Bytes of output that the disk refused, in runs that have ended."""


class State(Struct):
    launch: Launch
    node: Node
    grpc: str | None = None
    """The address that gRPC was first bound to."""
    tallies: dict[str, Tally] = {}
    notes: dict[str, dict[str, Any]] = {}
    """What drivers have learnt of runs, by run."""
    mirrored: dict[str, int] = {}
    """How far each log has been copied to standard output."""
    reports: dict[str, dict[str, Any]] = {}
    """How each service went in the shutdown so far."""
    heard_until: float = 0.0
    """Journal entries up to this time are in the event history."""


def save(path: str, value: Struct) -> bool:
    # Through the json module, which unlike msgspec takes an environment that is not UTF-8.
    return records.write(path, msgspec.to_builtins(value))


def load(path: str, kind: type[T], complain: Callable[[str], None]) -> T | None:
    """Read a record. One that cannot be trusted is set aside, with a word to `complain`."""
    try:
        record = records.read(path)
        return None if record is None else msgspec.convert(record, kind)
    except records.UnreadableError as error:
        fault = str(error)
    except msgspec.ValidationError as error:
        fault = f"is corrupt ({error})"
    complain(f"{path} {fault}; it is set aside as {set_aside(path)}")
    return None


def set_aside(path: str) -> str:
    aside = f"{path}.unreadable-{time.time_ns()}"
    with contextlib.suppress(OSError):
        os.rename(path, aside)
    return aside
