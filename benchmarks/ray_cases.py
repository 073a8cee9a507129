"""What a stop or a crash costs real work: Tune, Train, Serve, Data and jobs.

Each case runs on a cluster of its own, under nodectl or under Ray's own commands. The tests in
tests/ray/test_workloads.py run the same cases.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from measure import Sample, in_turn, timed
from ray_nodes import HEAD_IP, SEVERAL_NODES, WORKER_IP, generate_token
from sandbox import Command, Sandbox, TrialError, sandbox, wait_for
from supervisors import Node

TOOLS = Path(__file__).resolve().parent.parent / "tests/tools"
ADDRESS = f"{HEAD_IP}:6379"
DRAIN = 30
"""The default of both, in seconds."""
_AT_ONCE = 1.0
_NEW_JOB_WITHIN = 45


class Outcome(NamedTuple):
    lost: int
    seconds: float | None
    """None: it did not happen."""
    said: str = ""
    """The output of the command that stopped the node."""


class Cluster:
    """A head and at most one worker, run by plain Ray."""

    name = "plain Ray"

    def __init__(self, box: Sandbox, drain: int = DRAIN) -> None:
        self.box = box
        self.folder = box.folder
        self.drain = drain
        self.env = {"RAY_TMPDIR": str(box.folder), **SEVERAL_NODES}
        generate_token()

    def start_head(self, cpus: int, dashboard: bool = False) -> None:
        self._head(
            "--head",
            "--disable-usage-stats",
            f"--include-dashboard={dashboard}",
            *_node_flags(HEAD_IP, cpus),
        )

    def start_worker(self) -> None:
        flags = (f"--address={ADDRESS}", '--resources={"worker": 2}', *_node_flags(WORKER_IP, 2))
        # On one machine, the two proxies of Serve would share a port.
        self._worker(flags, self.env | {"RAY_SERVE_WORKER_PROXY_HTTP_PORT": "8001"})

    def _head(self, *flags: str) -> None:
        Command("ray", "start", *flags, **self.env).wait()

    def _worker(self, flags: tuple[str, ...], env: dict[str, str]) -> None:
        env |= {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(self.drain)}
        self._blocker = Command("ray", "start", *flags, "--block", PYTHONUNBUFFERED="1", **env)
        wait_for(lambda: "--block" in self._blocker.said(), "the worker to join", every=0.1)

    def stop_head(self) -> str:
        return Command("ray", "stop", **self.env).wait()

    def stop_worker(self) -> str:
        os.kill(self._blocker.pid, signal.SIGTERM)
        return self._blocker.wait(check=False)

    def begin(self, job: str, node_ip: str = HEAD_IP) -> Command:
        script = TOOLS / "ray_work.py"
        return Command(sys.executable, script, job, ADDRESS, node_ip, self.folder, **self.env)

    def result(self, name: str, command: Command) -> Any:
        command.wait()
        return json.loads((self.folder / f"{name}.json").read_text())

    def run(self, job: str, node_ip: str = HEAD_IP) -> Any:
        return self.result(job, self.begin(job, node_ip))

    def await_file(self, name: str) -> None:
        wait_for((self.folder / name).exists, name, every=0.05)

    def under_load(self, stop: Callable[[], str], *urls: str) -> tuple[list[Any], float, str]:
        """Return every request, and the time and output of `stop`."""
        load = Command(sys.executable, TOOLS / "http_load.py", self.folder, 8, *urls)
        self.await_file("load-began")
        began = time.perf_counter()
        said = stop()
        seconds = time.perf_counter() - began
        (self.folder / "enough").touch()
        return self.result("load", load), seconds, said


class Supervised(Cluster):
    name = "nodectl"

    def _head(self, *flags: str) -> None:
        self._head_node = Node(self.folder, NODECTL_NAME="head", **self.env)
        self._head_node("start", *flags)

    def _worker(self, flags: tuple[str, ...], env: dict[str, str]) -> None:
        config = self.folder / "worker.toml"
        config.write_text(f"[ray]\nstop.drain_timeout = {self.drain}\n")
        self._worker_node = Node(self.folder, NODECTL_NAME="worker", **env)
        self._worker_node("start", "-c", str(config), *flags)

    def stop_head(self) -> str:
        return self._head_node("stop")

    def stop_worker(self) -> str:
        return self._worker_node("stop")


def _node_flags(ip: str, cpus: int) -> tuple[str, ...]:
    return f"--node-ip-address={ip}", f"--num-cpus={cpus}", "--object-store-memory=100000000"


def training(cluster: Cluster) -> Outcome:
    """Stop a worker under a Tune trial and a Train job, and time both until they end elsewhere."""
    cluster.start_head(cpus=2)
    cluster.start_worker()
    jobs = {name: cluster.begin(name) for name in ("tune", "train")}
    # Each job occupies one CPU of the head until both are under way.
    for name in jobs:
        cluster.await_file(f"{name}-began")
    began = time.perf_counter()
    said = cluster.stop_worker()
    results = [cluster.result(name, job) for name, job in jobs.items()]
    lost = sum(bool(result["error"] or not result["resumed_at"]) for result in results)
    return Outcome(lost, time.perf_counter() - began, said)


def raylet_crash(cluster: Cluster) -> Outcome:
    """Kill the head's raylet beside an actor, a running job and the record of a finished one."""
    cluster.start_head(cpus=1, dashboard=True)
    (raylet,) = (process for process in cluster.box.processes() if process.name() == "raylet")
    cluster.start_worker()

    def job(*words: object) -> Command:
        verb, *rest = words
        return Command("ray", "job", verb, "--address=http://127.0.0.1:8265", *rest, **cluster.env)

    cluster.run("count")
    job("submit", "--submission-id=earlier", "--", "true").wait()
    began_file, go, finished, new = (
        cluster.folder / name for name in ("job-began", "go", "job-finished", "new-job")
    )
    script = f"touch {began_file}; until [ -e {go} ]; do sleep 0.1; done; touch {finished}"
    on_worker = '--entrypoint-resources={"worker": 1}'
    job("submit", "--no-wait", on_worker, "--", "timeout", 200, "sh", "-c", script).wait()
    cluster.await_file(began_file.name)

    began = time.perf_counter()
    raylet.kill()
    while not new.exists() and time.perf_counter() - began < _NEW_JOB_WITHIN:
        job("submit", "--no-wait", "--", "touch", new)
        _within(3, new.exists)
    seconds = time.perf_counter() - began if new.exists() else None
    go.touch()
    kept = [
        _within(10, finished.exists),
        "succeeded" in job("status", "earlier").wait(check=False),
        cluster.run("count", WORKER_IP)["count"] == 2,
    ]
    return Outcome(kept.count(False), seconds)


