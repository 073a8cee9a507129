"""The life of one service: `step(service, event, now) -> (service, effects)`.

The rules:

1. A service has at most one run, and leaves it only on `Emptied`.
2. Nothing is launched unless it is wanted.
3. Every way of ending takes the same ladder, and the first cause is the one recorded.
4. The times of a stop only come forward, and a service has one timer.
5. Late and repeated events are normal. One that does not fit is dropped.
"""

import enum

from msgspec import Struct
from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import exits, text
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import KILL_WAIT, Order
from nodectl.core.spec import ServiceSpec


class Phase(enum.StrEnum):
    STOPPED = "stopped"
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    DRAINING = "draining"
    TERMINATING = "terminating"
    KILLING = "killing"
    BACKOFF = "backoff"
    DONE = "done"
    FAILED = "failed"


UP = frozenset({Phase.STARTING, Phase.RUNNING})
LADDER = frozenset({Phase.DRAINING, Phase.TERMINATING, Phase.KILLING})
LIVE = UP | LADDER

_SECOND_LOOK = 1.0


class Service(Struct, frozen=True, omit_defaults=True):
    spec: ServiceSpec
    wanted: bool = False
    phase: Phase = Phase.STOPPED
    since: float = 0.0
    timer: float | None = None
    ready: bool = False
    was_ready: bool = False
    why_not: str = ""
    """Why it is not ready, where the phase does not say."""

    number: int = 0
    """Of the current run, or the last."""
    preparing: bool = False
    began: float = 0.0
    pid: int | None = None
    exit: Exit | None = None
    order: Order | None = None
    steps: dict[str, float] = {}
    survived: bool = False
    again: bool = False
    """A start was asked for while this run was ending, so another follows whatever the policy."""

    last_exit: Exit | None = None
    restarts: int = 0
    streak: int = 0
    """Short runs in a row."""
    successor: ServiceSpec | None = None
    """Takes the place of `spec` when this run is gone."""
    retired: bool = False
    """Leaves the node when this run is gone."""

    @property
    def run(self) -> e.Run:
        return e.Run(self.spec.name, self.number)

    @property
    def launched(self) -> int:
        """No run with a higher number is known to have been launched."""
        return self.number - self.preparing

    @property
    def live(self) -> bool:
        return self.phase in LIVE

    @property
    def awaits_start(self) -> bool:
        return self.phase is Phase.WAITING and not self.preparing

    @property
    def awaits_stop(self) -> bool:
        return self.order is not None and self.phase in UP


Step = tuple[Service, list[e.Effect]]


def step(service: Service, event: e.ServiceEvent, now: float) -> Step:
    if isinstance(event, e.RunEvent):
        current = event.run.number == service.number and (service.live or service.preparing)
        return _step_run(service, event, now) if current else (service, [])
    match event:
        case e.StartAsked():
            return _want(service, now), []
        case e.Ordered(order, cause):
            return _stop(replace(service, wanted=False), order, Exit(Kind.ASKED, cause), now)
        case e.Cleared() if service.awaits_start:
            service = replace(service, number=service.number + 1, preparing=True, began=now)
            return service, [e.Prepare(service.run)]
        case e.Cleared() if service.order and service.awaits_stop:
            return _begin_ladder(service, service.order, now)
        case e.TimePassed() if service.timer is not None and now >= service.timer:
            return _time_up(service, now)
        case e.Discovered(run) if run.number > service.launched:
            service = replace(_without_run(service), number=run.number, began=now, wanted=True)
            return replace(service, phase=Phase.STARTING, since=now, timer=None, steps={}), []
        case e.Resumed() if service.phase is Phase.KILLING:
            # It may have gone while no daemon watched: its keeper must be heard first.
            timer = max(service.timer or now, now + _SECOND_LOOK)
            return replace(service, survived=False, timer=timer), [e.Kill(service.run)]
        case e.Resumed():
            return service, _standing_effects(service)
    return service, []


def _step_run(service: Service, event: e.RunEvent, now: float) -> Step:
    serving = service.phase in UP and service.order is None
    match event:
        case e.Delayed(why=why) if service.preparing:
            return replace(service, why_not=why), []
        case e.Prepared() if service.preparing:
            service = replace(service, preparing=False, began=now, why_not="")
            return _enter(service, Phase.STARTING, now), [e.Launch(service.run)]
        case e.Ended(exit=ended) if service.preparing:
            return _close_run(replace(service, began=now), ended, now)
        case e.LeaderFound(pid=pid) if service.live:
            return replace(service, pid=pid), []
        case e.BecameReady() if serving:
            service = replace(service, ready=True, was_ready=True, why_not="")
            return _enter(service, Phase.RUNNING, now), []
        case e.BecameUnready(why=why) if serving:
            return replace(service, ready=False, why_not=why), []
        case e.Ended(exit=ended):
            return _sweep(service, ended, now)
        case e.Drained() if service.order and service.phase is Phase.DRAINING:
            return _terminate(service, service.order, now)
        case e.Emptied() if service.live:
            return _close_run(service, service.exit or Exit(Kind.LOST, "ended unseen"), now)
    return service, []


def _enter(service: Service, phase: Phase, now: float, timer: float | None = None) -> Service:
    if phase is service.phase:
        return replace(service, timer=timer)
    return replace(service, phase=phase, since=now, timer=timer, steps=_steps(service, now))


