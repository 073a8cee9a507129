"""How Ray's failures are told: those of our calls, of `ray start`, and of its components."""

import os
import re
from collections.abc import Sequence

from nodectl.core import text

_MISMATCH = re.compile(
    r"Version mismatch.*?Ray: (\S+).*?Python: (\S+).*?Ray: (\S+).*?Python: (\S+)", re.DOTALL
)
_ERROR = re.compile(r"(?:[\w.]*(?:Error|Exception)|.* (?:ERR|PANIC) \S+ --):? (.+)")
_SEVERE = re.compile(r"\[[^]]* [WECF] \d+ \d+\]")
_LOG_LINE = re.compile(r"\[[^]]* [IWECF] \d+ \d+\]")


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
    errors = [found[1] for line in output if (found := _ERROR.fullmatch(line))]
    return errors[-1] if errors else output[-1] if output else None


def _end_of(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - (1 << 16), 0))
            return file.read().decode(errors="replace").splitlines()
    except OSError:
        return []


def tells_of_drain(raylet_logs: Sequence[str]) -> bool:
    return any("The node is drained" in line for path in raylet_logs for line in _end_of(path))


def quote(paths: Sequence[str]) -> list[str]:
    """The end of a component's logs: its last complaints, and its last words."""
    quoted: list[str] = []
    for path in paths:
        lines = _end_of(path)
        own = [line for line in lines if _LOG_LINE.match(line) and "state-dump" not in line]
        severe = [line for line in own[:-4] if _SEVERE.match(line)]
        if shown := text.last_lines("\n".join(severe[-4:] + own[-4:] or lines), 8):
            quoted += [f"{text.printable(path)}:", *shown]
    return quoted
