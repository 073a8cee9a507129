"""The health routes and `/metrics`. They change nothing, and are all that TCP serves.

Metrics are formatted here: `prometheus_client` needs over 1 s for 2,000 services' 58,000 lines.
"""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodectl.api import public
from nodectl.api.http import reply
from nodectl.core.exits import Kind
from nodectl.core.run import Tally
from nodectl.core.service import Phase, Service
from nodectl.engine.observer import Metric
from nodectl.engine.processes import Usage
from nodectl.engine.views import Views


def routes(views: Views, for_owner: bool) -> list[Route]:
    """Return the routes. Only those for the node's owner give the text of reasons and warnings."""
    cached: dict[int, Response] = {}
    scraping = asyncio.Lock()

    async def livez(request: Request) -> Response:
        return reply({"live": True})

    async def readyz(request: Request) -> Response:
        if (revision := views.engine.changes.revision) not in cached:
            health, body = views.health(), public.readiness(views)
            if for_owner:
                body |= {"reasons": health.reasons, "warnings": health.warnings}
                body |= views.engine.observers.sections()
            cached.clear()
            cached[revision] = reply(body, 200 if health.ready else 503)
        return cached[revision]

    async def service_readyz(request: Request) -> Response:
        if (unready := views.unready(request.path_params["service"])) is None:
            return reply({"ready": False, "reasons": ["there is no such service"]}, 404)
        reasons = views.reasons(unready) if for_owner else public.reasons(unready)
        return reply({"ready": not unready, "reasons": reasons}, 503 if unready else 200)

    async def scrape(request: Request) -> Response:
        async with scraping:  # Scrapes take turns, so that many at once do not delay a poll.
            return Response(await render_metrics(views), media_type=CONTENT_TYPE)

    return [
        Route("/livez", livez),
        Route("/readyz", readyz),
        Route("/readyz/{service}", service_readyz),
        Route("/metrics", scrape),
    ]


CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SERVICES_PER_TURN = 50
"""Rendering yields to the event loop after this many services."""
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


async def render_metrics(views: Views) -> bytes:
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
