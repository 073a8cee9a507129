"""What becomes of orphans: which are abandoned, and when those are reported and stopped.

An orphan is a process whose parent is gone, with all that descends from it. It is abandoned once
its owner is gone too. Only abandoned processes are reported and swept: a job may well start a
server in the background, and go on to use it.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from nodectl.core.records import Identity, Lineage, Traced
from nodectl.core.run import Member
from nodectl.core.service import Service
from nodectl.core.spec import ServiceSpec
from nodectl.ray import roles

LINGER = 2.0
"""How long a process must have been abandoned before an event reports it."""
_OVERDUE_AFTER = 1.0


def to_report(spec: ServiceSpec, records: Sequence[Traced], now: float) -> list[Traced]:
    """Return the abandoned processes that are due for an event in the history."""
    due = abandoned(records, max(now - LINGER, stop_by(spec, now)))
    return [] if spec.orphans == "keep" else [record for record in due if not record.told]


def stop_by(spec: ServiceSpec, now: float) -> float:
    """Return the time by which a process must have been abandoned to be stopped now."""
    return now - spec.orphan_grace if spec.orphans == "stop" else -math.inf


def to_stop(
    spec: ServiceSpec, records: Sequence[Traced], now: float
) -> tuple[bool, frozenset[Identity]]:
    """Return whether a new sweep is due, and which processes an earlier one has left alive."""
    ripe = any(record.kill_at is None for record in abandoned(records, stop_by(spec, now)))
    overdue = (r.identity for r in records if r.kill_at and r.kill_at + _OVERDUE_AFTER < now)
    return ripe, frozenset(overdue)


def by_parents(
    service: Service, members: Sequence[Member], role: Mapping[int, str]
) -> dict[int, Lineage]:
    """Return the lineages of a run without owners: a process is abandoned once its parent dies."""
    has_orphans = service.spec.type != "forking" and service.pid is not None
    found: dict[int, Lineage] = {}
    for process in members:
        if role[process.pid] != "orphan":
            parent = found.get(process.ppid)
            found[process.pid] = Lineage(role[process.pid], None, bool(parent and parent.abandoned))
        elif has_orphans and not roles.is_daemon(process.argv):  # `ray start && ...` leaves these.
            found[process.pid] = Lineage("orphan", None, process.readable, not process.readable)
        else:
            found[process.pid] = Lineage("child")
    return found


def despite_disk_waits(
    earlier: Sequence[Traced], members: Sequence[Member], found: Mapping[int, Lineage]
) -> dict[int, Lineage]:
    """Return `found`, but keep an abandoned process abandoned while it is in disk sleep.

    It is unreadable then, so each such wait would restart its grace time or end its sweep early.
    """
    known, held = {record.identity for record in abandoned(earlier)}, dict[int, Lineage]()
    for process in members:
        pid = process.identity[0]
        if process.ppid in held or (process.identity in known and not process.readable):
            held[pid] = found[pid]._replace(abandoned=True, spared=False)
    return {**found, **held}


def after_look(
    earlier: Sequence[Traced], members: Sequence[Member], found: Mapping[int, Lineage], now: float
) -> tuple[Traced, ...]:
    """Return `earlier`, the records of live processes, updated from a scan of `members`.

    A child of an abandoned process inherits its record, so that a leaked shell loop is one event
    and has one deadline, however many children it starts.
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


def abandoned(records: Sequence[Traced], by: float = math.inf) -> list[Traced]:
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
