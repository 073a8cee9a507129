"""What the core is told (events, in the past tense) and what it asks for (effects)."""

from msgspec import Struct

from nodectl.core.exits import Exit
from nodectl.core.order import Order, StopRequest
from nodectl.core.spec import ServiceSpec


class Run(Struct, frozen=True):
    """One life of a service, from before its launch until its last process is gone."""

    service: str
    number: int

    def __str__(self) -> str:
        return f"{self.service}@{self.number}"


class RunEvent(Struct, frozen=True):
    """Dropped unless `run` is the service's current one."""

    run: Run


class Delayed(RunEvent, frozen=True):
    """The launch waits for something outside this node."""

    why: str


class Prepared(RunEvent, frozen=True):
    pass


class LeaderFound(RunEvent, frozen=True):
    pid: int | None


class BecameReady(RunEvent, frozen=True):
    pass


class BecameUnready(RunEvent, frozen=True):
    why: str


class Ended(RunEvent, frozen=True):
    """The run is over: its leader exited, or it was found wanting. Processes may remain."""

    exit: Exit


class Drained(RunEvent, frozen=True):
    pass


class Emptied(RunEvent, frozen=True):
    """No process of the run is left."""


class Discovered(Struct, frozen=True):
    """A keeper holds a later run than the stored state knew of."""

    run: Run


class TimePassed(Struct, frozen=True):
    service: str


class Resumed(Struct, frozen=True):
    """A new daemon took over, and must do again what the old one was doing."""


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


class Ordered(Struct, frozen=True):
    """From the node to one service: stop."""

    order: Order
    cause: str


class Cleared(Struct, frozen=True):
    """From the node to one service: no other service stands in its way."""


ServiceEvent = RunEvent | Discovered | TimePassed | Resumed | StartAsked | Ordered | Cleared
NodeEvent = (
    RunEvent | Discovered | TimePassed | Resumed | StartAsked | StopAsked | ShutdownAsked | Reloaded
)


class Effect(Struct, frozen=True):
    run: Run


class Prepare(Effect, frozen=True):
    """Answered by `Prepared` or `Ended`."""


class Abandon(Effect, frozen=True):
    """Give up preparing."""


class Launch(Effect, frozen=True):
    """Answered, in the end, by `Emptied`."""


class Forewarn(Effect, frozen=True):
    """Tell the keeper its latest times, so that they hold if the daemon hangs."""

    order: Order


class Drain(Effect, frozen=True):
    """Answered by `Drained`."""

    order: Order


class Terminate(Effect, frozen=True):
    order: Order


class Kill(Effect, frozen=True):
    pass


class Report(Effect, frozen=True):
    """The run is gone, or with `survived` has outlasted SIGKILL."""

    exit: Exit
    steps: dict[str, float]
    """Seconds spent in each step of the ladder."""
    survived: bool = False
