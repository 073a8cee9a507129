"""The node in Prometheus's text format."""

import asyncio
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from nodectl.core.exits import Kind
from nodectl.core.run import Tally
from nodectl.core.service import Phase
from nodectl.engine import observers
from nodectl.engine.processes import Usage
from nodectl.engine.views import Status, Views

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def render(views: Views) -> bytes:
    usage = await views.usage()
    registry = CollectorRegistry()
    tallies, observed = views.engine.state.tallies.copy(), views.engine.observers.metrics()
    registry.register(_Snapshot(views.status(), tallies, usage, observed))
    return await asyncio.to_thread(generate_latest, registry)


class _Snapshot(Collector):
    def __init__(
        self,
        status: Status,
        tallies: dict[str, Tally],
        usage: dict[str, Usage],
        observed: list[observers.Metric],
    ) -> None:
        self._status = status
        self._observed = observed
        self._services = {service.name: service for service in status.services}
        self._tallies = {name: tallies.get(name, Tally()) for name in self._services}
        self._usage = {name: usage.get(name, Usage()) for name in self._services}

    def collect(self) -> Iterator[Metric]:
        status = self._status
        info = Gauge("nodectl_info", "The node.", labels=["name", "version", "containment"])
        info.add_metric([status.name, status.version, status.containment], 1)
        yield info
        yield Gauge("nodectl_ready", "Whether every required service is ready.", status.ready)
        yield Gauge("nodectl_degraded", "Whether something optional is wrong.", status.degraded)
        yield from self._plain()
        yield from self._labelled()
        yield from map(_of_observer, self._observed)

    def _plain(self) -> Iterator[Metric]:
        services, tallies, usage = self._services, self._tallies, self._usage
        table: list[tuple[type[Gauge | Counter], str, str, Callable[[str], float]]] = [
            (Gauge, "ready", "Whether it is ready.", lambda n: services[n].ready),
            (Counter, "restarts", "Unasked restarts.", lambda n: services[n].restarts),
            (
                Counter,
                "forced_kills",
                "Processes given SIGKILL.",
                lambda n: tallies[n].forced_kills,
            ),
            (Counter, "dropped_bytes", "Output lost.", lambda n: services[n].dropped_bytes),
            (
                Counter,
                "cpu_seconds",
                "CPU time of this run's tree.",
                lambda n: usage[n].cpu_seconds,
            ),
            (
                Gauge,
                "memory_bytes",
                "Resident memory, summed over its tree.",
                lambda n: usage[n].memory_bytes,
            ),
            (Gauge, "processes", "Processes in its tree.", lambda n: usage[n].processes),
        ]
        for kind, suffix, meaning, value in table:
            family = kind(f"nodectl_service_{suffix}", meaning, labels=["service"])
            for name in services:
                family.add_metric([name], float(value(name)))
            yield family

    def _labelled(self) -> Iterator[Metric]:
        state = Gauge("nodectl_service_state", "1 for its state.", labels=["service", "state"])
        exits = Counter("nodectl_service_exits", "Ended runs.", labels=["service", "cause"])
        stops = SummaryMetricFamily(
            "nodectl_service_stop_seconds", "Time that asked stops took.", labels=["service"]
        )
        for name, tally in self._tallies.items():
            for phase in Phase:
                state.add_metric([name, phase.value], self._services[name].state == phase)
            for kind in Kind:
                exits.add_metric([name, kind.value], tally.exits.get(kind.value, 0))
            stops.add_metric([name], tally.stops, tally.stop_seconds)
        yield from (state, exits, stops)


def _of_observer(metric: observers.Metric) -> Metric:
    kind = Counter if metric.kind == "counter" else Gauge
    family = kind(f"nodectl_{metric.name}", metric.meaning, labels=metric.labels)
    for labels, value in metric.samples.items():
        family.add_metric(labels, float(value))
    return family
