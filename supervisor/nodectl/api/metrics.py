"""The node in Prometheus's text format."""

import asyncio
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from nodectl.core.exits import Kind
from nodectl.core.service import Phase
from nodectl.engine.views import Views
from nodectl.store.state import Tally

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def render(views: Views) -> bytes:
    usage = await views.usage()
    registry = CollectorRegistry()
    registry.register(_Snapshot(views.status(), views.engine.state.tallies.copy(), usage))
    return await asyncio.to_thread(generate_latest, registry)


class _Snapshot(Collector):
    def __init__(
        self,
        status: dict[str, Any],
        tallies: dict[str, Tally],
        usage: dict[str, tuple[float, int, int]],
    ) -> None:
        self._status = status
        self._services = {service["name"]: service for service in status["services"]}
        self._tallies = {name: tallies.get(name, Tally()) for name in self._services}
        self._usage = {name: usage.get(name, (0.0, 0, 0)) for name in self._services}

    def collect(self) -> Iterator[Metric]:
        status = self._status
        info = Gauge("nodectl_info", "The node.", labels=["name", "version", "containment"])
        info.add_metric([status["name"], status["version"], status["containment"]], 1)
        yield info
        yield Gauge("nodectl_ready", "Whether every required service is ready.", status["ready"])
        yield Gauge("nodectl_degraded", "Whether something optional is wrong.", status["degraded"])
        yield from self._plain()
        yield from self._labelled()
        if status["ray"]:
            yield from _ray(status["ray"])

    def _plain(self) -> Iterator[Metric]:
        services, tallies, usage = self._services, self._tallies, self._usage
        table: list[tuple[type[Gauge | Counter], str, str, Any]] = [
            (Gauge, "ready", "Whether it is ready.", lambda n: services[n]["ready"]),
            (Counter, "restarts", "Unasked restarts.", lambda n: services[n]["restarts"]),
            (
                Counter,
                "forced_kills",
                "Processes given SIGKILL.",
                lambda n: tallies[n].forced_kills,
            ),
            (Counter, "dropped_bytes", "Output lost.", lambda n: services[n]["dropped_bytes"]),
            (Counter, "cpu_seconds", "CPU time of this run's tree.", lambda n: usage[n][0]),
            (
                Gauge,
                "memory_bytes",
                "Resident memory, summed over its tree.",
                lambda n: usage[n][1],
            ),
            (Gauge, "processes", "Processes in its tree.", lambda n: usage[n][2]),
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
                state.add_metric([name, phase.value], self._services[name]["state"] == phase)
            for kind in Kind:
                exits.add_metric([name, kind.value], tally.exits.get(kind.value, 0))
            stops.add_metric([name], tally.stops, tally.stop_seconds)
        yield from (state, exits, stops)


def _ray(ray: dict[str, Any]) -> Iterator[Metric]:
    yield Gauge("nodectl_ray_joined", "Whether the cluster lists this node alive.", ray["joined"])
    up = Gauge("nodectl_ray_component_up", "Whether it answers.", labels=["component"])
    checks = ray.get("checks", {})
    for component in dict.fromkeys(["raylet", "plasma", "gcs", *checks]):
        up.add_metric([component], checks.get(component, {}).get("ok", False))
    yield up
    if store := ray.get("store"):
        yield Gauge("nodectl_ray_store_used_bytes", "Of the plasma store.", store["used"])
        yield Gauge("nodectl_ray_store_capacity_bytes", "Of the plasma store.", store["capacity"])
