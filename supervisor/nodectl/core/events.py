"""What the core is told (events, in the past tense) and what it asks for (effects)."""

from msgspec import Struct

from nodectl.core.exits import Exit
from nodectl.core.ids import RunId
from nodectl.core.order import StopPlan, StopRequest
from nodectl.core.spec import ServiceSpec


class RunEvent(Struct, frozen=True):
    """Something that happened to one run. It is dropped unless that run is the current one."""

    run: RunId


class Delayed(RunEvent, frozen=True):
    """The launch waits for something outside this node."""

    why: str


class Prepared(RunEvent, frozen=True):
    pass


class LeaderFound(RunEvent, frozen=True):
    pid: int | None


class LeaderReplaced(RunEvent, frozen=True):
    """The run goes on with a new main process. `exit` is how the old one ended."""

    pid: int
    exit: Exit


class BecameReady(RunEvent, frozen=True):
    epoch: str = ""
    """Identifies the service's data, if that can outlive a run. See `Service.epoch`."""


class BecameUnready(RunEvent, frozen=True):
    why: str
    outside: bool = False
    """Whether it is only waiting for something outside this node, such as a head."""


class Ended(RunEvent, frozen=True):
    """The run is over: its leader exited, or it failed a probe. Processes may remain."""

    exit: Exit


class Drained(RunEvent, frozen=True):
    pass


class Emptied(RunEvent, frozen=True):
    """No process of the run is left."""


class CleanedUp(RunEvent, frozen=True):
    """No process of the run's `after_stop` hook is left."""


class Discovered(Struct, frozen=True):
    """A new daemon has found a run that is newer than any in the stored state."""

    run: RunId


class TimePassed(Struct, frozen=True):
    service: str


class Resumed(Struct, frozen=True):
    """A new daemon took over, and needs the effects that were under way."""


class Paused(Struct, frozen=True):
    """The daemon was paused for this long, and the services may have been paused too."""

    seconds: float


class StartAsked(Struct, frozen=True):
    services: tuple[str, ...] = ()


class StopAsked(Struct, frozen=True):
    services: tuple[str, ...]
    request: StopRequest
    then_start: bool = False


class ShutdownAsked(Struct, frozen=True):
    request: StopRequest
    code: int = 0


class Reloaded(Struct, frozen=True):
    specs: tuple[ServiceSpec, ...]
    by: str


class StopPlanned(Struct, frozen=True):
    """From the node to one service: stop by this plan."""

    plan: StopPlan
    cause: str


class Unblocked(Struct, frozen=True):
    """From the node to one service: it need not wait for others to start or to stop."""


class Reconfigured(Struct, frozen=True):
    """From the node to one service: use this spec from now on, without a restart."""

    spec: ServiceSpec


FromNode = StopPlanned | Unblocked | Reconfigured
_ToBoth = RunEvent | Discovered | TimePassed | Resumed | Paused | StartAsked
ServiceEvent = _ToBoth | FromNode
NodeEvent = _ToBoth | StopAsked | ShutdownAsked | Reloaded


class Effect(Struct, frozen=True):
    run: RunId


class Prepare(Effect, frozen=True):
    """Run the `before_start` hook and `Backend.prepare`. Answered by `Prepared` or `Ended`."""


class Abandon(Effect, frozen=True):
    """Give up a run that has not been launched."""


class Launch(Effect, frozen=True):
    """Start the run's first process. Answered, when its last one is gone, by `Emptied`."""


class GiveUp(Effect, frozen=True):
    """Record where an unresponsive run is stuck, before it is stopped. Answered by `Ended`."""

    exit: Exit


class ArmDeadlines(Effect, frozen=True):
    """Give the warden the deadlines of a stop, so that they hold if the daemon hangs."""

    plan: StopPlan


class Drain(Effect, frozen=True):
    """Let running work finish. Answered by `Drained`."""

    plan: StopPlan


class Terminate(Effect, frozen=True):
    """Send the stop signal."""

    plan: StopPlan


class Kill(Effect, frozen=True):
    """Send SIGKILL until no process is left."""


class CleanUp(Effect, frozen=True):
    """Run the `after_stop` hook, unless it has been started. Answered by `CleanedUp`."""

    plan: StopPlan
    exit: Exit


class Report(Effect, frozen=True):
    """Record that the run is gone or, with `survived`, that it has outlasted SIGKILL."""

    exit: Exit
    steps: dict[str, float]
    """Seconds spent in each phase of the stop, such as "draining"."""
    survived: bool = False
