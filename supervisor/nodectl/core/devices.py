"""Which accelerators a run has held, when they are free again, and when to believe NVML."""

from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec import Struct

from nodectl.core import text

Memory = Mapping[str, Mapping[int, int | None]]
"""What NVML says: the bytes in use, by device and PID. None is a figure that it does not know."""

_MOST_PIDS = 256


class Holder(Struct, frozen=True):
    """A process that has accelerators open."""

    pid: int
    started: int
    devices: list[str]
    command: str = ""


class Held(Struct, frozen=True):
    """What the processes of one run were seen to hold."""

    run: int
    began: int
    """The run's start, in clock ticks like that of a process."""
    devices: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    """The latest holders, newest last."""

    def plus(self, holders: Collection[Holder]) -> "Held":
        devices = {*self.devices, *(name for holder in holders for name in holder.devices)}
        now = dict.fromkeys(holder.pid for holder in holders)
        pids = (*(pid for pid in self.pids if pid not in now), *now)[-_MOST_PIDS:]
        return Held(self.run, self.began, tuple(sorted(devices)), pids)


def has_nvidia(names: Iterable[str]) -> bool:
    return any(name.startswith("nvidia") for name in names)


def read_memory(output: str) -> Memory:
    """Return the figures in the output of `observers/nvml.py`, or none if it failed."""
    try:
        last_line = output.strip().rpartition("\n")[2]
        return msgspec.json.decode(last_line, type=dict[str, dict[int, int | None]])
    except msgspec.DecodeError:
        return {}


def unreleased(
    held: Held, strangers: Iterable[Holder], memory: Memory, dead: Collection[int] = ()
) -> list[str]:
    """Return what keeps the devices of a run that is gone from being free, in words.

    A process that is older than the run has shared the device with it, and is not waited for.
    The `dead` count as the run's, since it may have started them after the last look.
    """
    found = [
        f"{text.listing(shared, 2)} is held by pid {holder.pid} ({holder.command})"
        for holder in strangers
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

    In a container, they count as ours only if each is a process here that has its device open.
    """
    known = {(name, holder.pid) for holder in holders for name in holder.devices}
    listed = {(name, pid) for name, users in memory.items() for pid in users}
    return memory if is_host or listed <= known else {}
