"""Ray's own speed, plain, under nodectl and with a durable head, and a driver that measures it."""

import http.client
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from measure import Fifo, Sample, cpu_seconds, in_turn
from ray_nodes import HEAD, SETTLE, generate_token
from sandbox import Command, sandbox
from supervisors import Node

_METRICS = ("calls", "tasks", "groups", "requests", "actors")
_SLICE = 0.5
_SLICES_A_ROUND = 3


def throughput(rounds: int) -> Iterator[Sample]:
    """All three are up at once and take short turns, since a machine's speed drifts."""
    generate_token()
    with ExitStack() as stack:
        nodes, drivers = {}, {}
        for number, name in enumerate(["plain Ray", "nodectl", "durable"]):
            folder = stack.enter_context(sandbox()).folder
            env, start = {"RAY_TMPDIR": str(folder)}, ("start", *HEAD, f"--port={6379 + number}")
            if name == "plain Ray":
                Command("ray", *start, **env).wait()
            else:
                nodes[name] = Node(folder, **env)
                nodes[name](*start, *["--durable"] * (name == "durable"))
                stack.callback(nodes[name], "stop", "--force")
            answers = stack.enter_context(Fifo(folder / "answers"))
            orders = stack.enter_context(Fifo(folder / "orders"))
            Command(sys.executable, __file__, orders.path, answers.path, 8000 + number, **env)
            answers.receive(1)
            drivers[name] = orders, answers

        def ask(name: str, order: str) -> float:
            drivers[name][0].path.write_text(f"{order}\n")
            return float(*drivers[name][1].receive(1))

        own = nodes["nodectl"].own_pids()
        time.sleep(SETTLE)
        before, began = cpu_seconds(own), time.perf_counter()
        for metric in _METRICS:
            for name in in_turn(list(drivers), rounds * _SLICES_A_ROUND):
                yield Sample(metric, name, ask(name, metric))
        yield Sample("cpu", "nodectl", (cpu_seconds(own) - before) / (time.perf_counter() - began))
        for _ in range(rounds):
            nodes["durable"](
                "restart", "ray.gcs"
            )  # So that the next kill does not wait in backoff.
            [gcs] = [p["pid"] for p in nodes["durable"].json("ps") if p["role"] == "gcs"]
            time.sleep(SETTLE)
            yield Sample("heal", "durable", ask("durable", str(gcs)))


def _per_second(count: int, step: Callable[[], object]) -> float:
    """Repeat a step that does `count` things."""
    began, steps = time.perf_counter(), 0
    while (took := time.perf_counter() - began) < _SLICE:
        step()
        steps += 1
    return steps * count / took


def _drive(orders: str, answers: str, port: str) -> None:
    """Answer each order: the name of a metric, or the PID of a GCS to kill."""
    import ray
    from ray import serve

    ray.init(logging_level="ERROR", log_to_driver=False)
    task = ray.remote(lambda: None)

    @ray.remote(num_cpus=0)
    class Actor:
        def ping(self) -> None:
            pass

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class App:
        async def __call__(self) -> str:
            return ""

    def group() -> None:
        made = ray.util.placement_group([{"CPU": 0.01}])
        made.wait(30)
        ray.util.remove_placement_group(made)

    def request() -> None:
        connection = http.client.HTTPConnection(f"127.0.0.1:{port}")
        connection.request("GET", "/")
        assert connection.getresponse().status == 200
        connection.close()

    def heal(gcs: int) -> float:
        began = time.perf_counter()
        os.kill(gcs, signal.SIGKILL)
        ray.get(ray.get_actor("named").ping.remote())
        ray.nodes()  # Only the GCS can answer this.
        return time.perf_counter() - began

    serve.start(http_options={"port": int(port)})
    serve.run(App.bind())
    named = Actor.options(name="named").remote()
    steps = {
        "calls": (100, lambda: ray.get([named.ping.remote() for _ in range(100)])),
        "tasks": (100, lambda: ray.get([task.remote() for _ in range(100)])),
        "groups": (1, group),
        "requests": (1, request),
        "actors": (1, lambda: ray.get(Actor.remote().ping.remote())),
    }
    for _, step in steps.values():
        step()
    with open(orders) as lines, open(answers, "w", buffering=1) as out:
        print(file=out)
        for order in map(str.strip, lines):
            print(_per_second(*steps[order]) if order in steps else heal(int(order)), file=out)


if __name__ == "__main__":
    _drive(*sys.argv[1:])
