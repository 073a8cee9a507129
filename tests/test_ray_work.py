"""The rules of Ray's stop, without Ray."""

import pytest
from msgspec.structs import replace

from nodectl.core.order import StopPlan
from nodectl.core.ray import interrupt, serve, stopping, work
from nodectl.core.ray.work import Actor, Work, Worker
from nodectl.core.ray_state import Interruption, Joined, RayState, ServeStop
from nodectl.core.run import Member
from nodectl.core.spec import Stop

STATS = Actor("ray.data._internal.stats", "_StatsActor")
MAPPER = Actor("ray.data._internal.actor_pool", "MapWorker(MapBatches(Model))", restarts=True)
CONTROLLER = Actor("ray.serve._private.controller", "ServeController")
PROXY = Actor("ray.serve._private.proxy", "ProxyActor")
REPLICA = Actor("ray.serve._private.replica", "ServeReplica:app:Model", needs={"GPU": 1.0})
TRIAL = Actor("__main__", "MyTrainable", in_group=True)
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
    found = [work.holds(Worker(1, state, actor=actor), stop, OPEN, 0) for state in (False, True)]
    assert found == [idle, busy]


def test_a_drain_ends_early_only_after_two_quiet_looks_with_something_to_let_go():
    def is_done(earlier, later, **stop):
        return work.is_done(earlier, later, Stop(**stop), OPEN, 0)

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


def test_replicas_are_stranded_if_none_fits_on_another_node():
    grouped = replace(REPLICA, needs={"GPU_group_0_ab12": 1.0, "bundle_group_ab12": 0.001})
    spread = replace(REPLICA, needs={"node:__internal_implicit_resource_app:Model": 1.0})
    for replica in (REPLICA, grouped):
        assert serve.is_stranded(of(replica), [{"CPU": 8}])
        assert not serve.is_stranded(of(replica), [{"CPU": 8}, {"GPU": 1}])
    assert not serve.is_stranded(of(REPLICA, spread), [{"CPU": 8}])
    assert serve.is_stranded(of(spread), [])
    assert not serve.is_stranded(of(PROXY), [])


def test_proxies_are_closed_only_where_serve_has_no_plan_of_its_own():
    assert serve.plan(of(PROXY, REPLICA), False, False) == ServeStop()
    assert serve.plan(of(PROXY, REPLICA), False, True) == ServeStop("here", release=True)
    assert serve.plan(of(PROXY, CONTROLLER), False, False) == ServeStop("here")
    assert serve.plan(of(PROXY, CONTROLLER), True, False) == ServeStop("all", release=True)


def test_replicas_are_released_when_they_alone_are_left_and_then_get_time_to_stop():
    def may_release(state, look):
        return serve.may_release(state, look, work.holders(look, Stop(), state, 0))

    serving = of(CONTROLLER, PROXY, REPLICA)
    assert may_release(CLOSED, serving)
    assert not may_release(replace(CLOSED, closed=False), serving)
    assert not may_release(replace(CLOSED, release=False), serving)
    assert not may_release(CLOSED, of(REPLICA, CACHE))

    released = replace(CLOSED, released_at=100.0)
    assert not may_release(released, serving)
    assert work.holds(Worker(1, actor=REPLICA), Stop(), released, 101)
    assert not work.holds(Worker(1, actor=REPLICA), Stop(), released, 103)
    assert work.holds(Worker(1, busy=True, actor=REPLICA), Stop(), released, 103)


MEMBERS = [
    Member(1, 0, 0, ["raylet"]),
    Member(10, 0, 1, ["ray::MyTrainable.train"]),
    Member(11, 0, 1, ["ray::TrainController.run"]),
    Member(12, 0, 1, ["ray::Cache"]),
    Member(13, 0, 1, ["ray::ProxyActor"]),
    Member(20, 0, 10, ["ray::MyTrainable.step"]),
]
ROLES = {member.pid: "worker" for member in MEMBERS} | {1: "raylet"}
PLAN = StopPlan("", 0, 10, term_at=100, kill_at=110)


@pytest.mark.parametrize(
    ("order", "trains", "held"),
    [
        ("auto", True, {10, 11}),
        ("auto", False, {11}),
        ("preempt", False, {10, 11, 12}),
        ("workers-first", True, set()),
    ],
)
def test_who_is_held_back(order, trains, held):
    chosen = interrupt.choose(of(TRIAL, TRAINER, CACHE, PROXY), MEMBERS, ROLES, order, trains)
    assert (chosen.held, chosen.standing) == (held, {13})


def test_titles_decide_for_workers_of_which_nothing_else_is_known():
    for unknown in (Work(complete=False), of(Actor(), Actor(), Actor(), Actor())):
        assert interrupt.choose(unknown, MEMBERS, ROLES, "auto", False).held == {10, 11}


def ladder(**state):
    chosen = Interruption(held=frozenset({10, 11}), standing=frozenset({13}), **state)
    ray = RayState(joined=Joined("ab", 1), interruption=chosen)
    return stopping.waves(ray, MEMBERS, ROLES, PLAN)


def order_of(waves):
    """The PIDs that each wave is the first to signal."""
    seen, order = set(), []
    for wave in waves:
        if fresh := {pid for pid, _ in wave["members"] or ()} - seen:
            seen |= fresh
            order.append(fresh)
    return order


def test_held_actors_and_their_forks_get_no_signal_before_the_preemption_is_known():
    first, pause, *_ = waves = ladder()
    assert order_of(waves) == [{12}, {1}, {10, 11, 20}, {13}]
    assert (first["until"], first["kill"]) == (106, False)
    assert pause["pause"]
    assert pause["within"] > interrupt.REPORT_WITHIN
    assert order_of(ladder(report="too old")) == order_of(waves)
    assert not any("pause" in wave for wave in ladder(report="too old"))


@pytest.mark.parametrize("report", ["made", "failed"])
def test_after_the_report_all_workers_have_the_rest_of_the_time(report):
    waves = ladder(report=report)
    assert order_of(waves) == [{10, 11, 12, 20}, {1}, {13}]
    assert (waves[0]["until"], waves[0]["kill"]) == (109, True)
