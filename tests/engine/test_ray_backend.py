"""Ray's backend against a fake context, without Ray."""

import asyncio
import json
import os
import shutil
import signal
import subprocess

import pytest
from msgspec.structs import replace

from fake_ray import DASHBOARD, FLAGS, GCS, NODE_ID, RAYLET, WELL, WORKER, exited, fake_backend
from nodectl.core.answers import RayStatus
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan
from nodectl.core.records import Component, Healing, Interruption, Joined, RayState
from nodectl.core.spec import Account, ServiceSpec
from nodectl.linux.fs import OutOfResourcesError
from nodectl.ray.messages import NodeInfo
from nodectl.ray.settings import Settings

PLAN = StopPlan("spot", 30, 10, 100, 110)


def make_calls(context):
    while context.sent:
        asyncio.run(context.sent.pop())


def test_a_start_is_surveyed_then_joined_then_checked(tmp_path):
    backend, context, _ = fake_backend(tmp_path, head=True, state=RayState())
    context.processes.append(DASHBOARD)
    assert backend.probes_due() == {"start"}
    asyncio.run(backend.probe("start"))
    assert context.tracked == {GCS.pid: "gcs", RAYLET.pid: "raylet", DASHBOARD.pid: "dashboard"}
    assert (context.service.pid, context.state.ray.raylet) == (RAYLET.pid, FLAGS)
    assert backend.probes_due() == {"join"}
    asyncio.run(backend.probe("join"))
    assert context.state.ray.joined == Joined(NODE_ID, 7000)
    assert backend.probes_due() == {"raylet", "plasma", "gcs", "dashboard"}


def test_the_status_has_the_keys_of_its_public_type(tmp_path):
    backend, _, _ = fake_backend(tmp_path)
    assert backend.status().keys() == RayStatus.__annotations__.keys()


def test_a_component_in_disk_sleep_is_waited_for_and_not_taken_for_dead(tmp_path):
    backend, context, _ = fake_backend(tmp_path, head=True, state=RayState())
    asleep = [GCS._replace(argv=["[gcs_server]"], readable=False), RAYLET]
    looks = iter([asleep, asleep, [GCS, RAYLET._replace(argv=["[raylet]"], readable=False)]])
    context.members = lambda: next(looks, [GCS, RAYLET])
    asyncio.run(backend.probe("start"))
    assert (context.ended, context.tracked) == (None, {GCS.pid: "gcs", RAYLET.pid: "raylet"})


def test_a_later_service_with_a_user_is_given_what_it_needs_to_connect(tmp_path):
    backend, context, _ = fake_backend(tmp_path, head=True, state=replace(WELL, token="t0ken"))
    env = {"RAY_AUTH_MODE": "token", "RAY_TLS_CA_CERT": "ca", "RAY_REDIS_PASSWORD": "s3cr3t"}
    backend.ray.settings = Settings(env, "/etc")
    plain = ServiceSpec("api", "api", ("true",))
    other = replace(plain, user=Account("nobody", 1, 1, ()))
    assert "RAY_AUTH_TOKEN" not in backend.exports(plain)
    assert backend.exports(other) == backend.exports(plain) | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "t0ken",
        "RAY_TLS_CA_CERT": "/etc/ca",
    }
    assert "RAY_AUTH_TOKEN" not in backend.exports(replace(other, env={"RAY_AUTH_TOKEN_PATH": "t"}))
    ray = replace(context.service.spec, user=other.user)
    assert ray.inherited(env | {"HF_TOKEN": "s3cr3t"}, 0) == env


def heal(backend):
    [name] = [name for name in backend.probes_due() if name.startswith("heal")]
    asyncio.run(backend.probe(name))


