"""The life of one service: `step(service, event, now) -> (service, effects)`.

The rules:

1. A service has at most one run, and leaves it only when its last process is gone.
2. Nothing is launched unless it is wanted.
3. Every run ends by the same ladder (drain, stop signal, SIGKILL). The first cause is recorded.
4. The deadlines of a stop can only move earlier, and a service has one timer.
5. Late and repeated events are normal. One that does not fit is dropped.
6. A hook's processes belong to the run, and are stopped in the same way.
"""

import enum

from msgspec import Struct, field
from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import exits, order, pacing, text
from nodectl.core.exits import Exit, Kind
from nodectl.core.ids import RunId
from nodectl.core.order import KILL_WAIT, StopPlan
from nodectl.core.spec import ServiceSpec


class Phase(enum.StrEnum):
    STOPPED = "stopped"
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    DRAINING = "draining"
    TERMINATING = "terminating"
    KILLING = "killing"
    CLEANING = "cleaning"
    BACKOFF = "backoff"
    DONE = "done"
    FAILED = "failed"


UP = frozenset({Phase.STARTING, Phase.RUNNING})
LADDER = frozenset({Phase.DRAINING, Phase.TERMINATING, Phase.KILLING, Phase.CLEANING})
LIVE = UP | LADDER

INACTIVE = frozenset({Phase.STOPPED, Phase.DONE, Phase.FAILED})

_ADOPTION_WAIT = 1.0
"""How long a new daemon waits for a journal or a probe before it acts on a deadline."""
_FIRST_RETRY = 0.25
_LONGEST_RETRY = 4.0


class Service(Struct, frozen=True, omit_defaults=True):
    """A service and the phase of its current run. `core/run.py` has what was seen of that run."""

    spec: ServiceSpec
    wanted: bool = False
    phase: Phase = Phase.STOPPED
    since: float = 0.0
    timer: float | None = None
    ready: bool = False
    was_ready: bool = False
    why_not: str = ""
    """Why it is not ready, where the phase does not say."""
    outside: bool = False
    """Whether `why_not` names a wait for something outside this node, such as a head."""

    number: int = 0
    """The number of the current run, or of the last."""
    preparing: bool = False
    unlaunched: bool = False
    """Only hooks may be running: the run is being prepared, or ended before its launch."""
    cleaning: bool = False
    """All that is left of the run is its `after_stop` hook."""
    began: float = 0.0
    pid: int | None = None
    exit: Exit | None = None
    stop_plan: StopPlan | None = field(default=None, name="order")
    needed: bool = False
    """Its drain began while its dependents still ran, so its stop signal waits for the deadline."""
    steps: dict[str, float] = {}
    survived: bool = False
    """A process of this run has outlasted SIGKILL."""
    again: bool = False
    """A start was asked for while this run was ending, so another follows whatever the policy."""

    last_exit: Exit | None = None
    epoch: str = ""
    """Changes when the service comes back without its data, which triggers `restart_with`."""
    restarts: int = 0
    streak: int = 0
    """How many runs in a row were too short to reset the backoff."""
    skips: int = field(name="hindered", default=0)
    """How many launches in a row nodectl lacked the resources for. They are not restarts."""
    successor: ServiceSpec | None = None
    """The spec from a reload, which replaces `spec` when this run is gone."""
    retired: bool = False
    """A reload removed the service, so it leaves the node when this run is gone."""

    @property
    def run(self) -> RunId:
        return RunId(self.spec.name, self.number)

    @property
    def launched(self) -> int:
        """The number of the last run that is known to have been launched."""
        return self.number - self.preparing

    @property
    def live(self) -> bool:
        return self.phase in LIVE

    @property
    def has_run(self) -> bool:
        """Whether a run is being prepared or has processes."""
        return self.live or self.preparing

    @property
    def may_have_processes(self) -> bool:
        return self.live or self.unlaunched

    @property
    def serving(self) -> bool:
        """Whether the run is up, and no stop of it has begun."""
        return self.phase in UP and self.stop_plan is None

    @property
    def in_effect(self) -> bool:
        """Whether it is wanted, and is serving, done or failed. A restart would run it again."""
        return self.wanted and (self.serving or self.phase in (Phase.DONE, Phase.FAILED))

    @property
    def leaving(self) -> bool:
        """Whether it was removed from the config, and is being stopped."""
        return self.retired and not self.in_effect

    @property
    def awaits_start(self) -> bool:
        return self.phase is Phase.WAITING and not self.preparing

    @property
    def awaits_stop(self) -> bool:
        return self.stop_plan is not None and self.phase in UP


