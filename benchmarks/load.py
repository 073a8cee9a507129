"""nodectl under load: frequent probes, the most services that it takes, and a crowded machine."""

import contextlib
import ctypes
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from measure import Fifo, Sample, cpu_seconds, get, timed
from sandbox import Command, TrialError, is_alive, sandbox, wait_for
from services import SETTLE, sleeper, sleepers
from supervisors import Nodectl, Work

PROBE_WINDOW = 3.0
MOST_SERVICES = 2000
PROBED, PROBES = 8, 10_000
BUSY_LOOPS = 10
SCRAPES = 3
SWEPT = 20
CROWD = 10_000
ALONE, CROWDED = "no others", "10,000 others"

_IN_OPEN, _IN_CLOSE_NOWRITE, _EVENT_SIZE = 0x20, 0x10, 16


def probe(rounds: int) -> Iterator[Sample]:
    with sandbox() as box, Fifo(box.folder / "started") as started:
        program = Path(shutil.copy(shutil.which("true"), box.folder))
        supervisor = Nodectl(box.folder, Work(sleeper(started), probe=program))
        with supervisor.running(), _counting_runs(program) as runs:
            own = supervisor.node.own_pids(keepers=False)
            for _ in range(rounds):
                runs()
                before = _cpu_with_children(own)
                time.sleep(PROBE_WINDOW)
                used = _cpu_with_children(own) - before
                if not (count := runs()):
                    raise TrialError("no probe ran")
                yield Sample("cpu", "nodectl", used / count)


@contextlib.contextmanager
def _counting_runs(program: Path) -> Iterator[Callable[[], int]]:
    """Yield a function that returns how often the program has run since its last call."""
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb") as events:
        # The kernel merges equal events in a row, so each close is watched too.
        libc.inotify_add_watch(events.fileno(), bytes(program), _IN_OPEN | _IN_CLOSE_NOWRITE)
        yield lambda: len(events.read() or b"") // (2 * _EVENT_SIZE)


def _cpu_with_children(pids: list[int]) -> float:
    times = [psutil.Process(pid).cpu_times() for pid in pids]
    return cpu_seconds(pids) + sum(each.children_user + each.children_system for each in times)


def warden(rounds: int) -> Iterator[Sample]:
    """Once, whatever the rounds: it is a count of bytes, and takes long."""
    with sandbox() as box, Fifo(box.folder / "started") as started:
        program = Path(shutil.copy(shutil.which("true"), box.folder))
        supervisor = Nodectl(box.folder, Work(sleeper(started), PROBED, probe=program))
        with supervisor.running(), _counting_runs(program) as runs:
            [pid] = [p["pid"] for p in supervisor.node.json("ps", "--all") if p["role"] == "warden"]
            for name, left in (("before", PROBES // 10), ("nodectl", PROBES)):
                deadline = time.monotonic() + left / 10
                while (left := left - runs()) > 0:
                    if time.monotonic() > deadline:
                        raise TrialError(f"{left} probes have not run")
                    time.sleep(0.1)
                yield Sample("memory", name, psutil.Process(pid).memory_info().rss)


def busy(rounds: int) -> Iterator[Sample]:
    for _ in range(rounds):
        with sleepers(Nodectl, MOST_SERVICES) as (supervisor, _, _):
            for _ in range(BUSY_LOOPS):  # The sandbox ends them.
                Command("timeout", 60, "sh", "-c", "while :; do :; done")
            began = time.perf_counter()
            reports = supervisor.node.json("stop")["services"]
            yield Sample("stop", "nodectl", time.perf_counter() - began)
            yield Sample("killed", "nodectl", sum(report["killed_count"] for report in reports))


def metrics(rounds: int) -> Iterator[Sample]:
    with sleepers(Nodectl, MOST_SERVICES) as (supervisor, _, _), ThreadPoolExecutor(1) as scraper:
        address = supervisor.node.http_address()
        for _ in range(rounds * SCRAPES):
            time.sleep(SETTLE)
            scrape, polls = scraper.submit(timed, get, address, "/metrics"), []
            while not (polls and scrape.done()):
                time.sleep(0.01)
                polls.append(timed(get, address, "/readyz"))
            yield Sample("scrape", "nodectl", scrape.result())
            yield Sample("poll", "nodectl", max(polls))
        supervisor.shut_down()


def sweep(rounds: int) -> Iterator[Sample]:
    """Not in turn: the crowd takes longer to start than all the trials do."""
    for _ in range(rounds):
        yield Sample("stop", ALONE, _sweep_once())
    with _crowd():
        for _ in range(rounds):
            yield Sample("stop", CROWDED, _sweep_once())


def _sweep_once() -> float:
    with sleepers(Nodectl, SWEPT) as (supervisor, _, _):
        own = [psutil.Process(pid) for pid in supervisor.own_pids()]
        for signum in (signal.SIGSTOP, signal.SIGKILL):  # As if all at once.
            for process in own:
                process.send_signal(signum)
        wait_for(lambda: not any(map(is_alive, own)), "nodectl's processes to die")
        began = time.perf_counter()
        said = supervisor.node.begin("stop").wait(check=False)
        # Without a cgroup the sweep cannot be proved complete, and `stop` exits 4.
        if said.count("terminated") < SWEPT:
            raise TrialError(f"the sweep did not end every service:\n{said[-2000:]}")
        return time.perf_counter() - began


@contextlib.contextmanager
def _crowd() -> Iterator[None]:
    with sandbox() as box, Fifo(box.folder / "up") as up, Fifo(box.folder / "never") as never:
        # Forks of a shell that wait for a line start sooner than `sleep` does, and are smaller.
        forks = f"for _ in $(seq {CROWD}); do read _ <{never.path} & done"
        shell = Command("sh", "-c", f"{forks}; echo >{up.path}; wait")
        try:
            up.receive(1)
            yield
        finally:
            os.killpg(shell.pid, signal.SIGKILL)
            shell.wait(check=False)
