"""Traces each of Ray's processes to its job, actor or task, and tells which are abandoned.

A process comes from a worker or from a submitted job's command. It shows which by what it has
inherited: a parent, a log file as its output, variables, or a process group. Its owner is the
actor, if it came from one, and else the job, since what a task starts may serve later tasks.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nodectl.core.orphans import Identity, Lineage, Owner
from nodectl.core.ray import roles
from nodectl.core.ray_state import Component
from nodectl.core.run import Member


class Marks(NamedTuple):
    """What one process itself shows of where it came from."""

    owner: Owner | None = None
    of_raylet: bool = False
    """It has a variable that the raylet sets for its workers."""


def owners(
    members: Sequence[Member], marks: Mapping[int, Marks], known: Mapping[Identity, Owner]
) -> dict[int, Owner]:
    """Return the owner of each PID that has one. `known` is what earlier looks found."""
    found: dict[int, Owner] = {}
    for process in members:
        marked = marks.get(process.pid, Marks()).owner
        # A worker and a submitted job's command do not inherit their parent's owner.
        own = marked if marked and (marked.worker == process.pid or is_command(marked)) else None
        if owner := own or known.get(process.identity) or found.get(process.ppid) or marked:
            found[process.pid] = owner
    # Only a group's leader tells whose it is: old releases have all workers in the raylet's.
    groups = {identity[0]: owner for identity, owner in known.items()} | found
    groups |= {owner.worker: owner for owner in groups.values() if owner.worker}
    for process in members:
        if process.pid not in found and (kin := found.get(process.ppid, groups.get(process.pgid))):
            found[process.pid] = kin
    return found


def is_command(owner: Owner) -> bool:
    """Return whether this is a submitted job's own command, and none of its tasks or actors."""
    return owner.job_id is None and owner.worker is None


def orphans(
    members: Sequence[Member],
    owned: Mapping[int, Owner],
    marks: Mapping[int, Marks],
    components: Mapping[str, Component],
) -> set[int]:
    """Return the PIDs that have lost their parent, or descend from one such, and are not Ray's."""
    identities = {component.identity for component in components.values()}
    groups = {component.pgid for component in components.values()}
    raylet_began = components["raylet"].identity[1]
    pids = {process.pid for process in members}
    # A worker in a container is the child of a daemonized monitor.
    above_workers = {pid for pid, owner in owned.items() if owner.worker == pid}
    for process in reversed(members):
        if process.pid in above_workers:
            above_workers.add(process.ppid)

    def is_rays(process: Member) -> bool:
        if process.identity in identities or process.pid in above_workers:
            return True
        if process.started < raylet_began or roles.is_detached_helper(process.argv):
            return True
        if process.pid in owned or marks.get(process.pid, Marks()).of_raylet:
            return False
        return process.pgid in groups or not process.readable

    found: set[int] = set()
    for process in members:
        if process.ppid in found or not (process.ppid in pids or is_rays(process)):
            found.add(process.pid)
    return found


def lineages(
    members: Sequence[Member],
    role: Mapping[int, str],
    owned: Mapping[int, Owner],
    orphaned: Collection[int],
    ended_jobs: Collection[str],
) -> dict[int, Lineage]:
    """Judge each process. `ended_jobs` has the ids of those that the GCS has said are over."""
    started = {p.pid: p.started for p in members}
    parented = [p for p in members if p.pid not in orphaned]
    running = {owned[p.pid].job for p in parented if p.pid in owned and is_command(owned[p.pid])}
    # A detached actor outlives its job's driver, and may use whatever its job's workers started.
    has_workers = {
        owned[p.pid].job_id for p in parented if p.pid in owned and role[p.pid] == "worker"
    }
    ended = set(ended_jobs) - has_workers

    def is_at_work(process: Member) -> bool:
        if role[process.pid] != "worker":
            return role[process.pid] == "driver"
        # A worker with no log of its own shows nothing, so it may have a job.
        return process.pid not in owned or owned[process.pid].job_id is not None

    at_work_since = min((p.started for p in parented if is_at_work(p)), default=math.inf)

    def may_be_wanted(process: Member) -> bool:
        if not (owner := owned.get(process.pid)):
            return at_work_since <= process.started
        # A younger process with that PID is not the worker.
        if started.get(owner.worker or 0, math.inf) <= process.started:
            return True
        if owner.actor:
            return False
        return owner.job in running or bool(owner.job_id and owner.job_id not in ended)

    found: dict[int, Lineage] = {}
    for process in members:
        pid, parent = process.pid, found.get(process.ppid)
        if pid in orphaned:
            spared = parent.spared if parent else may_be_wanted(process)
            found[pid] = Lineage("orphan", owned.get(pid), not spared, spared)
        else:
            found[pid] = Lineage("child" if role[pid] == "orphan" else role[pid], owned.get(pid))
    return found
