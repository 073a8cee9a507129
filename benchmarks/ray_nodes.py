"""Ray under nodectl, and under Ray's own commands."""

import contextlib
import functools
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from measure import Fifo, Sample, cpu_seconds, get, in_turn, pss, timed
from sandbox import Command, Sandbox, TrialError, is_alive, sandbox, wait_for
from supervisors import Node

SMALL = ("--num-cpus=2", "--object-store-memory=100000000")
HEAD = ("--head", "--include-dashboard=false", "--disable-usage-stats", *SMALL)
DEFAULT_HEAD = ("--head",)
IDLE_WINDOW = 10.0
SETTLE = 3.0
"""Ray's agents and first workers are still starting when `ray start` returns."""

HEAD_IP, WORKER_IP = "127.0.0.2", "127.0.0.3"
SEVERAL_NODES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}


def head(rounds: int) -> Iterator[Sample]:
    generate_token()
    for trial in in_turn([_head_under_nodectl, _plain_head, _blocking_head], rounds):
        with sandbox() as box:
            yield from trial(box)


def _head_under_nodectl(box: Sandbox) -> Iterator[Sample]:
    node = Node(box.folder, RAY_TMPDIR=str(box.folder))
    yield Sample("start", "nodectl", timed(node, "start", *DEFAULT_HEAD))
    time.sleep(SETTLE)
    pids = node.own_pids()
    yield Sample("memory", "nodectl", pss(pids))
    time.sleep(SETTLE)
    before, window = cpu_seconds(pids), timed(time.sleep, IDLE_WINDOW)
    yield Sample("cpu", "nodectl", (cpu_seconds(pids) - before) / window)
    get(node.http_address(), "/metrics")
    yield Sample("scraped", "nodectl", pss(pids))
    yield Sample("stop", "nodectl", timed(node, "stop"))


def _plain_head(box: Sandbox) -> Iterator[Sample]:
    def ray(*words: str) -> None:
        Command("ray", *words, RAY_TMPDIR=str(box.folder)).wait()

    yield Sample("start", "ray start", timed(ray, "start", *DEFAULT_HEAD))
    time.sleep(SETTLE)
    yield Sample("stop", "ray stop", timed(ray, "stop"))


def _blocking_head(box: Sandbox) -> Iterator[Sample]:
    command = Command("ray", "start", *DEFAULT_HEAD, "--block", RAY_TMPDIR=str(box.folder))
    wait_for((box.folder / "ray/ray_current_cluster").exists, "`ray start --block`", every=0.1)
    time.sleep(SETTLE)
    memory = pss([command.pid])
    yield Sample("memory", "ray start --block", memory)
    yield Sample("scraped", "ray start --block", memory)

    blocker = psutil.Process(command.pid)
    blocker.suspend()  # Or it would join in when its first child exits.
    components = blocker.children()
    waves = [
        [each for each in components if each.name() == "raylet"],
        [each for each in components if each.name() not in ("raylet", "gcs_server")],
        [each for each in components if each.name() == "gcs_server"],
    ]
    yield Sample("stop", "plain signals", sum(timed(_terminate, wave) for wave in waves))


def _terminate(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    wait_for(lambda: not any(map(is_alive, processes)), "Ray to exit on SIGTERM")


def failover(rounds: int) -> Iterator[Sample]:
    """One plain head, which a new worker node joins for each trial."""
    generate_token()
    address = f"{HEAD_IP}:6379"
    join = ("start", f"--address={address}", f"--node-ip-address={WORKER_IP}", *SMALL)
    with sandbox() as cluster:
        env = {"RAY_TMPDIR": str(cluster.folder), **SEVERAL_NODES}
        Command("ray", "start", *HEAD, f"--node-ip-address={HEAD_IP}", **env).wait()
        for name in in_turn(["nodectl", "Ray alone"], rounds):
            with sandbox() as box, Fifo(box.folder / "attempts") as attempts:
                node = Node(box.folder, **env)
                (node.begin(*join) if name == "nodectl" else Command("ray", *join, **env)).wait()
                driver = Path(__file__).with_name("ray_driver.py")
                Command(sys.executable, driver, address, WORKER_IP, attempts.path, **env)
                yield Sample("retry", name, _crash_raylet(box, attempts))
                if name == "nodectl":
                    node("stop", "--force")


def _crash_raylet(box: Sandbox, attempts: Fifo) -> float:
    first = attempts.receive(1)
    (raylet,) = (process for process in box.processes() if process.name() == "raylet")
    time.sleep(1.0)
    began = time.perf_counter()
    raylet.send_signal(signal.SIGKILL)
    second = attempts.receive(1)
    seconds = time.perf_counter() - began
    if first + second != [WORKER_IP, HEAD_IP]:
        raise TrialError(f"the task ran on {first + second}, not on the worker and then the head")
    return seconds


def rejoin(rounds: int) -> Iterator[Sample]:
    """One plain head, and for each trial a new worker node whose raylet is killed."""
    generate_token()
    with sandbox() as cluster:
        env = {"RAY_TMPDIR": str(cluster.folder), **SEVERAL_NODES}
        Command("ray", "start", *HEAD, f"--node-ip-address={HEAD_IP}", **env).wait()
        for name in in_turn(["nodectl", "ray stop, start"], rounds):
            with sandbox() as box, Fifo(box.folder / "tasks") as tasks:
                greeter = Path(__file__).with_name("ray_greeter.py")
                Command(sys.executable, greeter, f"{HEAD_IP}:6379", tasks.path, **env)
                tasks.receive(1)
                yield Sample("task", name, _rejoin(box, tasks, name == "nodectl", env))


def _rejoin(box: Sandbox, tasks: Fifo, supervised: bool, env: dict[str, str]) -> float:
    # A PID namespace for the worker, or `ray stop` would end the head too.
    init = ("bash", "-c", f"echo >{tasks.path}; sleep 600 & wait")
    unshare = psutil.Process(Command("unshare", "--pid", "--fork", "--mount-proc", *init).pid)
    tasks.receive(1)
    inside = ("nsenter", f"--target={unshare.children()[0].pid}", "--pid", "--mount")

    def run(*words: str) -> None:
        Command(*inside, *words, NODECTL_STATE_DIR=str(box.folder), **env).wait()

    join = ("start", f"--address={HEAD_IP}:6379", f"--node-ip-address={WORKER_IP}", *SMALL)
    run("nodectl" if supervised else "ray", *join)
    tasks.receive(1)
    time.sleep(SETTLE)
    (raylet,) = (process for process in box.processes() if process.name() == "raylet")
    began = time.perf_counter()
    raylet.kill()
    if not supervised:
        run("ray", "stop")
        Command(*inside, "ray", *join, **env)
    tasks.receive(1)
    seconds = time.perf_counter() - began
    if supervised:
        run("nodectl", "stop", "--force")
    return seconds


@functools.cache
def generate_token() -> None:
    """Into the HOME that `isolate` made. It fails in releases that have no tokens."""
    Command("ray", "get-auth-token", "--generate").wait(check=False)
