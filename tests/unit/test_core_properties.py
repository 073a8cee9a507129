"""The core's invariants, over random services and events, in a small model of the world."""

import collections
import json
import math
from random import Random

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from nodectl.core import events as e
from nodectl.core import node as core
from nodectl.core import order
from nodectl.core.exits import Exit, Kind
from nodectl.core.ids import RunId
from nodectl.core.order import KILL_WAIT, StopRequest
from nodectl.core.service import LADDER, UP, Phase
from nodectl.core.spec import Backoff, Hooks, ServiceSpec, Stop
from story import seeded

GROUPS = "abcd"
EXITS = [
    Exit(Kind.FINISHED, "exited with code 0", 0),
    Exit(Kind.CRASHED, "exited with code 7", 7),
    Exit(Kind.SIGNALLED, "killed by SIGKILL", signal=9),
    Exit(Kind.UNRESPONSIVE, "failed its liveness probe"),
    Exit(Kind.DRAINED, "was drained", 0),
    Exit(Kind.REJECTED, "was turned away"),
]
GRACES = [None, None, None, 0.0, 3.0, 120.0]
ROUNDING = 1e-6


def random_specs(random):
    specs = []
    groups = random.sample(GROUPS, random.randint(1, len(GROUPS)))
    for index, group in enumerate(groups):
        shared = {
            "group": group,
            "command": (random.choice(["old", "old", "new"]),),
            "after": tuple(earlier for earlier in groups[:index] if random.random() < 0.5),
            "type": random.choice(["simple"] * 10 + ["oneshot", "forking"]),
            "essential": random.random() < 0.07,
            "required": random.random() < 0.8,
            "restart": random.choice(["always", "on-failure", "on-failure", "never"]),
            "backoff": Backoff(limit=random.choice([None, None, 0, 2])),
            "stop": Stop(
                timeout=random.choice([0.0, 1.0, 10.0]),
                drain=random.choice([(), ("drain",)]),
                drain_timeout=random.choice([0.0, 2.0, 30.0]),
            ),
            "hooks": Hooks(
                *(random.choice([(), (), ("hook",)]) for _ in range(2)), random.choice([0.5, 30.0])
            ),
            "start_timeout": random.choice([None, None, 5.0]),
            "autostart": random.random() < 0.9,
        }
        names = random.choice([[group]] * 4 + [[f"{group}.0"], [f"{group}.0", f"{group}.1"]])
        specs += [ServiceSpec(name, **shared) for name in names]
    return tuple(specs)


