"""The two interfaces between the engine and a kind of service.

A `Driver` knows how one kind of service is launched, probed, drained and stopped. It sees its run
through a `RunContext` alone. It may be replaced at any moment, along with the daemon, so whatever
it must remember goes into the run's record.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, NoReturn, Protocol

from nodectl.core import events as e
from nodectl.core.exits import Exit, Kind
from nodectl.core.ids import RunId
from nodectl.core.kinds import EventKind
from nodectl.core.order import StopPlan, StopRequest
from nodectl.core.orphans import Identity, Lineage, Owner
from nodectl.core.reports import ProcessEvidence
from nodectl.core.run import HelperResult, Member, Run
from nodectl.core.service import Service
from nodectl.host.protocol import Exited, Reaped, Started, Wave

PartState = Literal["up", "restarting", "down"]


class RefusedError(Exception):
    """The run cannot be launched."""

    def __init__(self, cause: str, kind: Kind = Kind.NOT_LAUNCHED, hindered: bool = False) -> None:
        self.exit = Exit(kind, cause, hindered=hindered)


class Command(NamedTuple):
    argv: Sequence[str]
    env: Mapping[str, str]
    """Variables to add to the service's own."""


class RunContext(Protocol):
    run: RunId

    # What is known

    @property
    def service(self) -> Service: ...

    @property
    def state(self) -> Run:
        """The run's stored record."""

    def environment(self) -> dict[str, str]:
        """Return the variables that the run's processes get."""

    def members(self) -> list[Member]:
        """Return the run's live processes, parents first."""

    def find(self, identity: tuple[int, int]) -> Member | None:
        """Return a process that `members` has listed, if it still lives."""

    def outside_cgroup(self) -> list[int]:
        """Return the PIDs of the run that have left its cgroup, if it has one."""

    async def evidence(self) -> list[ProcessEvidence]:
        """Return where the run's processes and their threads are waiting."""

    def output(self, most: int) -> str:
        """Return up to `most` of the last bytes that the run wrote."""

    def take_watchdog(self) -> bool:
        """Return whether the run has sent WATCHDOG=1 since the last call."""

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for a condition on `service` or `state`. Return whether it came true in time."""

    # Reporting

    def save(self, state: Run) -> None:
        """Replace the record. Probes that are no longer due are cancelled, and new ones start."""

    def post(self, event: e.RunEvent) -> None:
        """Pass an event of this run to the core."""

    def record(self, kind: EventKind, message: str) -> None:
        """Add an event to the history."""

    def hindered(self, probe: str, why: str | None) -> None:
        """Note why nodectl could not make a probe or, with None, that it could."""

    def store(self, write: Callable[[], None]) -> None:
        """Write to the state folder, unless its disk hangs."""

    def record_part(
        self, part: str, ended: Exit, output: Sequence[str], evidence: Sequence[ProcessEvidence]
    ) -> None:
        """Add to the history that one part has ended, while the run goes on."""

    def give_up(self, ended: Exit) -> None:
        """End a run that lives but does not work, after saving the evidence."""

    # Acting

    def track(self, labels: Mapping[int, str]) -> None:
        """Have the exits of these orphans of the run passed to `Driver.judge`."""

    def signal(self, plan: StopPlan, waves: list[Wave] | None = None) -> None:
        """Send the stop signal now, and SIGKILL at the plan's deadline."""

    def send_signal(self, process: Member, signum: int) -> None:
        """Signal one process of a run that goes on."""

    def hang_up(self, process: Member) -> None:
        """End one process with SIGHUP, and add that to the history."""

    def can_start_beside(self) -> bool:
        """Return whether `start_beside` works. It does not in a run that nodectl 0.1 began."""

    async def start_beside(
        self, label: str, generation: int, command: Command, streams: Sequence[str | None]
    ) -> NoReturn:
        """Have one more process started in the run and tracked, once for each generation.

        It asks until it is cancelled. The answer goes to `Driver.on_started`.
        """

    def has_helper(self, purpose: str) -> bool:
        """Return whether such a helper was started, by any daemon, and not dismissed."""

    async def run_helper(
        self, purpose: str, command: Command, until: float, *, discard_stdout: bool = False
    ) -> HelperResult:
        """Run a command beside the run, at most until a time. It runs once until dismissed.

        If nodectl's own trouble kept it from running in that time, its exit is `hindered`.
        """

    async def dismiss_helper(self, purpose: str) -> None:
        """Forget a helper that has ended, once all that followed from its result is stored."""


class Driver(Protocol):
    async def prepare(self) -> Command:
        """Wait until the run can be launched, or raise `RefusedError`."""

    def probes_due(self) -> set[str]:
        """Return the names of the probes that should be running now."""

    async def probe(self, name: str) -> None:
        """Run a probe that is due. It is cancelled when it is no longer due."""

    async def judge(self, exited: Exited) -> Exit | None:
        """Return how an exit of the leader or a tracked process ends the run, if it does."""

    def on_started(self, entry: Started) -> None:
        """Take in a process that was asked for with `start_beside`."""

    def parts(self) -> dict[str, PartState]:
        """Return the parts of the run that have names of their own, such as Ray's dashboard."""

    def why_not_restart(self, part: str) -> str | None:
        """Return why a part cannot be restarted alone, or None if it can."""

    def restart_part(self, part: str, request: StopRequest) -> None:
        """Begin to restart a part."""

    async def drain(self, plan: StopPlan) -> str | None:
        """Let running work finish. Return why that could not be done, if it could not."""

    def waves(self, plan: StopPlan) -> list[Wave] | None:
        """Return the order in which the warden is to send the stop signal if the daemon hangs."""

    def terminate(self, plan: StopPlan) -> None:
        """Send the stop signal. This is called again whenever the plan or the daemon changes."""

    def before_kill(self) -> None:
        """Do what must come before SIGKILL, which follows at once."""

    async def finish(self, last: Reaped | None, proved: bool) -> Exit:
        """Tidy up after the last process. Return how the run ended, in case nothing else has."""

    def close(self) -> None:
        """Release what the driver holds. The run is over, whether or not it was launched."""

    def roles(self, members: Sequence[Member]) -> dict[int, str]:
        """Return the role of each PID, for `ps`."""

    async def trace(
        self, members: Sequence[Member], known: Mapping[Identity, Owner]
    ) -> dict[int, Lineage]:
        """Return each PID's owner, and whether it has outlived that. `known` is what is stored."""

    def exports(self) -> dict[str, str]:
        """Return variables for the services that come after this one."""
