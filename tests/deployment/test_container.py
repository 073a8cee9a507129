"""`run` as PID 1 and around a batch job, and the examples that use it."""

import contextlib
import http.client
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

from harness import (
    ROOT,
    SLEEP,
    Workload,
    holds_for,
    python,
    shell,
    strangers,
    wait_for,
)
from nodectl.client import NotRunningError
from nodectl.core.order import KILL_WAIT
from nodectl.host import launcher

EXAMPLES = ROOT / "config"
AS_PID_1 = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
SMALL_RAY = ["--include-dashboard=false", "--object-store-memory=100000000"]
NEVER_READY = {"command": SLEEP, "ready": {"notify": True}}


class Container:
    """`nodectl run` as PID 1. As in most containers, it has no cgroup to write to."""

    def __init__(self, node, *words, **options):
        self.node = node
        node.env["NODECTL_CONTAINMENT"] = "keeper"
        self.process = node.spawn(*words or ["run"], under=AS_PID_1, **options)
        (self.init,) = wait_for(psutil.Process(self.process.pid).children)

    def inside(self):
        return self.init.children(recursive=True)

    def has(self, name):
        with contextlib.suppress(psutil.NoSuchProcess):
            return any(process.name() == name for process in [self.init, *self.inside()])
        return False

    def exec(self):
        """What goes before a command, for `docker exec`."""
        return ["nsenter", f"--target={self.init.pid}", "--pid", "--mount"]

    def handles_sigterm(self):
        status = Path(f"/proc/{self.init.pid}/status").read_text()
        caught = int(status.partition("SigCgt:")[2].split()[0], 16)
        return self.init.name().startswith("nodectl") and caught >> (signal.SIGTERM - 1) & 1

    def await_ready(self, seconds=60):
        def is_ready():
            assert self.process.poll() is None, self.process.communicate()
            with contextlib.suppress(NotRunningError):
                return self.node.status()["ready"]

        wait_for(is_ready, seconds)

    def ends_with(self, code):
        out, err = self.process.communicate(timeout=60)
        assert self.process.returncode == code, err
        assert "Traceback" not in err
        return out


# PID 1


def test_orphans_leave_no_zombie(node):
    orphans = "for i in $(seq 200); do (sleep 0.1 &); done"
    node.configure(api=shell(f"{orphans}; echo made; exec sleep 300"))
    container = Container(node)
    container.await_ready()
    assert node.status()["pids"]["launcher"] == 1
    subprocess.run([*container.exec(), "sh", "-c", orphans], check=True)  # These go to PID 1.
    wait_for(lambda: "made" in node.log("api"), 60)
    wait_for(lambda: len(container.inside()) == 4, describe=container.inside)
    node("stop", under=container.exec(), code=None)  # It may end with the container.
    assert container.ends_with(0) == "api | made\n"


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT], ids=lambda s: s.name)
def test_a_signal_starts_the_ladder(node, folder, signum):
    polite = Workload(folder, "polite")
    stop = {"drain": ["touch", folder / "drained"], "timeout": 60}
    node.configure(api=polite.service | {"stop": stop})
    container = Container(node)
    container.await_ready()
    wait_for(lambda: polite.reported("ready"))
    container.init.send_signal(signum)
    container.ends_with(0)
    assert (folder / "drained").exists()
    assert polite.reported("graceful")


def test_with_no_stop_times_a_service_behind_a_drain_is_stopped_within_dockers_time(node):
    db = shell("trap 'touch flushed; exit' TERM; sleep 300 & wait")
    api = shell("trap '' TERM; exec sleep 300") | {"after": "db", "stop": {"drain": SLEEP}}
    node.env.pop("KUBERNETES_SERVICE_HOST", None)
    node.configure(db=db, api=api)
    said = "SIGKILL comes 9s after SIGTERM: no stop time is set"
    assert f"as PID 1:      {said}" in node("check").stdout
    container = Container(node)
    container.await_ready()
    container.init.terminate()
    _, log = container.process.communicate(timeout=20)
    assert (container.process.returncode, (node.folder / "flushed").exists()) == (0, True)
    assert said in log
    assert node.events("request")[-1]["grace"] == 9


def test_outside_a_container_sigterm_keeps_the_default_times(node):
    node.configure(db=SLEEP, api={"command": SLEEP, "after": "db", "stop": {"drain": SLEEP}})
    running = node.spawn("run")
    wait_for(lambda: node("status", code=None).returncode == 0, 60)
    running.terminate()
    assert node.wait("api", state="draining")["seconds_left"] > 20
    node("stop", "--force")


DRAIN_TIMEOUT = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"