class World:
    """Answers the core's effects, and checks every step against its own account of things."""

    def __init__(self, specs, strict_for=0.0):
        self.now = 0.0
        self.node = core.new(specs, self.now, strict_for)
        self.config = specs
        self.preparing = {}
        self.alive = {}
        """By service, the run that has a process."""
        self.cleaning = set()
        """The runs of `alive` whose only process is the `after_stop` hook."""
        self.ready = set()
        self.numbered = set()
        self.hooked = set()
        self.forbidden = set()
        self.shut = False
        self.deadlines = {}
        self.told = {}
        self.signalled = set()
        self.survivors = set()
        self.reports = collections.Counter()
        self.past = []
        self.effects = []
        self.start([spec.name for spec in specs])

    # What operators do

    def start(self, names):
        self.forbidden -= set(names)
        self.post(e.StartAsked(tuple(names)))

    def stop(self, names, request, then_start=False):
        self.forbidden = self.forbidden - {*names} if then_start else self.forbidden | {*names}
        self.post(e.StopAsked(tuple(names), request, then_start))
        if not self.shut:
            self.expect_ends(names, request)

    def shut_down(self, request):
        joins = self.shut and request.bare
        self.shut = True
        self.post(e.ShutdownAsked(request))
        if not joins:
            self.expect_ends(list(self.alive), request)

    def reload(self, specs):
        if not self.shut:
            old, new = ({spec.name for spec in some} for some in (self.config, specs))
            self.forbidden = (self.forbidden - (new - old)) | (old - new)
            self.config = specs
        self.post(e.Reloaded(specs, "test"))

    def expect_ends(self, names, request):
        for name in self.alive.keys() & names:
            kill_at = self.node.services[name].stop_plan.end_at
            assert request.grace is None or kill_at <= self.now + request.grace

    # What happens

    def wait(self, seconds):
        until = self.now + seconds
        while due := [
            (service.timer, name)
            for name, service in self.node.services.items()
            if service.timer is not None and service.timer <= until
        ]:
            timer, name = min(due)
            self.now = max(self.now, timer)
            before = self.node
            self.post(e.TimePassed(name))
            assert self.node != before, "a timer rang in vain"
        self.now = until
        self.check_state()

    def prepared(self, run):
        self.post(e.Prepared(run))

    def became_ready(self, run):
        if self.node.services[run.service].spec.type == "oneshot":
            self.post(e.Ended(run, EXITS[0]))
            self.gone(run)
        else:
            self.ready.add(run.service)
            self.post(e.BecameReady(run))

    def became_unready(self, run):
        self.ready.discard(run.service)
        self.post(e.BecameUnready(run, "no answer"))

    def emptied(self, run):
        del self.alive[run.service]
        self.post(e.CleanedUp(run) if run in self.cleaning else e.Emptied(run))
        assert self.reports[run] == (
            run.service not in self.alive or self.alive[run.service] != run
        )

    def gone(self, run):
        """Its last process ends, and so does the hook that follows."""
        while self.alive.get(run.service) == run:
            self.emptied(run)

    def settle(self):
        """Let everything that can start become ready."""
        for _ in range(len(GROUPS) + 1):
            for run in list(self.preparing.values()):
                self.prepared(run)
            for run in list(self.alive.values()):
                if self.node.services[run.service].phase is Phase.STARTING:
                    self.became_ready(run)

    def replace_daemon(self, lose_a_launch):
        """The new one reads the stored state, which may be from just before a launch."""
        stored = json.dumps(msgspec.to_builtins(self.node))
        assert msgspec.convert(json.loads(stored), core.Node) == self.node
        if lose_a_launch and self.preparing:
            name, run = self.preparing.popitem()
            self.alive[name] = run
            self.post(e.Discovered(run))
            assert self.node.services[name].run == run
        for name, service in list(self.node.services.items()):
            # The journal of the last run may still be there, whether or not it has ended.
            if last := self.alive.get(name) or (
                service.preparing and RunId(name, service.number - 1)
            ):
                self.expect_no_change(e.Discovered(last))
        for run in self.deadlines:  # A keeper that was told to kill gets a second look.
            if run.service in self.alive and self.node.services[run.service].phase == "killing":
                self.deadlines[run] = max(self.deadlines[run], self.now + 1 - KILL_WAIT)
        self.survivors.clear()
        self.post(e.Resumed())

    def expect_no_change(self, event):
        assert core.step(self.node, event, self.now) == core.Outcome(self.node, [], [])

    def misfire(self, random):
        """An event comes again, or late, or a timer rings early."""
        event = random.choice(self.past)
        current = [*self.alive.values(), *self.preparing.values()]
        if isinstance(event, e.RunEvent) and event.run not in current:
            self.expect_no_change(event)
        elif isinstance(event, e.Prepared | e.Ended | e.Drained | e.TimePassed):
            self.post(event)

    def act(self, random, configs):
        names = list(self.node.services)
        some = random.sample(names, min(len(names), random.randint(1, 2)))
        request = StopRequest("test", "", random.choice(GRACES), random.random() < 0.8)
        acts = [
            (4, lambda: self.wait(random.choice([0.05, 0.5, 2, 11, 45]))),
            (3, self.settle),
            (2, lambda: self.start([name for name in some if not self.is_retired(name)])),
            (2, lambda: self.stop(some, request)),
            (1, lambda: self.stop([n for n in some if not self.is_retired(n)], request, True)),
            (2, lambda: self.reload(random.choice(configs))),
            (2 if self.shut else 0.2, lambda: self.shut_down(request)),
            (1, lambda: self.replace_daemon(random.random() < 0.5)),
            (2, lambda: self.misfire(random)),
        ]
        if self.preparing:
            coming = random.choice(list(self.preparing.values()))
            acts += [
                (3, lambda: self.prepared(coming)),
                (0.5, lambda: self.post(e.Delayed(coming, "the head is away"))),
                (0.5, lambda: self.post(e.Ended(coming, EXITS[-1]))),
            ]
        if self.alive:
            run = random.choice(list(self.alive.values()))
            acts += [
                (2, lambda: self.became_ready(run)),
                (1, lambda: self.became_unready(run)),
                (0.5, lambda: self.post(e.LeaderFound(run, 42))),
                (2, lambda: self.post(e.Ended(run, random.choice(EXITS)))),
                (2, lambda: self.post(e.Drained(run))),
                (8 if run in self.signalled else 0.5, lambda: self.emptied(run)),
            ]
        weights, choices = zip(*acts, strict=True)
        random.choices(choices, weights)[0]()

    def is_retired(self, name):
        return all(spec.name != name for spec in self.config)

    # The invariants

    def post(self, event):
        before = self.node
        outcome = core.step(before, event, self.now)
        self.node = outcome.node
        self.past.append(event)
        for effect in outcome.effects:
            self.effects.append((self.now, effect))
            self.perform(effect, before)
        self.shut |= self.node.shutdown is not None
        self.check_state()
        for effect in outcome.effects:
            if isinstance(effect, e.GiveUp):
                self.post(e.Ended(effect.run, effect.exit))

    def perform(self, effect, before):
        run, name = effect.run, effect.run.service
        if isinstance(effect, e.Prepare | e.Launch):
            assert not self.shut and name not in self.forbidden, "a start after a stop"
            assert name not in self.alive, "two runs at once"
        match effect:
            case e.Prepare() if self.preparing.get(name) != run:
                assert run not in self.numbered, "two runs share a number"
                spec = self.node.services[name].spec
                assert spec in self.config
                needed = {other.name for other in self.config if other.group in spec.after}
                assert needed <= self.ready, "started before what it comes after was ready"
                self.numbered.add(run)
                self.hooked |= {run} if spec.hooks.before_start else set()
                self.preparing[name] = run
                self.ready.discard(name)
            case e.Abandon():
                assert self.preparing.pop(name) == run
                assert run not in self.hooked, "abandoned while its hook may run"
            case e.Launch():
                assert self.preparing.pop(name) == run
                self.alive[name] = run
            case e.Report(survived=True):
                assert self.alive[name] == run
                self.survivors.add(run)
            case e.Report(exit=ended):
                assert name not in self.alive, "reported gone while a process lives"
                self.reports[run] += 1
                self.preparing.pop(name, None)
                self.ready.discard(name)
                if ended.kind is Kind.FINISHED and before.services[name].spec.type == "oneshot":
                    self.ready.add(name)
            case e.GiveUp():
                assert not before.services[name].ready
            case e.CleanUp(plan=plan):
                if run not in self.cleaning:
                    assert name not in self.alive, "the hook runs while a process lives"
                    self.preparing.pop(name, None)
                    self.survivors.discard(run)
                    self.ready.discard(name)
                    self.cleaning.add(run)
                    self.signalled.add(run)
                    self.alive[name], self.deadlines[run] = run, math.inf
                if self.deadlines[run] > self.now:
                    self.deadlines[run] = min(self.deadlines[run], max(plan.hook_kill_at, self.now))
            case e.ArmDeadlines() | e.Drain() | e.Terminate() | e.Kill():
                if self.preparing.get(name) == run:  # Stopped during its `before_start` hook.
                    self.alive[name] = self.preparing.pop(name)
                assert self.alive[name] == run
                self.note_stop(effect)

    def note_stop(self, effect):
        run = effect.run
        self.ready.discard(run.service)
        if isinstance(effect, e.Drain):
            assert run not in self.signalled, "drained after its stop signal"
        if isinstance(effect, e.Terminate | e.Kill):
            self.signalled.add(run)
        if not isinstance(effect, e.Kill):
            times = (effect.plan.term_at, effect.plan.kill_at)
            earlier = self.told.get(run, times)
            assert times[0] <= earlier[0] and times[1] <= earlier[1], "a deadline went back"
            assert times[0] <= times[1] + ROUNDING
            self.told[run] = times
        kill_at = self.now if isinstance(effect, e.Kill) else effect.plan.kill_at
        self.deadlines.setdefault(run, math.inf)
        if not isinstance(effect, e.Kill) or self.deadlines[run] > self.now:
            self.deadlines[run] = min(self.deadlines[run], kill_at)

    def check_state(self):
        services = self.node.services
        live = {name: service.run for name, service in services.items() if service.live}
        assert live == self.alive, "stopped while a process lives, or the other way round"
        assert {name: s.run for name, s in services.items() if s.preparing} == self.preparing
        left = set(self.alive.values()) - self.survivors
        assert self.node.over == (self.shut and not left)
        for run in left & self.deadlines.keys():
            assert self.now <= self.deadlines[run] + KILL_WAIT + ROUNDING, "a stop did not end"
        for name, service in services.items():
            assert not service.ready or name in self.ready
            if service.live and (self.shut or name in self.forbidden):
                assert service.run in self.deadlines, "a stop was forgotten"
            if service.phase in LADDER or service.phase is Phase.BACKOFF or service.awaits_stop:
                assert service.timer is not None or service.survived
        self.check_nothing_waits_in_vain()

    def check_nothing_waits_in_vain(self):
        services = self.node.services.values()
        for service in services:
            if service.awaits_start:
                assert any(
                    (other.spec.group in service.spec.after and not other.ready)
                    or (other.spec.group == service.spec.group and other.retired)
                    for other in services
                ), f"nothing holds up the start of {service.spec.name}"
        stopping = [service for service in services if service.stop_plan and not service.survived]
        assert not stopping or any(service.phase not in UP for service in stopping), "a deadlock"


