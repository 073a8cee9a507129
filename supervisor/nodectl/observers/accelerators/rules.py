"""Which accelerators a run has held, when they are free again, and when to believe NVML."""

from collections.abc import Collection, Iterable, Mapping

import msgspec

from nodectl.core import text
from nodectl.core.records import Held, Holder

Memory = Mapping[str, Mapping[int, int | None]]
"""NVML's bytes in use, by device and PID. None means that NVML does not know the amount."""


def has_nvidia(names: Iterable[str]) -> bool:
    return any(name.startswith("nvidia") for name in names)


def read_memory(output: str) -> Memory:
    """Return the figures in the output of `nvml.py`, or none if it failed."""
    try:
        last_line = output.strip().rpartition("\n")[2]
        return msgspec.json.decode(last_line, type=dict[str, dict[int, int | None]])
    except msgspec.DecodeError:
        return {}


def unreleased(
    held: Held, foreign_holders: Iterable[Holder], memory: Memory, dead: Collection[int] = ()
) -> list[str]:
    """Return the reasons why the devices of a run that has ended are not free yet.

    A process that is older than the run has shared the device with it, and is not waited for.
    PIDs in `dead` count as the run's, since it may have started them after the last scan.
    """
    found = [
        f"{text.listing(shared, 2)} is held by pid {holder.pid} ({holder.command})"
        for holder in foreign_holders
        if (shared := [name for name in holder.devices if name in held.devices])
        and holder.started >= held.began
    ]
    return found + [
        f"the driver has not freed the memory of pid {pid} on {name}"
        for name in held.devices
        for pid in memory.get(name, ())
        if pid in held.pids or pid in dead
    ]


def believable(memory: Memory, holders: Collection[Holder], is_host: bool) -> Memory:
    """Return NVML's figures, or none if its PIDs may be those of another PID namespace.

    In a container, they are trusted only if each PID is a process here that has its device open.
    """
    known = {(name, holder.pid) for holder in holders for name in holder.devices}
    listed = {(name, pid) for name, users in memory.items() for pid in users}
    return memory if is_host or listed <= known else {}