def test_a_heads_raylet_is_started_again_after_its_workers_with_a_new_id(tmp_path):
    backend, context, cluster = fake_backend(tmp_path, head=True)
    context.processes.remove(RAYLET)
    assert asyncio.run(backend.judge(exited("raylet", signal=9))) is None
    assert (context.service.ready, backend.parts()) == (
        False,
        {"gcs": "up", "raylet": "restarting"},
    )
    heal(backend)
    assert cluster.calls == ["unregister"]
    assert (WORKER.pid, signal.SIGTERM) in context.signals
    assert context.processes == [GCS]
    [(label, generation, argv)] = context.started
    assert (label, generation, argv[:-1]) == ("raylet", 1, tuple(RAYLET.argv[:-1]))

    backend.on_started({"label": "raylet", "process": [7, 8], "at": 0})
    assert argv[-1] == f"--node_id={context.state.ray.raylet.node_id}" != RAYLET.argv[-1]
    assert (context.service.pid, context.service.restarts) == (7, 1)
    assert "join" in backend.probes_due()


def test_an_autoscaler_that_waits_for_its_start_stays_down_once_the_raylet_has_died(tmp_path):
    backend, context, _ = fake_backend(tmp_path, head=True)
    argv = ("/ray/autoscaler/v2/monitor.py", "--autoscaling-config=c.yaml")
    crash, ray = Exit(Kind.CRASHED, "exited with code 1"), backend.ray
    components = ray.state.components | {"autoscaler": Component((9, 9), argv=argv)}
    healing = {"autoscaler": Healing(crash, 9.0, 1, 0)}
    ray.save(replace(ray.state, components=components, healing=healing, lost={"autoscaler": ""}))

    async def lose_raylet_during_the_wait(condition, timeout):
        ray.save(replace(ray.state, lost=ray.state.lost | {"raylet": crash.cause}))

    context.until = lose_raylet_during_the_wait
    heal(backend)
    assert (context.started, backend.parts()["autoscaler"]) == ([], "down")


@pytest.mark.parametrize("trouble", ["head away", "head replaced"])
def test_a_workers_raylet_that_cannot_be_healed_ends_the_run(tmp_path, trouble):
    backend, context, cluster = fake_backend(tmp_path)
    cluster.away = trouble == "head away"
    if trouble == "head replaced":
        cluster.entry = replace(cluster.entry, id="cd" * 28)
    ended = asyncio.run(backend.judge(exited("raylet", code=1)))
    assert (ended.cause, context.state.ray.healing) == ("the raylet exited with code 1", {})


def test_a_head_that_is_drained_from_outside_keeps_its_gcs_and_no_raylet(tmp_path):
    backend, context, cluster = fake_backend(tmp_path, head=True)
    cluster.entry = replace(cluster.entry, state="dead", death_reason=3)
    assert asyncio.run(backend.judge(exited("raylet", code=0))) is None
    assert "the GCS lives on" in context.service.why_not
    assert (backend.probes_due(), backend.parts()["raylet"]) == ({"gcs"}, "down")

    # Ray 2.9 gives a raylet's id only in its entry, which is now forgotten.
    context.save(
        replace(context.state, ray=replace(context.state.ray, raylet=replace(FLAGS, node_id=None)))
    )
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(backend.probe("gcs"), 0.01))
    assert cluster.calls == ["check"]
    assert "this release of Ray" in backend.why_not_restart("raylet")


def test_a_head_without_a_gcs_has_crashed(tmp_path):
    backend, context, _ = fake_backend(tmp_path, head=True, state=RayState())
    context.processes.remove(GCS)
    asyncio.run(backend.probe("start"))
    assert context.ended.cause == "the GCS was gone when `ray start` ended"


def test_a_failed_ray_start_gives_rays_own_reason(tmp_path):
    backend, context, _ = fake_backend(tmp_path, state=RayState())
    context.written = (
        "Traceback (most recent call last):\n  File x\nValueError: too little memory\n"
    )
    ended = asyncio.run(backend.judge(exited("leader", code=1)))
    assert (ended.kind, ended.cause) == (Kind.NOT_LAUNCHED, "`ray start` failed: too little memory")
    assert context.state.quote == ("ValueError: too little memory",)