@seeded(400)
@given(st.integers(0, 2**32))
def test_the_invariants_hold_whatever_happens(seed):
    random = Random(seed)
    configs = [random_specs(random) for _ in range(3)]
    world = World(configs[0], strict_for=random.choice([0.0, 0.0, 20.0]))
    for _ in range(80):
        world.act(random, configs)
    world.shut_down(StopRequest("test"))
    world.wait(len(GROUPS) * 160)
    assert world.node.over
    for run in list(world.alive.values()):
        world.gone(run)
    assert {service.phase for service in world.node.services.values()} <= {Phase.STOPPED}


@seeded(200)
@given(st.integers(0, 2**32))
def test_a_stop_goes_in_reverse_order_and_within_the_longest_stop(seed):
    """Whether services end at once, late or only by SIGKILL, and if some were stopping already."""
    random = Random(seed)
    specs = tuple(msgspec.structs.replace(s, essential=False) for s in random_specs(random))
    after = order.graph(specs)
    group = {spec.name: spec.group for spec in specs}
    world = World(specs)
    world.settle()
    assert all(service.ready for service in world.node.services.values())

    def check_and_answer():
        for name, run in list(world.alive.items()):
            phase = world.node.services[name].phase
            later = [group[other] for other in world.alive]
            assert phase in UP or group[name] not in order.dependencies_of(later, after)
            if phase is Phase.KILLING or (
                phase in LADDER - {Phase.DRAINING} and random.random() < 0.1
            ):
                world.emptied(run)
            elif phase is Phase.DRAINING and random.random() < 0.1:
                world.post(e.Drained(run))

    if random.random() < 0.5:
        world.shut_down(StopRequest("test"))
    else:
        for stage in reversed(order.stages(after)):
            world.stop([name for name in group if group[name] in stage], StopRequest("test"))
    while world.alive:
        assert world.now <= order.longest_stop(specs) + 1
        check_and_answer()
        world.wait(0.5)
    drained = {effect.run.service for _, effect in world.effects if isinstance(effect, e.Drain)}
    assert drained == {spec.name for spec in specs if spec.drains and spec.stop.drain_timeout} - {
        spec.name for spec in specs if spec.type == "oneshot"
    }


@seeded(200)
@given(st.integers(0, 2**32))
@example(1716)  # Replicas left by earlier configs form a cycle.
@example(2998)  # The order changes under a stop.
def test_after_any_reloads_the_node_runs_the_last_config(seed):
    random = Random(seed)
    plain = {"essential": False, "type": "simple", "autostart": True, "start_timeout": None}
    configs = [
        tuple(msgspec.structs.replace(spec, **plain) for spec in random_specs(random))
        for _ in range(3)
    ]
    world = World(configs[0])
    for _ in range(6):
        if random.random() < 0.6:
            world.settle()
        world.reload(random.choice(configs))
        world.wait(random.choice([0, 1, 200]))
        for run in list(world.alive.values()):
            if run in world.signalled and random.random() < 0.5:
                world.emptied(run)
    world.wait(1000)
    for run in list(world.survivors & set(world.alive.values())):
        world.gone(run)
    world.settle()
    running = {name: s.spec for name, s in world.node.services.items() if s.ready}
    assert running == {spec.name: spec for spec in world.config}
    assert running.keys() == world.node.services.keys()
