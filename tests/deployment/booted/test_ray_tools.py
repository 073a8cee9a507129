"""Ray's own tools, unedited, with the shim first on PATH."""

import json
import re
import subprocess

import psutil
import pytest
import yaml

import rays
from containers import SHARED, SMALL, SYSTEM_PATH, write
from harness import BIN, NODECTL, ROOT, wait_for
from installs import run

TASK = "import ray; ray.init(); print('answer', ray.get(ray.remote(lambda: 6 * 7).remote()))"
PATH = f"{SHARED}/shim:{BIN}:{SYSTEM_PATH}"
HEAD, WORKER = "127.0.0.2", "127.0.0.3"


@pytest.fixture
def machine(containers, folder):
    run(NODECTL, "shim", folder / "shim")
    return containers("sh", "-c", "sleep 900 & wait", env={"PATH": PATH, **rays.CLUSTER})


def leftovers(machine):
    return machine.exec("pgrep", "-a", "raylet|gcs_server|nodectl|ray::", code=None).stdout


def requests(machine, *words):
    events = map(
        json.loads, machine.exec("nodectl", "events", "--json", *words).stdout.splitlines()
    )
    return [event["message"] for event in events if event["kind"] == "request"]


def test_symmetric_run_starts_runs_and_stops_a_head(machine):
    script = f'nodectl status && python -c "{TASK}"; exit 7'
    words = ["--address=127.0.0.1:6379", *SMALL, "--include-dashboard=false", "--"]
    on_loopback = ["env", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"]
    done = machine.exec(*on_loopback, "ray", "symmetric-run", *words, "sh", "-c", script, code=7)
    assert "default  READY" in done.stdout
    assert "answer 42" in done.stdout
    assert "stopped: no process is left" in done.stdout
    assert not leftovers(machine)


def test_each_ray_start_adds_a_node_and_ray_stop_stops_them_all(machine):
    head = ["--head", f"--node-ip-address={HEAD}", "--include-dashboard=false", *SMALL]
    machine.exec("ray", "start", *head)
    machine.exec("ray", "start", "--address=auto", f"--node-ip-address={WORKER}", *SMALL)
    nodes = json.loads(machine.exec("nodectl", "list", "--json").stdout)
    assert [(node["name"], node["state"]) for node in nodes] == [
        ("default", "ready"),
        ("ray-2", "ready"),
    ]
    cluster = json.loads(machine.exec("nodectl", "nodes", "--json").stdout)
    assert [node["state"] for node in cluster["nodes"]] == ["alive", "alive"]
    findings = json.loads(machine.exec("nodectl", "doctor", "--json", code=None).stdout)
    assert findings[-1]["found"] == "only that of other nodes: ray-2"
    assert "6379" in machine.exec("ray", "start", *head, code=1).stderr
    assert machine.exec("ray", "stop").stdout.count("no process is left") == 2
    assert not leftovers(machine)


def test_symmetric_run_on_a_worker_blocks_until_it_is_stopped(nodes, folder):
    """Not in a container: the worker must see no raylet, so it needs a PID namespace of its own."""
    head = rays.head(nodes)
    head.start()
    worker = nodes("worker", env=rays.CLUSTER, program="ray")
    run(NODECTL, "shim", folder / "shim")
    worker.env["PATH"] = f"{folder}/shim:{worker.env['PATH']}"
    words = [f"--address={rays.HEAD}", "--node-ip-address=127.0.0.3", *SMALL, "--", "false"]
    apart = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    running = worker.spawn("symmetric-run", *words, under=apart, stderr=subprocess.STDOUT)
    wait_for(lambda: (worker.state / "control.sock").exists() or running.poll() is not None, 90)
    worker.wait("ray", 90, ready=True)
    assert rays.runs_a_task(head)  # The head has no CPU.
    assert running.poll() is None
    (init,) = psutil.Process(running.pid).children()
    worker("stop", under=["nsenter", f"--target={init.pid}", "--pid", "--mount"], code=None)
    assert running.wait(60) == 0, running.stdout.read()


def serve_ssh(machine, addresses):
    """Start one sshd, at which each address stands for a machine with its own home and state."""
    lines = [f"ListenAddress {address}" for address in addresses]
    lines += ["StrictModes no", f"AuthorizedKeysFile {SHARED}/key.pub", "PasswordAuthentication no"]
    for address in addresses:
        env = {**rays.CLUSTER, "RAY_USAGE_STATS_ENABLED": "0", "HOME": f"{SHARED}/{address}"}
        env |= {"NODECTL_STATE_DIR": f"{SHARED}/{address}/state"}
        lines += [f"Match LocalAddress {address}", f"SetEnv {' '.join(map('='.join, env.items()))}"]
        home = machine.folder / address
        write(home / ".bashrc", f"export PATH={BIN}:{SYSTEM_PATH}\n")
        # The start commands are Ray's defaults, so what keeps Ray small goes in nodectl's config.
        args = [*SMALL, f"--node-ip-address={address}"]
        args += ["--include-dashboard=false"] if address == HEAD else []
        write(home / ".config/nodectl/nodectl.toml", f"ray.args = {json.dumps(args)}")
    write(machine.folder / "sshd_config", "\n".join(lines))
    machine.exec("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", f"{SHARED}/key")
    # The head's ssh takes "~" from /etc/passwd, and not from HOME.
    machine.exec("ln", "-s", f"{SHARED}/{HEAD}/ray_bootstrap_key.pem", "/root/")
    machine.exec("mkdir", "/run/sshd")
    machine.exec("/usr/sbin/sshd", "-f", f"{SHARED}/sshd_config")


def test_ray_up_and_ray_down_with_the_local_provider(machine, folder):
    # With this provider, Ray 2.61's autoscaler starts one worker fewer than there are addresses.
    addresses = [HEAD, WORKER, "127.0.0.4"]
    head, *workers = (f"--state-dir={SHARED}/{address}/state" for address in addresses)
    serve_ssh(machine, addresses)
    cluster = {
        "cluster_name": "test",
        "provider": {"type": "local", "head_ip": HEAD, "worker_ips": addresses[1:]},
        "auth": {"ssh_user": "root", "ssh_private_key": f"{SHARED}/key"},
    }
    setup = re.search(
        r"```yaml\n(.*?)```", (ROOT / "docs/guides/ray-up.md").read_text(), re.DOTALL
    )[1]
    write(folder / "cluster.yaml", yaml.safe_dump(cluster) + setup)

    def workers_ready():
        return [worker for worker in workers if machine.status(worker)["ready"]]

    def autoscalers_log():
        return machine.exec("sh", "-c", "tail -n 40 /tmp/ray/session_latest/logs/monitor.*").stdout

    done = machine.exec("ray", "up", "--yes", "--disable-usage-stats", f"{SHARED}/cluster.yaml")
    assert "will not be started" not in done.stdout + done.stderr
    assert machine.status(head)["ready"]
    worker = wait_for(workers_ready, 120, autoscalers_log)[0]
    assert machine.status(worker)["ray"]["joined"]

    machine.exec("ray", "down", "--yes", f"{SHARED}/cluster.yaml")
    assert requests(machine, head) == ["root asked to stop the node"]
    machine.exec("nodectl", "status", head, code=3)
    machine.wait_for(lambda: not workers_ready())
    for worker in workers:
        machine.exec("nodectl", "stop", worker)
    assert not leftovers(machine)