@pytest.mark.parametrize(
    ("ray", "env", "drain", "within"),
    [
        ({}, {}, 30, 9),
        ({}, {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, 30, 28),
        ({"after": []}, {}, 30, None),
        ({"stop": {"timeout": 10}}, {}, 30, None),
        ({"stop": {"drain_timeout": 5}}, {DRAIN_TIMEOUT: "soon"}, 5, None),
        ({}, {DRAIN_TIMEOUT: "30"}, 30, None),
        ({}, {DRAIN_TIMEOUT: "-1"}, 0, None),
        ({"env": {DRAIN_TIMEOUT: "1e2"}}, {DRAIN_TIMEOUT: "7"}, 100, None),
    ],
)
def test_what_counts_as_a_stop_time_for_pid_1(node, ray, env, drain, within):
    node.env.pop("KUBERNETES_SERVICE_HOST", None)
    node.env.update(env)
    node.configure(ray={"executable": "true", "after": "db"} | ray, db=SLEEP)
    told = node.json("check")
    assert (told["services"][0]["stop"]["drain_timeout"], told["container_stop"]) == (drain, within)


@pytest.mark.parametrize("value", ["30s", "", "nan", "inf"])
def test_a_drain_timeout_that_is_no_number_to_ray_is_refused(node, value):
    node.configure(ray={"executable": "true", "env": {DRAIN_TIMEOUT: value}})
    assert f'{DRAIN_TIMEOUT} is "{value}", which is not a number' in node("check", code=2).stderr


def test_a_second_sigint_forces_the_stop_and_a_second_sigterm_does_not(node):
    node.configure(api={"command": SLEEP, "stop": {"drain": SLEEP, "drain_timeout": 200}})
    container = Container(node)
    container.await_ready()
    container.init.send_signal(signal.SIGINT)
    node.wait("api", state="draining")
    for _ in range(2):
        container.init.terminate()
        holds_for(lambda: node.service("api")["state"] == "draining", 0.3)
    container.init.send_signal(signal.SIGINT)
    container.ends_with(0)


@pytest.mark.parametrize(
    ("kind", "moment"),
    [("node", moment) for moment in ("cli", "lock", "nodectl-launch", "nodectl-daemon", "sleep")]
    + [("job", "cli"), ("job", "sleep")],
)
def test_sigterm_during_start_up(node, kind, moment):
    command = ["--", "true"] if kind == "job" else []
    slow = {"stop": {"drain": SLEEP, "drain_timeout": 200}}
    node.configure(api=NEVER_READY | slow)
    container = Container(node, "run", *command)
    moments = {"cli": container.handles_sigterm, "lock": (node.state / "lock").exists}
    wait_for(moments.get(moment, lambda: container.has(moment)), 60)
    container.init.terminate()
    container.ends_with(1 if command else 0)  # A job that never ran has not succeeded.


def test_a_killed_container_starts_again_on_its_old_state(node):
    node.configure(api=SLEEP)
    first = Container(node)
    first.await_ready()
    first.init.kill()
    first.process.wait(60)
    second = Container(node)
    second.await_ready()
    assert list(strangers().values()).count(SLEEP) == 1
    [warning] = node.events("warning")
    assert "its container went down" in warning["message"]
    second.init.terminate()
    second.ends_with(0)


# A COMMAND


def test_a_command_has_input_output_and_exit_code(node):
    node.configure(api=shell("echo noise; exec sleep 300"))
    script = "tr a-z A-Z; echo aside >&2; sleep 300 & exit 7"
    done = node("run", "--", "sh", "-c", script, input="text\n", under=AS_PID_1, code=7)
    assert done.stdout == "TEXT\n"
    assert "aside\n" in done.stderr
    assert "api | noise\n" in done.stderr


def test_a_command_that_is_signalled_gives_the_shells_code(node):
    node.configure(api=SLEEP)
    node("run", "--", "sh", "-c", "kill -USR1 $$", code=128 + signal.SIGUSR1)


def test_a_command_is_stopped_before_the_services_and_keeps_its_code(node, folder):
    node.configure(api=shell(f"echo $$ >{folder}/api; exec sleep 300"))
    script = f"trap 'kill -0 $(cat {folder}/api) && exit 5' TERM; echo up; sleep 300 & wait"
    container = Container(node, "run", "--", "sh", "-c", script)
    assert container.process.stdout.readline() == "up\n"
    wait_for(lambda: (folder / "api").exists() and (folder / "api").read_text())
    container.init.terminate()
    container.ends_with(5)


def test_a_command_is_not_run_on_a_node_that_failed(node):
    node.configure(api=NEVER_READY | {"command": ["false"]})
    assert not node("run", "--", "echo", "ran", code=1).stdout


@pytest.mark.ray
def test_a_command_runs_a_task_on_its_head(node):
    code = (
        "import os, ray, sys; print(os.environ['RAY_ADDRESS']); ray.init();"
        " print(ray.get(ray.remote(lambda text: text.upper()).remote(input()))); sys.exit(3)"
    )
    words = ["run", "--head", "--num-cpus=1", *SMALL_RAY, "--", *python(code)]
    assert node(*words, input="task\n", code=3).stdout == "127.0.0.1:6379\nTASK\n"


@pytest.mark.ray
def test_block_ends_with_an_error_when_ray_does(node):
    container = Container(node, "start", "--head", "--block", "--num-cpus=0", *SMALL_RAY)
    container.await_ready(120)
    next(process for process in container.inside() if process.name() == "raylet").kill()
    container.ends_with(128 + signal.SIGKILL)


# The examples


@pytest.fixture
def pod(node):
    """The pod's spec. `node` has its config and variables."""
    config, pod = yaml.safe_load_all((EXAMPLES / "kubernetes-pod.yaml").read_text())
    node.configure(config["data"]["nodectl.toml"])
    for variable in pod["spec"]["containers"][0]["env"]:
        node.env.setdefault(variable["name"], variable.get("value", "1"))
    return pod["spec"]


def test_the_pods_times_match_nodectls(node, pod):
    longest = node.json("check")["longest_stop"]
    assert longest + KILL_WAIT < pod["terminationGracePeriodSeconds"] <= longest + 30
    live = pod["containers"][0]["livenessProbe"]
    assert (
        live["periodSeconds"] * (live["failureThreshold"] - 1) > 2 * launcher._Phase.SERVING.value
    )


def test_the_ray_clusters_grace_period_covers_the_longest_stop(node):
    config, cluster = yaml.safe_load_all((EXAMPLES / "kuberay-cluster.yaml").read_text())
    node.configure(config["data"]["nodectl.toml"])
    longest = node.json("check")["longest_stop"]
    for group in [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]:
        grace = group["template"]["spec"]["terminationGracePeriodSeconds"]
        assert longest + KILL_WAIT < grace <= longest + 30


@pytest.mark.ray
def test_the_pods_command_answers_its_probes(node, pod):
    (spec,) = pod["containers"]
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}

    def probe(name):
        get = spec[name]["httpGet"]
        # Not 127.0.0.1, as a pod's address is not.
        connection = http.client.HTTPConnection("127.0.0.2", ports[get["port"]], timeout=60)
        with contextlib.closing(connection), contextlib.suppress(ConnectionRefusedError):
            connection.request("GET", get["path"])
            return connection.getresponse().status

    assert spec["command"][0] == "nodectl"
    container = Container(node, *spec["command"][1:], *SMALL_RAY)
    wait_for(lambda: probe("startupProbe") == 200, 60)
    assert (probe("livenessProbe"), probe("readinessProbe")) == (200, 503)
    wait_for(lambda: probe("readinessProbe") == 200, 120)
    container.init.terminate()
    container.ends_with(0)


