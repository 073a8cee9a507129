"""A cluster on loopback, started by nodectl or by Ray's own commands.

| Node    | Has                                                                       |
|---------|---------------------------------------------------------------------------|
| head    | The dashboard, an autoscaler, Serve's controller and proxy, and one actor |
| worker  | All other work                                                            |
| drivers | The drivers, so that they outlive what happens to the other two           |

Each node runs with a group id of its own. That marks its processes and its packets.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import clouds
import rays
from harness import Node, is_alive, kill, wait_for

HERE = Path(__file__).resolve().parent
FIRST_GROUP = 61000
START_TIMEOUT = 180
_COMPONENTS = {
    "raylet": ("/raylet/raylet ",),
    "gcs": ("/gcs_server ",),
    "dashboard": ("/dashboard/dashboard.py ",),
    "autoscaler": ("/autoscaler/v2/monitor.py ",),
    "log-monitor": ("/log_monitor.py ",),
    "agents": ("ray::DashboardAgent", "ray::RuntimeEnvAgent", "/agent.py ", "/agent/main.py "),
}
_AUTOSCALER = {
    "cluster_name": "compare",
    "provider": {"type": "external", "module": "cloud.Cloud"},
    "auth": {"ssh_user": "nobody"},
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {}, "node_config": {}, "max_workers": 0},
        "worker": {
            "resources": {"CPU": 4, "worker": 100, "memory": 10**9},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 1,
        },
    },
    "max_workers": 1,
    "idle_timeout_minutes": 5,
    "upscaling_speed": 1.0,
    "file_mounts": {},
    "cluster_synced_files": [],
    "initialization_commands": [],
    "setup_commands": [],
    "head_setup_commands": [],
    "worker_setup_commands": [],
    "head_start_ray_commands": [],
    "worker_start_ray_commands": [],
}


def run(*argv, **options):
    subprocess.run(list(map(str, argv)), check=True, text=True, **options)


class PlainNode:
    """A node under `ray start`, with a home, a token file and a temp disk of its own."""

    def __init__(self, cluster, name, number, flags, env=None):
        self.name, self.ip, self.group = name, f"127.0.0.{number}", FIRST_GROUP + number
        self.for_stops = cluster.for_stops and name.startswith("worker")
        self.durable = cluster.durable and name == "head"
        self.home = cluster.folder / str(number)
        self.disk, self.start_folder = self.home / "t", self.home / "start"
        self.temp, self.token_file = self.disk / "ray", self.home / "token"
        self.disk.mkdir(parents=True)
        self.token_file.write_text(cluster.token)
        run("mkfs.ext4", "-q", "-m0", self.home / "disk", "1G", stdout=subprocess.DEVNULL)
        run("mount", "--no-mtab", "-o", "loop", self.home / "disk", self.disk)
        ports = 10000 + 200 * number
        self.flags = [
            *flags,
            f"--node-ip-address={self.ip}",
            f"--temp-dir={self.temp}",
            "--object-store-memory=100000000",
            f"--dashboard-agent-listen-port={ports}",
            f"--min-worker-port={ports + 1}",
            f"--max-worker-port={ports + 199}",
        ]
        env = {
            **rays.CLUSTER,
            "RAY_TMPDIR": str(self.disk),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.token_file),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "PYTHONPATH": None,
            "PYTHONUNBUFFERED": "1",
            "UV_OFFLINE": "1",
            **(env or {}),
        }
        self.node = Node(self.home, name, env)
        self.env = self.node.env
        self.cleanup = contextlib.ExitStack()

    def start(self):
        self.start_folder.mkdir(exist_ok=True)
        log = self.home / "start.log"
        # Only a stop needs `--block`. Without it, Ray lives through more.
        block = ["--block"] if self.for_stops else []
        argv = [rays.RAY_BIN / "ray", "start", *self.flags, *block]
        self.command = self.spawn(argv, log, cwd=self.start_folder)
        wait_for(
            lambda: self.command.poll() is not None or "block forever" in log.read_text(),
            START_TIMEOUT,
            log.read_text,
        )
        assert not self.command.returncode, log.read_text()

    def spawn(self, argv, log, **options):
        with log.open("w") as output:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            return subprocess.Popen(
                argv, env=self.env, group=self.group, start_new_session=True, **defaults | options
            )

    def processes(self):
        """All that run on this node, nodectl's own included."""
        everyone = psutil.process_iter(["gids", "cmdline"])
        return [p for p in everyone if p.info["gids"].real == self.group and is_alive(p.pid)]

    def pids(self, *components):
        marks = [mark for component in components for mark in _COMPONENTS[component]]
        # Only the first words, since a raylet's arguments hold its agents' command lines.
        return [
            process.pid
            for process in self.processes()
            if any(mark in " ".join([*(process.info["cmdline"] or ())[:3], ""]) for mark in marks)
        ]

    def own_pids(self, role):
        """nodectl's own processes. Plain Ray has none."""
        return []

    def nodectl(self, *words, code=0):
        """An operation of nodectl's own, which does nothing here."""

    def configure(self, **table):
        """Set keys of nodectl's `[ray]` table."""

    def events(self):
        return ""

    def remove(self):
        """End the node's machine."""

        def is_empty():
            kill(*(pids := [process.pid for process in self.processes()]))
            return not pids

        wait_for(is_empty)
        self.cleanup.close()
        run("umount", "--no-mtab", "--lazy", self.disk)
        (self.home / "disk").unlink()