Step = tuple[Service, list[e.Effect]]


def step(service: Service, event: e.ServiceEvent, now: float) -> Step:
    if isinstance(event, e.RunEvent):
        current = event.run.number == service.number and service.has_run
        return _step_run(service, event, now) if current else (service, [])
    match event:
        case e.StartAsked():
            return _want(service, now), []
        case e.StopPlanned(plan, cause):
            return _stop(replace(service, wanted=False), plan, Exit(Kind.ASKED, cause), now)
        case e.Unblocked() if service.awaits_start:
            service = replace(service, number=service.number + 1, preparing=True, began=now)
            hooked = bool(service.spec.hooks.before_start or service.spec.hooks.after_stop)
            return replace(service, unlaunched=hooked), [e.Prepare(service.run)]
        case e.Unblocked() if service.stop_plan and service.awaits_stop:
            return _begin_ladder(service, service.stop_plan, now)
        case e.TimePassed() if service.timer is not None and now >= service.timer:
            return _time_up(service, now)
        case e.Discovered(run) if run.number > service.launched:
            restarts = service.restarts + (service.phase is Phase.BACKOFF and not service.skips)
            service = replace(_without_run(service), number=run.number, restarts=restarts)
            service = replace(service, began=now, wanted=True)
            return replace(service, phase=Phase.STARTING, since=now, timer=None, steps={}), []
        case e.Resumed() if service.phase is Phase.KILLING:
            # The run may have ended while no daemon watched, so wait for its journal.
            timer = max(service.timer or now, now + _ADOPTION_WAIT)
            effects = [*_clean_up(service), e.Kill(service.run)]
            return replace(service, survived=False, timer=timer), effects
        case e.Resumed():
            return _time_the_start(service, now + _ADOPTION_WAIT), _standing_effects(service)
        case e.Paused(seconds) if service.phase is Phase.STARTING:
            return _time_the_start(
                replace(service, since=min(service.since + seconds, now)), now
            ), []
        case e.Reconfigured(spec) if spec != service.spec:
            return _time_the_start(replace(service, spec=spec), now), []
    return service, []


def _step_run(service: Service, event: e.RunEvent, now: float) -> Step:
    match event:
        case e.Delayed(why=why) if service.preparing:
            return replace(service, why_not=why, outside=True), []
        case e.Prepared() if service.preparing:
            service = replace(service, preparing=False, unlaunched=False, began=now, why_not="")
            service = _enter(service, Phase.STARTING, now)
            return _time_the_start(service, now), [e.Launch(service.run)]
        case e.Ended(exit=ended) if service.preparing:
            service = replace(service, preparing=False, unlaunched=True, began=now)
            return _after_last_process(service, ended, now)
        case e.LeaderFound(pid=pid) if service.live:
            return replace(service, pid=pid, skips=0), []
        case e.LeaderReplaced(pid=pid, exit=ended) if service.live:
            restarts = service.restarts + (ended.kind is not Kind.ASKED)
            return replace(service, pid=pid, last_exit=ended, restarts=restarts), []
        case e.BecameReady(epoch=epoch) if service.serving:
            return _enter(_ready(service, epoch), Phase.RUNNING, now), []
        case e.BecameUnready(why=why, outside=outside) if service.serving:
            return replace(service, ready=False, why_not=why, outside=outside), []
        case e.Ended(exit=ended):
            return _sweep(service, ended, now)
        case e.Drained() if service.stop_plan and service.phase is Phase.DRAINING:
            return (service, []) if service.needed else _terminate(service, service.stop_plan, now)
        case e.Emptied() if service.live and not service.cleaning:
            ended = service.exit or Exit(Kind.LOST, "ended unseen")
            return _after_last_process(service, ended, now)
        case e.CleanedUp() if service.cleaning and service.exit:
            return _close_run(service, service.exit, now)
    return service, []


def _ready(service: Service, epoch: str = "") -> Service:
    epoch = epoch or str(service.number)
    return replace(service, ready=True, was_ready=True, why_not="", epoch=epoch)


def _enter(service: Service, phase: Phase, now: float, timer: float | None = None) -> Service:
    if phase is service.phase:
        return replace(service, timer=timer)
    return replace(service, phase=phase, since=now, timer=timer, steps=_steps(service, now))


def _steps(service: Service, now: float) -> dict[str, float]:
    if service.phase not in LADDER:
        return service.steps
    name = service.phase.value
    return {**service.steps, name: service.steps.get(name, 0.0) + now - service.since}


