"""The core's rules, one example each. Time is an argument."""

import pytest
from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import exits, order, reloads
from nodectl.core.exits import Exit, Kind
from nodectl.core.ids import RunId
from nodectl.core.spec import Backoff, Stop
from story import CLEAN, CRASH, Story, spec

DRAINS = Stop(drain=("drain",))
# The ladder


@pytest.mark.parametrize(
    ("asked", "steps"),
    [
        ({}, {"drain": 0, "terminate": 30, "kill": 40}),
        ({"drain": False}, {"terminate": 0, "kill": 10}),
        ({"grace": 0}, {"kill": 0}),
        ({"grace": 6}, {"drain": 0, "terminate": 4, "kill": 6}),
        ({"grace": 120}, {"drain": 0, "terminate": 110, "kill": 120}),
        ({"grace": 120, "drain": False}, {"terminate": 0, "kill": 120}),
    ],
)
def test_the_times_of_a_stop_that_nothing_heeds(asked, steps):
    story = Story(spec("a", stop=DRAINS))
    story.shut_down(**asked)
    story.wait(steps["kill"] + 4.9)
    assert {step: at for at, step, _ in story.steps} == steps
    assert not story.node.over
    story.wait(0.2)
    assert story.node.over and story.report.survived and story["a"].phase == "killing"


def test_a_short_drain_does_not_lengthen_the_wait_for_sigkill():
    story = Story(spec("a", stop=DRAINS))
    story.shut_down()
    story.wait(2)
    story.post(e.Drained(story["a"].run))
    story.wait(11)
    story.end("a")
    assert story.steps == [(0, "drain", "a"), (2, "terminate", "a"), (12, "kill", "a")]
    assert story.report.steps == {"draining": 2, "terminating": 10, "killing": 1}


@pytest.mark.parametrize(
    ("first", "second", "kill_at"),
    [
        ({}, {"grace": 300}, 40),
        ({}, {"grace": 0}, 5),
        ({}, {"drain": False}, 15),
        ({"grace": 300}, {}, 300),
        ({"grace": 300}, {"grace": 30}, 35),
    ],
)
def test_a_second_stop_can_only_hasten_the_first(first, second, kill_at):
    story = Story(spec("a", stop=DRAINS))
    story.shut_down(**first)
    story.wait(5)
    story.shut_down(**second)
    story.wait(1000)
    assert story.steps[-1] == (kill_at, "kill", "a")


def test_a_stop_makes_every_service_unready_at_once_and_goes_in_reverse_order():
    story = Story(spec("db", stop=DRAINS), spec("api", after=("db",)), spec("other"))
    story.shut_down()
    assert not any(service.ready for service in story.node.services.values())
    story.wait(3)
    story.end("api")
    assert story.steps == [(0, "terminate", "api"), (0, "terminate", "other"), (3, "drain", "db")]


def test_the_order_holds_through_a_service_that_is_not_running():
    story = Story(spec("a"), spec("b", after=("a",)), spec("c", after=("b",)))
    story.end("b")
    story.steps.clear()
    story.shut_down()
    assert story.steps == [(0, "terminate", "c")]


def test_the_grace_period_is_the_whole_node_s():
    story = Story(spec("db", stop=DRAINS), spec("api", after=("db",), stop=DRAINS))
    story.shut_down(grace=30)
    story.wait(100)
    assert {name: at for at, step, name in story.steps if step == "kill"} == {"api": 30, "db": 30}


def test_a_slow_service_does_not_cost_the_one_before_it_its_drain():
    story = Story(spec("ray", stop=DRAINS), spec("job", after=("ray",)))
    story.shut_down(grace=110)
    story.wait(200)
    of_ray = [(at, step) for at, step, name in story.steps if name == "ray"]
    assert of_ray == [(70, "drain"), (100, "terminate"), (110, "kill")]


def test_with_a_grace_period_all_have_until_its_end_and_the_signals_keep_their_order():
    chain = spec("db"), spec("ray", after=("db",), stop=DRAINS), spec("job", after=("ray",))
    story = Story(*chain)
    story.shut_down(grace=60)
    story.wait(100)
    signals = [(0, "terminate", "job"), (20, "drain", "ray")]
    signals += [(40, "terminate", "ray"), (50, "terminate", "db")]
    assert story.steps == signals + [(60, "kill", name) for name in ("db", "job", "ray")]