class SupervisedNode(PlainNode):
    """The same node under `nodectl start`, with default settings."""

    cloud = None

    def start(self):
        self.start_folder.mkdir(exist_ok=True)
        if self.for_stops:
            self.cloud = self.cleanup.enter_context(clouds.stand_in())
        self.configure(**{"durable": True} if self.durable else {})
        self.node("start", f"--timeout={START_TIMEOUT}s", cwd=self.start_folder, **self._options())

    def _options(self):
        return {"group": self.group, "timeout": START_TIMEOUT + 20}

    def own_pids(self, role):
        return self.node.pids(role=role)

    def nodectl(self, *words, code=0):
        return self.node(*words, code=code, **self._options())

    def configure(self, **table):
        ray = {"executable": [rays.RAY_BIN / "ray"], "args": self.flags, **table}
        self.node.configure(ray=ray, node=self.cloud and self.cloud.config("aws"))

    def events(self):
        return self.nodectl("events", code=None).stdout + self.node.own_log()

    def remove(self):
        self.nodectl("stop", "--force", code=None)
        super().remove()


class Cluster:
    def __init__(self, supervised, for_stops, durable=False):
        self.supervised, self.for_stops, self.durable = supervised, for_stops, durable
        self.folder = Path(tempfile.mkdtemp(prefix="c", dir=os.environ["HOME"]))
        self.token = secrets.token_hex(32)
        self.ended_machines = self.folder / "ended-machines"
        self.nodes = []
        self.losses = {}
        """What a disturbance has seen lost of work that it began itself, and why."""
        self._numbers = iter(range(2, 100))

    def start(self):
        shutil.copy(HERE / "cloud.py", self.folder)
        (config := self.folder / "cluster.yaml").write_text(json.dumps(_AUTOSCALER))
        autoscaler = {
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": "head-machine",
            "RAY_NODE_TYPE_NAME": "head",
            "PYTHONPATH": str(self.folder),
            "ENDED_MACHINES": str(self.ended_machines),
        }
        flags = ["--head", "--num-cpus=0", "--include-dashboard=true"]
        flags += [] if self.durable else [f"--autoscaling-config={config}"]  # It is refused.
        self.head = self._add("head", flags, autoscaler)
        self.head.start()
        self.drivers = self._add("drivers", [f"--address={rays.HEAD}", "--num-cpus=0"])
        self.worker = self.add_worker()
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: node.start(), (self.drivers, self.worker)))

    def _add(self, name, flags, env=None):
        kind = SupervisedNode if self.supervised else PlainNode
        self.nodes.append(kind(self, name, next(self._numbers), flags, env))
        return self.nodes[-1]

    def add_worker(self):
        flags = [f"--address={rays.HEAD}", "--num-cpus=4", '--resources={"worker": 100}']
        return self._add("worker", flags)

    def remove(self, node):
        self.nodes.remove(node)
        node.remove()

    def is_whole(self):
        has_raylets = all(node.pids("raylet") for node in self.nodes)
        return has_raylets and self.head.pids("gcs") and not self.ended_machines.exists()

    def jobs(self, path="", body=None):
        """Call the Jobs API. Raises OSError if it does not answer."""
        request = urllib.request.Request(
            f"http://127.0.0.1:8265/api/jobs/{path}",
            None if body is None else json.dumps(body).encode(),
            {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=20) as answer:
            return json.load(answer)

    def close(self):
        for node in self.nodes[::-1]:
            self.remove(node)
        shutil.rmtree(self.folder)