def _time_the_start(service: Service, earliest: float) -> Service:
    """Set the `start_timeout` timer of a run that is starting, to `earliest` at the soonest."""
    if service.phase is not Phase.STARTING or service.stop_plan:
        return service
    timeout = service.spec.start_timeout
    return replace(service, timer=timeout and max(service.since + timeout, earliest))


def _want(service: Service, now: float) -> Service:
    if service.retired:
        return service
    if service.live or service.phase is Phase.WAITING or service.ready:
        return replace(service, wanted=True, again=service.stop_plan is not None)
    service = replace(service, spec=service.successor or service.spec, successor=None)
    return _enter(replace(service, wanted=True, streak=0), Phase.WAITING, now)


# The stop ladder: drain, stop signal, SIGKILL


def _stop(service: Service, plan: StopPlan, cause: Exit, now: float) -> Step:
    if service.preparing and service.unlaunched:
        service = _enter(replace(service, preparing=False, began=now), Phase.STARTING, now)
    if not service.live:
        effects: list[e.Effect] = [e.Abandon(service.run)] if service.preparing else []
        return _enter(_without_run(service), Phase.STOPPED, now), effects
    plan = plan.joined(service.stop_plan)
    service = replace(service, stop_plan=plan, exit=service.exit or cause, ready=False, why_not="")
    if service.phase is Phase.KILLING:
        return service, []
    if service.phase is Phase.CLEANING:
        return replace(service, timer=plan.hook_kill_at), _clean_up(service)
    if service.phase is Phase.TERMINATING or now >= plan.kill_at:
        return _terminate(service, plan, now)
    if service.phase is Phase.DRAINING and (now >= plan.term_at or not plan.drain_for):
        return _terminate(service, plan, now)
    may_drain = service.phase is Phase.RUNNING and plan.drain_for and plan.drain_at
    timer = min(plan.drain_at or plan.term_at, plan.term_at) if may_drain else plan.term_at
    return replace(service, timer=timer), [e.ArmDeadlines(service.run, plan)]


def _sweep(service: Service, ended: Exit, now: float) -> Step:
    """Record how the run ended, and stop the processes that it left."""
    first = service.exit or ended
    if first.code is None and first.signal is None:
        first = replace(first, code=ended.code, signal=ended.signal)
    service = replace(service, exit=first, ready=False, why_not="")
    if service.phase in (Phase.TERMINATING, Phase.KILLING, Phase.CLEANING):
        return service, []
    plan = service.stop_plan or order.configured(service.spec, first.cause, now, drain=False)
    return _terminate(service, plan, now)


def _begin_ladder(service: Service, plan: StopPlan, now: float) -> Step:
    # A service that has never been ready has taken no work.
    if service.phase is Phase.STARTING or not plan.drain_for or now >= plan.term_at:
        return _terminate(service, plan, now)
    plan = _brought_forward(plan, now + plan.drain_for)
    service = _enter(replace(service, stop_plan=plan), Phase.DRAINING, now, plan.term_at)
    return service, [e.ArmDeadlines(service.run, plan), e.Drain(service.run, plan)]


def _terminate(service: Service, plan: StopPlan, now: float) -> Step:
    plan = _brought_forward(plan, now) if service.phase is not Phase.TERMINATING else plan
    service = replace(service, stop_plan=plan)
    if now >= plan.kill_at:
        return _kill(service, now)
    service = _enter(service, Phase.TERMINATING, now, plan.kill_at)
    return service, [e.Terminate(service.run, plan)]


def _kill(service: Service, now: float) -> Step:
    return _enter(service, Phase.KILLING, now, now + KILL_WAIT), [e.Kill(service.run)]


def _brought_forward(plan: StopPlan, term_at: float) -> StopPlan:
    if term_at > plan.term_at:
        return plan
    return replace(plan, term_at=term_at, kill_at=min(plan.kill_at, term_at + plan.term_for))


def _time_up(service: Service, now: float) -> Step:
    if service.phase is Phase.BACKOFF:
        restarts = service.restarts + (not service.skips)
        return _enter(replace(service, restarts=restarts), Phase.WAITING, now), []
    if service.phase is Phase.KILLING and service.exit:
        report = e.Report(service.run, service.exit, _steps(service, now), survived=True)
        return replace(service, survived=True, timer=None), [report]
    if service.phase is Phase.CLEANING:
        return _kill(service, now)
    if service.stop_plan and service.phase is Phase.RUNNING:
        return _begin_ladder(replace(service, needed=True), service.stop_plan, now)
    if service.stop_plan:
        return _terminate(service, service.stop_plan, now)
    awaited = "had not finished" if service.spec.type == "oneshot" else "was not ready"
    cause = f"{awaited} after its start_timeout of {text.duration(service.spec.start_timeout or 0)}"
    ended = Exit(Kind.UNRESPONSIVE, cause + (f" ({service.why_not})" if service.why_not else ""))
    # However long it hung, it counts as a short run, so that `backoff` applies.
    return replace(service, began=now, timer=None), [e.GiveUp(service.run, ended)]


