"""A backend knows how one kind of service is launched, probed, drained and stopped.

It sees its run through a `Context` alone. It may be replaced at any moment, along with the daemon,
so whatever it must remember goes into the run's record.

A backend need not catch `OutOfResourcesError`, nor the TimeoutError of `blocking.call`. The runner
calls the method again from its start, so all that precedes such a call must be safe to repeat. That
holds for `prepare`, `probe`, `judge`, `on_started`, `drain`, `terminate`, `before_kill` and
`finish`. `trace` is retried at the next scan. No other method may read /proc or a file.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan, StopRequest
from nodectl.core.records import Identity, Lineage, Owner
from nodectl.core.run import Member
from nodectl.core.spec import ServiceSpec
from nodectl.host.protocol import Exited, Reaped, Started, Wave

PartState = Literal["up", "restarting", "down"]


class RefusedError(Exception):
    """The run cannot be launched."""

    def __init__(self, cause: str, kind: Kind = Kind.NOT_LAUNCHED, skipped: bool = False) -> None:
        self.exit = Exit(kind, cause, skipped=skipped)


class Command(NamedTuple):
    argv: Sequence[str]
    env: Mapping[str, str]
    """Variables to add to the service's own."""
    directory: str | None = None
    """Where to run it, if not in the service's folder."""


class Backend(ABC):
    @abstractmethod
    async def prepare(self) -> Command:
        """Wait until the run can be launched, or raise `RefusedError`."""

    @abstractmethod
    def probes_due(self) -> set[str]:
        """Return the names of the probes that should be running now."""

    @abstractmethod
    async def probe(self, name: str) -> None:
        """Run a probe that is due. It is cancelled when it is no longer due.

        If it raises, it is marked as skipped until it returns or calls `mark_skipped(name, None)`.
        """

    @abstractmethod
    async def judge(self, exited: Exited) -> Exit | None:
        """Return how an exit of the leader or a tracked process ends the run, if it does."""

    @abstractmethod
    async def drain(self, plan: StopPlan) -> str | None:
        """Let running work finish. Return why that could not be done, if it could not."""

    @abstractmethod
    def waves(self, plan: StopPlan) -> list[Wave] | None:
        """Return the order in which the warden is to send the stop signal if the daemon hangs."""

    @abstractmethod
    def terminate(self, plan: StopPlan) -> None:
        """Send the stop signal. This is called again whenever the plan or the daemon changes."""

    @abstractmethod
    async def finish(self, last: Reaped | None, proved: bool) -> Exit:
        """Clean up after the last process. Return the exit to use if the run has none yet."""

    @abstractmethod
    def roles(self, members: Sequence[Member]) -> dict[int, str]:
        """Return the role of each PID, for `ps`."""

    def before_kill(self) -> None:
        """Do what must come before SIGKILL, which follows at once."""

    def close(self) -> None:
        """Release what the backend holds. The run is over, whether or not it was launched."""

    def parts(self) -> dict[str, PartState]:
        """Return the parts of the run that have names of their own, such as Ray's dashboard."""
        return {}

    def why_not_restart(self, part: str) -> str | None:
        """Return why a part cannot be restarted alone, or None if it can."""
        return "it has no such part"

    def restart_part(self, part: str, request: StopRequest) -> None:
        """Begin to restart a part."""

    def on_started(self, entry: Started) -> None:
        """Handle the start of a process that was requested with `Context.start_beside`."""

    async def trace(
        self, members: Sequence[Member], known: Mapping[Identity, Owner]
    ) -> dict[int, Lineage] | None:
        """Return each PID's owner and whether it is abandoned, or None to judge by parents alone.

        `known` has the owners that are stored.
        """
        return None

    def exports(self, later: ServiceSpec) -> dict[str, str]:
        """Return variables for a service that comes after this one."""
        return {}