def test_with_a_grace_period_a_short_drain_leaves_the_rest_to_the_stop_signal():
    story = Story(spec("db"), spec("ray", after=("db",), stop=DRAINS))
    story.shut_down(grace=60)
    story.wait(2)
    story.post(e.Drained(story["ray"].run))
    story.wait(100)
    steps = {step: at for at, step, name in story.steps if name == "ray"}
    assert steps == {"drain": 0, "terminate": 2, "kill": 60}


def test_a_stop_by_name_waits_for_a_dependent_that_is_stopping_already():
    story = Story(spec("db"), spec("api", after=("db",), stop=DRAINS))
    story.stop("api")
    story.stop("db")
    story.wait(20)
    story.end("api")
    assert [step for step in story.steps if step[2] == "db"] == [(20, "terminate", "db")]


def test_a_new_daemon_keeps_the_order_and_the_times():
    story = Story(spec("db"), spec("api", after=("db",), stop=DRAINS))
    story.shut_down()
    story.wait(1)
    before = story.node
    for event in (e.Discovered(story["db"].run), e.Discovered(story["api"].run), e.Resumed()):
        story.post(event)
    assert story.node == before
    assert story.steps == [(0, "drain", "api"), (1, "drain", "api")]


def test_a_stop_during_start_skips_the_drain():
    story = Story(spec("a", stop=DRAINS), ready=False)
    story.stop("a")
    assert story.steps == [(0, "terminate", "a")]


def test_a_stop_during_backoff_cancels_the_restart():
    story = Story(spec("a"))
    story.end("a", CRASH)
    story.stop("a")
    story.wait(100)
    assert (story["a"].phase, story["a"].number) == ("stopped", 1)


def test_nothing_starts_while_a_survivor_lives():
    story = Story(spec("a"))
    story.stop("a", then_start=True)
    story.wait(1000)
    assert story["a"].survived and story["a"].number == 1
    story.end("a")
    assert (story["a"].phase, story["a"].number) == ("running", 2)


def test_the_longest_stop_follows_the_longest_chain():
    specs = [spec("db", stop=DRAINS), spec("api", after=("db",)), spec("x", stop=Stop(timeout=50))]
    assert order.longest_stop(specs) == 10 + 1 + 30 + 10
    assert order.longest_stop([]) == 0


# Exits


def test_an_exit_that_was_asked_for_is_no_failure():
    story = Story(spec("a", essential=True))
    story.stop("a", reason="deploy")
    story.end("a", CRASH)
    assert story.report.exit == Exit(Kind.ASKED, "stopped by me: deploy", code=7)
    assert not story.report.exit.failed
    assert story["a"].phase == "stopped" and not story.node.shutdown


def test_the_first_cause_wins_and_a_later_one_only_adds_the_status():
    story = Story(spec("a"))
    story.post(e.Ended(story["a"].run, Exit(Kind.UNRESPONSIVE, "failed its probe")))
    story.stop("a")
    story.end("a", exits.of_process(None, 15, ours=True, oom=False))
    assert story.report.exit == Exit(Kind.UNRESPONSIVE, "failed its probe", signal=15)


def test_an_unknown_exit_is_never_0():
    story = Story(spec("a"))
    story.post(e.Emptied(story["a"].run))
    assert story.report.exit.failed and story.report.exit.status == 1


@pytest.mark.parametrize(
    ("signal", "ours", "oom", "cause"),
    [
        (9, False, False, "killed by SIGKILL, not sent by nodectl"),
        (9, True, True, "killed by SIGKILL, sent by nodectl"),
        (9, False, True, "out of memory: killed by the kernel"),
    ],
)
def test_the_cause_of_a_death_by_signal(signal, ours, oom, cause):
    ended = exits.of_process(None, signal, ours=ours, oom=oom)
    assert (ended.cause, ended.status) == (cause, 137)


@pytest.mark.parametrize(
    ("restart", "ended", "phase"),
    [
        ("on-failure", CRASH, "backoff"),
        ("on-failure", CLEAN, "done"),
        ("always", CLEAN, "backoff"),
        ("always", Exit(Kind.DRAINED, "was drained", 0), "done"),
        ("never", CRASH, "failed"),
    ],
)
def test_the_restart_policy(restart, ended, phase):
    story = Story(spec("a", restart=restart))
    story.end("a", ended)
    assert story["a"].phase == phase


