"""Tells a process that is stuck from one that only lacks a core."""

import os

from nodectl.host import procfs

_USUAL = 1.25
"""No heartbeat is further apart than this."""
_LOOK_EVERY = 0.25
_MOST_EXCUSED = 60.0
_TICK = 1 / os.sysconf("SC_CLK_TCK")


class Silence:
    """How long a process has said nothing, without the time that it waited for a core.

    Replacing a process that is slow on a busy machine would only make it slower. One that spins
    gets no excuse for the time that it runs.
    """

    def __init__(self, now: float) -> None:
        self._since = self._looked_at = now
        self._excused = 0.0
        self._ticks: int | None = None

    def excuse(self, seconds: float) -> None:
        self._since += seconds
        self._looked_at += seconds

    def lasted(self, pid: int, now: float) -> float:
        if now - self._since >= _USUAL and now - self._looked_at >= _LOOK_EVERY:
            threads = procfs.threads(pid).values()
            ticks = sum(used for _, used in threads)
            if self._ticks is not None and any(state == "R" for state, _ in threads):
                waited = max(now - self._looked_at - (ticks - self._ticks) * _TICK, 0)
                self._excused = min(self._excused + waited, _MOST_EXCUSED)
            self._looked_at, self._ticks = now, ticks
        return now - self._since - self._excused

    def next_look(self, now: float) -> float:
        """Return when to call `lasted` again."""
        return max(self._since + _USUAL, now + _LOOK_EVERY)
