"""Limits how many events of one kind get into the history."""

from msgspec import Struct

_BURST = 10
_EVERY = 30.0


class Allowance(Struct, frozen=True):
    """Ten events at once, and after those one every 30 seconds."""

    full_at: float = 0.0

    @property
    def next_at(self) -> float:
        """The time from which one more event is allowed."""
        return self.full_at - (_BURST - 1) * _EVERY

    def spent(self, now: float) -> "Allowance":
        return Allowance(max(self.full_at, now) + _EVERY)
