"""Ray's rules, one example each, without Ray. Time is an argument."""

import msgspec
import pytest
from msgspec.structs import replace

from fake_ray import FLAGS, GCS, HEAD, NODE_ID, RAYLET, WELL, WORKER
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan
from nodectl.core.records import Check, Component, Interruption, Joined, RayState
from nodectl.core.run import Member, Run
from nodectl.core.spec import Backoff, ServiceSpec, Timing
from nodectl.ray import settings
from nodectl.ray.health import heal_rules, kill_rules
from nodectl.ray.health import rules as health
from nodectl.ray.health.rules import Failure, Setup, Thread
from nodectl.ray.start import launch
from nodectl.ray.stop import rules as stop
from nodectl.store import state

TIMING = Timing(interval=2, timeout=5, failures=3)
A_HEAD, A_WORKER = Setup(None, False, TIMING), Setup(HEAD, False, TIMING)
WITH_REDIS = Setup(None, True, TIMING)
CRASH = Exit(Kind.CRASHED, "exited with code 1", 1)
SPEC = ServiceSpec("ray", "ray", ())
ASLEEP = Thread(True, "S", "futex_wait", 7)


def silence(*threads):
    return Failure("no answer in 5s", threads or [ASLEEP])


def after_failures(times, *names, ray=WELL, failure=None):
    for turn in range(times):
        for name in names:
            ray = health.after_check(ray, name, failure or silence(), 5.0 * turn)
    return ray


def decide(ray, setup, role="raylet", exited=None, alone=False, spec=SPEC):
    return kill_rules.decide(ray, setup, spec, role, exited, alone, 99)


def failures_until_ended(setup, *names, ray=WELL, failure=lambda turn: silence()):
    for turn in range(1000):
        if any(decide(ray, setup, role) for role in ("raylet", "gcs", *names)):
            return turn
        for name in names:
            ray = health.after_check(ray, name, failure(turn), 5.0 * turn)
    return None


def test_a_node_is_ready_only_once_every_check_has_passed():
    assert health.is_ready(WELL, A_HEAD, 0)
    assert not health.is_ready(WELL, WITH_REDIS, 0)
    assert not health.is_ready(after_failures(1, "plasma"), A_HEAD, 0)


@pytest.mark.parametrize(
    ("setup", "names", "by_default", "with_a_live_table"),
    [
        (A_WORKER, ["raylet"], 60, 3),
        (A_WORKER, ["plasma"], 60, 3),
        (A_HEAD, ["gcs"], 60, 6),
        (A_WORKER, ["gcs", "raylet"], None, None),
        (WITH_REDIS, ["redis", "gcs"], None, None),
        (WITH_REDIS, ["redis"], None, None),
    ],
)
def test_how_many_silences_make_a_deadlock(setup, names, by_default, with_a_live_table):
    assert failures_until_ended(setup, *names) == by_default
    assert failures_until_ended(replace(setup, timing_is_set=True), *names) == with_a_live_table


