"""Ray's rules, one example each, without Ray. Time is an argument."""

import signal

import msgspec
import pytest
from msgspec.structs import replace

from fake_ray import FLAGS, GCS, HEAD, NODE_ID, RAYLET, WELL, WORKER
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan
from nodectl.core.ray import exits, healing, health, roles, sizes, stopping
from nodectl.core.ray.health import Activity, Setup
from nodectl.core.ray_state import Component, Joined, RayState
from nodectl.core.run import Member, Run
from nodectl.core.spec import ServiceSpec, Timing
from nodectl.ray import settings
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
    restarts = [n for n in range(20) if health.verdict(after_failures(n, *names), setup, 99)]
    assert min(restarts, default=None) == allowed


def test_a_gcs_that_is_at_work_is_never_restarted_and_its_raylet_is_left_alone():
    ray = after_failures(20, "raylet")
    for turn in range(100):
        busy = Activity(cpu=turn // 3, runnable=False)
        ray = health.after_check(ray, "gcs", "no answer in 5s", turn, busy)
        assert not health.verdict(ray, A_HEAD, turn)
    for turn in range(6):
        ray = health.after_check(ray, "gcs", "no answer in 5s", turn, busy)
    assert health.verdict(ray, A_HEAD, 999).role == "gcs"


def test_a_check_that_is_not_vital_counts_only_once_it_has_passed():
    assert after_failures(9, "dashboard") == WELL
    frozen = after_failures(3, "dashboard", ray=health.after_check(WELL, "dashboard", None, 0))
    why = "the dashboard has not answered for 15s"
    assert health.why_frozen(frozen, A_HEAD, "dashboard", 15) == why
    assert (health.is_ready(frozen, A_HEAD, 15), health.why_degraded(frozen, A_HEAD, 15)) == (
        True,
        [why],
    )
    assert not health.why_frozen(after_failures(1, "gcs", ray=frozen), A_HEAD, "dashboard", 15)


def test_workers_ask_an_absent_head_less_often_and_not_all_at_once():
    def gaps(failures):
        ray = after_failures(failures, "gcs")
        return {health.interval(ray, "gcs", A_WORKER, f"node {n}") for n in range(100)}

    assert gaps(0) == {2}
    assert 2 <= min(gaps(1)) < 2.5 < 3.5 < max(gaps(1)) <= 4
    assert 5 <= min(gaps(50)) < 6 < 9 < max(gaps(50)) <= 10


CRASH = Exit(Kind.CRASHED, "exited with code 1", 1)
SPEC = ServiceSpec("ray", "ray", ())


def test_a_raylet_that_never_comes_up_is_tried_three_times_with_a_growing_wait():
    ray, waits = WELL, []
    while begun := healing.begin(ray, "raylet", CRASH, SPEC, 100):
        waits.append(begun.healing["raylet"].start_at - 100)
        begun = replace(begun, healing={"raylet": replace(begun.healing["raylet"], argv=("r",))})
        ray = healing.after_start(begun, "raylet", (1, 1), 100)
    assert 0 == waits[0] < waits[1] < waits[2] == waits[-1]


def test_the_gcs_an_old_raylet_and_the_policy_never_are_not_healed_but_a_request_is_obeyed():
    never = replace(SPEC, restart="never")
    assert not healing.begin(WELL, "gcs", CRASH, SPEC, 0)
    assert not healing.begin(
        replace(WELL, raylet=replace(FLAGS, node_id=None)), "raylet", CRASH, SPEC, 0
    )
    assert not healing.begin(WELL, "raylet", CRASH, never, 0)
    assert healing.begin(WELL, "raylet", Exit(Kind.ASKED, "stopped"), never, 0)


def test_a_dashboards_last_generation_has_its_orphans_and_none_of_a_tasks():
    def orphan(pid, pgid, ppid=0):
        return Member(pid, 0, ppid, ["python"], pgid)

    ray = replace(WELL, components=WELL.components | {"dashboard": Component((9, 9), pgid=50)})
    own, child, daemonized, of_task = orphan(1, 50), orphan(2, 2, 1), orphan(3, 3), orphan(4, 50)
    members = [GCS._replace(pgid=50), own, child, daemonized, of_task, RAYLET, WORKER]
    assert healing.last_generation(ray, "dashboard", members, [of_task.pid]) == [own, child]
    assert healing.last_generation(WELL, "raylet", members, []) == members[1:]


@pytest.mark.parametrize(
    ("limits", "given", "flags"),
    [
        ({"cpu.max": "250000 100000"}, {}, ["--num-cpus=2"]),
        ({"cpu.max": "50000 100000"}, {}, ["--num-cpus=1"]),
        ({"cpu.max": "250000 100000"}, {"--num-cpus": "7"}, []),
        ({"cpu.max": "9900000 100000", "memory.max": str(10**12)}, {}, []),
        (
            {"memory.max": "1000000000"},
            {},
            ["--object-store-memory=300000000", "--memory=700000000"],
        ),
        (
            {"memory.max": "1000000000"},
            {"--object-store-memory": "100000000"},
            ["--memory=900000000"],
        ),
    ],
)
def test_limits_reach_rays_sizes_unless_the_user_has_set_those(limits, given, flags):
    assert sizes.flags(limits, given, cores=8, memory=10**11, shm=10**10) == flags


def test_the_token_is_the_first_line_of_the_file_that_ray_would_read(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "KUBERNETES_TOKEN", str(tmp_path / "pod"))
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray" / "auth_token").write_bytes(b"\r\n home \r\n# made in May\n")
    (tmp_path / "named").write_text("named")

    def token(**env):
        return settings.Settings({"HOME": str(tmp_path), **env}, str(tmp_path)).token()

    assert token(RAY_ENABLE_K8S_TOKEN_AUTH="true") == "home"
    (tmp_path / "pod").write_text("pod\n")
    assert (token(), token(RAY_ENABLE_K8S_TOKEN_AUTH="1")) == ("home", "pod")
    assert token(RAY_ENABLE_K8S_TOKEN_AUTH="1", RAY_AUTH_TOKEN_PATH="named") == "named"


def test_one_answer_clears_the_count():
    recovered = health.after_check(after_failures(2, "raylet"), "raylet", None, 20)
    assert recovered == WELL


def test_a_frozen_raylet_is_named_without_its_store_and_with_the_time_that_is_left():
    assert health.why_not_ready(after_failures(2, "raylet", "plasma"), A_WORKER, 10) == (
        "the raylet's main thread has not answered for 10s; the head is reachable;"
        " restart in 5s at most"
    )


def test_a_head_that_twice_does_not_know_this_node_was_replaced():
    once = health.after_listing(WELL, None, stopping=False)
    assert not health.verdict(once, A_WORKER, 0)
    twice = health.after_listing(once, None, stopping=False)
    assert "was replaced" in health.verdict(twice, A_WORKER, 0).why


def test_only_a_drain_that_we_did_not_ask_for_is_from_outside():
    assert not health.after_listing(WELL, "draining", stopping=True).drained_outside
    outside = health.after_listing(WELL, "draining", stopping=False)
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


@pytest.mark.parametrize(
    ("flags", "env", "at_once"),
    [
        ([], {}, True),
        (["--autoscaling-config=/etc/cluster.yaml"], {}, False),
        ([], {"RAY_AUTOSCALER_FATESHARE_WORKERS": "1"}, False),
    ],
)
def test_only_an_autoscaler_without_machines_is_ended_at_once(flags, env, at_once):
    autoscaler = Member(77, 1, 1, ["python", "/ray/autoscaler/monitor.py", *flags])
    members = [GCS, RAYLET, WORKER, autoscaler]
    role = {GCS.pid: "gcs", RAYLET.pid: "raylet", WORKER.pid: "worker", 77: "autoscaler"}
    assert stopping.with_nothing_to_save(members, role, env) == [autoscaler] * at_once


def test_a_heal_gives_time_to_a_raylets_workers_and_none_to_its_agents():
    due = {role: healing.signal_for("raylet", role, 0, 10) for role in ("worker", "agent")}
    assert due == {"worker": signal.SIGTERM, "agent": signal.SIGKILL}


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
