"""grpc.health.v1, for "" and for each service."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nodectl.core import units
from nodectl.engine.observers import Observer
from nodectl.engine.views import Views

_Reply = health_pb2.HealthCheckResponse
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # With it, a second node could bind the same port.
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
            await self._await_change(request.service, told)

    async def _await_change(self, service: str, told: _Reply) -> None:
        await self._views.engine.changes.until(lambda: self._reply(service) != told)


class GrpcHealth(Observer):
    name = "the gRPC health server"

    def __init__(self, views: Views) -> None:
        self._views = views
        self._server: grpc.aio.Server | None = None

    async def bind(self) -> None:
        """Serve at the address that the node had before, unless that is taken."""
        state = self._views.engine.state
        address = state.grpc or state.launch.spec.grpc
        server = grpc.aio.server(options=_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(_Health(self._views), server)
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
            self._views.engine.recorder.warn("the port for gRPC health is taken; trying on")
        while not self._server:
            await asyncio.sleep(1)
            await self.bind()
