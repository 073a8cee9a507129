"""How Ray's failures are told: those of our calls, of `ray start`, and of its components."""

import os
import re
from collections.abc import Sequence

from nodectl.core import text

REMOVED = "Terminated by autoscaler"
"""All that tells the autoscaler's removal of a node from a SIGTERM to its raylet."""

_MISMATCH = re.compile(
    r"Version mismatch.*?Ray: (\S+).*?Python: (\S+).*?Ray: (\S+).*?Python: (\S+)", re.DOTALL
)
_COMPLAINT = re.compile(r".* (?:ERR|PANIC) \S+ -- (.+)")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception): (.+)")
_TRACEBACK = ("  ", "Traceback (", "During handling of", "The above exception")
_LOG_LINE = re.compile(r"\[[^]]* [IWECF] \d+ \d+\]")
_TELLING = re.compile(r"\[[^]]* [WECF] \d+ \d+\]|.*(?:received SIGTERM|shutdown triggered)")
# The second is what our own probe of the store leaves.
_NOISE = re.compile(r"state-dump|Disconnecting client due to connection error")


class CallError(Exception):
    def __init__(self, why: str, *, refused: bool = False) -> None:
        super().__init__(why)
        self.refused = refused
        """The fault is in our credentials, and will not pass by itself."""


def mismatch(output: Sequence[str]) -> str | None:
    if not (found := _MISMATCH.search("\n".join(output))):
        return None
    return (
        f"version mismatch: the head has Ray {found[1]} on Python {found[2]},"
        f" this node Ray {found[3]} on Python {found[4]}"
    )


def reason(output: Sequence[str]) -> str | None:
    """Ray's own reason for a failed `ray start`."""
    complaints = [found[1] for line in output if (found := _COMPLAINT.fullmatch(line))]
    exceptions = [found[1] for line in output if (found := _EXCEPTION.fullmatch(line))]
    return next(iter([*complaints[:1], *exceptions[-1:], *output[-1:]]), None)


def without_traceback(output: Sequence[str]) -> list[str]:
    return [line for line in output if not line.startswith(_TRACEBACK)]


def _end_of(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - (1 << 16), 0))
            return file.read().decode(errors="replace").splitlines()
    except OSError:
        return []


def tells_of_drain(raylet_logs: Sequence[str]) -> bool:
    lines = (line for path in raylet_logs for line in _end_of(path))
    return any("The node is drained" in line or REMOVED in line for line in lines)


def quote(paths: Sequence[str]) -> list[str]:
    """The end of a component's logs: its last complaints, and its last words."""
    quoted: list[str] = []
    for path in paths:
        lines = _end_of(path)
        own = [line for line in lines if _LOG_LINE.match(line) and not _NOISE.search(line)]
        telling = [line for line in own[:-3] if _TELLING.match(line)]
        if shown := text.last_lines("\n".join(telling[-5:] + own[-3:] or lines), 8):
            quoted += [f"{text.printable(path)}:", *shown]
    return quoted
