"""ray_work.py JOB ADDRESS NODE_IP FOLDER: real work for Ray, for the tests and the benchmark.

A job says that it is under way by creating FOLDER/JOB-began, and leaves its outcome in
FOLDER/JOB.json.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import ray

LIFETIME = 240
"""No job outlasts this many seconds, whatever happens to it."""
STEP = 0.5
HEAD = "node:__internal_head__"


def train_until_moved(began, checkpoint, report):
    """Save every step. A run that resumes from a checkpoint takes one more step and ends."""
    resumed_at = int(Path(checkpoint.to_directory(), "step").read_text()) if checkpoint else 0
    for step in range(resumed_at + 1, int(LIFETIME / STEP)):
        time.sleep(STEP)
        with tempfile.TemporaryDirectory() as saved:
            Path(saved, "step").write_text(str(step))
            report({"resumed_at": resumed_at}, saved)
        if resumed_at:
            return
        if step == 3:
            began.touch()


def keep_off_the_head(began):
    """Take a CPU of the head until both Tune and Train have begun elsewhere."""

    @ray.remote(num_cpus=1, resources={HEAD: 0.001})
    def occupy(taken):
        taken.touch()
        until = time.monotonic() + LIFETIME
        while len(list(began.parent.glob("t*-began"))) < 2 and time.monotonic() < until:
            time.sleep(0.1)

    taken = began.with_suffix(".taken")
    task = occupy.remote(taken)
    while len(list(began.parent.glob("*.taken"))) < 2 and not ray.wait([task], timeout=0.05)[0]:
        pass
    return task


def tune(folder):
    from ray import tune

    began = folder / "tune-began"

    def trial(_):
        def report(metrics, saved):
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(saved))

        train_until_moved(began, tune.get_checkpoint(), report)

    _occupier = keep_off_the_head(began)
    config = tune.RunConfig(storage_path=str(folder / "tune"), verbose=0)
    [result] = tune.Tuner(trial, run_config=config).fit()
    return {"error": result.error and str(result.error), **pick(result.metrics)}


def train(folder):
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    began = folder / "train-began"

    def loop():
        def report(metrics, saved):
            train.report(metrics, checkpoint=train.Checkpoint.from_directory(saved))

        train_until_moved(began, train.get_checkpoint(), report)

    _occupier = keep_off_the_head(began)
    config = train.RunConfig(storage_path=str(folder / "train"))
    try:
        return {"error": None, **pick(DataParallelTrainer(loop, run_config=config).fit().metrics)}
    except train.TrainingFailedError as error:
        return {"error": str(error), "resumed_at": 0}


def spot(folder):
    """Train saves only when it is told of a preemption. It ends on its fourth node."""
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def loop():
        last = train.get_checkpoint()
        moves = json.loads(Path(last.to_directory(), "moves").read_text()) if last else []
        moves.append(ray.util.get_node_ip_address())
        (folder / f"spot-began-{len(moves)}").write_text(moves[-1])
        until, is_last = time.monotonic() + LIFETIME, len(moves) == 4
        while not (is_last or train.get_preemption_info()) and time.monotonic() < until:
            time.sleep(0.1)
        with tempfile.TemporaryDirectory() as saved:
            Path(saved, "moves").write_text(json.dumps(moves))
            train.report({"moves": moves}, checkpoint=train.Checkpoint.from_directory(saved))
        (folder / f"spot-saved-{len(moves)}").touch()
        time.sleep(0 if is_last else LIFETIME)

    config = train.RunConfig(storage_path=str(folder / "spot"))
    return {"moves": DataParallelTrainer(loop, run_config=config).fit().metrics["moves"]}


def pick(metrics):
    return {"resumed_at": (metrics or {}).get("resumed_at", 0)}


def data(folder):
    """A small job that ends, and leaves Data's detached helpers behind."""
    rows = ray.data.range(100, override_num_blocks=2).map(lambda row: row).take_all()
    return {"rows": len(rows)}


def pipeline(folder):
    """Two actors map 60 blocks, and each block takes half a second."""
    began = folder / "pipeline-began"

    class Slow:
        def __call__(self, batch):
            time.sleep(STEP)
            (folder / f"mapped-on-{ray.util.get_node_ip_address()}").touch()
            if len(list(folder.glob("mapped-on-*"))) == 2:
                began.touch()
            return batch

    mapped = ray.data.range(60, override_num_blocks=60).map_batches(
        Slow, batch_size=1, compute=ray.data.ActorPoolStrategy(size=2), resources={"mapper": 1}
    )
    return {"rows": len({row["id"] for row in mapped.take_all()})}


def serve(folder):
    """Deploy an app that answers GET /?seconds=N after that long, through a second deployment."""
    from ray import serve

    @serve.deployment(ray_actor_options={"num_cpus": 0.1})
    class Back:
        def __call__(self):
            return "done"

    @serve.deployment(ray_actor_options={"num_cpus": 0.1})
    class Front:
        def __init__(self, back):
            self.back = back

        async def __call__(self, request):
            await asyncio.sleep(float(request.query_params.get("seconds", 0)))
            return await self.back.remote()

        def __del__(self):
            (folder / "replica-closed").touch()

    # Where the head has a CPU, it is kept free for the replicas that move there later.
    if len(ray.nodes()) > 1:
        ray.util.placement_group([{"CPU": 1, HEAD: 0.001}]).wait(2)
    serve.run(Front.bind(Back.bind()))
    return {}


@ray.remote(resources={"worker": 1})
class Counter:
    count = 0

    def add(self):
        self.count += 1
        return self.count


def count(folder):
    """Add one to a detached counter on the worker node, which is created if it is not there."""
    named = {"name": "counter", "namespace": "work", "lifetime": "detached", "get_if_exists": True}
    return {"count": ray.get(Counter.options(**named).remote().add.remote(), timeout=30)}


JOBS = {job.__name__: job for job in (tune, train, spot, data, pipeline, serve, count)}

if __name__ == "__main__":
    name, address, node_ip, where = sys.argv[1:]
    ray.init(address, _node_ip_address=node_ip, log_to_driver=False)
    outcome = JOBS[name](Path(where))
    Path(where, f"{name}.json").write_text(json.dumps(outcome))