@pytest.mark.ray
@pytest.mark.slow
def test_the_cluster_launchers_commands_make_a_cluster(nodes, folder):
    example = yaml.safe_load((EXAMPLES / "cluster-launcher.yaml").read_text())
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_HEAD_IP": "127.0.0.2"}
    head, worker = nodes("head", env=env), nodes("worker", env=env)
    # A provider that has no machines to ask for.
    cluster = {"cluster_name": "test", "provider": {"type": "readonly"}, "max_workers": 0}
    cluster |= {"available_node_types": {"head": {"resources": {}, "node_config": {}}}}
    cluster |= {"head_node_type": "head", "auth": {}, "file_mounts": {}, "docker": {}}
    cluster |= {"cluster_synced_files": [], "idle_timeout_minutes": 5, **example}
    cluster |= {f"{kind}_commands": [] for kind in ("initialization", "head_setup", "worker_setup")}
    (folder / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(cluster))
    for node, flags in (
        (head, ["--node-ip-address=127.0.0.2", *SMALL_RAY]),
        (worker, ["--node-ip-address=127.0.0.3", *SMALL_RAY[1:]]),
    ):
        stop, start = example[f"{node.name}_start_ray_commands"]
        for command in (stop, " ".join([start, "--num-cpus=0", *flags])):
            done = subprocess.run(
                ["bash", "-c", command], env=node.env, cwd=folder, capture_output=True, check=False
            )
            assert done.returncode == 0, done.stderr.decode()
    assert [node["state"] for node in head.client.nodes()["nodes"]] == ["alive", "alive"]
    commands = [process["command"] for process in head.client.processes()]
    assert any("--autoscaling-config=~/ray_bootstrap" in line for line in commands)
    assert not head.status()["degraded"]
