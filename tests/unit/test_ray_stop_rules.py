"""The rules of Ray's stop, without Ray."""

import pytest
from msgspec.structs import replace

from nodectl.core.order import StopPlan
from nodectl.core.records import Component, Joined, RayState, ServeStop
from nodectl.core.run import Member
from nodectl.core.spec import Stop
from nodectl.ray.messages import Actor, Work, Worker
from nodectl.ray.stop import drain_rules
from nodectl.ray.stop import rules as stop

STATS = Actor("ray.data._internal.stats", "_StatsActor")
MAPPER = Actor("ray.data._internal.actor_pool", "MapWorker(MapBatches(Model))", restarts=True)
CONTROLLER = Actor("ray.serve._private.controller", "ServeController")
PROXY = Actor("ray.serve._private.proxy", "ProxyActor")
REPLICA = Actor("ray.serve._private.replica", "ServeReplica:app:Model")
TRAINER = Actor("ray.train.v2._internal.controller", "TrainController")
CACHE = Actor("__main__", "Cache")
OPEN, CLOSED = ServeStop(), ServeStop(close="all", release=True, closed=True)


def of(*actors, **more):
    return Work(tuple(Worker(10 + n, actor=actor) for n, actor in enumerate(actors)), **more)


@pytest.mark.parametrize(
    ("actor", "idle", "busy"),
    [
        (None, False, True),
        (Actor(), True, True),
        (STATS, False, True),
        (replace(STATS, module="__main__"), True, True),
        (replace(STATS, module="ray.database"), True, True),
        (MAPPER, False, True),
        (replace(MAPPER, restarts=False), True, True),
        (CONTROLLER, False, False),
        (PROXY, True, True),
        (REPLICA, True, True),
        (TRAINER, True, True),
        (CACHE, False, False),
        (replace(CACHE, cls="Cache2"), True, True),
    ],
)
def test_who_holds_a_drain(actor, idle, busy):
    stop = Stop(ignore_actors=("Cache",))
    found = [
        drain_rules.holds(Worker(1, state, actor=actor), stop, OPEN, 0) for state in (False, True)
    ]
    assert found == [idle, busy]


def test_a_drain_ends_early_only_after_two_quiet_looks_with_something_to_let_go():
    def is_done(earlier, later, **stop):
        return drain_rules.is_done(earlier, later, Stop(**stop), OPEN, 0)

    def beside_a_helper(**worker):
        return Work((Worker(1, actor=STATS), Worker(2, **worker)))

    quiet = beside_a_helper()
    assert is_done(quiet, quiet)
    assert not is_done(None, quiet)
    assert not is_done(beside_a_helper(busy=True), quiet)
    assert not is_done(quiet, beside_a_helper(executed=1))
    assert not is_done(of(STATS), quiet)
    assert not is_done(quiet, replace(quiet, complete=False))
    assert not is_done(Work(), Work())
    for kept in (replace(quiet, objects=1), Work(objects=1)):
        assert not is_done(kept, kept)
        assert is_done(kept, kept, wait_for_objects=False)


def test_a_head_closes_its_proxy_and_releases_replicas_that_no_node_could_take():
    assert drain_rules.plan_serve_stop(of(CACHE), True, True) == ServeStop()
    assert drain_rules.plan_serve_stop(of(PROXY, CONTROLLER), False, False) == ServeStop("here")
    assert drain_rules.plan_serve_stop(of(PROXY, CONTROLLER), False, True) == ServeStop(
        "here", release=True
    )
    assert drain_rules.plan_serve_stop(of(PROXY, CONTROLLER), True, True) == ServeStop(
        "all", release=True
    )


def test_work_between_two_tasks_is_active_and_only_train_awaits_the_notice():
    def look(**worker):
        return Work((Worker(1, **worker),))

    assert not drain_rules.is_active(None, look(executed=5), [])
    assert drain_rules.is_active(None, look(awaits_tasks=True), [])
    assert drain_rules.is_active(look(executed=5), look(executed=6), [])
    assert not drain_rules.is_active(look(executed=5), look(executed=5, awaits_tasks=True), [])
    assert drain_rules.has_train_run(of(TRAINER))
    assert not drain_rules.has_train_run(of(CACHE, replace(TRAINER, cls="TrainStateActor")))


