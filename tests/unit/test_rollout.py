"""The decisions of a restart and of a start, without a daemon."""

from nodectl.core import events as e
from nodectl.core import operations
from nodectl.core.answers import Result
from story import CRASH, Story, spec

NAMES = ["api.0", "api.1", "api.2", "db"]


def cluster():
    return Story(*(spec(name, after=("db",)) for name in NAMES[:3]), spec("db"))


def steps(story, plan):
    while plan := operations.advance_rollout(plan, story.node):
        yield plan


def test_a_rolling_restart_goes_in_start_order_with_unready_replicas_first():
    story = cluster()
    story.post(e.BecameUnready(story["api.2"].run, "no answer"))
    plan = operations.begin_rollout(story.node, NAMES, True, NAMES)
    assert [p.step for p in steps(story, plan)] == [("db",), ("api.2",), ("api.0",), ("api.1",)]


def test_a_plain_restart_is_one_step():
    story = cluster()
    [plan] = steps(story, operations.begin_rollout(story.node, NAMES, False, NAMES))
    assert plan.step == tuple(NAMES)


def test_a_replica_that_is_stopped_meanwhile_is_skipped_but_not_one_that_was_stopped_before():
    story = cluster()
    story.stop("api.0")
    plan = operations.begin_rollout(story.node, NAMES[:3], True, operations.wanted(story.node))
    story.stop("api.1")
    assert [p.step for p in steps(story, plan)] == [("api.0",), ("api.2",)]


def test_each_step_also_waits_for_the_replicas_before_it_and_a_failure_halts_the_rest():
    story = cluster()
    _, second, _ = steps(story, operations.begin_rollout(story.node, NAMES[:3], True, NAMES))
    awaited = operations.awaited_in_rollout(second, story.node)
    assert awaited == operations.Awaited(["api.0", "api.1"], {"api.0": 1, "api.1": 1})
    assert (
        operations.halt_rollout(second, Result(code=1, message="failed"))["message"]
        == "failed; halted before api.2"
    )


def test_a_start_is_settled_by_readiness_or_by_a_stopped_dependency():
    story = cluster()
    awaited = operations.Awaited(["api.0"])
    assert operations.outcome(story.node, {}, awaited) == Result(code=0, message="ready")
    story.stop("db")
    story.end("db")
    story.end("api.0", CRASH)
    assert operations.outcome(story.node, {}, awaited) is None
    story.wait(1)
    assert "api.0 cannot start without db" in operations.outcome(story.node, {}, awaited)["message"]
