"""Plain services, under nodectl and under each peer."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from measure import Fifo, Sample, cpu_seconds, in_turn, pss, timed
from sandbox import Command, sandbox, wait_for
from supervisors import Nodectl, Supervisor, Work, peers

S = TypeVar("S", bound=Supervisor)

FLEET = 100
SETTLE = 0.5
STATUS_CALLS = 3
CRASHES = 3
LONG_RUN = 1.3
"""Longer than the second that s6, and nodectl as configured, take for a crash loop."""
IDLE_WINDOW = 10.0
LOG_LINE = b"x" * 99 + b"\n"
LOG_BYTES = 200_000_000


def sleeper(started: Fifo) -> str:
    return f"echo $$ >{started.path}\nexec sleep 600"


@contextlib.contextmanager
def sleepers(kind: type[S], count: int) -> Iterator[tuple[S, float, float]]:
    """Start from cold. Yields the times until all run, and until the command has returned too."""
    with sandbox() as box, Fifo(box.folder / "started") as started:
        supervisor = kind(box.folder, Work(sleeper(started), count))
        began = time.perf_counter()
        supervisor.launch()
        started.receive(count)
        running = time.perf_counter() - began
        supervisor.launched()
        returned = time.perf_counter() - began
        time.sleep(SETTLE)
        yield supervisor, running, returned


def fleet(rounds: int) -> Iterator[Sample]:
    for kind in in_turn([Nodectl, *peers()], rounds):
        with sleepers(kind, FLEET) as (supervisor, running, returned):
            yield Sample("start", kind.name, returned)
            yield Sample("running", kind.name, running)
            yield Sample("memory", kind.name, pss(supervisor.own_pids()))
            for _ in range(STATUS_CALLS):
                yield Sample("status", kind.name, timed(supervisor.status))
            yield Sample("stop", kind.name, timed(supervisor.stop_services))
            supervisor.shut_down()
        with sleepers(kind, FLEET) as (supervisor, _, _):
            yield Sample("shutdown", kind.name, timed(supervisor.shut_down))


def crash(rounds: int) -> Iterator[Sample]:
    for kind in in_turn([Nodectl, *peers()], rounds):
        with sandbox() as box, Fifo(box.folder / "started") as started:
            supervisor = kind(box.folder, Work(sleeper(started), CRASHES, crashes=True))
            with supervisor.running():
                pids = started.receive(CRASHES)
                time.sleep(LONG_RUN)
                for pid in pids:
                    began = time.perf_counter()
                    os.kill(int(pid), signal.SIGKILL)
                    started.receive(1)
                    yield Sample("replace", kind.name, time.perf_counter() - began)
                    time.sleep(0.1)


def idle(rounds: int) -> Iterator[Sample]:
    """All at once: CPU time is counted for each process, and none has anything to do."""
    with contextlib.ExitStack() as stack:
        pids = {}
        for kind in [Nodectl, *peers()]:
            supervisor, _, _ = stack.enter_context(sleepers(kind, FLEET))
            stack.callback(supervisor.shut_down)
            pids[kind.name] = supervisor.own_pids()
        for _ in range(rounds):
            before = {name: cpu_seconds(own) for name, own in pids.items()}
            window = timed(time.sleep, IDLE_WINDOW)
            for name, own in pids.items():
                yield Sample("cpu", name, (cpu_seconds(own) - before[name]) / window)


def logs(rounds: int) -> Iterator[Sample]:
    with sandbox() as box:
        source = box.folder / "source"
        source.write_bytes(LOG_LINE * (LOG_BYTES // len(LOG_LINE)))
        for kind in in_turn([Nodectl, *peers(), None], rounds):
            seconds = _capture(kind, source) if kind else _copy(source)
            yield Sample("rate", kind.name if kind else "cat | cat", LOG_BYTES / seconds)


def _capture(kind: type[Supervisor], source: Path) -> float:
    with sandbox() as box, Fifo(box.folder / "started") as started, Fifo(box.folder / "go") as go:
        script = f"echo >{started.path}\nread _ <{go.path}\ncat {source}\nexec sleep 600"
        supervisor = kind(box.folder, Work(script, logged=True))
        log = supervisor.log()
        with supervisor.running():
            started.receive(1)
            _warm_up(source)
            began = time.perf_counter()
            go.send(1)
            wait_for(lambda: log.exists() and log.stat().st_size >= LOG_BYTES, "the whole log")
            return time.perf_counter() - began


def _copy(source: Path) -> float:
    with sandbox() as box:
        _warm_up(source)
        return timed(lambda: Command("sh", "-c", f"cat {source} | cat >log", cwd=box.folder).wait())


def _warm_up(source: Path) -> None:
    """Use and free some page cache. A virtual machine's first use of a page is slow."""
    with tempfile.TemporaryFile(dir=source.parent) as scratch:
        for _ in range(2):
            with source.open("rb") as lines:
                shutil.copyfileobj(lines, scratch, 1 << 20)