def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    until = time.monotonic() + seconds
    wait_for(lambda: condition() or time.monotonic() > until, "time to pass", every=0.02)
    return condition()


def serve_head(cluster: Cluster) -> Outcome:
    """Stop a one-node Serve cluster under load. A request that is refused at once is not lost."""
    cluster.start_head(cpus=2)
    cluster.run("serve")
    url = "http://127.0.0.1:8000/?seconds=2"
    requests, seconds, said = cluster.under_load(cluster.stop_head, url)
    lost = sum(status != 200 and ended - began > _AT_ONCE for began, ended, status in requests)
    return Outcome(lost, seconds, said)


def serve_worker(cluster: Cluster) -> Outcome:
    """Stop the worker that has an app's replicas, behind a balancer that polls both proxies."""
    cluster.start_head(cpus=1)
    cluster.start_worker()
    cluster.run("serve")
    urls = (f"http://127.0.0.1:{port}" for port in (8000, 8001))
    backends = (f"{url}/?seconds=0.5,{url}/-/healthz" for url in urls)
    requests, seconds, said = cluster.under_load(cluster.stop_worker, *backends)
    return Outcome(sum(status != 200 for _, _, status in requests), seconds, said)


def after_data(cluster: Cluster) -> Outcome:
    """Stop a head on which a Data job has finished."""
    cluster.start_head(cpus=2)
    if (rows := cluster.run("data")["rows"]) != 100:
        raise TrialError(f"the Data job gave {rows} rows of 100")
    said: list[str] = []
    return Outcome(0, timed(lambda: said.append(cluster.stop_head())), said[0])


CASES = (training, raylet_crash, serve_head, serve_worker, after_data)


def work(rounds: int) -> Iterator[Sample]:
    for case in CASES:
        for kind in in_turn([Supervised, Cluster], rounds):
            with sandbox() as box:
                outcome = case(kind(box))
            yield Sample(f"{case.__name__} lost", kind.name, outcome.lost)
            if outcome.seconds is not None:
                yield Sample(f"{case.__name__} seconds", kind.name, outcome.seconds)