def test_backoff_doubles_up_to_its_cap_with_jitter_and_goes_on_for_ever():
    waits = Story(spec("a")).crash_loop("a", 1200)
    for index, wait in enumerate(waits):
        full = min(0.1 * 2 ** min(index, 20), 30)
        assert 0.75 * full - 1e-6 <= wait <= full + 1e-6
    assert max(waits[20:]) - min(waits[20:]) > 6


def test_replicas_that_crash_together_come_back_apart():
    story = Story(*(spec(f"a.{index}") for index in range(8)))
    for name in list(story.node.services):
        story.end(name, CRASH)
    assert len({service.timer for service in story.node.services.values()}) == 8


def test_a_long_run_restarts_at_once_and_resets_the_backoff():
    story = Story(spec("a"))
    story.crash_loop("a", 9)
    story.wait(11)
    story.end("a", CRASH)
    assert (story["a"].phase, story["a"].restarts) == ("running", 10)
    assert story.crash_loop("a", 1)[0] <= 0.1


def test_a_slow_sweep_does_not_make_a_run_long():
    story = Story(spec("a"))
    story.post(e.Ended(story["a"].run, CRASH))
    story.wait(12)
    story.end("a")
    assert story["a"].phase == "backoff"


def test_the_limit_counts_restarts_in_a_row_and_a_start_counts_anew():
    story = Story(spec("a", backoff=Backoff(limit=2)))
    for _ in range(2):
        story.crash_loop("a", 2)
        story.end("a", CRASH)
        assert (story["a"].phase, story["a"].why_not) == (
            "failed",
            "gave up after 2 restarts in a row",
        )
        story.post(e.StartAsked(("a",)))
    assert story["a"].phase == "running"


# Services together


def test_a_service_starts_once_every_replica_before_it_is_ready():
    story = Story(spec("db.0"), spec("db.1"), spec("api", after=("db",)), ready=False)
    story.post(e.BecameReady(story["db.0"].run))
    assert story["api"].phase == "waiting"
    story.post(e.BecameReady(story["db.1"].run))
    assert story["api"].phase == "starting"


def test_a_oneshot_is_ready_once_it_has_exited_0():
    story = Story(spec("setup", type="oneshot"), spec("api", after=("setup",)), ready=False)
    story.crash_loop("setup", 1)
    assert story["api"].phase == "waiting"
    story.end("setup")
    assert (story["setup"].phase, story["api"].phase) == ("done", "starting")


def test_an_essential_service_ends_the_node_with_its_code_once_it_ends_for_good():
    story = Story(spec("main", essential=True, backoff=Backoff(limit=1)), spec("other"))
    story.crash_loop("main", 1)
    assert not story.node.shutdown
    story.end("main", CRASH)
    assert (story.node.shutdown.code, story.node.shutdown.culprit) == (7, "main")
    assert story["other"].phase == "terminating"


@pytest.mark.parametrize(
    ("fields", "after", "code"),
    [
        ({}, 1, 1),
        ({"essential": True}, 1, 1),
        ({"required": False}, 1, None),
        ({}, 61, None),
    ],
)
def test_a_failed_first_launch_ends_a_node_that_is_being_waited_for(fields, after, code):
    story = Story(spec("a", **fields), spec("b"), strict_for=60, ready=False)
    story.wait(after)
    story.end("a", CRASH)
    assert (story.node.shutdown and story.node.shutdown.code) == code


COMMAND = spec("command", attached=True, essential=True, restart="never", after=("main",))
TERMINATED = exits.of_process(None, 15, ours=True, oom=False)


@pytest.mark.parametrize(("ended", "code"), [(CRASH, 7), (CLEAN, 143)])
def test_a_command_that_an_essential_service_cuts_short_is_no_success(ended, code):
    story = Story(spec("main", essential=True, restart="never"), COMMAND)
    story.end("main", ended)
    story.end("command", TERMINATED)
    assert story.node.shutdown.code == code


