"""nodectl against itself: with ten times the services, and after many restarts."""

import statistics
import time
from collections.abc import Iterator

from measure import Fifo, Sample, get, in_turn, pss, timed
from sandbox import sandbox
from services import SETTLE, sleepers
from supervisors import Nodectl, Work

LARGE, SMALL = "1,000 services", "100 services"
SIZES = {LARGE: 1000, SMALL: 100}
POLLS = 300
CRASHERS = 8
WARM_UP = 1_000
RESTARTS = 10_000


def scale(rounds: int) -> Iterator[Sample]:
    memory = {}
    for name in in_turn(list(SIZES), rounds):
        with sleepers(Nodectl, SIZES[name]) as (supervisor, _, returned):
            yield Sample("start", name, returned)
            memory[name] = pss(supervisor.own_pids())
            yield Sample("memory", name, memory[name])
            yield Sample("status", name, timed(supervisor.status))
            if name == LARGE:
                yield from _polls(supervisor)
            yield Sample("stop", name, timed(supervisor.shut_down))
        if len(memory) == len(SIZES):
            more = memory.pop(LARGE) - memory.pop(SMALL)
            yield Sample("further", "nodectl", more / (SIZES[LARGE] - SIZES[SMALL]))


def _polls(large: Nodectl) -> Iterator[Sample]:
    """With both nodes up and polled alternately, since a poll is short beside the noise."""
    with sleepers(Nodectl, SIZES[SMALL]) as (small, _, _):
        addresses = {LARGE: large.node.http_address(), SMALL: small.node.http_address()}
        times: dict[str, list[float]] = {name: [] for name in SIZES}
        for name in in_turn(list(SIZES), POLLS):
            times[name].append(timed(get, addresses[name], "/readyz"))
        small.shut_down()
    for name, seconds in times.items():
        yield Sample("readyz", name, statistics.median(seconds))


def restarts(rounds: int) -> Iterator[Sample]:
    """Once, whatever the rounds: it is a count of bytes, and takes long."""
    memory = {}
    with sandbox() as box, Fifo(box.folder / "started") as started, Fifo(box.folder / "go") as go:
        # Each line sent buys one crash. With none left, the same number of processes sit still.
        script = f"echo >{started.path}\nread _ <{go.path}\nexit 1"
        supervisor = Nodectl(box.folder, Work(script, CRASHERS, crashes=True))
        with supervisor.running():
            started.receive(CRASHERS)
            for name, count in (("before", WARM_UP), ("nodectl", RESTARTS), ("later", RESTARTS)):
                go.send(count)
                started.receive(count)
                time.sleep(2 * SETTLE)
                memory[name] = pss(supervisor.own_pids())
    for metric, before, after in (("first", "before", "nodectl"), ("second", "nodectl", "later")):
        yield Sample(metric, "before", memory[before])
        yield Sample(metric, "nodectl", memory[after])
