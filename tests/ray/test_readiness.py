"""A node that cannot do its work says so, and ends nothing for it. With real Ray."""

import contextlib
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rays
from harness import holds_for, is_alive, is_real_root, kill, remove_in_use, wait_for

pytestmark = pytest.mark.ray

DIES_AT_ONCE = """
    pending = ray.remote(max_retries=0)(lambda: (mark("dies"), os._exit(3))).remote()
    until("never")
"""

BREAKS_WORKERS = """
import os, sys
if "default_worker.py" in str(sys.orig_argv[:3]) and os.path.exists({broken!r}):
    print("ImportError: libexample.so.1: cannot open shared object file", file=sys.stderr)
    os._exit(1)
"""


def await_degraded(node, said, seconds=40):
    wait_for(lambda: said in str(node.status()["warnings"]), seconds, node.status)
    assert said in node("why").stdout


def await_well(node, seconds=40):
    wait_for(lambda: (now := node.status())["ready"] and not now["degraded"], seconds, node.status)


def end_a_new_worker(node, how):
    """Returns the PID of a worker that has ended, once the daemon has judged why."""
    code = """
        @ray.remote(runtime_env={"env_vars": {"NEW": "1"}}, max_retries=0)
        def work():
            mark("worker")
            until("crash")
            os._exit(3)
        pending = work.remote()
        until("finish")
        os._exit(0)
    """

    def is_watched():
        return f'-{pid}"' in (node.state / "node.json").read_text()

    with rays.driver(node, code):
        pid = rays.marked(node, "worker")
        wait_for(is_watched, 30)
        (node.folder / how).touch()
        wait_for(lambda: not is_watched(), 60)
    for name in ("worker", how):
        (node.folder / name).unlink()
    return pid


def test_workers_that_cannot_start_descriptors_and_a_lost_socket_are_each_named(nodes, folder):
    (broken := folder / "broken").touch()
    (folder / "sitecustomize.py").write_text(BREAKS_WORKERS.format(broken=str(broken)))
    node = nodes(env={"PYTHONPATH": str(folder), "RAY_worker_register_timeout_seconds": "20"})
    rays.private(node, live=rays.QUICK_PROBES | {"interval": 1, "timeout": 5, "failures": 20})
    node("start", under=["prlimit", "--nofile=256:"])
    raylet, [gcs] = node.service("ray")["pid"], node.pids(role="gcs")
    with rays.driver(node, "ray.get(ray.remote(lambda: 1).remote())"):
        await_degraded(node, "every new worker dies as it starts: ImportError: libexample.so.1", 60)
    broken.unlink()
    assert rays.runs_a_task(node)
    await_well(node)

    soft, hard = resource.prlimit(gcs, resource.RLIMIT_NOFILE)
    assert soft == min(hard, 65536)
    samples = {
        (sample.name.removeprefix("nodectl_ray_component_"), sample.labels.get("component")): sample
        for family in text_string_to_metric_families(node.http("/metrics")[1])
        for sample in family.samples
    }
    assert samples["descriptor_limit", "gcs"].value == soft
    assert samples["descriptors", "gcs"].value == pytest.approx(
        psutil.Process(gcs).num_fds(), abs=9
    )
    assert samples["memory_bytes", "raylet"].value > 1 << 20
    resource.prlimit(gcs, resource.RLIMIT_NOFILE, (300, hard))
    host, port = node.status()["ray"]["address"].split(":")
    with contextlib.ExitStack() as clients:
        for _ in range(300):
            clients.enter_context(socket.create_connection((host, port)))
        await_degraded(node, "of its 300 descriptors open")
        resource.prlimit(gcs, resource.RLIMIT_NOFILE, (soft, hard))
    await_well(node)

    session = Path(node.status()["ray"]["session_dir"])
    remove_in_use(session / "logs")  # The next driver makes it again.
    end_a_new_worker(node, "finish")  # Only the raylet's removed log says that this is no death.
    crashed = [end_a_new_worker(node, "crash")]
    [output] = session.glob(f"logs/worker-*-{crashed[0]}.out")
    output.write_bytes(output.rename(folder / "backup").read_bytes())  # No second death.

    (lost := session / "sockets/raylet").unlink()
    wait_for(lambda: f"can start without {lost}" in str(node.status()["reasons"]), 30)
    assert str(lost) in node("why").stdout
    assert is_alive(raylet) and is_alive(gcs)

    remove_in_use(session / "logs")
    node("restart", "ray.raylet", "--force")
    with rays.driver(node, DIES_AT_ONCE):
        crashed.append(rays.marked(node, "dies"))
        wait_for(lambda: crashed[1] in [event["pid"] for event in node.events("worker")], 30)
    assert [event["pid"] for event in node.events("worker")] == crashed, node("events").stdout
    assert not node.status()["degraded"]


