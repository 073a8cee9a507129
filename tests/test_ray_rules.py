"""Ray's rules, one example each, without Ray. Time is an argument."""

import msgspec
import pytest
from msgspec.structs import replace

from fake_ray import FLAGS, GCS, HEAD, NODE_ID, RAYLET, WELL, WORKER
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan
from nodectl.core.ray import exits, health, roles, stopping
from nodectl.core.ray.health import Setup
from nodectl.core.ray_state import Component, Joined, RayState
from nodectl.core.run import Run
from nodectl.core.spec import Timing
from nodectl.store import migrations

TIMING = Timing(interval=2, timeout=5, failures=3)
A_HEAD, A_WORKER = Setup(None, False, TIMING), Setup(HEAD, False, TIMING)
WITH_REDIS = Setup(None, True, TIMING)


def after_failures(times, *names, ray=WELL):
    for turn in range(times):
        for name in names:
            ray = health.after_check(ray, name, "no answer in 5s", 5.0 * turn)
    return ray


def test_a_node_is_ready_only_once_every_check_has_passed():
    assert health.is_ready(WELL, A_HEAD, 0)
    assert not health.is_ready(WELL, WITH_REDIS, 0)
    assert not health.is_ready(after_failures(1, "plasma"), A_HEAD, 0)


@pytest.mark.parametrize(
    ("setup", "names", "allowed"),
    [
        (A_WORKER, ["raylet"], 3),
        (A_WORKER, ["plasma"], 3),
        (A_WORKER, ["raylet", "gcs"], 6),
        (A_WORKER, ["gcs"], None),
        (A_HEAD, ["gcs"], 6),
        (WITH_REDIS, ["redis"], None),
    ],
)
def test_how_many_failures_in_a_row_lead_to_a_restart(setup, names, allowed):
    restarts = [n for n in range(20) if health.why_restart(after_failures(n, *names), setup, 99)]
    assert min(restarts, default=None) == allowed


def test_one_answer_clears_the_count():
    recovered = health.after_check(after_failures(2, "raylet"), "raylet", None, 20)
    assert recovered == WELL


def test_a_frozen_raylet_is_named_without_its_store_and_with_the_time_that_is_left():
    assert health.why_not_ready(after_failures(2, "raylet", "plasma"), A_WORKER, 10) == (
        "the raylet's main thread has not answered for 10s; the head is reachable;"
        " restart in 5s at most"
    )


def test_a_head_that_twice_does_not_know_this_node_was_replaced():
    once = health.after_listing(WELL, None, 0, stopping=False)
    assert not health.why_restart(once, A_WORKER, 0)
    twice = health.after_listing(once, None, 0, stopping=False)
    assert "was replaced" in health.why_restart(twice, A_WORKER, 0)


def test_only_a_drain_that_we_did_not_ask_for_is_from_outside():
    assert not health.after_listing(WELL, "draining", 0, stopping=True).drained_outside
    outside = health.after_listing(WELL, "draining", 0, stopping=False)
    assert health.why_not_ready(outside, A_WORKER, 0) == "it is being drained from outside"
    assert exits.of_failed_checks("frozen", outside, A_WORKER).kind is Kind.DRAINED


@pytest.mark.parametrize(("setup", "lost"), [(A_HEAD, True), (WITH_REDIS, False)])
def test_an_exit_of_the_gcs_is_a_crash_even_with_code_0(setup, lost):
    ended = exits.of_component("gcs", Exit(Kind.FINISHED, "exited with code 0", 0), [], setup)
    assert ended.kind is Kind.CRASHED
    assert ("the cluster's state goes" in ended.cause) == lost


def waves(ray):
    members = [GCS, RAYLET, WORKER]
    role = roles.assign(members, {"gcs": GCS.identity, "raylet": RAYLET.identity})
    return stopping.waves(ray, members, role, StopPlan("", 0, 10, 100, 110))


def test_workers_are_stopped_first_and_the_gcs_last():
    first, second, *_, last = waves(WELL)
    assert first == {"members": [WORKER.identity], "until": 109, "kill": True}
    assert (second["members"], second["kill"]) == ([RAYLET.identity], False)
    assert last["members"] == [GCS.identity]


@pytest.mark.parametrize(
    "ray",
    [
        after_failures(1, "raylet"),
        after_failures(1, "gcs"),
        replace(WELL, drain_unanswered=True),
        replace(WELL, lost={"gcs": "exited with code 1"}),
    ],
)
def test_a_raylet_that_cannot_exit_is_not_waited_for(ray):
    assert (waves(ray)[1]["kill"], waves(ray)[1]["within"]) == (True, 1.0)
    assert not stopping.must_mark_draining(ray, StopPlan("", 0, 10, 100, 110))


def test_the_notes_of_the_first_release_become_rays_record():
    notes = {
        "claims": ["port/6379"],
        "components": {"raylet": [7, 8]},
        "logs": {"raylet": ["/s/raylet.out"]},
        "settled": True,
        "stillborn": ["autoscaler"],
        "address": HEAD,
        "session": "/s",
        "raylet_socket": "/s/raylet",
        "store_socket": "/s/plasma",
        "node_ip": "10.0.0.2",
        "node_id": NODE_ID,
        "port": 7000,
        "draining": True,
    }
    runs = msgspec.convert(migrations.state({"notes": {"ray@2": notes}})["runs"], dict[str, Run])
    assert runs["ray@2"].ray == RayState(
        claims=("port/6379",),
        components={"raylet": Component((7, 8), ("/s/raylet.out",))},
        settled=True,
        lost={"autoscaler": "exited during the start"},
        session="/s",
        raylet=FLAGS,
        joined=Joined(NODE_ID, 7000),
        drained_outside=True,
    )
