"""grpc.health.v1, for "" and for each service."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nodectl.engine.views import Views

_Reply = health_pb2.HealthCheckResponse
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or a second node on the same port would get half of the calls.
    ("grpc.max_receive_message_length", 64 << 10),
)


class _Health(health_pb2_grpc.HealthServicer):
    def __init__(self, views: Views) -> None:
        self._views = views

    def _reply(self, service: str) -> _Reply:
        if not service:
            ready = self._views.health().ready
        elif (unready := self._views.unready(service)) is None:
            return _Reply(status=_Reply.SERVICE_UNKNOWN)
        else:
            ready = not unready
        return _Reply(status=_Reply.SERVING if ready else _Reply.NOT_SERVING)

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Any) -> _Reply:
        reply = self._reply(request.service)
        if reply.status == _Reply.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return reply

    async def Watch(
        self, request: health_pb2.HealthCheckRequest, context: Any
    ) -> AsyncIterator[_Reply]:
        while True:
            told = self._reply(request.service)
            yield told
            while self._reply(request.service) == told:
                await self._views.engine.changed()


async def serve(views: Views, address: str) -> tuple[grpc.aio.Server, int] | None:
    """Return the server and its port, or None if the address is taken."""
    server = grpc.aio.server(options=_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(views), server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        return None
    await server.start()
    return server, port