def test_a_command_that_never_ran_is_no_success():
    story = Story(spec("main", essential=True, restart="never"), COMMAND, ready=False)
    story.end("main")
    assert story.node.shutdown.code == 1


@pytest.mark.parametrize(("by_name", "ended", "code"), [(False, CLEAN, 0), (True, TERMINATED, 143)])
def test_the_node_ends_with_its_command(by_name, ended, code):
    story = Story(spec("main"), COMMAND)
    if by_name:
        story.stop("command")
    story.end("command", ended)
    assert story.node.shutdown.code == code


# Reloading


def test_a_reload_touches_only_what_differs():
    story = Story(spec("same"), spec("policy"), spec("changed"), spec("gone"))
    specs = (spec("same"), spec("policy", stop=DRAINS), spec("changed", umask=0), spec("new"))
    assert reloads.compare(story.node.services, specs) == reloads.Difference(
        ["new"], ["gone"], {"changed": ["umask"]}, {"policy": ["stop"]}
    )
    story.reload(*specs)
    assert {name for _, _, name in story.steps} == {"changed", "gone"}
    story.end("changed")
    story.end("gone")
    assert [(s.spec, s.number) for s in story.node.services.values()] == [
        *zip(specs, (1, 1, 2, 1), strict=True)
    ]


def test_a_reload_leaves_a_service_that_was_stopped_by_name_stopped():
    story = Story(spec("a"))
    story.stop("a")
    story.end("a")
    story.reload(spec("a", umask=0))
    assert (story["a"].phase, story["a"].spec.umask) == ("stopped", 0)


def test_replicas_start_once_the_survivor_that_they_replace_is_gone():
    story = Story(spec("a"))
    story.reload(spec("a.0"))
    story.wait(100)
    assert story["a"].survived and story["a.0"].phase == "waiting"
    story.end("a")
    assert story["a.0"].phase == "running"


def test_a_reload_that_turns_the_order_round_still_drains():
    a, b = spec("a", after=("b",), stop=DRAINS), spec("b")
    story = Story(a, b)
    story.reload(replace(a, after=(), umask=0), replace(b, after=("a",)))
    assert story.steps == [(0, "drain", "a")]
    assert order.longest_stop([story["a"].spec, story["b"].spec]) >= 50


def test_a_service_that_comes_back_does_not_reuse_the_number_of_a_run():
    story = Story(spec("a"), spec("b"))
    story.reload(spec("b"))
    story.end("a")
    story.reload(spec("a"), spec("b"))
    assert story["a"].run == RunId("a", 2)


def test_a_run_that_the_config_does_not_know_is_stopped():
    story = Story(spec("a"))
    story.post(e.Discovered(RunId("stray", 3)))
    assert story.steps == [(0, "terminate", "stray")]
    story.end("stray")
    assert list(story.node.services) == ["a"]


# restart_with


def followers():
    follows = {"after": ("ray",), "restart_with": ("ray",)}
    story = Story(
        spec("ray"),
        spec("app", **follows),
        spec("deploy", type="oneshot", **follows),
        spec("off", **follows),
        spec("beside", after=("ray",)),
    )
    story.end("deploy")
    story.stop("off")
    story.end("off")
    story.steps.clear()
    return story


def test_what_restarts_with_a_service_runs_again_when_that_is_back_without_its_state():
    story = followers()
    story.ready = False
    story.end("ray", CRASH)
    story.wait(1)
    assert story["app"].ready
    story.post(e.BecameReady(story["ray"].run))
    assert not story["app"].ready and not story["deploy"].ready
    story.end("app")
    numbers = {name: service.number for name, service in story.node.services.items()}
    assert numbers == {"ray": 2, "app": 2, "deploy": 2, "off": 1, "beside": 1}
    assert story["app"].last_exit.cause == "stopped by nodectl: ray has lost its state"


def test_nothing_restarts_with_a_service_that_has_kept_its_state():
    story = followers()
    story.ready = False
    story.end("ray", CRASH)
    story.wait(1)
    story.post(e.BecameReady(story["ray"].run, epoch="1"))
    story.post(e.BecameUnready(story["ray"].run, "its raylet is being started again"))
    story.post(e.BecameReady(story["ray"].run, epoch="1"))
    assert story["app"].ready and story["deploy"].ready
