"""The node in Prometheus's text format.

At 2,000 services that is 58,000 lines, on which `prometheus_client` spends over a second.
"""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

from nodectl.core.exits import Kind
from nodectl.core.run import Tally
from nodectl.core.service import Phase, Service
from nodectl.engine.observers import Metric
from nodectl.engine.usage import Usage
from nodectl.engine.views import Views

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SERVICES_PER_TURN = 50
"""After this many, the loop serves its other clients."""
_OF_SERVICES = (
    ("ready", "gauge", "Whether it is ready."),
    ("restarts_total", "counter", "Unasked restarts."),
    ("forced_kills_total", "counter", "Processes given SIGKILL."),
    ("dropped_bytes_total", "counter", "Output lost."),
    ("cpu_seconds_total", "counter", "CPU time of this run's tree."),
    ("memory_bytes", "gauge", "Resident memory, summed over its tree."),
    ("processes", "gauge", "Processes in its tree."),
    ("state", "gauge", "1 for its state."),
    ("exits_total", "counter", "Ended runs."),
    ("stop_seconds", "summary", "Time that asked stops took."),
)
_PHASES = [phase.value for phase in Phase]
_KINDS = [kind.value for kind in Kind]
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class _Facts(NamedTuple):
    service: Service
    tally: Tally
    usage: Usage
    dropped: int


async def render(views: Views) -> bytes:
    usage, engine = await views.usage(), views.engine
    of_node = [*map(_family, _of_node(views))]
    observed = [*map(_family, engine.observers.metrics())]
    families = [[_heading(f"service_{name}", *rest)] for name, *rest in _OF_SERVICES]
    tallies = engine.state.tallies.copy()
    for count, (name, service) in enumerate(engine.node.services.items(), 1):
        tally, used = tallies.get(name, Tally()), usage.get(name, Usage())
        samples = _of_service(_Facts(service, tally, used, views.dropped(service)))
        for family, lines in zip(families, samples, strict=True):
            family.append(lines)
        if count % _SERVICES_PER_TURN == 0:
            await asyncio.sleep(0)
    return "".join([*of_node, *map("".join, families), *observed]).encode(errors="replace")


def _of_node(views: Views) -> list[Metric]:
    health, launch = views.health(), views.engine.state.launch
    info = launch.invocation.name, views.version, "cgroup" if launch.cgroup else "keeper"
    return [
        Metric("info", "The node.", {info: 1}, ["name", "version", "containment"]),
        Metric("ready", "Whether every required service is ready.", {(): health.ready}),
        Metric("degraded", "Whether something optional is wrong.", {(): bool(health.warnings)}),
    ]


def _of_service(facts: _Facts) -> Iterator[str]:
    """Yield the service's lines for each of `_OF_SERVICES`."""
    service, tally, usage, dropped = facts
    label = f'service="{service.spec.name.translate(_ESCAPES)}"'
    values = service.ready, service.restarts, tally.forced_kills, dropped, *usage
    for (name, _, _), value in zip(_OF_SERVICES, values, strict=False):
        yield f"nodectl_service_{name}{{{label}}} {float(value)}\n"
    now = service.phase.value
    yield "".join(
        f'nodectl_service_state{{{label},state="{phase}"}} {"1.0" if phase == now else "0.0"}\n'
        for phase in _PHASES
    )
    yield "".join(
        f'nodectl_service_exits_total{{cause="{kind}",{label}}} {tally.exits.get(kind, 0)}.0\n'
        for kind in _KINDS
    )
    yield (
        f"nodectl_service_stop_seconds_count{{{label}}} {tally.stops}.0\n"
        f"nodectl_service_stop_seconds_sum{{{label}}} {tally.stop_seconds}\n"
    )


def _heading(name: str, kind: str, meaning: str) -> str:
    return f"# HELP nodectl_{name} {meaning}\n# TYPE nodectl_{name} {kind}\n"


def _family(metric: Metric) -> str:
    name = metric.name
    if metric.kind == "counter":
        name = f"{name.removesuffix('_total')}_total"
    lines = [_heading(name, metric.kind, metric.meaning)]
    for values, number in metric.samples.items():
        pairs = sorted(zip(metric.labels, values, strict=True))
        labels = ",".join(f'{key}="{value.translate(_ESCAPES)}"' for key, value in pairs)
        lines.append(f"nodectl_{name}{labels and f'{{{labels}}}'} {float(number)}\n")
    return "".join(lines)