def test_the_gcs_is_told_of_a_workers_killed_raylet(tmp_path):
    backend, context, cluster = fake_backend(tmp_path)
    asyncio.run(backend.judge(exited("raylet", signal=9)))
    make_calls(context)
    assert cluster.calls == ["unregister"]


@pytest.mark.parametrize(("reason", "kind"), [(3, Kind.DRAINED), (1, Kind.CRASHED)])
def test_a_raylet_that_exits_0_was_drained_only_if_the_gcs_says_so(tmp_path, reason, kind):
    backend, context, cluster = fake_backend(tmp_path)
    context.service = replace(context.service, spec=replace(context.service.spec, restart="never"))
    cluster.entry = replace(cluster.entry, state="dead", death_reason=reason)
    assert asyncio.run(backend.judge(exited("raylet", code=0))).kind is kind


def test_a_drain_with_the_head_away_and_no_work_fails_at_once(tmp_path):
    backend, context, cluster = fake_backend(tmp_path)
    cluster.away = True
    context.service = replace(context.service, stop_plan=PLAN)
    assert asyncio.run(backend.drain(PLAN)) == "the GCS did not take the drain (connection refused)"
    assert context.state.ray.drain_unanswered


@pytest.mark.parametrize(("told", "calls"), [(None, ["drain"]), (100, []), (105, ["drain"])])
def test_a_node_is_marked_as_draining_once_even_by_a_new_backend(tmp_path, told, calls):
    backend, context, cluster = fake_backend(tmp_path, state=replace(WELL, drain_deadline=told))
    context.service = replace(context.service, stop_plan=PLAN)
    backend.terminate(PLAN)
    asyncio.run(backend.probe("interrupt"))
    make_calls(context)
    assert context.waves[0]["members"] == [WORKER.identity]
    assert cluster.calls == calls


@pytest.mark.parametrize(("report", "calls"), [(None, ["unregister"]), ("made", [])])
def test_a_death_is_not_reported_after_a_preemption_was(tmp_path, report, calls):
    state = replace(WELL, interruption=Interruption(final=True, report=report))
    backend, context, cluster = fake_backend(tmp_path, state=state)
    context.service = replace(context.service, stop_plan=PLAN)
    asyncio.run(backend.judge(exited("raylet", signal=6)))
    make_calls(context)
    assert cluster.calls == calls


def test_a_stop_reports_the_preemption_and_ends_the_raylet_before_any_sigterm(tmp_path):
    backend, context, cluster = fake_backend(tmp_path)
    context.service = replace(context.service, stop_plan=PLAN, exit=Exit(Kind.ASKED, "stopped"))
    backend.terminate(PLAN)
    assert context.waves[0]["pause"]
    asyncio.run(backend.probe("interrupt"))
    assert (cluster.calls, context.signals[0]) == (["unregister"], (RAYLET.pid, signal.SIGHUP))
    assert context.waves[0]["members"] == [WORKER.identity]


@pytest.mark.parametrize("others", ["none", "dead", "alive", "unknown"])
def test_a_raylet_that_cannot_be_healed_costs_the_gcs_only_if_no_other_node_lives(tmp_path, others):
    old_release = replace(WELL, raylet=replace(FLAGS, node_id=None))
    backend, context, cluster = fake_backend(tmp_path, head=True, state=old_release)
    cluster.others = [NodeInfo("cd" * 28, others)] if others in ("dead", "alive") else []
    cluster.away = others == "unknown"
    ended = asyncio.run(backend.judge(exited("raylet", signal=9)))
    assert bool(ended) == (others in ("none", "dead"))
    if not ended:
        assert (context.service.ready, backend.parts()["raylet"]) == (False, "down")
        cluster.others, cluster.away = [], False
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(backend.probe("gcs"), 0.5))
        assert "the raylet was killed by SIGKILL" in context.ended.cause


