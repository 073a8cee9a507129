"""Serves grpc.health.v1, for the whole node (the name "") and for each service."""

from collections.abc import AsyncIterator
from typing import Any

import grpc

from nodectl.engine.grpc import HEALTH_SERVICE, HealthReply, HealthRequest, HealthStatus
from nodectl.engine.views import Views


class _Health:
    def __init__(self, views: Views) -> None:
        self._views = views

    def handler(self) -> grpc.GenericRpcHandler:
        codecs = HealthRequest.FromString, HealthReply.SerializeToString
        methods = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codecs),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codecs),
        }
        return grpc.method_handlers_generic_handler(HEALTH_SERVICE, methods)

    def _status(self, service: str) -> HealthStatus:
        if not service:
            ready = self._views.health().ready
        elif (unready := self._views.unready(service)) is None:
            return HealthStatus.SERVICE_UNKNOWN
        else:
            ready = not unready
        return HealthStatus.SERVING if ready else HealthStatus.NOT_SERVING

    async def _check(self, request: Any, context: Any) -> Any:
        status = self._status(request.service)
        if status is HealthStatus.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return HealthReply(status=status)

    async def _watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        while True:
            told = self._status(request.service)
            yield HealthReply(status=told)
            await self._await_change(request.service, told)

    async def _await_change(self, service: str, told: HealthStatus) -> None:
        await self._views.engine.changes.until(lambda: self._status(service) is not told)


async def serve(views: Views, name: str, most_clients: int) -> grpc.aio.Server:
    """Serve at an abstract Unix address."""
    options = (
        ("grpc.max_receive_message_length", 64 << 10),
        ("grpc.max_allowed_incoming_connections", most_clients),
    )
    server = grpc.aio.server(handlers=[_Health(views).handler()], options=options)
    server.add_insecure_port(f"unix-abstract:{name}")
    await server.start()
    return server
