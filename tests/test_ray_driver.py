"""Ray's driver against a fake context, without Ray."""

import asyncio
import signal

import pytest
from msgspec.structs import replace

from fake_ray import DASHBOARD, FLAGS, GCS, NODE_ID, RAYLET, WELL, WORKER, exited, fake_driver
from nodectl.core.exits import Kind
from nodectl.core.order import StopPlan
from nodectl.core.ray_state import Interruption, Joined, RayState

PLAN = StopPlan("spot", 30, 10, 100, 110)


def make_calls(context):
    while context.sent:
        asyncio.run(context.sent.pop())


def test_a_start_is_surveyed_then_joined_then_checked(tmp_path):
    driver, context, _ = fake_driver(tmp_path, head=True, state=RayState())
    context.processes.append(DASHBOARD)
    assert driver.probes_due() == {"start"}
    asyncio.run(driver.probe("start"))
    assert context.tracked == {GCS.pid: "gcs", RAYLET.pid: "raylet", DASHBOARD.pid: "dashboard"}
    assert (context.service.pid, context.state.ray.raylet) == (RAYLET.pid, FLAGS)
    assert driver.probes_due() == {"join"}
    asyncio.run(driver.probe("join"))
    assert context.state.ray.joined == Joined(NODE_ID, 7000)
    assert driver.probes_due() == {"raylet", "plasma", "gcs", "dashboard"}


def test_a_component_in_disk_sleep_is_waited_for_and_not_taken_for_dead(tmp_path):
    driver, context, _ = fake_driver(tmp_path, head=True, state=RayState())
    asleep = [GCS._replace(argv=["[gcs_server]"], readable=False), RAYLET]
    looks = iter([asleep, asleep, [GCS, RAYLET._replace(argv=["[raylet]"], readable=False)]])
    context.members = lambda: next(looks, [GCS, RAYLET])
    asyncio.run(driver.probe("start"))
    assert (context.ended, context.tracked) == (None, {GCS.pid: "gcs", RAYLET.pid: "raylet"})


def heal(driver):
    [name] = [name for name in driver.probes_due() if name.startswith("heal")]
    asyncio.run(driver.probe(name))


def test_a_heads_raylet_is_started_again_after_its_workers_with_a_new_id(tmp_path):
    driver, context, cluster = fake_driver(tmp_path, head=True)
    context.processes.remove(RAYLET)
    assert asyncio.run(driver.judge(exited("raylet", signal=9))) is None
    assert (context.service.ready, driver.parts()) == (False, {"gcs": "up", "raylet": "restarting"})
    heal(driver)
    assert cluster.calls == ["unregister"]
    assert (WORKER.pid, signal.SIGTERM) in context.signals
    assert context.processes == [GCS]
    [(label, generation, argv)] = context.started
    assert (label, generation, argv[:-1]) == ("raylet", 1, tuple(RAYLET.argv[:-1]))

    driver.on_started({"label": "raylet", "process": [7, 8], "at": 0})
    assert argv[-1] == f"--node_id={context.state.ray.raylet.node_id}" != RAYLET.argv[-1]
    assert (context.service.pid, context.service.restarts) == (7, 1)
    assert "join" in driver.probes_due()


@pytest.mark.parametrize("trouble", ["head away", "head replaced", "old keeper"])
def test_a_workers_raylet_that_cannot_be_healed_ends_the_run(tmp_path, trouble):
    driver, context, cluster = fake_driver(tmp_path)
    cluster.away, context.keeper_starts = trouble == "head away", trouble != "old keeper"
    if trouble == "head replaced":
        cluster.entry = replace(cluster.entry, id="cd" * 28)
    ended = asyncio.run(driver.judge(exited("raylet", code=1)))
    assert (ended.cause, context.state.ray.healing) == ("the raylet exited with code 1", {})


def test_a_head_that_is_drained_from_outside_keeps_its_gcs_and_no_raylet(tmp_path):
    driver, context, cluster = fake_driver(tmp_path, head=True)
    cluster.entry = replace(cluster.entry, state="dead", death_reason=3)
    assert asyncio.run(driver.judge(exited("raylet", code=0))) is None
    assert "the GCS lives on" in context.service.why_not
    assert (driver.probes_due(), driver.parts()["raylet"]) == ({"gcs"}, "down")

    # Ray 2.9 gives a raylet's id only in its entry, which is now forgotten.
    context.save(
        replace(context.state, ray=replace(context.state.ray, raylet=replace(FLAGS, node_id=None)))
    )
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(driver.probe("gcs"), 0.01))
    assert cluster.calls == ["has_nodes"]
    assert "this release of Ray" in driver.why_not_restart("raylet")


def test_a_head_without_a_gcs_has_crashed(tmp_path):
    driver, context, _ = fake_driver(tmp_path, head=True, state=RayState())
    context.processes.remove(GCS)
    asyncio.run(driver.probe("start"))
    assert context.ended.cause == "the GCS was gone when `ray start` ended"


def test_a_failed_ray_start_gives_rays_own_reason(tmp_path):
    driver, context, _ = fake_driver(tmp_path, state=RayState())
    context.written = (
        "Traceback (most recent call last):\n  File x\nValueError: too little memory\n"
    )
    ended = asyncio.run(driver.judge(exited("leader", code=1)))
    assert (ended.kind, ended.cause) == (Kind.NOT_LAUNCHED, "`ray start` failed: too little memory")
    assert context.state.quote == ("ValueError: too little memory",)


def test_the_gcs_is_told_of_a_workers_killed_raylet(tmp_path):
    driver, context, cluster = fake_driver(tmp_path)
    asyncio.run(driver.judge(exited("raylet", signal=9)))
    make_calls(context)
    assert cluster.calls == ["unregister"]


@pytest.mark.parametrize(("reason", "kind"), [(3, Kind.DRAINED), (1, Kind.CRASHED)])
def test_a_raylet_that_exits_0_was_drained_only_if_the_gcs_says_so(tmp_path, reason, kind):
    driver, context, cluster = fake_driver(tmp_path)
    context.keeper_starts = False
    cluster.entry = replace(cluster.entry, state="dead", death_reason=reason)
    assert asyncio.run(driver.judge(exited("raylet", code=0))).kind is kind


def test_a_drain_with_the_head_away_and_no_work_fails_at_once(tmp_path):
    driver, context, cluster = fake_driver(tmp_path)
    cluster.away = True
    context.processes.remove(WORKER)
    assert asyncio.run(driver.drain(PLAN)) == "the GCS did not take the drain (connection refused)"
    assert context.state.ray.drain_unanswered


@pytest.mark.parametrize(("told", "calls"), [(None, ["drain"]), (100, []), (105, ["drain"])])
def test_a_node_is_marked_as_draining_once_even_by_a_new_driver(tmp_path, told, calls):
    driver, context, cluster = fake_driver(tmp_path, state=replace(WELL, drain_deadline=told))
    driver.terminate(PLAN)
    make_calls(context)
    assert context.waves[0]["members"] == [WORKER.identity]
    assert cluster.calls == calls


@pytest.mark.parametrize(("report", "calls"), [(None, ["unregister"]), ("made", [])])
def test_a_death_is_not_reported_after_a_preemption_was(tmp_path, report, calls):
    state = replace(WELL, interruption=Interruption(final=True, report=report))
    driver, context, cluster = fake_driver(tmp_path, state=state)
    context.service = replace(context.service, stop_plan=PLAN)
    asyncio.run(driver.judge(exited("raylet", signal=6)))
    make_calls(context)
    assert cluster.calls == calls
