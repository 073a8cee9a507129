"""Tells whether a worker's end was unexpected, and what caused it.

No one source knows. The GCS knows whether Ray meant the worker to end, but calls every crash a
lost connection. The kernel knows the exit status, but before Linux 6.15 tells it only to the
raylet. The worker's last output names a fatal signal, unless that was SIGKILL. And only the
raylet's log tells its own SIGTERM, to the workers of a job that has ended, from anyone else's.
"""

import re
import signal
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.allowance import Allowance
from nodectl.core.orphans import Owner
from nodectl.core.ray import output, worker_logs

Cause = Literal["memory_monitor", "kernel_oom", "signal", "exit", "unknown"]

_SYSTEM_ERROR, _OUT_OF_MEMORY = 0, 4
"""Of Ray's types of exit, those that neither Ray nor the user's code asked for."""
_CRASH = re.compile(
    r"(?: (\d+) \d+\] logging\.cc:\d+: )?\*\*\* (SIG(?!TERM)[A-Z]+) received at time="
)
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


class WorkerEntry(NamedTuple):
    """What the GCS says of a worker."""

    node_id: str
    alive: bool
    exit_type: int
    detail: str


class Verdict(NamedTuple):
    cause: Cause
    words: str
    signal: str | None = None
    code: int | None = None

    @property
    def may_be_raylets(self) -> bool:
        """Whether the worker's own raylet could have ended it in this way."""
        return self.signal in ("SIGTERM", "SIGKILL") or self.cause == "unknown"


class Death(Struct, frozen=True):
    """An unexpected end of a worker."""

    pid: int
    cause: Cause
    how: str
    signal: str | None
    code: int | None
    owner: Owner
    output: list[str]
    died_at: float
    """In seconds since the epoch."""
    skipped: int = 0
    """How many others since the last event were only counted."""

    @property
    def message(self) -> str:
        owner = self.owner
        whose = f" ({owner})" if owner.job or owner.actor or owner.task else ""
        others = f"; {self.skipped} more died since the last such event" if self.skipped else ""
        return f"worker {self.pid}{whose} {self.how}{others}"


class DeathTally(Struct, frozen=True, omit_defaults=True):
    """The deaths of a node's workers, over all its runs of Ray."""

    counts: dict[str, int] = {}
    allowance: Allowance = Allowance()
    untold: Death | None = None
    """The latest, while it waits for its turn to be an event."""

    def plus(self, death: Death) -> "DeathTally":
        counts = {**self.counts, death.cause: self.counts.get(death.cause, 0) + 1}
        skipped = self.untold.skipped + 1 if self.untold else 0
        return replace(self, counts=counts, untold=replace(death, skipped=skipped))

    def told(self, now: float) -> "DeathTally":
        return replace(self, allowance=self.allowance.spent(now), untold=None)


def crash_signal(errors: str, pid: int) -> str | None:
    """Return the fatal signal that a worker reported at the end of its standard error.

    A fork of the worker, such as a data loader, reports its own crash to the same file. Ray writes
    each report twice, the second time with a PID, unless the process is killed in between.
    """
    reports: list[tuple[str, str]] = _CRASH.findall(errors)
    own = [name for whose, name in reports if whose == str(pid)]
    unsigned = [name for whose, name in reports[-1:] if not whose]
    return next(iter(own + unsigned), None)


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
    # So what the worker said of itself counts before its status.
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
        return None  # The raylet ends idle workers so, and without the GCS we cannot tell.
    if status is None:
        return Verdict("unknown", "died without a word, as after SIGKILL or os._exit")
    return _of_status(status)


def dismissed(raylet_log: str) -> set[str]:
    """Return the ids of the workers that the raylet ended because their owner or job was gone."""
    return {old or new for old, new in _DISMISSED.findall(raylet_log)}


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
    said = [output.last_words(worker_logs.without_notes(content)) for content in (out, errors)]
    # Python lists the innermost frames first.
    frames = text.last_lines("\n".join(stack.split("\n")[: _LINES + 3]))
    return [*said[0][-_LINES:], *said[1][-_LINES:], *frames]
