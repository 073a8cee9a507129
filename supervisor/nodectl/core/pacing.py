"""How often things may happen: backoff for retries, a CPU budget, and a rate limit for events."""

import zlib

from msgspec import Struct

_BURST = 10
_EVERY = 30.0


def backoff(
    first: float, most: float, tries: int, seed: str = "", jitter: float = 0.5, factor: float = 2.0
) -> float:
    """Return a wait that grows from `first` to `most` as `tries` counts up from 0.

    With a `seed`, up to the share `jitter` is taken off it, so that retries spread out.
    """
    full = min(first * factor ** min(tries, 100), most)
    return full * (1 - jitter * zlib.crc32(seed.encode()) / 2**32)


class CpuBudget:
    """Spaces repeated work so that it uses `share` of a core, averaged over `window` seconds."""

    def __init__(self, share: float, window: float = 0.0) -> None:
        self._share = share
        self._window = window
        self._paid_until = 0.0

    def pause_after(self, cost: float, now: float) -> float:
        """Return how long to wait after work that has just taken `cost` seconds."""
        credit = min(max(now - self._paid_until, 0.0), self._window)
        self._paid_until = now - credit + cost / self._share
        return max(self._paid_until - now, 0.0)


class RateLimit(Struct, frozen=True):
    """A token bucket that allows ten events at once, and then one every 30 seconds."""

    full_at: float = 0.0

    @property
    def next_at(self) -> float:
        """The time from which one more event is allowed."""
        return self.full_at - (_BURST - 1) * _EVERY

    def spent(self, now: float) -> "RateLimit":
        return RateLimit(max(self.full_at, now) + _EVERY)
