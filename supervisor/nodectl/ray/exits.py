"""Explains the exit of `ray start` or of a component, with the lines of its output that say why."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.exits import Exit, Kind

VITAL = ("raylet", "gcs")
"""The components without which the node cannot work."""

REMOVED = "Terminated by autoscaler"
"""The only text that distinguishes a removal by the autoscaler from any other SIGTERM."""

OTHER_SESSION = "does not match persisted value"
"""`ray start` prints this if the `session_name` file and the GCS's tables disagree."""

LOG_TAIL = 1 << 16
"""How many bytes to read from the end of a log, to reach the cause above a stack trace."""

_MISMATCH = re.compile(
    r"Version mismatch.*?Ray: (\S+).*?Python: (\S+).*?Ray: (\S+).*?Python: (\S+)", re.DOTALL
)
_COMPLAINT = re.compile(r".* (?:ERR|PANIC) \S+ -- (.+)")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception): (.+)")
_TRACEBACK = ("  ", "Traceback (", "During handling of", "The above exception")
_FRAME = re.compile(
    r"(?!\[).*(?:\*\*\* StackTrace Information|\) \[0x[0-9a-f]+\])"  # After a failed assertion.
    r"|.*   @ .{0,16}(?:0x|\.\.\.)"  # After a fatal signal, with or without a log prefix.
)
# Ray adds this to every failed assertion, even if the cause is an unreachable server.
_APOLOGY = re.compile(r" An unexpected system state has occurred\..{0,200}? to fix it\.")
_FATAL = re.compile(r".*\[[^]]* [CF] \d+ \d+\][^:]*:\d+: +(?:Check failed: .* not OK: )?(.+)")
_CORRUPT = re.compile(
    r" [CF] \d+ \d+\].*RocksDB.*?((?:Corruption|NotFound|No such file|belongs to cluster).*)"
)
_LOG_LINE = re.compile(r"\[[^]]* [IWECF] \d+ \d+\]")
_TELLING = re.compile(r"\[[^]]* [WECF] \d+ \d+\]|.*(?:received SIGTERM|shutdown triggered)")
# Our own health check of the plasma store causes the "Disconnecting client" lines.
_NOISE = re.compile(r"state-dump|Disconnecting client due to connection error")


def _without_stacks(output: str) -> list[str]:
    lines = _APOLOGY.sub("", output).split("\n")
    words = (line for line in lines if line.strip() and not _FRAME.match(line))
    return [line for line, _ in itertools.groupby(words)]  # Drop repeats: errors are logged twice.


def is_log_line(line: str) -> bool:
    """Return whether the line begins with the prefix of Ray's C++ logger."""
    return bool(_LOG_LINE.match(line))


def last_words(output: str) -> list[str]:
    return text.last_lines("\n".join(_without_stacks(output)))


def _mismatch(output: Sequence[str]) -> str | None:
    if not (found := _MISMATCH.search("\n".join(output))):
        return None
    return (
        f"version mismatch: the head has Ray {found[1]} on Python {found[2]},"
        f" this node Ray {found[3]} on Python {found[4]}"
    )


def _first(form: re.Pattern[str], lines: Iterable[str]) -> str | None:
    return next((found[1] for line in lines if (found := form.fullmatch(line))), None)


def _fatal(output: Sequence[str]) -> str | None:
    """Return the fatal error that a component logged before it aborted."""
    return _first(_FATAL, output)


def _reason(output: Sequence[str]) -> str | None:
    """Return Ray's own reason for a failed `ray start`."""
    told = _fatal(output) or _first(_COMPLAINT, output) or _first(_EXCEPTION, reversed(output))
    return told or next(reversed(output), None)


def corruption(gcs_log: str) -> str | None:
    """Return the GCS's error message, if it aborted because its tables are corrupt."""
    found = _CORRUPT.search(gcs_log)
    return text.shorten(text.printable(found[1].strip()), 200) if found else None


def without_traceback(output: Sequence[str]) -> list[str]:
    return [line for line in output if not line.startswith(_TRACEBACK)]


def tells_of_drain(raylet_log: str) -> bool:
    return "The node is drained" in raylet_log or REMOVED in raylet_log


def quote(logs: Mapping[str, str]) -> list[str]:
    """Return a component's last warnings and last lines, given the end of each log by its path."""
    quoted: list[str] = []
    for path, content in logs.items():
        lines = _without_stacks(content)
        own = [line for line in lines if _LOG_LINE.match(line) and not _NOISE.search(line)]
        telling = [line for line in own[:-3] if _TELLING.match(line)]
        last = text.last_lines("\n".join(telling[-5:] + own[-3:] or lines), 8)
        if shown := [line for line in last if line not in quoted]:
            quoted += [f"{text.printable(path)}:", *shown]
    return quoted


def title(role: str) -> str:
    return "the GCS" if role == "gcs" else f"the {role}"


def as_verb(cause: str) -> str:
    """Return a cause that can follow a subject: "killed by X" becomes "was killed by X"."""
    return cause if cause.startswith(("exited", "was")) else f"was {cause}"


def of_ray_start(ended: Exit, lines: Sequence[str]) -> Exit:
    """Return the exit of a failed `ray start`, with the cause from its last lines of output."""
    if mismatch := _mismatch(lines):
        return replace(ended, kind=Kind.REJECTED, cause=mismatch)
    if why := _reason(lines) if ended.code else None:
        return replace(ended, kind=Kind.NOT_LAUNCHED, cause=f"`ray start` failed: {why}")
    return replace(ended, cause=f"`ray start` {as_verb(ended.cause)}")


def titled(role: str, ended: Exit, last_lines: Sequence[str]) -> Exit:
    """Return the exit with the component's name and fatal error. Even code 0 is a crash."""
    if ended.cause.startswith("the "):
        return ended
    fatal = _fatal(last_lines)
    cause = f"{title(role)} {as_verb(ended.cause)}" + (f": {fatal}" if fatal else "")
    kind = Kind.CRASHED if ended.kind is Kind.FINISHED else ended.kind
    return replace(ended, kind=kind, cause=cause.rstrip("."))