def _steps(service: Service, now: float) -> dict[str, float]:
    if service.phase not in LADDER:
        return service.steps
    return {**service.steps, service.phase.value: now - service.since}


def _want(service: Service, now: float) -> Service:
    if service.retired:
        return service
    if service.live or service.phase is Phase.WAITING or service.ready:
        return replace(service, wanted=True, again=service.order is not None)
    return _enter(replace(service, wanted=True, streak=0), Phase.WAITING, now)


# The ladder


def _stop(service: Service, order: Order, cause: Exit, now: float) -> Step:
    if not service.live:
        effects: list[e.Effect] = [e.Abandon(service.run)] if service.preparing else []
        return _enter(_without_run(service), Phase.STOPPED, now), effects
    order = order.joined(service.order)
    service = replace(service, order=order, exit=service.exit or cause, ready=False, why_not="")
    if service.phase is Phase.KILLING:
        return service, []
    if service.phase is Phase.TERMINATING or now >= order.kill_at:
        return _terminate(service, order, now)
    if service.phase is Phase.DRAINING and (now >= order.term_at or not order.drain_for):
        return _terminate(service, order, now)
    return replace(service, timer=order.term_at), [e.Forewarn(service.run, order)]


def _sweep(service: Service, ended: Exit, now: float) -> Step:
    first = service.exit or ended
    if first.code is None and first.signal is None:
        first = replace(first, code=ended.code, signal=ended.signal)
    service = replace(service, exit=first, ready=False, why_not="")
    if service.phase in (Phase.TERMINATING, Phase.KILLING):
        return service, []
    timeout = service.spec.stop.timeout
    order = service.order or Order(first.cause, 0.0, timeout, now, now + timeout)
    return _terminate(service, order, now)


def _begin_ladder(service: Service, order: Order, now: float) -> Step:
    # A service that has never been ready has taken no work.
    if service.phase is Phase.STARTING or not order.drain_for or now >= order.term_at:
        return _terminate(service, order, now)
    order = _brought_forward(order, now + order.drain_for)
    service = _enter(replace(service, order=order), Phase.DRAINING, now, order.term_at)
    return service, [e.Forewarn(service.run, order), e.Drain(service.run, order)]


def _terminate(service: Service, order: Order, now: float) -> Step:
    order = _brought_forward(order, now) if service.phase is not Phase.TERMINATING else order
    service = replace(service, order=order)
    if now >= order.kill_at:
        return _enter(service, Phase.KILLING, now, now + KILL_WAIT), [e.Kill(service.run)]
    service = _enter(service, Phase.TERMINATING, now, order.kill_at)
    return service, [e.Terminate(service.run, order)]


def _brought_forward(order: Order, term_at: float) -> Order:
    if term_at > order.term_at:
        return order
    return replace(order, term_at=term_at, kill_at=min(order.kill_at, term_at + order.term_for))


def _time_up(service: Service, now: float) -> Step:
    if service.phase is Phase.BACKOFF:
        return _enter(replace(service, restarts=service.restarts + 1), Phase.WAITING, now), []
    if service.phase is Phase.KILLING and service.exit:
        report = e.Report(service.run, service.exit, _steps(service, now), survived=True)
        return replace(service, survived=True, timer=None), [report]
    return _terminate(service, service.order, now) if service.order else (service, [])


def _standing_effects(service: Service) -> list[e.Effect]:
    run, order = service.run, service.order
    if service.preparing:
        return [e.Prepare(run)]
    if order is None:
        return []
    match service.phase:
        case Phase.DRAINING:
            return [e.Forewarn(run, order), e.Drain(run, order)]
        case Phase.TERMINATING:
            return [e.Terminate(run, order)]
    return [e.Forewarn(run, order)]


# After a run


def _without_run(service: Service) -> Service:
    return replace(
        service,
        spec=service.successor or service.spec,
        successor=None,
        preparing=False,
        pid=None,
        exit=None,
        order=None,
        ready=False,
        why_not="",
        survived=False,
        again=False,
    )


def _close_run(service: Service, ended: Exit, now: float) -> Step:
    report = e.Report(service.run, ended, _steps(service, now))
    again = service.again
    # The sweep does not count: a crash that is slow to sweep is still a short run.
    lasted = now - service.began - sum(report.steps.values())
    streak = 0 if lasted > service.spec.backoff.reset else service.streak + 1
    service = replace(_without_run(service), last_exit=ended, streak=0 if again else streak)
    return replace(_decide(service, ended, again, now), steps={}), [report]


def _decide(service: Service, ended: Exit, again: bool, now: float) -> Service:
    spec = service.spec
    if not service.wanted:
        return _enter(service, Phase.STOPPED, now)
    if again:
        return _enter(service, Phase.WAITING, now)
    if spec.type == "oneshot" and ended.kind is Kind.FINISHED:
        return _enter(replace(service, ready=True, was_ready=True), Phase.DONE, now)
    if not exits.restarts(spec.restart, ended):
        return _enter(service, Phase.FAILED if ended.failed else Phase.DONE, now)
    if spec.backoff.limit is not None and service.streak > spec.backoff.limit:
        why = f"gave up after {text.counted(spec.backoff.limit, 'restart')} in a row"
        return _enter(replace(service, why_not=why), Phase.FAILED, now)
    wait = exits.delay(spec.backoff, ended, service.streak, f"{service.run} {now}")
    service = _enter(service, Phase.BACKOFF, now, now + wait)
    return service if wait else _time_up(service, now)[0]
