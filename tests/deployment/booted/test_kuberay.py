"""What KubeRay runs in a pod, unedited, in a container with the shim first on PATH.

The command lines and probes are those of KubeRay's ray-operator/controllers/ray/common/pod.go.
"""

import json
import signal

import pytest
import yaml

import rays
from containers import SMALL, write
from harness import BIN, NODECTL, ROOT, holds_for
from installs import run

CONFIG, CLUSTER = yaml.safe_load_all((ROOT / "config/kuberay-cluster.yaml").read_text())
(RAY_CONTAINER,) = CLUSTER["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
RAYLET_PROBE = (
    "wget --tries 1 -T 2 -q -O- http://localhost:52365/api/local_raylet_healthz | grep success"
)
GCS_PROBE = "wget --tries 1 -T 10 -q -O- http://localhost:8265/api/gcs_healthz | grep success"
PARAMS = [
    *("--block", "--dashboard-agent-listen-port=52365", "--memory=8589934592"),
    *("--metrics-export-port=8080", *SMALL),
]
ADDRESS = rays.HEAD
HEAD_IP, WORKER_IP = "--node-ip-address=127.0.0.2", "--node-ip-address=127.0.0.3"


def generated(start, *params):
    """KubeRay's script: it sorts the flags, and puts a space on both sides of each."""
    return f"ulimit -n 65536; {start} " + "".join(f" {param} " for param in sorted(params))


@pytest.fixture
def pod(containers, folder):
    run(NODECTL, "shim", folder / "bin")
    (folder / "bin/nodectl").symlink_to(NODECTL)
    write(folder / "config/nodectl.toml", CONFIG["data"]["nodectl.toml"])
    env = {item["name"]: item.get("value", "0123456789abcdef") for item in RAY_CONTAINER["env"]}
    env |= {"RAY_ADDRESS": ADDRESS, "RAY_PORT": "6379", "RAY_CLUSTER_NAME": "with-nodectl"}
    env |= rays.CLUSTER | {"PATH": f"/usr/local/bin:{BIN}:/usr/bin:/bin"}
    binds = [(folder / "bin", "/usr/local/bin"), (folder / "config", "/etc/nodectl")]
    return lambda *command: containers(*command, env=env, uid=1000, binds=binds)


def passes(container, probe):
    return container.exec("bash", "-c", probe, code=None).returncode == 0


def test_a_head_answers_the_probes_and_its_hook_drains_a_task(pod, folder):
    script = generated("ray start --head", "--dashboard-host=0.0.0.0", HEAD_IP, *PARAMS)
    head = pod("/bin/bash", "-c", "--", script)
    head.wait_for(lambda: passes(head, f"{RAYLET_PROBE} && {GCS_PROBE}"))
    head.await_ready()
    assert head.status()["pids"]["launcher"] == 1  # So the kubelet's SIGTERM reaches it.
    head.exec("ray", "health-check", "--address", ADDRESS)  # A worker's init container.

    head.begin_task()
    head.spawn(*RAY_CONTAINER["lifecycle"]["preStop"]["exec"]["command"])
    head.wait_for(lambda: head.status()["services"][0]["state"] == "draining")
    assert head.status()["services"][0]["seconds_left"] > 40  # From the ConfigMap.
    holds_for(lambda: head.process.poll() is None, 1)
    (folder / "go").touch()
    head.ends_with(0)
    assert (folder / "finished").exists()


def test_a_worker_in_a_login_shell_ends_its_container_when_the_raylet_dies(pod):
    script = generated("ray start", f"--address={ADDRESS}", WORKER_IP, *PARAMS)
    worker = pod("/bin/bash", "-lc", "--", script)
    worker.wait_for(lambda: "is away" in str(worker.status()["services"]))
    assert not passes(worker, RAYLET_PROBE)
    # Containers here share no network, so its head is a plain Ray beside it.
    spare_ports = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    head = ["--head", HEAD_IP, "--include-dashboard=false", *spare_ports, *SMALL]
    worker.exec(BIN / "ray", "start", *head)
    worker.await_ready()
    worker.wait_for(lambda: passes(worker, RAYLET_PROBE))
    assert worker.status()["pids"]["launcher"] == 1

    processes = json.loads(worker.exec("nodectl", "ps", "--json").stdout)
    raylet = next(process["pid"] for process in processes if process["role"] == "raylet")
    worker.exec("kill", "-KILL", raylet, code=None)
    worker.ends_with(128 + signal.SIGKILL)
