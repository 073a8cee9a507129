"""Ray's components are started again beside the living GCS. With real Ray."""

import json
import os
import shutil
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

import rays
from harness import (
    SLEEP,
    cgroup_trouble,
    holds_for,
    is_alive,
    kill,
    no_descriptors,
    python,
    remove_in_use,
    strangers,
    taking,
    wait_for,
)
from nodectl.linux import cgroups

NO_TOKEN = {"RAY_AUTH_MODE": "disabled"}
LESSER = ["dashboard", "autoscaler", "log-monitor", "client-server"]


def jobs(path="", body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.2:8265/api/jobs/{path}", data)
    request.add_header("Content-Type", "application/json")
    with urllib.request.urlopen(request, timeout=60) as answer:
        return json.load(answer)


def submit(command, **options):
    return jobs(body={"entrypoint": command, **options})["submission_id"]


def await_job(job):
    wait_for(lambda: jobs(job)["status"] not in ("PENDING", "RUNNING"), 90, lambda: jobs(job))
    assert jobs(job)["status"] == "SUCCEEDED", jobs(job)


def await_healed(node, role, times=1):
    def healed():
        status = node.status()
        well = status["ready"] and not status["degraded"]
        return well and status["ray"]["restarts"][role] >= times

    wait_for(healed, 60, lambda: node("events", "-n", "12").stdout)


@pytest.mark.workloads
def test_each_component_of_a_head_heals_and_the_cluster_keeps_its_work(nodes):
    args = [
        *rays.SMALL,
        "--num-cpus=0",
        "--node-ip-address=127.0.0.2",
        "--dashboard-host=127.0.0.2",
    ]
    head = rays.head(nodes, NO_TOKEN, args=args, live=rays.QUICK_PROBES | {"timeout": 5})
    worker = rays.worker(nodes, env=NO_TOKEN, args=[*rays.SMALL, "--node-ip-address=127.0.0.3"])
    rays.start_together(head, worker)
    [gcs], folder = head.pids(role="gcs"), head.folder
    assert rays.counted(head) == 1
    script = f"cd {folder}; touch began; until [ -e go ]; do sleep 0.1; done"
    long_job = submit(script, entrypoint_num_cpus=1)
    wait_for((folder / "began").exists, 60)

    for role in [*LESSER, "raylet"]:
        old = head.pids(role=role) + (head.pids(role="agent") if role == "raylet" else [])
        kill(old[0])
        if role == "dashboard":  # In the middle of the heal.
            kill(head.status()["pids"]["daemon"])
        await_healed(head, role)
        assert not [pid for pid in old if is_alive(pid)]
        assert head.pids(role=role)
        assert f"ray.{role}: the {role} was killed by SIGKILL" in head("why").stdout
    await_healed(head, "client-server", 2)

    assert rays.counted(head) == 2
    (folder / "go").touch()
    await_job(long_job)
    await_job(submit("true"))
    app = """
        from ray import serve
        handle = serve.run(serve.deployment(lambda: "served").bind())
        print(handle.remote().result())
        serve.shutdown()
    """
    with rays.driver(head, app) as job:
        assert rays.output(job, 150) == "served"

    os.kill(head.pids(role="log-monitor")[0], signal.SIGSTOP)
    await_healed(head, "log-monitor", 2)
    old = head.pids(role="dashboard")
    assert "restarted: ready" in head("restart", "ray.dashboard").stdout
    assert not [pid for pid in old if is_alive(pid)]
    assert jobs(long_job)["status"] == "SUCCEEDED"
    assert "cannot be restarted alone" in head("restart", "ray.gcs", code=1).stderr
    assert 'component_restarts_total{component="dashboard"} 2.0' in head.http("/metrics")[1]
    assert head.pids(role="gcs") == [gcs]
    assert (worker.service("ray")["restarts"], head.events("exit")) == (0, [])

    worker("stop", "--force")
    sockets = Path(head.status()["ray"]["session_dir"], "sockets")
    head("stop")
    assert not strangers()
    assert not list(sockets.iterdir())


@pytest.mark.workloads
def test_a_head_keeps_its_gcs_through_a_frozen_agent_and_a_drain_from_outside(node):
    deploy = {"type": "oneshot", "command": ["sh", "-c", "echo >> deployed"]}
    table = {"args": rays.SMALL_HEAD, "live": rays.QUICK_PROBES}
    node.start(ray=table, deploy=deploy | {"restart_with": ["ray"]}, beside=SLEEP)
    [gcs], deployed = node.pids(role="gcs"), node.folder / "deployed"

    work = """
        task = ray.remote(max_retries=0)(lambda: (mark("began"), until("go"), "finished")[-1])
        print(ray.get(task.remote()))
        mark("idle")
        until("leave")
    """
    with rays.driver(node, work) as job:
        rays.marked(node, "began")
        for agent in node.pids(role="agent"):
            os.kill(agent, signal.SIGSTOP)
        wait_for(lambda: "`nodectl restart ray.raylet`" in str(node.status()["warnings"]), 60)
        (node.folder / "go").touch()
        rays.marked(node, "idle")
        (node.folder / "leave").touch()
        assert rays.output(job) == "finished"
    holds_for(lambda: node.status()["ready"], 7)
    node("restart", "ray.raylet")
    await_healed(node, "raylet")
    await_healed(node, "client-server")
    client = "import ray; ray.init('ray://127.0.0.1:10001')\n"
    client += "print(ray.get(ray.remote(lambda: 0).remote()))"
    for _ in range(4):  # Ray's proxy forks beside gRPC's threads, and at times that child aborts.
        done = subprocess.run(
            python(client), env=node.env, capture_output=True, check=False, timeout=120
        )
        if b"Starting Ray client server failed" not in done.stderr:
            break
    assert done.stdout.split()[-1:] == [b"0"], done.stderr

    status = node.status()["ray"]
    drain = ["drain-node", f"--address={status['address']}", "--node-id", status["node_id"]]
    why = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=by hand"]
    subprocess.run([rays.RAY_BIN / "ray", *drain, *why], env=node.env, check=True)
    wait_for(lambda: "the GCS lives on" in node.service("ray")["detail"], 60)
    holds_for(lambda: not node.status()["ready"], 1)
    node("start", "ray")
    kill(node.pids(role="agent")[0])  # The raylet exits 0, and its log still tells of the drain.
    await_healed(node, "raylet", 3)
    assert node.pids(role="gcs") == [gcs]
    assert deployed.read_text() == "\n"

    kill(gcs)
    node.wait("ray", ready=False)
    wait_for(lambda: node.status()["ready"], 90)
    assert deployed.read_text() == "\n\n"
    assert node.service("beside")["restarts"] == 0


@pytest.mark.ray
@pytest.mark.release
def test_a_heads_raylet_comes_back_on_any_release(node):
    hooks = {"before_start": ["touch", "before"], "after_stop": ["mv", "before", "after"]}
    rays.private(node, hooks=hooks, start_timeout=120)("start")
    [gcs] = node.pids(role="gcs")
    kill(node.service("ray")["pid"])
    node.wait("ray", 60, restarts=1, ready=True)
    assert rays.runs_a_task(node)
    assert is_alive(gcs) == (rays.version() > (2, 9))
    node("stop")
    assert (node.folder / "after").exists()


@pytest.mark.ray
@pytest.mark.release
def test_a_restart_of_the_raylet_drains_can_be_hastened_and_lets_a_task_tidy_up(node):
    if rays.version() == (2, 9):
        rays.private(node)("start")
        assert "this release of Ray" in node("restart", "ray.raylet", code=1).stderr
        return
    rays.private(node)("start")
    work = """
        @ray.remote
        def tidy():
            try:
                mark("began")
                time.sleep(100)
            finally:
                mark("tidying")
                time.sleep(3)
                mark("tidied")
        result = tidy.remote()
        until("stopped")
    """
    with rays.driver(node, work):
        task = rays.marked(node, "began")
        node("restart", "ray.raylet", "--no-wait")
        holds_for(lambda: is_alive(task), 1)
        with taking(at_most=25):
            node("restart", "ray.raylet", "--no-drain")
    assert (node.folder / "tidied").exists()
    assert node.service("ray")["restarts"] == 0

    for name in ("began", "tidying", "tidied"):
        (node.folder / name).unlink()
    with rays.driver(node, work):
        rays.marked(node, "began")
        node("restart", "ray.raylet", "--no-drain", "--grace-period", "2.5")
    [saved] = [one for end in node.json("why")[0]["components"] for one in end["evidence"]]
    assert "tidy (" in str(saved["stacks"]) and "SIGTERM" in saved["signal"]

    for name in ("began", "tidying"):
        (node.folder / name).unlink()
    with rays.driver(node, work):
        rays.marked(node, "began")
        node("restart", "ray.raylet", "--no-drain", "--no-wait")
        rays.marked(node, "tidying")
        node("stop", "--no-drain")  # A second SIGTERM would cut the clean-up short.
    assert (node.folder / "tidied").exists()


@pytest.mark.ray
def test_the_sockets_and_the_session_that_another_machine_may_use_are_left(node):
    rays.private(node)("start")
    session = Path(node.status()["ray"]["session_dir"])
    with socket.socket(socket.AF_UNIX) as elsewhere:  # From here, it looks dead.
        elsewhere.bind(str(session / "sockets" / "raylet.1"))
    node("stop")
    assert [path.name for path in (session / "sockets").iterdir()] == ["raylet.1"]
    assert "perhaps on another machine" in node.json("prune")[0]["why"]
    (session / "sockets" / "raylet.1").unlink()
    assert node.json("prune")[0]["removed"]


@pytest.mark.workloads
def test_a_ray_that_leaves_our_cgroup_is_noticed_and_still_stopped(nodes, folder):
    if trouble := cgroup_trouble():
        pytest.skip(trouble)
    leave = f'echo 0 > {cgroups.own()}/cgroup.procs; exec {rays.RAY_BIN}/ray "$@"'
    node = rays.private(nodes(), executable=["sh", "-c", leave, "ray"])
    assert "out of this node's cgroup" in node("start").stderr
    node("stop")
    assert not strangers()


@pytest.mark.ray
@pytest.mark.release
def test_a_heal_needs_nothing_from_the_start_and_leaves_nothing_of_the_old_raylet(nodes, folder):
    token, start = folder / "token", folder / "release"
    token.write_text("a" * 32)
    start.mkdir()
    env = {"RAY_AUTH_TOKEN_PATH": str(token)}
    node = nodes(env=env | ({"RAY_AUTH_MODE": "token"} if rays.version() >= (2, 52) else {}))
    rays.private(node, directory=start, args=rays.SMALL)("start")
    [gcs], status = node.pids(role="gcs"), node.status()["ray"]
    session = Path(status["session_dir"])
    work = """
        from ray.job_submission import JobSubmissionClient
        client = JobSubmissionClient("http://127.0.0.1:8265")
        def run(name, command, until):
            client.submit_job(entrypoint=command, submission_id=name)
            while client.get_job_status(name) not in (until, "FAILED"):
                time.sleep(0.1)
            return client.get_job_status(name)
    """
    before = """
        kept = [ray.put(bytes(30_000_000)) for _ in range(5)]
        run("long", "sleep 300", "RUNNING")
        mark("began")
        until("never")
    """
    with rays.driver(node, work + before):
        rays.marked(node, "began")
        assert list(session.glob("ray_spilled_objects*/*"))
        start.rmdir()
        token.write_text("b" * 32)
        kill(node.status()["pids"]["daemon"])
        kill(*node.pids(role="worker"), node.service("ray")["pid"])
    node.wait("ray", 90, restarts=1, ready=True)
    if rays.version() == (2, 9):  # All of Ray was started again.
        assert rays.runs_a_task(node)
        return
    assert node.pids(role="gcs") == [gcs]
    wait_for(lambda: not list(session.glob(f"ray_spilled_objects*{status['node_id']}")))
    assert "the running job long died with the raylet" in node("why").stdout
    node.env["RAY_AUTH_TOKEN"] = "a" * 32
    after = """
        print(client.get_job_status("long"), run("next", "true", "SUCCEEDED"))
    """
    with rays.driver(node, work + after) as job:
        assert rays.output(job) == "FAILED SUCCEEDED"

    old = node.service("ray")["pid"]
    kill(old)
    new = wait_for(lambda: (pid := node.service("ray")["pid"]) != old and pid)
    wait_for(lambda: "sockets/raylet\n" in Path("/proc/net/unix").read_text())
    kill(new)
    node.wait("ray", 60, restarts=3, ready=True)
    assert {path.name for path in session.glob("sockets/[rp]*")} == {"raylet", "plasma_store"}
    node("stop")
    assert not list(session.glob("sockets/*"))


@pytest.mark.ray
def test_a_session_is_not_aged_away_and_its_removal_costs_no_process(node):
    if not shutil.which("systemd-tmpfiles"):
        pytest.skip("systemd-tmpfiles is not installed")
    rays.private(node, live=rays.QUICK_PROBES)("start")
    session, pids = Path(node.status()["ray"]["session_dir"]), node.pids(role="gcs")
    pids.append(node.service("ray")["pid"])
    (unused := session.with_name("unused")).touch()
    files = set(session.rglob("*"))
    age = ["systemd-tmpfiles", "--clean", "-"]
    subprocess.run(age, input=f"d {session.parent} - - - 0", text=True, check=True)
    assert (unused.exists(), files - set(session.rglob("*"))) == (False, set())

    remove_in_use(session)
    wait_for(lambda: "cannot tell whether the plasma store works" in node.service("ray")["detail"])
    holds_for(lambda: all(map(is_alive, pids)), 6)
    node("restart", "ray.raylet")
    assert node.status()["ready"]
    assert is_alive(pids[0])
    wait_for(lambda: subprocess.run(["flock", "-n", session, "true"], check=False).returncode)


@pytest.mark.ray
def test_ray_goes_on_while_the_daemon_has_no_descriptor(node):
    rays.private(node, live=rays.QUICK_PROBES)("start", "--no-wait")
    daemon = node.status()["pids"]["daemon"]
    [starter] = wait_for(lambda: node.pids(role="ray-start"))
    with no_descriptors(daemon):
        wait_for(lambda: not is_alive(starter), 60)
        holds_for(lambda: is_alive(daemon), 2)
    node.wait("ray", 60, ready=True, restarts=0)
    with no_descriptors(daemon):
        holds_for(lambda: is_alive(daemon), 6)
    node.wait("ray", ready=True, restarts=0)
    assert not node.events("component")


CLOUD = """
from pathlib import Path
from ray.autoscaler.node_provider import NodeProvider
class Cloud(NodeProvider):
    def non_terminated_nodes(self, tag_filters):
        Path(__file__).with_name("polled").touch()
        return ["head-vm"]
    def node_tags(self, node):
        return {"ray-node-type": "head", "ray-user-node-type": "head"}
    def is_running(self, node): return True
    def internal_ip(self, node): return "127.0.0.1"
    def terminate_node(self, node): Path(__file__).with_name("ended").touch()
"""


@pytest.mark.workloads
def test_no_heal_gives_a_heads_machine_to_the_autoscaler(nodes, folder):
    (folder / "standin.py").write_text(CLOUD)
    cluster = {
        "cluster_name": "test",
        "provider": {"type": "external", "module": "standin.Cloud"},
        "auth": {"ssh_user": "ray"},
        "available_node_types": {"head": {"resources": {}, "node_config": {}, "max_workers": 0}},
        "head_node_type": "head",
    }
    commands = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    cluster |= {f"{kind}_commands": [] for kind in commands.split()}
    cluster |= {"max_workers": 0, "file_mounts": {}, "cluster_synced_files": []}
    (folder / "cluster.yaml").write_text(json.dumps(cluster))
    env = {"RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": "head-vm"}
    env |= {"RAY_NODE_TYPE_NAME": "head", "PYTHONPATH": str(folder)}
    node = nodes(env=env | {"AUTOSCALER_UPDATE_INTERVAL_S": "1"})
    rays.private(node, args=[*rays.SMALL_HEAD, f"--autoscaling-config={folder}/cluster.yaml"])
    node("start")
    wait_for((folder / "polled").exists, 60)
    assert "would end the head's machine" in node("restart", "ray.raylet", code=1).stderr
    [gcs] = node.pids(role="gcs")
    kill(node.service("ray")["pid"])
    node.wait("ray", 60, restarts=1, ready=True)
    assert (node.pids(role="gcs"), node.pids(role="autoscaler")) == ([gcs], [])
    assert "only `nodectl restart ray` brings it back" in str(node.status()["warnings"])
    assert "would end the head's machine" in node("restart", "ray.autoscaler", code=1).stderr
    (folder / "polled").unlink()
    node("restart", "ray")
    wait_for((folder / "polled").exists, 60)
    node("stop")
    assert not (folder / "ended").exists()
