"""The rules between the services of a node: `step(node, event, now) -> Outcome`.

The rules:

1. A service starts once all its dependencies (`after`) are ready.
2. A service stops once those of its dependents that are stopping too are gone.
3. Once a shutdown is asked for, nothing starts, and a second request can only speed it up.
4. The node ends with an essential service, or with a required one that fails its first launch.
5. If `run` was given a COMMAND, the node exits with 0 only if that COMMAND did.
6. When a service comes back without its data, those that name it in `restart_with` are restarted.
7. When a head's Ray ends, the changes that a reload held back are applied: see `reloads.py`.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import order, reloads
from nodectl.core import service as machine
from nodectl.core.exits import Exit, Kind
from nodectl.core.ids import RunId
from nodectl.core.order import StopRequest
from nodectl.core.service import Phase, Service
from nodectl.core.spec import ServiceSpec


class Shutdown(Struct, frozen=True):
    request: StopRequest
    code: int
    began: float
    culprit: str | None = None
    """The service whose end caused the shutdown, if one did."""


class Node(Struct, frozen=True):
    services: dict[str, Service]
    strict_until: float = 0.0
    """Until this time, or until the node is first ready, a failed first launch ends the node."""
    shutdown: Shutdown | None = None
    departed: dict[str, int] = {}
    """The last run number of each removed service. If the name returns, numbering goes on."""
    any_blocked: bool = True
    """False only if no service waits for another. Most steps can then skip a scan of them all."""

    @property
    def over(self) -> bool:
        return self.shutdown is not None and all(
            service.survived or not service.live for service in self.services.values()
        )


class Outcome(Struct, frozen=True):
    node: Node
    effects: list[e.Effect]
    changes: list[tuple[Service, Service]]
    """Each service before and after each of its transitions."""


def new(specs: Iterable[ServiceSpec], now: float, strict_for: float = 0.0) -> Node:
    return Node({spec.name: Service(spec, since=now) for spec in specs}, now + strict_for)


def step(node: Node, event: e.NodeEvent, now: float) -> Outcome:
    turn = _Turn(node, now)
    turn.take(event)
    turn.apply_held()
    turn.unblock()
    node = Node(turn.services, turn.strict_until, turn.shutdown, turn.departed, turn.any_blocked)
    return Outcome(node, turn.effects, turn.changes)


def latest_graph(services: Iterable[Service]) -> order.Graph:
    """Return the dependencies of the newest config, with no cycle even during a reload."""
    retired_first = sorted(services, key=lambda service: not service.retired)
    return order.untangled(order.graph(s.successor or s.spec for s in retired_first))


class _Turn:
    """The working copy of a node during one step."""

    def __init__(self, node: Node, now: float) -> None:
        self.node = node
        self.now = now
        self.services = node.services.copy()
        self.strict_until = node.strict_until
        self.shutdown = node.shutdown
        self.departed = node.departed
        self.effects: list[e.Effect] = []
        self.changes: list[tuple[Service, Service]] = []
        self.may_unblock = self.head_ended = False
        self.any_blocked = node.any_blocked

    def take(self, event: e.NodeEvent) -> None:
        match event:
            case e.RunEvent(run):
                self.tell(run.service, event)
            case e.Discovered(run):
                self.discover(run)
            case e.TimePassed(name):
                self.tell(name, event)
            case e.Resumed():
                self.tell_each(list(self.services), event)
                self.may_unblock = True
            case e.Paused():
                self.tell_each(list(self.services), event)
            case e.ShutdownAsked(request, code):
                self.shut_down(request, code)
            case _ if self.shutdown:
                pass
            case e.StartAsked(names):
                self.tell_each(names, event)
            case e.StopAsked(names, request, then_start):
                self.stop(names, request)
                self.tell_each(names if then_start else (), e.StartAsked())
            case e.Reloaded(specs, by):
                self.reload(specs, StopRequest(by, "reload"))

    def tell_each(self, names: Iterable[str], event: e.ServiceEvent) -> None:
        for name in names:
            self.tell(name, event)

    def tell(self, name: str, event: e.ServiceEvent) -> None:
        if (before := self.services.get(name)) is None:
            return
        after, effects = machine.step(before, event, self.now)
        self.effects += effects
        if after is before:
            return
        self.services[name] = after
        self.changes.append((before, after))
        self.may_unblock |= _blocking_facts(before) != _blocking_facts(after)
        self.any_blocked |= after.awaits_start or after.awaits_stop
        self.head_ended |= before.serving and not after.serving and reloads.is_head(before.spec)
        if after.retired and not after.live:
            del self.services[name]
            self.departed = {**self.departed, name: after.number}
            self.may_unblock = True
        if before.was_ready and after.epoch != before.epoch and not self.shutdown:
            self.restart_followers(after.spec)
        for effect in effects:
            if isinstance(effect, e.Report) and not effect.survived:
                self.judge(after, effect.exit)

    def restart_followers(self, leader: ServiceSpec) -> None:
        names = [
            name
            for name, s in self.services.items()
            if leader.group in s.spec.restart_with and s.in_effect
        ]
        if names:
            self.stop(names, StopRequest("nodectl", f"{leader.name} has lost its state"))
            self.tell_each(names, e.StartAsked())

    def judge(self, service: Service, ended: Exit) -> None:
        """Shut the node down, or set its exit code, if the end of this run calls for that."""
        spec = service.spec
        if self.shutdown:
            if spec.attached and not (self.shutdown.culprit and self.shutdown.code):
                self.shutdown = replace(self.shutdown, code=ended.status)
            return
        unproven = spec.required and not service.was_ready and ended.kind is not Kind.ASKED
        if spec.attached or (spec.essential and service.phase in (Phase.DONE, Phase.FAILED)):
            request = StopRequest("nodectl", f"{spec.name} {ended.cause}")
            self.shut_down(request, 0 if ended.kind is Kind.DRAINED else ended.status, spec.name)
        elif unproven and service.wanted and self.now < self.strict_until:
            self.shut_down(StopRequest("nodectl", f"{spec.name} failed to start"), 1, spec.name)

    def shut_down(self, request: StopRequest, code: int, culprit: str | None = None) -> None:
        if self.shutdown and request.bare:
            return
        if not self.shutdown:
            others = (service for name, service in self.services.items() if name != culprit)
            unrun = any(service.spec.attached and not service.live for service in others)
            self.shutdown = Shutdown(request, code or int(unrun), self.now, culprit)
        self.stop(list(self.services), request)

    def stop(self, names: Iterable[str], request: StopRequest) -> None:
        named = dict.fromkeys(names)
        chosen = [self.services[name] for name in named if name in self.services]
        live = [service.spec for service in chosen if service.may_have_processes]
        under_way = [
            (service.spec.group, service.stop_plan.end_at)
            for service in self.services.values()
            if service.stop_plan and not service.survived and service.spec.name not in named
        ]
        plans = order.plan(live, self.graph(), request, self.now, under_way)
        at_once = order.StopPlan(request.reason, 0.0, 0.0, self.now, self.now)
        for service in chosen:
            name = service.spec.name
            self.tell(name, e.StopPlanned(plans.get(name, at_once), request.cause))

    def discover(self, run: RunId) -> None:
        """Adopt a run that has a keeper but is not in the stored state."""
        known = self.services.get(run.service)
        if run.number <= (known.launched if known else self.departed.get(run.service, 0)):
            return
        if not known:
            unknown = ServiceSpec(run.service, run.service, command=(), required=False)
            self.services[run.service] = Service(unknown, retired=True)
        self.tell(run.service, e.Discovered(run))
        if self.shutdown:
            self.stop([run.service], self.shutdown.request)
        elif self.services[run.service].retired:
            self.stop([run.service], StopRequest("nodectl", "it is not in the config"))

    def reload(self, specs: Sequence[ServiceSpec], request: StopRequest) -> None:
        difference = reloads.compare(self.node.services, specs)
        wanted = [name for name in difference.restarted if self.services[name].wanted]
        fresh = _first_starts(self.node, specs)
        for name in self.services.keys() - {spec.name for spec in specs}:
            self.services[name] = replace(self.services[name], retired=True)
        self.stop([*difference.removed, *difference.restarted], request)
        for spec in specs:
            name, number = spec.name, self.departed.get(spec.name, 0)
            old = self.services.get(name) or Service(spec, since=self.now, number=number)
            if old.stop_plan and (old.successor or old.retired or name in difference.restarted):
                self.services[name] = replace(old, successor=spec, retired=False)
            else:
                now = reloads.in_place(old, spec, held=name in difference.waiting)
                later = None if now == spec else spec
                self.services[name] = replace(old, successor=later, retired=False)
                self.tell(name, e.Reconfigured(now))
        self.tell_each([*fresh, *wanted], e.StartAsked())
        self.may_unblock = True

    def apply_held(self) -> None:
        if self.head_ended and not self.shutdown:
            names = reloads.released(self.services.values())
            self.stop(names, StopRequest("nodectl", "reload"))
            self.tell_each(names, e.StartAsked())

    def graph(self) -> order.Graph:
        services = self.services.values()
        running = order.graph(service.spec for service in services)
        # In the middle of a reload, old and new specs may each wait for the other.
        mixed = any(service.successor or service.retired for service in services)
        return latest_graph(services) if mixed and order.cycle(running) else running

    def unblock(self) -> None:
        """Send `Unblocked` to each service that was waiting to start or stop, and now may."""
        if not self.may_unblock:
            return
        if self.strict_until and all(
            s.ready or not (s.wanted and s.spec.required) for s in reversed(self.services.values())
        ):
            self.strict_until = 0.0
        if not self.any_blocked:
            return
        services = list(self.services.values())
        if starting := [s.spec for s in services if s.awaits_start]:
            unready = {s.spec.group for s in services if not s.ready and not s.retired}
            # A new replica may need the port of the service that it replaces.
            leaving = {s.spec.group for s in services if s.leaving}
            for spec in starting:
                if unready.isdisjoint(spec.after) and spec.group not in leaving:
                    self.tell(spec.name, e.Unblocked())
        if stopping := [s.spec for s in services if s.awaits_stop]:
            busy = {s.spec.group for s in services if s.stop_plan and not s.survived}
            needed = order.dependencies_of(busy, self.graph())
            self.tell_each([s.name for s in stopping if s.group not in needed], e.Unblocked())
        self.any_blocked = any(s.awaits_start or s.awaits_stop for s in self.services.values())


def _first_starts(node: Node, specs: Sequence[ServiceSpec]) -> list[str]:
    """Return the new instances that a reload starts.

    A service that has never run because `autostart` was off counts as new.
    """
    present = [service for service in node.services.values() if not service.leaving]
    active = {s.spec.group for s in present if s.wanted}
    at_rest = {s.spec.group for s in present if s.spec.autostart or s.number} - active
    old = {s.spec.name for s in present if s.spec.group in active}
    free = [spec for spec in specs if spec.group not in at_rest]
    starting = [spec.name for spec in free if spec.group in active or spec.autostart]
    return [name for name in order.with_needs(free, starting) if name not in old]


def _blocking_facts(service: Service) -> tuple[bool, ...]:
    """Return the facts about a service on which `unblock` depends."""
    ending = service.stop_plan is not None and not service.survived
    waits = service.awaits_start, service.awaits_stop
    return service.ready, service.wanted, *waits, ending, service.successor is not None