def test_a_start_that_cannot_read_the_processes_ends_nothing(tmp_path):
    backend, context, _ = fake_backend(tmp_path, head=True, state=RayState())

    def members():
        raise OutOfResourcesError("no descriptor is free")

    context.members = members
    with pytest.raises(OutOfResourcesError):
        asyncio.run(backend.probe("start"))
    assert (context.ended, context.state.ray.settled) == (None, False)


def test_only_the_jobs_that_ran_on_a_dead_raylet_are_marked_as_failed(tmp_path):
    backend, context, cluster = fake_backend(tmp_path, head=True)
    jobs = {"lost": ("RUNNING", NODE_ID), "far": ("RUNNING", "cd"), "done": ("SUCCEEDED", NODE_ID)}
    for name, (status, node_id) in jobs.items():
        job = {"status": status, "driver_node_id": node_id}
        cluster.table[f"_ray_internal_job_info_{name}".encode()] = json.dumps(job)
    asyncio.run(backend.judge(exited("raylet", signal=9)))
    heal(backend)
    after = [json.loads(job)["status"] for job in cluster.table.values()]
    assert after == ["FAILED", "RUNNING", "SUCCEEDED"]
    assert ("job", "the running job lost died with the raylet") in context.history


GUEST = 4321


@pytest.fixture
def session(folder):
    """A session folder as Ray makes it."""
    path = folder / "session_1"
    (path / "logs").mkdir(parents=True)
    for made in (path, path / "logs"):
        made.chmod(0o777)
    return path


def reads(uid, path):
    as_user = {"user": uid, "group": uid, "extra_groups": [], "capture_output": True}
    return subprocess.run(["cat", path], check=False, **as_user).returncode == 0


def start_in(session, folder, private=True, users=()):
    backend, context, _ = fake_backend(folder, True, RayState(), private, users)
    context.processes = [GCS, RAYLET._replace(argv=[*RAYLET.argv, f"--session_dir={session}"])]
    asyncio.run(backend.probe("start"))
    return backend, context


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("has_user", [True, False])
def test_a_private_heads_session_is_closed_to_all_but_the_nodes_users(
    tmp_path, session, nobody, private, has_user
):
    _, context = start_in(session, tmp_path, private, [nobody] * has_user)
    (log := session / "logs" / "worker.out").write_text("secret")
    expected = (has_user or not private, not private)
    assert (reads(nobody, log), reads(GUEST, log)) == expected
    for reopened in (session, session / "logs"):  # As each worker of an older Ray does.
        reopened.chmod(0o777)
    assert (reads(nobody, log), reads(GUEST, log)) == expected
    assert (session.parent.stat().st_mode & 0o777, context.history) == (0o777, [])


def test_a_session_is_closed_on_a_file_system_without_acls(tmp_path, session, nobody):
    subprocess.run(["mount", "-t", "ramfs", "-o", "mode=777", "ramfs", session], check=True)
    try:
        assert start_in(session, tmp_path)[1].history == []
        assert session.stat().st_mode & 0o777 == 0o700
        [(_, warning)] = start_in(session, tmp_path, users=[nobody])[1].history
        assert "not supported" in warning
    finally:
        subprocess.run(["umount", session], check=True)


def test_a_heal_closes_a_session_folder_that_it_has_to_make_again(tmp_path, session):
    backend, context = start_in(session, tmp_path)
    asyncio.run(backend.probe("join"))
    shutil.rmtree(session)
    context.processes = [GCS]
    asyncio.run(backend.judge(exited("raylet", signal=9)))
    heal(backend)
    assert context.started
    assert session.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("put_there", ["link", "another user's"])
def test_what_is_put_in_place_of_the_session_is_left_alone(tmp_path, session, nobody, put_there):
    path = session
    if put_there == "link":
        (path := session.with_name("session_2")).symlink_to(session)
    else:
        os.chown(session, nobody, nobody)
    _, context = start_in(path, tmp_path)
    assert session.stat().st_mode & 0o777 == 0o777
    assert [kind for kind, _ in context.history] == ["warning"]
