"""Why a worker died, who owns each of Ray's processes, and which of them are abandoned.

No one source knows a cause of death. The GCS knows whether Ray meant the worker to end, but calls
every crash a lost connection. The kernel knows the exit status, but before Linux 6.15 tells it only
to the raylet. The worker's last output names a fatal signal, unless that was SIGKILL. And only the
raylet's log shows whether a SIGTERM was the raylet's own, sent because the worker's job had ended.

A process comes from a worker or from a submitted job's command. It shows which by what it has
inherited: a parent, a log file as its output, variables, or a process group. Its owner is the
actor, if it came from one, and else the job, since what a task starts may serve later tasks.
"""

import math
import re
import signal
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nodectl.core import text
from nodectl.core.records import Cause, Component, Identity, Lineage, Owner
from nodectl.core.run import Member
from nodectl.ray import exits, roles
from nodectl.ray.messages import WorkerEntry
from nodectl.ray.session import rules as session

_SYSTEM_ERROR, _OUT_OF_MEMORY = 0, 4
"""The values of Ray's WorkerExitType that neither Ray nor the user's code intended."""
_CRASH = re.compile(
    r"(?: (\d+) \d+\] logging\.cc:\d+: )?\*\*\* (SIG(?!TERM)[A-Z]+) received at time="
)
_FAULTS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}
_FAULT = re.compile(f"Fatal Python error: ({'|'.join(_FAULTS)})")
_CRASH_NOISE = re.compile(
    r"^(?:Extension modules: |.* logging\.cc:\d+: (?:\*\*\* SIG|PC: @)).*", re.MULTILINE
)
_DISMISSED = re.compile(
    r"The leased worker (\w+) is killed because"
    r"|Killing leased worker because .{0,200}?\bworker_id\W{1,3}(\w+)"
)
_LINES = 6
_CODE = re.compile(r"exit code ([0-9]+)")
_USAGE = re.compile(r"was ([0-9.]+GB)(?: used)? / ([0-9.]+GB)")


class Verdict(NamedTuple):
    cause: Cause
    words: str
    signal: str | None = None
    code: int | None = None

    @property
    def may_be_raylets(self) -> bool:
        """Whether the worker's own raylet could have ended it in this way."""
        return self.signal in ("SIGTERM", "SIGKILL") or self.cause == "unknown"


def crash_signal(errors: str, pid: int) -> str | None:
    """Return the fatal signal that a worker reported at the end of its standard error.

    A fork of the worker, such as a data loader, reports its own crash to the same file. Ray writes
    each report twice, the second time with a PID, unless the process is killed in between.
    Where Ray's handler is off, there is only Python's report.
    """
    reports: list[tuple[str, str]] = _CRASH.findall(errors)
    own = [name for whose, name in reports if whose == str(pid)]
    unsigned = [name for whose, name in reports[-1:] if not whose]
    pythons = [_FAULTS[name] for name in _FAULT.findall(errors)[-1:] if not reports]
    return next(iter(own + unsigned + pythons), None)


def judge(
    entry: WorkerEntry | None, status: int | None, oom_kill: bool, crash: str | None
) -> Verdict | None:
    """Return why a worker died, or None if it was meant to end, or may have been.

    `status` is its exit code, or the negative of its signal. `oom_kill` says that the kernel has
    just killed something for lack of memory, and `crash` is the signal that it reported itself.
    """
    reported = entry if entry and not entry.alive else None
    if reported and reported.exit_type == _OUT_OF_MEMORY:
        usage = _USAGE.search(reported.detail)
        words = "was killed by Ray's memory monitor"
        return Verdict(
            "memory_monitor", f"{words}, with {usage[1]} of {usage[2]} in use" if usage else words
        )
    if reported and reported.exit_type != _SYSTEM_ERROR:
        return None
    # The raylet sends SIGTERM and SIGKILL to a worker that has disconnected and is still exiting.
    # So the cause that the worker reported takes precedence over its exit status.
    if crash:
        return _of_signal(crash)
    if reported and "receives a SIGTERM" in reported.detail:
        return _of_signal("SIGTERM")
    if reported and (told := _CODE.search(reported.detail)):
        return _of_status(int(told[1]))
    if oom_kill and status in (-signal.SIGKILL, None):
        return Verdict("kernel_oom", "was killed by the kernel, for lack of memory", "SIGKILL")
    if not reported and status in (None, 0):
        return None
    if not entry and status in (-signal.SIGKILL, -signal.SIGTERM):
        return None  # The raylet ends idle workers this way, and without the GCS we cannot tell.
    if status is None:
        return Verdict("unknown", "died without a word, as after SIGKILL or os._exit")
    return _of_status(status)


def dismissed(raylet_log: str) -> set[str]:
    """Return the ids of the workers that the raylet ended because their owner or job was gone."""
    return {old or new for old, new in _DISMISSED.findall(raylet_log)}


def started_pids(raylet_log: str) -> list[int]:
    return [int(pid) for pid in re.findall(r"Started worker process with pid (\d+)", raylet_log)]


def actor_leases(report: str) -> set[str]:
    """Return the ids of the workers that the raylet's `debug_state.txt` has leased for actors."""
    return set(re.findall(r"\.__init__ pid=\d+ worker_id=(\w+)\)", report))


def start_fault(dead: int, errors: str) -> str | None:
    """Return why workers cannot start, given how many in a row died before they registered.

    `errors` is what the raylet's standard error has gained meanwhile. One death without an error
    message proves nothing, since the worker may have been killed.
    """
    said = [line for line in exits.last_words(errors) if not exits.is_log_line(line)]
    if dead and said:
        return next((line for line in reversed(said) if "Error" in line), said[-1]).strip()
    return "it writes no error (see `nodectl logs ray.raylet`)" if dead > 1 else None


def _of_signal(name: str) -> Verdict:
    return Verdict("signal", f"died of {name}", name)


def _of_status(status: int) -> Verdict:
    if status < 0:
        return _of_signal(text.signal_name(-status))
    return Verdict("exit", f"exited with code {status}", code=status)


def last_output(out: str, errors: str, crashed: bool) -> list[str]:
    """Return a worker's last lines, given the ends of its standard output and error."""
    errors, stack = _CRASH_NOISE.sub("", errors), ""
    if crashed and (at := errors.rfind("Fatal Python error")) >= 0:
        errors, stack = errors[:at], errors[at:]
    said = [exits.last_words(session.without_notes(content)) for content in (out, errors)]
    # Python lists the innermost frames first.
    frames = text.last_lines("\n".join(stack.split("\n")[: _LINES + 3]))
    return [*said[0][-_LINES:], *said[1][-_LINES:], *frames]


class Marks(NamedTuple):
    """The evidence of a process's origin in its own environment and open files."""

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
    # Go by a process group's leader only: old releases put all workers in the raylet's group.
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
    """Return the PIDs of orphans and their descendants, except those that belong to Ray itself."""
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
    """Return the lineage of each PID. `ended_jobs` has the ids that the GCS lists as ended."""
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
        # A worker without a log has no known owner, so assume that it has a job.
        return process.pid not in owned or owned[process.pid].job_id is not None

    at_work_since = min((p.started for p in parented if is_at_work(p)), default=math.inf)

    def may_be_wanted(process: Member) -> bool:
        if not (owner := owned.get(process.pid)):
            return at_work_since <= process.started
        # The owning worker lives, unless its PID was reused by a process younger than this one.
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