def test_replicas_are_released_when_they_alone_are_left_and_then_get_time_to_stop():
    def may_release(state, look):
        return drain_rules.may_release(state, look, drain_rules.holders(look, Stop(), state, 0))

    serving = of(CONTROLLER, PROXY, REPLICA)
    assert may_release(CLOSED, serving)
    assert not may_release(replace(CLOSED, closed=False), serving)
    assert not may_release(replace(CLOSED, release=False), serving)
    assert not may_release(CLOSED, of(REPLICA, CACHE))

    released = replace(CLOSED, released_at=100.0)
    assert not may_release(released, serving)
    assert drain_rules.holds(Worker(1, actor=REPLICA), Stop(), released, 101)
    assert not drain_rules.holds(Worker(1, actor=REPLICA), Stop(), released, 103)
    assert drain_rules.holds(Worker(1, busy=True, actor=REPLICA), Stop(), released, 103)


TREE = [  # PID, parent and role.
    (1, 0, "raylet"),
    (2, 1, "agent"),
    (10, 1, "worker"),
    (11, 10, "subprocess"),
    (20, 1, "worker"),  # `uv run`
    (21, 20, "worker"),
    (30, 1, "worker"),  # A job's supervisor, with its watcher
    (31, 30, "driver"),
    (32, 31, "driver"),
    (33, 30, "driver"),  # The job's shell and its driver
    (34, 33, "driver"),
    (40, 1, "worker"),  # Serve's proxy, below `uv run`
    (41, 40, "worker"),
]
MEMBERS = [
    Member(pid, 0, parent, ["sh", "-c", "while kill -s 0 30; do"] if pid == 31 else ["any title"])
    for pid, parent, *_ in TREE
]
PLAN = StopPlan("", 0, 11, term_at=100, kill_at=111)


def choose(asked):
    look = Work((Worker(10), Worker(21), Worker(41, actor=PROXY)) if asked else ())
    return stop.choose_interrupted(look, MEMBERS, {pid: role for pid, _, role in TREE})


def pids(identities):
    return [pid for pid, _ in identities or ()]


def test_the_signal_begins_at_the_top_of_each_worker_and_driver():
    assert pids(choose(asked=True).first) == [10, 20, 33]
    assert pids(choose(asked=True).last) == [40, 41]
    assert pids(choose(asked=False).first) == [10, 20, 33, 40]
    assert pids(choose(asked=False).supervisors) == [31, 30]


def ladder(preempts, **state):
    chosen = replace(choose(asked=True), **state)
    ray = RayState(components={"raylet": Component((1, 0))}, joined=Joined("ab", 1))
    return stop.waves(replace(ray, interruption=chosen), PLAN, preempts)


def order_of(waves):
    return [pids(wave["members"]) for wave in waves if wave["members"]]


def test_no_worker_gets_a_signal_before_the_preemption_is_known():
    pause, *_ = waves = ladder(preempts=True)
    assert order_of(waves) == [[1], [10, 20, 33], [40, 41], [2]]
    assert pause["pause"]
    assert pause["within"] > stop.LOOK_TIMEOUT + stop.REPORT_TIMEOUT
    too_old = ladder(preempts=True, report="too old", final=True)
    assert order_of(too_old) == order_of(waves)
    assert not any("pause" in wave for wave in too_old)


@pytest.mark.parametrize(("preempts", "report"), [(True, "made"), (True, "failed"), (False, None)])
def test_then_the_workers_have_all_of_the_timeout(preempts, report):
    waves = ladder(preempts, report=report, final=True)
    assert order_of(waves) == [[10, 20, 33], [1], [40, 41], [2]]
    assert (waves[0]["until"] >= 110, waves[0]["kill"]) == (True, True)
