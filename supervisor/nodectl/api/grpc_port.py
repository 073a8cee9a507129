"""The gRPC health port.

gRPC's server either takes every connection, or refuses new ones while idle ones stay. So the daemon
accepts them itself, drops the idlest when there are too many, and relays the rest to that server.
"""

import asyncio
import contextlib
import os
import socket

from nodectl.core import text
from nodectl.engine import blocking
from nodectl.engine.observer import Observer
from nodectl.engine.views import Views

_BLOCK = 1 << 14
_WILDCARDS = ("0.0.0.0", "::")
_PAUSES = tuple(0.01 * (2**n - 1) for n in range(10))
"""Before each try of gRPC's server, which counts a dropped relay until its threads notice."""

_Pool = dict[asyncio.Task[None], None]
"""The relay tasks, ordered by when their client last sent data, the idlest first."""


class GrpcHealth(Observer):
    name = "the gRPC health server"

    def __init__(self, views: Views) -> None:
        self._views = views
        self._listener: socket.socket | None = None
        self._inner = ""
        # Two pools, so that a flood of bare connections does not displace a quiet `Watch`.
        self._silent: _Pool = {}
        self._talking: _Pool = {}
        self._pool_size = blocking.descriptors_per_port() // 4  # A relay takes 3 descriptors.

    def bind(self) -> None:
        """Listen at the address that the node had before, unless that is taken."""
        state = self._views.engine.state
        host, port = text.parse_address(state.grpc or state.launch.spec.grpc)
        both = host in _WILDCARDS and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        with contextlib.suppress(OSError):
            self._listener = socket.create_server(
                ("::" if both else host, port), family=family, backlog=2048, dualstack_ipv6=both
            )
            self._listener.setblocking(False)
            address = text.join_address(host, self._listener.getsockname()[1])
            state.grpc = self._views.endpoints["grpc"] = address
            self._views.engine.storage.touch()

    async def run(self) -> None:
        if not self._listener:
            self._views.engine.recorder.warn("the port for gRPC health is taken; retrying")
        while not self._listener:
            await asyncio.sleep(1)
            self.bind()
        if not text.parse_address(self._views.engine.state.launch.spec.grpc)[1]:
            # Load gRPC (15 MB) only on demand: a port that the kernel chose rarely gets a client.
            await _first_client(self._listener)
        await blocking.load("nodectl.api.grpc_service")
        while blocking.shortage():  # gRPC aborts if it gets no descriptor as it starts.
            await asyncio.sleep(0.1)
        from nodectl.api import grpc_service

        self._inner = f"nodectl/grpc/{os.urandom(8).hex()}"
        server = await grpc_service.serve(self._views, self._inner, 2 * self._pool_size)
        try:
            while True:
                await self._accept(self._listener)
        finally:
            await server.stop(None)

    async def _accept(self, listener: socket.socket) -> None:
        try:
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # Such as a lack of descriptors.
            await asyncio.sleep(0.1)
            return

        def forget(task: asyncio.Task[None]) -> None:
            self._silent.pop(task, None)
            self._talking.pop(task, None)
            client.close()

        relay = asyncio.create_task(self._relay(client))
        relay.add_done_callback(forget)
        self._put_last(relay, self._silent)

    def _put_last(self, relay: asyncio.Task[None], pool: _Pool) -> None:
        self._silent.pop(relay, None)
        pool.pop(relay, None)
        pool[relay] = None
        if len(pool) > self._pool_size:
            del pool[idlest := next(iter(pool))]
            idlest.cancel()

    async def _relay(self, client: socket.socket) -> None:
        loop, relay = asyncio.get_running_loop(), asyncio.current_task()
        assert relay

        async def copy(source: socket.socket, sink: socket.socket, data: bytes) -> None:
            while data := data or await loop.sock_recv(source, _BLOCK):
                if source is client:
                    self._put_last(relay, self._talking)
                await loop.sock_sendall(sink, data)
                data = b""
            raise ConnectionAbortedError  # Ends the other direction too.

        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not (first := await loop.sock_recv(client, _BLOCK)):
                return
            self._put_last(relay, self._talking)
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                with socket.socket(socket.AF_UNIX) as server:
                    server.setblocking(False)
                    refused = server.connect_ex(f"\0{self._inner}")
                    if not refused and (greeting := await loop.sock_recv(server, _BLOCK)):
                        async with asyncio.TaskGroup() as directions:
                            directions.create_task(copy(client, server, first))
                            directions.create_task(copy(server, client, greeting))
        except* OSError:
            pass


async def _first_client(listener: socket.socket) -> None:
    loop, waiting = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, waiting.set)
    try:
        await waiting.wait()
    finally:
        loop.remove_reader(listener)
