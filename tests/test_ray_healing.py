"""Ray's components are started again beside the living GCS. With real Ray."""

import json
import os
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
    python,
    strangers,
    taking,
    wait_for,
)
from nodectl.host import cgroups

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
        wait_for(lambda: "is replaced once it is idle" in str(node.status()["warnings"]), 60)
        (node.folder / "go").touch()
        rays.marked(node, "idle")
        holds_for(lambda: node.status()["ready"], 4)  # A driver is work too.
        (node.folder / "leave").touch()
        assert rays.output(job) == "finished"
    await_healed(node, "raylet")
    assert "-agent has not answered" in node("why").stdout
    await_healed(node, "client-server")
    client = "import ray; ray.init('ray://127.0.0.1:10001')\n"
    client += "print(ray.get(ray.remote(lambda: 0).remote()))"
    assert subprocess.check_output(python(client), env=node.env, timeout=120).split()[-1] == b"0"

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
def test_a_restart_of_the_raylet_drains_can_be_hastened_and_lets_a_task_tidy_up(node):
    rays.private(node)("start")
    work = """
        @ray.remote
        def tidy():
            try:
                mark("began")
                time.sleep(100)
            finally:
                time.sleep(2)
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
