"""Drives the core through a series of events, with time as an argument."""

from hypothesis import HealthCheck, settings

from nodectl.core import events as e
from nodectl.core import exits
from nodectl.core import node as core
from nodectl.core.order import StopRequest
from nodectl.core.spec import ServiceSpec

CRASH = exits.of_process(7, None, ours=False, oom=False)
CLEAN = exits.of_process(0, None, ours=False, oom=False)


def spec(name, **fields):
    return ServiceSpec(name, name.partition(".")[0], **{"command": ("run",), **fields})


class Story:
    """A node whose launches succeed at once, and the steps of its stops with their times."""

    def __init__(self, *specs, strict_for=0, ready=True):
        self.now = 0.0
        self.node = core.new(specs, 0.0, strict_for)
        self.ready = ready
        self.steps = []
        self.post(e.StartAsked(tuple(one.name for one in specs)))

    def __getitem__(self, name):
        return self.node.services[name]

    def post(self, event):
        outcome = core.step(self.node, event, self.now)
        self.node = outcome.node
        for effect in outcome.effects:
            if isinstance(effect, e.Prepare):
                self.post(e.Prepared(effect.run))
            elif isinstance(effect, e.Launch) and self.ready:
                self.post(e.BecameReady(effect.run))
            elif isinstance(effect, e.Drain | e.Terminate | e.Kill):
                self.steps.append((self.now, type(effect).__name__.lower(), effect.run.service))
            elif isinstance(effect, e.Report):
                self.report = effect

    def wait(self, seconds):
        until = self.now + seconds
        while True:
            timers = [(s.timer, n) for n, s in self.node.services.items() if s.timer is not None]
            self.now, name = min([*timers, (until, "~")])
            if name == "~":
                return
            self.post(e.TimePassed(name))

    def shut_down(self, **request):
        self.post(e.ShutdownAsked(StopRequest("me", **request)))

    def stop(self, *names, then_start=False, **request):
        self.post(e.StopAsked(names, StopRequest("me", **request), then_start))

    def reload(self, *specs):
        self.post(e.Reloaded(specs, "me"))

    def end(self, name, ended=CLEAN):
        run = self[name].run
        self.post(e.Ended(run, ended))
        self.post(e.Emptied(run))

    def crash_loop(self, name, times):
        """The wait after each of so many crashes."""
        waits = []
        for _ in range(times):
            self.end(name, CRASH)
            waits.append(self[name].timer - self.now)
            self.wait(waits[-1] + 1e-6)
        return waits


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
