"""grpc.health.v1, for "" and for each service."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from nodectl.core import units
from nodectl.engine.observers import Observer
from nodectl.engine.protobuf import HEALTH_SERVICE, HealthReply, HealthRequest, HealthStatus
from nodectl.engine.views import Views

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # With it, a second node could bind the same port.
    ("grpc.max_receive_message_length", 64 << 10),
)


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


class GrpcHealth(Observer):
    name = "the gRPC health server"

    def __init__(self, views: Views) -> None:
        self._views = views
        self._server: grpc.aio.Server | None = None

    async def bind(self) -> None:
        """Serve at the address that the node had before, unless that is taken."""
        state = self._views.engine.state
        address = state.grpc or state.launch.spec.grpc
        server = grpc.aio.server(handlers=[_Health(self._views).handler()], options=_OPTIONS)
        try:
            port = server.add_insecure_port(address)
        except RuntimeError:
            return
        await server.start()
        self._server = server
        state.grpc = self._views.endpoints.grpc = units.join_address(
            units.address(address)[0], port
        )
        self._views.engine.storage.touch()

    async def run(self) -> None:
        if not self._server:
            self._views.engine.recorder.warn("the port for gRPC health is taken; retrying")
        while not self._server:
            await asyncio.sleep(1)
            await self.bind()
