"""The rows of the table: what is compared with what, and the target for it."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from results import Results


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def seconds(value: float) -> str:
    return f"{_digits(value)} s" if value >= 1 else f"{_digits(value * 1000)} ms"


def megabytes(value: float) -> str:
    return f"{_digits(value / 1e6)} MB"


def rate(value: float) -> str:
    return f"{megabytes(value)}/s"


def per_second(value: float) -> str:
    return f"{_digits(value)}/s"


def share(value: float) -> str:
    return f"{value:.3%}"


@dataclass(frozen=True)
class Row:
    work: str
    source: str
    """BENCHMARK.METRIC"""
    unit: Callable[[float], str]
    peer: str | None
    """Without one, the target is for the figure itself and not for a ratio."""
    at_most: float | None = None
    at_least: float | None = None
    subject: str = "nodectl"


def _tenfold(work: str, metric: str, unit: Callable[[float], str], at_most: float) -> Row:
    work = f"1,000 services against 100: {work}"
    return Row(work, f"scale.{metric}", unit, "100 services", at_most, subject="1,000 services")


def _of_ray(work: str, metric: str) -> Row:
    return Row(f"Ray's {work}", f"throughput.{metric}", per_second, "plain Ray", at_least=0.98)


def _of_durable(work: str, metric: str) -> Row:
    work = f"A durable head's {work}"
    return Row(work, f"throughput.{metric}", per_second, "nodectl", subject="durable")


ROWS = [
    Row("Stop an idle Ray head", "head.stop", seconds, "ray stop", 0.2),
    Row("Start a Ray head", "head.start", seconds, "ray start", 1.0),
    Row("Raylet crash to task retried", "failover.retry", seconds, "Ray alone", 0.1),
    Row("Raylet crash until that node runs a task", "rejoin.task", seconds, "ray stop, start", 0.5),
    _of_ray("tasks", "tasks"),
    _of_ray("actor calls", "calls"),
    _of_ray("new actors", "actors"),
    _of_ray("Serve requests", "requests"),
    Row("nodectl meanwhile, share of a core", "throughput.cpu", share, None, 0.01),
    Row("An idle Ray head, share of a core", "head.cpu", share, None, 0.002),
    Row(
        "A durable head's GCS is killed, until it answers a driver",
        "throughput.heal",
        seconds,
        None,
        subject="durable",
    ),
    _of_durable("tasks", "tasks"),
    _of_durable("new actors", "actors"),
    _of_durable("placement groups", "groups"),
    Row("Memory, one Ray node", "head.memory", megabytes, "ray start --block", 0.75),
    Row(
        "Memory, one Ray node, after a scrape", "head.scraped", megabytes, "ray start --block", 0.75
    ),
    Row(
        "Start 100 services, until the last one runs", "fleet.running", seconds, "supervisord", 1.0
    ),
    Row("The same, until `start` returns", "fleet.start", seconds, "supervisord"),
    Row("Stop 100 services", "fleet.stop", seconds, "supervisord", 1.0),
    Row("Stop 100 services and the supervisor", "fleet.shutdown", seconds, "supervisord", 1.2),
    Row("Status of 100 services", "fleet.status", seconds, "supervisord", 0.7),
    Row("Memory, 100 services", "fleet.memory", megabytes, None, 90e6),
    Row("Memory, each further service", "scale.further", megabytes, None, 0.5e6),
    Row("Crash to replacement running", "crash.replace", seconds, "supervisord", 0.05),
    Row("CPU for one exec probe of `true`", "probe.cpu", seconds, None, 0.005),
    Row("The warden's memory after 10,000 probes", "warden.memory", megabytes, "before", 1.01),
    Row("Stop 2,000 services beside 10 busy loops", "busy.stop", seconds, None, 15),
    Row("Of those, the number that got SIGKILL", "busy.killed", "{:.0f}".format, None),
    Row("Log capture", "logs.rate", rate, "supervisord", at_least=1.5),
    _tenfold("start", "start", seconds, 11),
    _tenfold("stop", "stop", seconds, 11),
    _tenfold("status", "status", seconds, 11),
    _tenfold("memory", "memory", megabytes, 11),
    # "No slower" and "no growth" need a margin, or two equal figures would miss half the time.
    _tenfold("/readyz", "readyz", seconds, 1.05),
    Row("/metrics with 2,000 services", "metrics.scrape", seconds, None, 0.3),
    # A poll that waited for the scrape would take nearly as long as that.
    Row("The slowest /readyz meanwhile", "metrics.poll", seconds, None, 0.05),
    Row(
        "Sweep 20 services beside 10,000 other processes",
        "sweep.stop",
        seconds,
        "no others",
        3,
        subject="10,000 others",
    ),
    Row("Memory after 10,000 restarts", "restarts.first", megabytes, "before", 1.01),
    Row("The same, after 10,000 more", "restarts.second", megabytes, "before", 1.01),
    Row("Idle with 100 services, share of a core", "idle.cpu", share, None, 0.001),
]


@dataclass(frozen=True)
class Finding:
    row: Row
    samples: dict[str, list[float]]

    def median(self, contender: str) -> float:
        return statistics.median(self.samples[contender])

    @property
    def score(self) -> float:
        """What the target applies to."""
        return self.median(self.row.subject) / (self.median(self.row.peer) if self.row.peer else 1)

    @property
    def used(self) -> float | None:
        """The share of its allowance that the score takes. Above 1, the target is missed."""
        if self.row.at_least:
            return self.row.at_least / self.score
        return self.score / self.row.at_most if self.row.at_most else None

    @property
    def verdict(self) -> str:
        return "" if self.used is None else "met" if self.used <= 1 else "missed"

    @property
    def ratio(self) -> str:
        return _digits(self.score) if self.row.peer else ""

    @property
    def target(self) -> str:
        sign, bound = ("≥", self.row.at_least) if self.row.at_least else ("≤", self.row.at_most)
        if bound is None:
            return ""
        return f"{sign} {bound:g}" if self.row.peer else f"{sign} {self.row.unit(bound)}"


def findings(results: Results) -> Iterator[Finding]:
    for row in ROWS:
        benchmark, metric = row.source.split(".")
        samples = results[benchmark].samples.get(metric, {}) if benchmark in results else {}
        if samples and (row.peer is None or row.peer in samples):  # s6 may not be installed.
            yield Finding(row, samples)