def _standing_effects(service: Service) -> list[e.Effect]:
    """Return the effects that are in progress in this state, which a new daemon must resume."""
    run, plan = service.run, service.stop_plan
    if service.preparing:
        return [e.Prepare(run)]
    if plan is None:
        return []
    match service.phase:
        case Phase.DRAINING:
            return [e.ArmDeadlines(run, plan), e.Drain(run, plan)]
        case Phase.TERMINATING:
            return [e.Terminate(run, plan)]
        case Phase.CLEANING:
            return _clean_up(service)
    return [e.ArmDeadlines(run, plan)]


# After a run


def _after_last_process(service: Service, ended: Exit, now: float) -> Step:
    hooks = service.spec.hooks
    if not hooks.after_stop:
        return _close_run(service, ended, now)
    plan = service.stop_plan or order.configured(service.spec, ended.cause, now, drain=False)
    kill_at = min(plan.hook_kill_at, now + hooks.timeout + order.HELPER_KILL_AFTER)
    service = replace(service, stop_plan=replace(plan, hook_kill_at=kill_at), exit=ended, pid=None)
    service = replace(service, cleaning=True, ready=False, why_not="", survived=False)
    service = _enter(service, Phase.CLEANING, now, kill_at)
    return service, _clean_up(service)


def _clean_up(service: Service) -> list[e.Effect]:
    plan, ended = service.stop_plan, service.exit
    return [e.CleanUp(service.run, plan, ended)] if service.cleaning and plan and ended else []


def _without_run(service: Service) -> Service:
    return replace(
        service,
        spec=service.successor or service.spec,
        successor=None,
        preparing=False,
        unlaunched=False,
        cleaning=False,
        pid=None,
        exit=None,
        stop_plan=None,
        needed=False,
        ready=False,
        why_not="",
        survived=False,
        again=False,
    )


def _close_run(service: Service, ended: Exit, now: float) -> Step:
    if ended.skipped and service.wanted:
        return _retry(service, ended.cause, now), [e.Abandon(service.run)]
    report = e.Report(service.run, ended, _steps(service, now))
    again = service.again
    # The sweep does not count: a crash that is slow to sweep is still a short run.
    lasted = now - service.began - sum(report.steps.values())
    streak = 0 if lasted > service.spec.backoff.reset else service.streak + 1
    service = replace(_without_run(service), last_exit=ended, streak=0 if again else streak)
    return replace(_decide(service, ended, again, now), steps={}, skips=0), [report]


def _retry(service: Service, why: str, now: float) -> Service:
    """Retry a skipped launch soon, whatever the restart policy. No exit is recorded."""
    wait = pacing.backoff(_FIRST_RETRY, _LONGEST_RETRY, service.skips)
    service = _enter(_without_run(service), Phase.BACKOFF, now, now + wait)
    return replace(service, skips=service.skips + 1, why_not=f"nodectl {why}", steps={})


def _decide(service: Service, ended: Exit, again: bool, now: float) -> Service:
    """Choose what follows a run: a restart, a backoff, or the phase stopped, done or failed."""
    spec = service.spec
    if not service.wanted:
        return _enter(service, Phase.STOPPED, now)
    if again:
        return _enter(service, Phase.WAITING, now)
    if spec.type == "oneshot" and ended.kind is Kind.FINISHED:
        return _enter(_ready(service), Phase.DONE, now)
    if not exits.restarts(spec.restart, ended):
        return _enter(service, Phase.FAILED if ended.failed else Phase.DONE, now)
    if spec.backoff.limit is not None and service.streak > spec.backoff.limit:
        why = f"gave up after {text.counted(spec.backoff.limit, 'restart')} in a row"
        return _enter(replace(service, why_not=why), Phase.FAILED, now)
    wait = exits.delay(spec.backoff, ended, service.streak, f"{service.run} {now}")
    service = _enter(service, Phase.BACKOFF, now, now + wait)
    return service if wait else _time_up(service, now)[0]
