"""The owners of a run's processes, and which processes have outlived theirs.

An orphan is a process whose parent is gone, with all that descends from it. It is abandoned once
its owner is gone too. Only abandoned processes are reported and swept: a job may well start a
server in the background, and go on to use it.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

Identity = tuple[int, int]

LINGER = 2.0
"""For how long a process must be abandoned before that is worth an event."""


class Owner(Struct, frozen=True):
    """The part of a Ray application that a process came from. What is not known is None."""

    job: str | None = None
    """The id of the submission if the job was submitted, and else `job_id`."""
    job_id: str | None = None
    """The id that Ray gave the job's driver, in hex."""
    actor: str | None = None
    task: str | None = None
    worker: int | None = None
    """The PID of the worker."""

    def __str__(self) -> str:
        work = f"actor {self.actor}" if self.actor else self.task and f"task {self.task}"
        return " of ".join(filter(None, [work, self.job and f"job {self.job}"])) or "a worker"


class Lineage(NamedTuple):
    """What a driver makes of one process."""

    role: str
    owner: Owner | None = None
    abandoned: bool = False
    spared: bool = False
    """It is an orphan whose owner lives, or may live."""


class Traced(Struct, frozen=True, omit_defaults=True):
    """What is stored of a process, since it cannot be found out later."""

    identity: Identity
    owner: Owner | None = None
    since: float | None = None
    """When it was first seen to be abandoned."""
    told: bool = False
    kill_at: float | None = None
    """When it gets SIGKILL. It is set as the stop signal is sent."""


class Related(Protocol):
    @property
    def ppid(self) -> int: ...
    @property
    def identity(self) -> Identity: ...
    @property
    def readable(self) -> bool: ...


def despite_disk_waits(
    earlier: Sequence[Traced], members: Sequence[Related], found: Mapping[int, Lineage]
) -> dict[int, Lineage]:
    """Return `found`, in which an abandoned process stays so while it cannot be read.

    Otherwise each wait for a disk would restart its grace time, or end its sweep too early.
    """
    known, held = {record.identity for record in abandoned(earlier)}, dict[int, Lineage]()
    for process in members:
        pid = process.identity[0]
        if process.ppid in held or (process.identity in known and not process.readable):
            held[pid] = found[pid]._replace(abandoned=True, spared=False)
    return {**found, **held}


def after_look(
    earlier: Sequence[Traced], members: Sequence[Related], found: Mapping[int, Lineage], now: float
) -> tuple[Traced, ...]:
    """Return the records that follow from a look. `earlier` must be of live processes alone.

    A child of an abandoned process shares its fate, so that a leaked shell loop is one event and
    has one deadline, however many children it goes through.
    """
    records = {record.identity[0]: record for record in earlier}
    for process in members:
        pid = process.identity[0]
        lineage, record = found[pid], records.pop(pid, None)
        if lineage.abandoned:
            if not record or record.since is None:
                parent = records.get(process.ppid)
                record = parent if parent and parent.since is not None else None
            record = record or Traced(process.identity, since=now)
            records[pid] = replace(record, identity=process.identity, owner=lineage.owner)
        elif lineage.owner and lineage.owner.worker != pid:
            records[pid] = Traced(process.identity, lineage.owner)
    return tuple(records[pid] for pid in sorted(records))


def abandoned(records: Sequence[Traced], by: float = float("inf")) -> list[Traced]:
    """Return the records of the processes that were abandoned by a certain time."""
    return [record for record in records if record.since is not None and record.since <= by]


def told(records: Sequence[Traced], which: Collection[Traced]) -> tuple[Traced, ...]:
    """Return the records, with `which` marked as reported in the history."""
    chosen = set(which)
    return tuple(replace(r, told=True) if r in chosen else r for r in records)


def doomed(records: Sequence[Traced], which: Collection[Traced], at: float) -> tuple[Traced, ...]:
    """Return the records, with `which` due for SIGKILL at this time."""
    chosen = set(which)
    return tuple(replace(r, kill_at=at) if r in chosen else r for r in records)
