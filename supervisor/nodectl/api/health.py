"""The health routes and `/metrics`. They change nothing, and are all that TCP serves."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodectl.api import metrics
from nodectl.api.http import reply
from nodectl.engine.views import Views


def routes(views: Views) -> list[Route]:
    cached: dict[int, Response] = {}
    scraping = asyncio.Lock()

    async def livez(request: Request) -> Response:
        return reply({"live": True})

    async def readyz(request: Request) -> Response:
        if (revision := views.engine.changes.revision) not in cached:
            health = views.health()
            body = {
                "ready": health.ready,
                "reasons": health.reasons,
                "degraded": bool(health.warnings),
                "warnings": health.warnings,
                **views.engine.observers.sections(),
            }
            cached.clear()
            cached[revision] = reply(body, 200 if health.ready else 503)
        return cached[revision]

    async def service_readyz(request: Request) -> Response:
        if (unready := views.unready(request.path_params["service"])) is None:
            return reply({"ready": False, "reasons": ["there is no such service"]}, 404)
        body = {"ready": not unready, "reasons": views.reasons(unready)}
        return reply(body, 503 if unready else 200)

    async def scrape(request: Request) -> Response:
        async with scraping:  # Scrapes take turns, so that many at once do not delay a poll.
            return Response(await metrics.render(views), media_type=metrics.CONTENT_TYPE)

    return [
        Route("/livez", livez),
        Route("/readyz", readyz),
        Route("/readyz/{service}", service_readyz),
        Route("/metrics", scrape),
    ]
