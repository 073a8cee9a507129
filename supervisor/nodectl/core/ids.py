"""The names of runs, as they appear in the state folder and in the protocol."""

import re
from typing import NamedTuple

_NAME = re.compile(r"(?:([^@+]+)@([0-9]+))?(?:\+(.+))?")


class RunId(NamedTuple):
    """One run of a service, written `api@3`, or one of that run's helpers, `api@3+drain`.

    A helper that belongs to no service has only its purpose: `+upgrade`.
    """

    service: str
    number: int
    helper: str = ""

    def __str__(self) -> str:
        run = f"{self.service}@{self.number}" if self.service else ""
        return f"{run}+{self.helper}" if self.helper else run

    @classmethod
    def parse(cls, name: str) -> "RunId | None":
        """Return the id that `name` stands for, or None if it is malformed."""
        found = _NAME.fullmatch(name) if name else None
        return cls(found[1] or "", int(found[2] or 0), found[3] or "") if found else None

    @property
    def owner(self) -> "RunId":
        """The run that this helper belongs to."""
        return RunId(self.service, self.number)

    def of_helper(self, purpose: str) -> "RunId":
        return RunId(self.service, self.number, purpose)
