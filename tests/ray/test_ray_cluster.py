"""A real head and real workers, all under nodectl."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rays
from faults import stopped, traced
from harness import BIN, free_port, holds_for, is_alive, kill, running, taking, wait_for
from nodectl.linux import procfs

pytestmark = pytest.mark.ray

JOB = """
    @ray.remote(max_retries={retries})
    def task(name):
        node = ray.get_runtime_context().get_node_id()
        mark(f"{{name}}-{{node}}")
        until("go")
        return node
    first = [task.remote("first") for _ in range(4)]
    until("more")
    later = [task.remote("later") for _ in range(4)]
    print(*ray.get(first + later))
"""


@pytest.fixture
def head_name(folder):
    """A name for the head, in our mount namespace alone."""
    (folder / "hosts").write_text(Path("/etc/hosts").read_text() + "\n127.0.0.2 rayhead\n")
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    yield "rayhead"
    subprocess.run(["umount", "/etc/hosts"], check=True)


def test_workers_leave_and_fail_over_without_losing_the_job(nodes):
    head, leaver, crasher = rays.head(nodes), rays.worker(nodes, 1), rays.worker(nodes, 2)
    rays.start_together(head, leaver, crasher)
    leaver_id, crasher_id = (node.status()["ray"]["node_id"] for node in (leaver, crasher))

    with rays.driver(head, JOB.format(retries=0)) as job:
        rays.marked(head, f"first-{leaver_id}")
        wait_for(lambda: head.client.nodes()["totals"]["CPU"] == {"used": 4, "total": 4}, 60)
        raylet = leaver.service("ray")["pid"]
        stopping = leaver.spawn("stop", "--grace-period", "110s", "--reason", "spot")
        wait_for(lambda: rays.listed(head, leaver_id)["state"] == "draining")
        wait_for(lambda: "held by 2 tasks (task)" in leaver.service("ray")["detail"], 60)
        for name in ("more", "go"):
            (head.folder / name).touch()
        wait_for(lambda: not is_alive(raylet))
        wait_for(lambda: rays.listed(head, leaver_id)["state"] == "dead", 1)
        assert stopping.wait(60) == 0
        ran_on = rays.output(job).split()
    assert ran_on[:4].count(leaver_id) == 2
    assert set(ran_on[4:]) == {crasher_id}
    assert rays.listed(head, leaver_id)["cause"] == "drained (preempted): spot"
    assert head.json("nodes")["totals"]["CPU"]["total"] == 2
    assert "DEAD" in head("nodes").stdout

    for name in ("go", f"first-{crasher_id}"):
        (head.folder / name).unlink()
    with rays.driver(head, JOB.format(retries=3)) as job:
        rays.marked(head, f"first-{crasher_id}")
        old_workers = crasher.pids(role="worker")
        kill(crasher.service("ray")["pid"])
        wait_for(lambda: rays.listed(head, crasher_id)["state"] == "dead", 2)
        wait_for(lambda: not any(map(is_alive, old_workers)))  # Until then, they could finish.
        (head.folder / "go").touch()
        ran_on = rays.output(job).split()
    crasher.wait("ray", ready=True, restarts=1)
    assert set(ran_on) == {crasher.status()["ray"]["node_id"]} != {crasher_id}
    assert "the raylet was killed by SIGKILL, not sent by nodectl" in crasher("why").stdout

    [gcs] = head.pids(role="gcs")
    os.kill(gcs, signal.SIGSTOP)
    with taking(at_most=5):
        assert "does not answer" in crasher("nodes", code=1).stderr
    wait_for(lambda: crasher.http("/readyz")[0] == 503)
    assert crasher.http("/livez")[0] == 200
    assert not crasher.status()["ray"]["joined"]
    os.kill(gcs, signal.SIGCONT)
    crasher.wait("ray", ready=True, restarts=1)
    head.wait("ray", ready=True, restarts=0)

    with taking(at_most=8):  # Neither waits out its 10 s for what will not exit.
        assert "1 worker node still attached" in head("stop").stderr
    with taking(at_most=8):
        crasher("stop")


def test_a_stop_waits_out_a_head_outage_and_the_autoscalers_removal_holds(nodes, head_name):
    head, worker = rays.head(nodes), rays.worker(nodes, address=head_name)
    rays.start_together(head, worker)
    [gcs] = head.pids(role="gcs")
    work = """
        task = ray.remote(max_retries=0)(lambda: (mark("began"), until("go"), "finished")[-1])
        print(ray.get(task.remote()))
    """
    with rays.driver(head, work) as job:
        rays.marked(head, "began")
        os.kill(gcs, signal.SIGSTOP)
        stopping = worker.spawn("stop", "--grace-period", "110s")
        wait_for(lambda: "the GCS did not take the drain" in worker.service("ray")["detail"])
        os.kill(gcs, signal.SIGCONT)
        (head.folder / "go").touch()
        assert rays.output(job) == "finished"
    assert stopping.wait(60) == 0

    node_id = worker.json("start")["ray"]["node_id"]
    remove = f"ray._raylet.GcsClient(address={rays.HEAD!r}).drain_nodes([{bytes.fromhex(node_id)}])"
    with rays.driver(head, remove) as autoscaler:
        rays.output(autoscaler)
    assert worker.wait("ray", 60, state="done")["last_exit"]["kind"] == "drained"
    head("stop")
    assert not (head.folder / "ray" / "ray_current_cluster").exists()


@pytest.mark.release
def test_a_worker_waits_for_its_head_and_rejoins_its_replacement(nodes):
    head, worker = rays.head(nodes), rays.worker(nodes)
    assert "still trying" in worker("start", "--timeout", "1", code=1).stderr
    waiting = worker.service("ray")
    assert waiting["state"] == "waiting"
    assert f"the head at {rays.HEAD} is away (connection refused); next try in" in waiting["detail"]

    head("start")
    worker.wait("ray", 90, ready=True, restarts=0)
    first = worker.status()["ray"]["node_id"]
    head("restart", "--force")
    wait_for(lambda: (now := worker.status())["ready"] and now["ray"]["node_id"] != first, 45)
    assert rays.runs_a_task(head)

    current = head.folder / "ray" / "ray_current_cluster"
    node_id = worker.status()["ray"]["node_id"]
    worker("stop")
    assert current.read_text() == rays.HEAD
    assert rays.listed(head, node_id)["state"] == "dead"


def test_a_head_that_stores_its_state_in_redis_comes_back_to_its_workers_and_actors(nodes):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    port = str(free_port())
    head = rays.head(nodes, {"RAY_REDIS_ADDRESS": f"127.0.0.1:{port}"}, live=rays.QUICK_PROBES)
    worker, store = rays.worker(nodes), nodes("store")
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--appendonly", "yes"]
    store.start(redis={"command": redis, "ready": {"tcp": f"127.0.0.1:{port}"}})
    rays.start_together(head, worker)
    worker_id = worker.status()["ray"]["node_id"]
    assert rays.counted(head) == 1
    os.kill(store.service("redis")["pid"], signal.SIGSTOP)
    wait_for(lambda: "the GCS's Redis has not answered" in str(head.status()))
    assert 'component_up{component="redis"} 0' in head.http("/metrics")[1]
    holds_for(lambda: head.service("ray")["state"] == "running", 6)
    os.kill(store.service("redis")["pid"], signal.SIGCONT)
    head.wait("ray", restarts=0, ready=True)

    def await_heal(role, count):
        wait_for(lambda: (s := head.status())["ready"] and s["ray"]["restarts"][role] >= count, 90)

    raylet = head.service("ray")["pid"]
    store("restart")  # The GCS exits when it loses its connection.
    assert rays.counted(head) == 2
    await_heal("gcs", 1)
    assert head.service("ray")["pid"] == raylet
    kill(raylet)
    await_heal("raylet", 1)
    assert rays.counted(head) == 3
    assert "the cluster's state goes" not in head("why", "ray").stdout
    head("restart")
    assert rays.counted(head) == 4
    worker.wait("ray", restarts=0, ready=True)
    alive = {row["node_id"] for row in head.json("nodes")["nodes"] if row["state"] == "alive"}
    assert alive == {head.status()["ray"]["node_id"], worker_id}

    store("stop")
    wait_for(lambda: "the GCS is being started again" in head.service("ray")["detail"], 60)
    assert "redis" in head.events("component")[-1]["message"].lower()
    [report] = head.json("stop", "--no-drain")["services"]
    assert report["steps"]["terminating"] < 8  # Of the 10 s that it may take.


def test_a_pause_costs_nothing_a_deadlock_is_healed_and_a_drained_node_stays_down(nodes):
    gives_up = {"RAY_health_check_timeout_ms": "2000", "RAY_health_check_period_ms": "1500"}
    head, worker = rays.head(nodes, gives_up), rays.worker(nodes, live=rays.QUICK_PROBES)
    rays.start_together(head, worker)

    def await_failure(check, said):
        wait_for(lambda: not worker.status()["ray"]["checks"][check]["ok"])
        wait_for(lambda: said in str(worker.status()), 20, worker.status)
        assert worker.http("/readyz")[0] == 503

    assert rays.counted(head) == 1
    raylet = worker.service("ray")["pid"]
    for pause, said in ((stopped, "it is stopped"), (traced, "it is traced")):
        with pause(procfs.identify(raylet)):
            await_failure("raylet", said)
            holds_for(lambda: is_alive(raylet), 6)  # `live` allows 4.5 s.
        worker.wait("ray", ready=True, restarts=0)
    assert rays.counted(head) == 2

    faults = [
        (lambda pid: pid, "raylet", "the raylet's main thread"),
        (lambda pid: rays.thread(pid, "store.io"), "plasma", "the plasma store"),
    ]
    for restarts, (thread, check, named) in enumerate(faults, start=1):
        before = worker.status()
        rays.deadlock(thread(before["services"][0]["pid"]))
        await_failure(check, "it is asleep")
        worker.wait("ray", 90, restarts=restarts, ready=True)
        said = worker("why", "ray").stdout
        assert named in said or "the raylet's main thread" in said  # It may wait for the store.
        assert "it is asleep, which is a deadlock" in said
        assert "before the kill: pid" in said
        assert rays.listed(head, before["ray"]["node_id"])["state"] == "dead"

    node_id = worker.status()["ray"]["node_id"]
    with stopped(procfs.identify(worker.service("ray")["pid"])):
        worker.wait("ray", 90, restarts=3, ready=True)
    assert "the GCS has given this node up" in worker("why", "ray").stdout
    assert "health check failed" in rays.listed(head, node_id)["cause"]

    drain = ["drain-node", f"--address={rays.HEAD}", "--node-id", worker.status()["ray"]["node_id"]]
    why = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=by hand"]
    subprocess.run([BIN / "ray", *drain, *why], env=head.env, check=True)
    assert worker.wait("ray", 60, state="done")["last_exit"]["kind"] == "drained"


def test_a_node_with_every_core_busy_is_left_alone(node):
    rays.private(node)("start")
    work = """
        @ray.remote(num_cpus=0)
        def burn():
            mark("burning")
            until = time.monotonic() + 15
            while time.monotonic() < until:
                ray.put(bytes(1 << 20))
        ray.get([burn.remote() for _ in range(3 * min(os.cpu_count(), 4))])
        print("done")
    """
    spin = [sys.executable, "-c", "import signal\nsignal.alarm(60)\nwhile True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(os.cpu_count()):
            stack.enter_context(running(*spin))
        assert rays.output(stack.enter_context(rays.driver(node, work))) == "done"
    assert not node.events("exit")
    assert node.wait("ray", ready=True)["restarts"] == 0


def test_tls_and_the_token_work_and_a_wrong_token_or_version_is_named(nodes, folder):
    token = "5ec2e7" * 8
    env = _tls(folder) | {"RAY_AUTH_TOKEN": token}
    head, worker = rays.head(nodes, env), rays.worker(nodes, env=env)
    rays.start_together(head, worker)
    assert len(worker.json("nodes")["nodes"]) == 2
    [report] = worker.json("stop")["services"]
    assert (report["drain_fault"], "draining" in report["steps"]) == (None, True)

    wrong = rays.worker(nodes, 2, env | {"RAY_AUTH_TOKEN": "0" * 48})
    assert "refuses the token in RAY_AUTH_TOKEN" in wrong("start", code=1).stderr
    wrong("start", "--no-wait")
    assert wrong.wait("ray", state="backoff")["seconds_left"] > 15
    holds_for(lambda: wrong.service("ray")["restarts"] == 0, 1)

    (folder / "foreign").mkdir()
    distrusting = rays.worker(nodes, 4, env | _tls(folder / "foreign"))
    assert "TLS failed" in distrusting("start", code=1).stderr

    other = folder / "other-ray"
    other.write_text(
        f"#!{sys.executable}\nimport ray, ray.scripts.scripts as cli\n"
        "ray.__version__ = '2.0.99'\ncli.main()\n"
    )
    other.chmod(0o755)
    said = rays.worker(nodes, 3, env, executable=[other])("start", code=1).stderr
    assert "version mismatch: the head has Ray 2." in said
    assert "this node Ray 2.0.99" in said

    for path in Path(head.env["NODECTL_STATE_DIR"]).rglob("*"):
        if path.is_file() and token.encode() in path.read_bytes():
            assert (path.name, path.stat().st_mode & 0o777) == ("node.json", 0o600)


def test_the_deadline_of_a_stop_reaches_ray(nodes):
    head, node = rays.head(nodes), rays.worker(nodes)
    rays.start_together(head, node)
    work = """
        @ray.remote
        def waits():
            mark("began")
            until("go")
        result = waits.remote()
        while not (draining := ray._private.state.state.get_draining_nodes()):
            time.sleep(0.05)
        mark("go")
        print(*draining.values())
        os._exit(0)
    """
    with rays.driver(head, work) as child:
        rays.marked(node, "began")
        asked = time.time()
        node("stop", "--grace-period", "110s")
        assert asked + 100 <= int(rays.output(child)) / 1000 <= asked + 105


def _tls(folder):
    key, certificate = folder / "tls.key", folder / "tls.crt"
    names = "subjectAltName=DNS:localhost," + ",".join(f"IP:127.0.0.{n}" for n in range(1, 6))
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=ray"]
    files = ["-addext", names, "-keyout", key, "-out", certificate]
    subprocess.run([*make, *files], check=True, capture_output=True)
    return {
        "RAY_USE_TLS": "1",
        "RAY_TLS_SERVER_KEY": str(key),
        "RAY_TLS_SERVER_CERT": str(certificate),
        "RAY_TLS_CA_CERT": str(certificate),
    }
