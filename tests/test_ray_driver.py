"""Ray's driver against a fake context, without Ray."""

import asyncio

import pytest
from msgspec.structs import replace

from fake_ray import DASHBOARD, FLAGS, GCS, NODE_ID, RAYLET, WELL, WORKER, exited, fake_driver
from nodectl.core.exits import Kind
from nodectl.core.order import StopPlan
from nodectl.core.ray_state import Joined, RayState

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
    assert driver.probes_due() == {"raylet", "plasma", "gcs"}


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
    driver, _, cluster = fake_driver(tmp_path)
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