@pytest.mark.parametrize(
    ("env", "config", "seconds"),
    [
        ({}, "{}", 300),
        ({}, '{"health_check_failure_threshold": 100}', 2600),
        ({"RAY_health_check_timeout_ms": "97000"}, "not JSON", 1000),
        ({"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}, "[]", 1200),
        ({"RAY_health_check_period_ms": "nan"}, '{"health_check_timeout_ms": 1}', 300),
    ],
)
def test_a_deadlock_lasts_longer_where_rays_own_limits_were_raised(env, config, seconds):
    ray = replace(WELL, ray_timeout=settings.Settings(env, "/").ray_timeout(config))
    assert failures_until_ended(A_WORKER, "raylet", ray=ray) == seconds / 5


@pytest.mark.parametrize("name", ["raylet", "plasma", "gcs"])
@pytest.mark.parametrize(
    ("threads", "said"),
    [
        (lambda turn: [ASLEEP._replace(state="R")], "; it is busy"),
        (lambda turn: [ASLEEP._replace(runs=turn)], "; it is busy"),
        (lambda turn: [ASLEEP, Thread(False, "R", "", 0)], "; it is busy"),
        (lambda turn: [ASLEEP._replace(state="D")], "; it is waiting for a disk"),
        (lambda turn: [ASLEEP, Thread(False, "D", "", 0)], "; it is waiting for a disk"),
        (lambda turn: [ASLEEP._replace(wchan="request_wait_answer")], "waiting for a disk"),
        (lambda turn: [ASLEEP._replace(state="T")], "; it is stopped"),
        (lambda turn: [ASLEEP._replace(wchan="do_freezer_trap")], "; it is stopped"),
        (lambda turn: [ASLEEP._replace(state="t")], "; it is traced"),
        (lambda turn: [ASLEEP._replace(wchan="0")], "; it is in a wait that the kernel hides"),
        (lambda turn: [], "cannot tell whether the"),
    ],
)
def test_no_silence_but_a_deadlock_ends_what_holds_work(name, threads, said):
    def failure(turn):
        return Failure("it refuses the token", threads(turn))

    impatient = replace(A_HEAD, timing_is_set=True)
    assert failures_until_ended(impatient, name, failure=failure) is None
    ray = health.after_check(health.after_check(WELL, name, failure(0), 0), name, failure(1), 5)
    assert said in health.why_not_ready(ray, impatient, 10)


def test_a_wait_for_a_disk_begins_the_count_anew_and_a_running_thread_only_pauses_it():
    def every_tenth(state):
        return lambda turn: silence(ASLEEP, Thread(False, "S" if turn % 10 else state, "", 0))

    assert failures_until_ended(A_WORKER, "raylet", failure=every_tenth("D")) is None
    assert failures_until_ended(A_WORKER, "raylet", failure=every_tenth("R")) == 67


def test_no_replacement_is_announced_for_a_gcs_that_may_wait_for_its_redis():
    ray = after_failures(3, "gcs", "redis")
    assert "replaced" not in health.why_not_ready(ray, WITH_REDIS, 15)


def test_any_progress_begins_the_count_anew():
    def failure(turn):
        return silence(ASLEEP._replace(runs=min(turn // 50, 4)))

    assert failures_until_ended(A_WORKER, "raylet", failure=failure) == 200 + 1 + 60


@pytest.mark.parametrize(
    ("name", "state", "allowed"),
    [
        ("dashboard", "S", 3),
        ("log-monitor", "T", 3),
        ("dashboard", "R", None),
        ("dashboard", "D", None),
        ("client-server", "T", None),
        ("dashboard-agent", "S", None),
        ("runtime-env-agent", "T", None),
    ],
)
def test_of_the_other_parts_only_those_that_hold_no_work_are_replaced(name, state, allowed):
    components = WELL.components | {name: Component((9, 9), argv=("python",))}
    ray = replace(WELL, components=components, checks=WELL.checks | {name: Check()})
    failure = silence(ASLEEP._replace(state=state))
    assert failures_until_ended(A_HEAD, name, ray=ray, failure=lambda _: failure) == allowed
    ray = after_failures(1, name, ray=ray, failure=failure)
    [line] = health.why_degraded(ray, A_HEAD, 15)
    assert line.startswith(f"the {name} has not answered for 15s")
    assert line.endswith("`nodectl restart ray.raylet` replaces it") == name.endswith("agent")
    assert health.is_ready(ray, A_HEAD, 15)


def test_a_check_that_is_not_vital_counts_only_once_it_has_passed_and_while_the_gcs_answers():
    assert after_failures(9, "dashboard") == WELL
    seen = health.after_check(WELL, "dashboard", None, 0)
    assert after_failures(9, "gcs", "dashboard", ray=seen).checks["dashboard"].stalled == 0


def test_workers_ask_an_absent_head_less_often_and_not_all_at_once():
    def gaps(failures):
        ray = after_failures(failures, "gcs")
        return {health.interval(ray, "gcs", A_WORKER, f"node {n}") for n in range(100)}

    assert gaps(0) == {2}
    assert 2 <= min(gaps(1)) < 2.5 < 3.5 < max(gaps(1)) <= 4
    assert 5 <= min(gaps(50)) < 6 < 9 < max(gaps(50)) <= 10


@pytest.mark.parametrize(
    ("setup", "alone", "tries"), [(A_WORKER, False, 3), (A_HEAD, True, 3), (A_HEAD, False, 20)]
)
def test_a_raylet_that_never_comes_up_is_tried_with_a_growing_wait(setup, alone, tries):
    ray, waits = WELL, []
    while len(waits) < 20 and decide(ray, setup, exited=CRASH, alone=alone).action == "replace":
        heal = replace(heal_rules.plan(ray, "raylet", CRASH, SPEC, 100), argv=("r",))
        waits.append(heal.start_at - 100)
        ray = heal_rules.after_start(replace(ray, healing={"raylet": heal}), "raylet", (1, 1), 100)
    assert 0 == waits[0] < waits[1] < waits[2]
    assert len(waits) == tries


@pytest.mark.parametrize(
    ("policy", "alone", "action"),
    [
        ({}, True, "replace"),
        ({"restart": "never"}, True, "end ray"),
        ({"restart": "never"}, False, "leave down"),
        ({"restart": "never", "essential": True}, False, "end ray"),
        ({"backoff": Backoff(reset=1000, limit=0)}, False, "leave down"),
    ],
)
def test_what_follows_the_exit_of_a_heads_raylet(policy, alone, action):
    spec = replace(SPEC, **policy)
    assert decide(WELL, A_HEAD, exited=CRASH, alone=alone, spec=spec) == (action, CRASH)
    assert decide(WELL, A_HEAD, "gcs", CRASH, alone, spec).action == "end ray"


@pytest.mark.parametrize(
    ("argv", "ends_machines"),
    [
        (["/ray/autoscaler/v2/monitor.py", "--autoscaling-config=c.yaml"], True),
        (["/ray/autoscaler/v2/monitor.py"], False),
        (["/ray/autoscaler/_private/monitor.py", "--autoscaling-config=c.yaml"], False),
    ],
)
def test_an_autoscaler_that_would_end_the_head_never_sees_its_raylet_dead(argv, ends_machines):
    ray = replace(WELL, components=WELL.components | {"autoscaler": Component((9, 9), argv=argv)})
    assert not decide(ray, A_HEAD, "autoscaler")
    assert bool(heal_rules.why_refused(ray, "raylet")) == ends_machines
    assert (waves(ray)[0]["members"] == [(9, 9)]) == ends_machines
    crashed = heal_rules.begun(ray, "raylet", CRASH, SPEC, 0)
    assert bool(decide(crashed, A_HEAD, "autoscaler")) == ends_machines
    healed = heal_rules.end(heal_rules.after_start(crashed, "raylet", (1, 1), 0), "raylet")
    assert bool(heal_rules.why_impossible(healed, "autoscaler")) == ends_machines


def test_a_new_raylet_takes_along_the_client_server_and_nothing_else_that_has_the_old_id():
    old = Component((9, 9), argv=("program", "--node-id=cd"))
    ray = replace(WELL, components=dict.fromkeys(["raylet", "gcs", "client-server"], old))
    assert [role for role in ray.components if decide(ray, A_HEAD, role)] == ["client-server"]


def test_a_dashboards_last_generation_has_its_orphans_and_none_of_a_tasks():
    def orphan(pid, pgid, ppid=0):
        return Member(pid, 0, ppid, ["python"], pgid)

    ray = replace(WELL, components=WELL.components | {"dashboard": Component((9, 9), pgid=50)})
    own, child, daemonized, of_task = orphan(1, 50), orphan(2, 2, 1), orphan(3, 3), orphan(4, 50)
    members = [GCS._replace(pgid=50), own, child, daemonized, of_task, RAYLET, WORKER]
    assert heal_rules.last_generation(ray, "dashboard", members, [of_task.pid]) == [own, child]
    assert heal_rules.last_generation(WELL, "raylet", members, []) == members[1:]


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
    assert launch.size_flags(limits, given, cores=8, memory=10**11, shm=10**10) == flags


def test_the_token_is_the_first_line_of_the_file_that_ray_would_read(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "KUBERNETES_TOKEN", str(tmp_path / "pod"))
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray" / "auth_token").write_bytes(b"\r\n home \r\n# made in May\n")
    (tmp_path / "named").write_text("named")

    def token(**env):
        return settings.Settings({"HOME": str(tmp_path), **env}, str(tmp_path)).read_token()

    assert token(RAY_ENABLE_K8S_TOKEN_AUTH="true") == "home"
    (tmp_path / "pod").write_text("pod\n")
    assert (token(), token(RAY_ENABLE_K8S_TOKEN_AUTH="1")) == ("home", "pod")
    assert token(RAY_ENABLE_K8S_TOKEN_AUTH="1", RAY_AUTH_TOKEN_PATH="named") == "named"


def test_one_answer_clears_the_count():
    recovered = health.after_check(after_failures(2, "raylet"), "raylet", None, 20)
    assert recovered == WELL


def test_a_frozen_raylet_is_named_without_its_store_and_with_the_time_that_is_left():
    assert health.why_not_ready(after_failures(2, "raylet", "plasma"), A_WORKER, 10) == (
        "the raylet's main thread has not answered for 10s; it is asleep; the head is reachable;"
        " with no progress for 4m50s more, it is replaced"
    )


@pytest.mark.parametrize(
    ("state", "action", "why"), [(None, "end ray", "was replaced"), ("dead", "replace", "as dead")]
)
def test_a_raylet_that_the_gcs_has_twice_denied_is_ended(state, action, why):
    once = health.after_listing(WELL, state, drained=False, stopping=False)
    assert not decide(once, A_WORKER)
    verdict = decide(health.after_listing(once, state, drained=False, stopping=False), A_WORKER)
    assert (verdict.action, why in verdict.reason.cause) == (action, True)


def test_only_a_drain_that_we_did_not_ask_for_is_from_outside():
    assert not health.after_listing(WELL, "draining", False, stopping=True).drained_outside
    outside = health.after_listing(WELL, "draining", False, stopping=False)
    assert health.why_not_ready(outside, A_WORKER, 0) == "it is being drained from outside"
    assert decide(after_failures(60, "raylet", ray=outside), A_WORKER).reason.kind is Kind.DRAINED


@pytest.mark.parametrize(("setup", "lost"), [(A_HEAD, True), (WITH_REDIS, False)])
def test_an_exit_of_the_gcs_is_a_crash_even_with_code_0(setup, lost):
    ended = kill_rules.explain_end("gcs", Exit(Kind.FINISHED, "exited with code 0", 0), [], setup)
    assert ended.kind is Kind.CRASHED
    assert ("the cluster's state goes" in ended.cause) == lost


def waves(ray):
    chosen = Interruption(first=(WORKER.identity,), final=True)
    return stop.waves(replace(ray, interruption=chosen), StopPlan("", 0, 10, 100, 110), False)


def test_workers_are_stopped_first_and_the_gcs_last():
    first, second, *_, last = waves(WELL)
    assert (first["members"], first["until"], first["kill"]) == ([WORKER.identity], 109, True)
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
    assert not stop.must_mark_draining(ray, StopPlan("", 0, 10, 100, 110))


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
    assert stop.with_nothing_to_save(members, role, env) == [autoscaler] * at_once


def test_a_heal_gives_time_to_a_raylets_workers_and_none_to_its_agents():
    for role, gets in (("worker", True), ("agent", False)):
        assert heal_rules.gets_sigterm_first(WELL, "raylet", WORKER, {WORKER.pid: role}) == gets
    assert not heal_rules.gets_sigterm_first(WELL, "dashboard", WORKER, {WORKER.pid: "dashboard"})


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
    runs = msgspec.convert(state._migrate({"notes": {"ray@2": notes}})["runs"], dict[str, Run])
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
