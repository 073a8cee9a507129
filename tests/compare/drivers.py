"""drivers.py NAME ADDRESS NODE_IP FOLDER: one piece of long-lived work, under Ray's own Python.

After each step, a piece writes FOLDER/NAME.step: which copy of its state took the step, and when
the step began. A driver exits when Ray tells it that its work is gone.
"""

import asyncio
import contextlib
import http.client
import os
import sys
import threading
import time
import urllib.request
import zlib
from pathlib import Path

import ray

LIFETIME = 24 * 3600
STEP = 1.0
ON_WORKER = {"num_cpus": 0, "resources": {"worker": 1}}
ON_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


def steps(pause=STEP):
    """Yields the time at which each step begins."""
    until = time.monotonic() + LIFETIME
    while (began := time.monotonic()) < until:
        yield began
        time.sleep(pause)


def record(path, state, began):
    draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    draft.write_text(f"{state} {began}")
    draft.rename(path)


def crash_once(path):
    """Use up a budget of one retry. Only a death that Ray retries for free is then survived."""
    if not path.exists():
        path.touch()
        os._exit(1)


class Counter:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1
        return os.getpid(), self.count


def count(path, counter):
    counts = {}
    for began in steps():
        with contextlib.suppress(ray.exceptions.ActorUnavailableError):
            pid, now = ray.get(counter.add.remote())
            assert now > counts.get(pid, 0), "the count went back"
            counts[pid] = now
            record(path, pid, began)


def head_actor(path):
    count(path, ray.remote(Counter).options(**ON_HEAD).remote())


def actor(path):
    """An actor on the worker node, which has had its one restart."""
    counter = ray.remote(Counter).options(**ON_WORKER, max_restarts=1).remote()
    ray.get(counter.add.remote())
    ray.kill(counter, no_restart=False)
    while ray.get(counter.add.options(max_task_retries=-1).remote())[1] > 1:
        time.sleep(0.1)
    count(path, counter)


def task(path):
    """One long task with a title of its own, as vLLM's have, which has had its one retry."""

    @ray.remote(**ON_WORKER, max_retries=1)
    def run(crashed):
        crash_once(crashed)
        ray._raylet.setproctitle("Engine::Worker")
        for began in steps():
            record(path, os.getpid(), began)

    ray.get(run.remote(path.with_suffix(f".crashed-{os.getpid()}")))


def stored_object(path):
    """An object in the worker node's store, which cannot be made again."""
    make = ray.remote(**ON_WORKER, max_retries=0)(lambda: os.urandom(1_000_000))

    @ray.remote(**ON_WORKER, max_retries=-1)
    def read(data):
        return zlib.crc32(data)

    stored = make.remote()
    for began in steps():
        record(path, ray.get(read.remote(stored)), began)


def new_task(path):
    """A task in a new worker process. That is costly, so it runs only when asked for."""
    run = ray.remote(**ON_WORKER, max_calls=1, max_retries=-1)(lambda: "ran")
    for _ in steps(0.2):
        with contextlib.suppress(FileNotFoundError):
            path.with_name("asked").unlink()
            began = time.monotonic()
            record(path, ray.get(run.remote()), began)


def new_actors(path):
    """Named actors in placement groups, one after another. Each is a write to the GCS's tables."""
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    for number, began in enumerate(steps(0)):
        group = ray.util.placement_group([{"worker": 1}])
        inside = PlacementGroupSchedulingStrategy(group)
        name = f"{os.getpid()}-{number}"
        made = (
            ray.remote(Counter).options(**ON_WORKER, name=name, scheduling_strategy=inside).remote()
        )
        assert ray.get(made.add.remote())[1] == 1
        assert ray.get(ray.get_actor(name).add.remote())[1] == 2
        ray.util.remove_placement_group(group)
        record(path, os.getpid(), began)


def job(path):
    for began in steps():
        ray.cluster_resources()
        record(path, os.getpid(), began)


def tune(path):
    from ray import tune

    def trial(_):
        for began in steps():
            tune.report({"began": began})
            record(path, os.getpid(), began)

    config = tune.RunConfig(storage_path=str(path.with_name("tune")), verbose=0)
    [result] = tune.Tuner(tune.with_resources(trial, {"worker": 1}), run_config=config).fit()
    sys.exit(f"the trial ended: {type(result.error).__name__}")


def train(path):
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def loop():
        for number, began in enumerate(steps()):
            if number % 10 == 0:  # A report waits for the controller's next poll.
                train.report({"began": began})
            record(path, os.getpid(), began)

    DataParallelTrainer(
        loop,
        scaling_config=train.ScalingConfig(num_workers=1, resources_per_worker={"worker": 1}),
        run_config=train.RunConfig(storage_path=str(path.with_name("train"))),
    ).fit()


def serve(path):
    """A replica on the worker node, behind the head's proxy. A request is always in flight."""
    from ray import serve

    @serve.deployment(ray_actor_options=ON_WORKER)
    class App:
        async def __call__(self, _):
            await asyncio.sleep(0.5)
            return str(os.getpid())

    def send():
        for began in steps(0.05):
            try:
                with urllib.request.urlopen("http://127.0.0.1:8000/", timeout=100) as answer:
                    record(path, answer.read().decode(), began)
            except (OSError, http.client.HTTPException) as error:
                with path.with_name("failed-requests").open("a") as failures:
                    print(error, file=failures)
                time.sleep(STEP)

    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": 8000})
    serve.run(App.bind())
    threading.Thread(target=send, daemon=True).start()
    time.sleep(0.25)
    send()


def burst(path):
    """Spin in one task. When asked, queue many that never get room, each of another size."""

    @ray.remote(**ON_WORKER, max_retries=0)
    def spin():
        record(path, os.getpid(), began := time.monotonic())
        while time.monotonic() < began + 120:
            pass

    wait = ray.remote(num_cpus=0, resources={"worker": 100})(lambda: None)
    _spinning = spin.remote()
    sys.stdin.readline()
    ray.get([wait.options(memory=1_000_000 + extra).remote() for extra in range(1000)])


DRIVERS = {
    "head-actor": head_actor,
    "actor": actor,
    "task": task,
    "object": stored_object,
    "new-task": new_task,
    "new-actors": new_actors,
    "job": job,
    "tune": tune,
    "train": train,
    "serve": serve,
    "burst": burst,
}

if __name__ == "__main__":
    name, address, node_ip, folder = sys.argv[1:]
    ray.init(address, _node_ip_address=node_ip, log_to_driver=False, logging_level="ERROR")
    DRIVERS[name](Path(folder, f"{name}.step"))
