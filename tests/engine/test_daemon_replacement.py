"""A daemon may be replaced at any moment, and the same things follow as if it had not been."""

import collections
import tempfile
from random import Random

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from nodectl.core.order import StopRequest
from nodectl.core.spec import Hooks, Probe, ServiceSpec, Stop, Timing
from simulation import simulated
from story import seeded

STEP = 2.0
"""Long enough for all that a step sets off. No deadline falls near the start of a step."""
PROBE = Probe("exec", ("probe",), Timing(interval=0.02, timeout=1e6, failures=2))
MOMENTS = ["never", "before the step", "before the state is stored", "after it is stored"]


def random_specs(random):
    specs = []
    for name in "abc"[: random.randint(1, 3)]:
        kind = random.choice(["simple"] * 4 + ["forking", "oneshot"])
        probes = [random.choice([None, PROBE, PROBE]) for _ in range(2)]
        spec = ServiceSpec(
            name,
            name,
            command=(kind.replace("forking", "forks"), random.choice(["polite", "deaf"])),
            type=kind,
            ready=None if kind == "oneshot" else probes[0],
            live=None if kind == "oneshot" else probes[1],
            after=tuple(other.name for other in specs if random.random() < 0.3),
            stop=Stop(timeout=2.6, drain=random.choice([(), ("drain",)]), drain_timeout=6.5),
            hooks=Hooks(*(random.choice([(), (), ("hook",)]) for _ in range(2)), timeout=1e6),
        )
        specs.append(replace(spec, backoff=replace(spec.backoff, first=0.01, max=0.01)))
    return tuple(specs)


def choose_step(world, random):
    """Return something that a process does, and something that an operator asks for."""
    names, request = [random.choice(list(world.engine.node.services))], StopRequest("test")
    operations, draw = world.operations, random.random()
    if draw < 0.75 and (running := world.running()):
        keeper = world.keepers[random.choices(running, [4 if "+" in r else 1 for r in running])[0]]
        code = random.choice([0, 7])
        return lambda: keeper.exit(code), None
    if draw < 0.8:
        return lambda: None, None
    if draw < 0.81:
        return None, lambda: operations.shut_down(request, wait=False)
    return None, random.choice(
        [
            lambda: operations.start(names, "test", None),
            lambda: operations.stop(names, request, wait=False),
            lambda: operations.restart(names, request, False, None),
        ]
    )


def take_step(world, random, moment):
    began = world.now
    happen, ask = choose_step(world, random)
    if happen and moment == "before the step":
        world.kill_daemon()
        happen()
        world.start_daemon()
    else:
        happen() if happen else world.run(ask())
        if moment != "never":
            world.wait(0.1 if moment == "after it is stored" else 0.015)
            world.kill_daemon()
            world.start_daemon()
    world.wait(began + STEP - world.now)


def observe(world):
    """All that should not depend on the daemon. Times may differ by a little, so they are out."""
    told = collections.defaultdict(list)
    for event in world.events():
        if event.kind != "node":
            report = event.report and replace(event.report, steps=sorted(event.report.steps))
            told[event.service].append((event.kind, event.run, report))
    state = world.engine.state
    return {
        "spawned": sorted(world.spawned),
        "running": world.running(),
        "history": dict(told),
        "services": [
            (s.phase, s.ready, s.restarts, s.why_not) for s in state.node.services.values()
        ],
        "tallies": {name: replace(t, stop_seconds=0) for name, t in state.tallies.items()},
    }


def play(seed, moments):
    random = Random(seed)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        simulated(folder, random_specs(random)) as world,
    ):
        world.wait(STEP)
        seen = []
        for moment in moments:
            take_step(world, random, moment)
            seen.append(observe(world))
        return seen


@seeded(120)
@given(st.integers(0, 2**32))
def test_the_same_probes_helpers_and_reports_follow_whenever_the_daemon_is_replaced(seed):
    moments = Random(seed + 1).choices(MOMENTS, k=25)
    undisturbed = play(seed, ["never"] * len(moments))
    for step, (expected, found) in enumerate(zip(undisturbed, play(seed, moments), strict=True)):
        assert found == expected, (step, moments[step])


def test_a_drain_command_that_failed_unwatched_is_reported_though_the_service_is_long_gone(
    tmp_path,
):
    spec = ServiceSpec("a", "a", ("polite",), stop=Stop(drain=("drain",)))
    with simulated(tmp_path, (spec,)) as world:
        world.wait(1)
        world.run(world.operations.stop(["a"], StopRequest("test"), wait=False))
        world.wait(1)
        world.kill_daemon()
        world.keepers["a@1+drain"].exit(7)
        world.now += 31
        world.keepers["a@1"].send_signals(world.now)
        world.start_daemon()
        world.wait(1)
        fault = world.engine.state.reports["a"].drain_fault
        assert fault == "the drain command exited with code 7: said 7"
        assert world.spawned == ["a@1", "a@1+drain"]
        assert not list((tmp_path / "runs").iterdir())


def test_start_timeout_and_the_timeouts_of_hooks_do_not_begin_again_with_a_new_daemon(tmp_path):
    hooks = Hooks(("before",), ("after",), timeout=6.0)
    spec = ServiceSpec(
        "a", "a", ("polite",), ready=PROBE, start_timeout=10.0, hooks=hooks, restart="never"
    )

    def wait_through_a_replacement(seconds):
        world.wait(seconds / 2)
        world.kill_daemon()
        world.start_daemon()
        world.wait(seconds / 2)

    with simulated(tmp_path, (spec,)) as world:
        wait_through_a_replacement(5)
        world.keepers["a@1+before_start"].exit(0)
        wait_through_a_replacement(9.5)
        assert world.running() == ["a@1", "a@1+ready"]
        world.wait(1)
        wait_through_a_replacement(5)
        assert world.running() == ["a@1+after_stop"]
        world.wait(1)
        report = world.engine.state.reports["a"]
        assert report.exit.cause == "was not ready after its start_timeout of 10s"
        assert report.hook_fault.startswith("the after_stop hook did not end in time")
        assert world.spawned == ["a@1+before_start", "a@1", "a@1+ready", "a@1+after_stop"]