def test_under_block_a_dead_dashboard_and_a_hung_jobs_api_are_replaced(node):
    flags = ["--head", "--block", *rays.SMALL]
    node.configure(ray={"live": {"interval": 0.5, "timeout": 3, "failures": 2}})
    running = node.spawn("start", *flags, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_for(lambda: node("status", code=None).returncode == 0, 90)
    token = (node.folder / ".ray/auth_token").read_text().strip()

    def answers():
        headers = {"Authorization": f"Bearer {token}"}
        request = urllib.request.Request("http://127.0.0.1:8265/api/jobs/", headers=headers)
        with contextlib.suppress(OSError), urllib.request.urlopen(request, timeout=2):
            return True
        return False

    def await_generation(count):
        wait_for(lambda: node.status()["ray"]["restarts"]["dashboard"] >= count, 60, node.status)
        wait_for(answers, 60)
        await_well(node)

    wait_for(answers, 60)
    kill(min(node.pids(role="dashboard")))
    await_generation(1)
    holds_for(answers, 3)  # A check counts only once it has passed.
    [jobs] = [p["pid"] for p in node.client.processes() if "JobHead" in p["command"]]
    os.kill(jobs, signal.SIGSTOP)
    await_generation(2)
    assert "ray.dashboard: the dashboard has not answered" in node("why").stdout
    kill(node.service("ray")["pid"])
    assert running.wait(60) != 0


def test_a_worker_node_that_its_head_cannot_reach_says_so_and_backs_off(nodes):
    if not (is_real_root() and shutil.which("nft")):
        pytest.skip("a firewall needs root and nftables")
    quick = {"RAY_health_check_timeout_ms": "1500", "RAY_health_check_period_ms": "1500"}
    head, worker = rays.head(nodes, quick), rays.worker(nodes)
    rule = "meta skgid 61002 ip daddr 127.0.0.3 tcp flags & (syn|ack) == syn drop"
    table = f"table inet wall {{\nchain out {{ type filter hook output priority 0; {rule}; }}\n}}\n"
    subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)
    try:
        head("start", group=61002)
        worker("start")
        await_degraded(worker, "cannot reach this node's raylet at 127.0.0.3:", 90)
        assert "--node-manager-port" in worker("status", code=None).stdout
        holds_for(lambda: worker.status()["ray"]["restarts"]["raylet"] == 0, 8)
    finally:
        subprocess.run(["nft", "delete", "table", "inet", "wall"], check=True)
    worker("restart", "ray.raylet")
    assert worker.status()["degraded"]
    await_well(worker, 90)


def test_start_says_where_the_store_is_and_how_to_join_and_takes_an_interface(node):
    node.configure(ray={"head": True, "interface": "nonesuch0"})
    assert 'there is no interface "nonesuch0", only lo' in node("start", code=1).stderr
    stale = "--node-ip-address=192.0.2.7"
    node.configure(ray={"head": True, "args": [*rays.SMALL_HEAD, stale]})
    for words in (["doctor"], ["start", "--timeout=3"]):
        done = node(*words, code=None)
        assert f"{stale} is no address of this machine" in done.stdout + done.stderr
        assert "forking" not in done.stderr
    node("stop", "--force")

    temp = f"--temp-dir={node.folder}/mine"
    node.configure(ray={"head": True, "interface": "lo", "args": [*rays.SMALL_HEAD, temp]})
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm"], check=True)
    try:
        said = node("start").stdout
        assert "--node-ip-address=127.0.0.1" in node.status()["ray"]["flags"]
        for shown in (said, node("status").stdout):
            assert "on disk in" in shown and "/dev/shm is too small" in shown
        assert 'Use it with ray.init("0.0.0.0:6379").' in said
        code = 'import ray; print(ray.init("0.0.0.0:6379").address_info["node_id"])'
        joined = subprocess.check_output([sys.executable, "-c", code], env=node.env, text=True)
        assert node.status()["ray"]["node_id"] in joined
        node("stop")
    finally:
        subprocess.run(["umount", "--lazy", "/dev/shm"], check=True)
