"""Picks the lines that explain a failure out of the output of `ray start` and of Ray's logs."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from nodectl.core import text

REMOVED = "Terminated by autoscaler"
"""The only sign that the autoscaler removed a node, and that nobody just sent it SIGTERM."""

ENOUGH = 1 << 16
"""How many bytes to read from the end of a log, to reach the cause above a stack trace."""

_MISMATCH = re.compile(
    r"Version mismatch.*?Ray: (\S+).*?Python: (\S+).*?Ray: (\S+).*?Python: (\S+)", re.DOTALL
)
_COMPLAINT = re.compile(r".* (?:ERR|PANIC) \S+ -- (.+)")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception): (.+)")
_TRACEBACK = ("  ", "Traceback (", "During handling of", "The above exception")
_FRAME = re.compile(
    r"(?!\[).*(?:\*\*\* StackTrace Information|\) \[0x[0-9a-f]+\])"  # Below a failed check.
    r"|.*   @ .{0,16}(?:0x|\.\.\.)"  # After a fatal signal, also as lines of the log.
)
# Ray calls every failed check its own bug, even one for a server that is away.
_APOLOGY = re.compile(r" An unexpected system state has occurred\..{0,200}? to fix it\.")
_FATAL = re.compile(r".*\[[^]]* [CF] \d+ \d+\][^:]*:\d+: +(?:Check failed: .* not OK: )?(.+)")
_LOG_LINE = re.compile(r"\[[^]]* [IWECF] \d+ \d+\]")
_TELLING = re.compile(r"\[[^]]* [WECF] \d+ \d+\]|.*(?:received SIGTERM|shutdown triggered)")
# Our own check of the plasma store causes the second of these.
_NOISE = re.compile(r"state-dump|Disconnecting client due to connection error")


def _without_stacks(output: str) -> list[str]:
    lines = _APOLOGY.sub("", output).split("\n")
    words = (line for line in lines if line.strip() and not _FRAME.match(line))
    return [line for line, _ in itertools.groupby(words)]  # Errors go to both streams.


def last_words(output: str) -> list[str]:
    return text.last_lines("\n".join(_without_stacks(output)))


def mismatch(output: Sequence[str]) -> str | None:
    if not (found := _MISMATCH.search("\n".join(output))):
        return None
    return (
        f"version mismatch: the head has Ray {found[1]} on Python {found[2]},"
        f" this node Ray {found[3]} on Python {found[4]}"
    )


def _first(form: re.Pattern[str], lines: Iterable[str]) -> str | None:
    return next((found[1] for line in lines if (found := form.fullmatch(line))), None)


def fatal(output: Sequence[str]) -> str | None:
    """Return what a component gave as its reason to abort."""
    return _first(_FATAL, output)


def reason(output: Sequence[str]) -> str | None:
    """Return Ray's own reason for a failed `ray start`."""
    told = fatal(output) or _first(_COMPLAINT, output) or _first(_EXCEPTION, reversed(output))
    return told or next(reversed(output), None)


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
