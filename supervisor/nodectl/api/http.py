"""Serves routes on a socket that the launcher holds."""

import asyncio
import contextlib
import functools
import json
import select
import socket
from collections.abc import Callable, Generator
from typing import Any

import h11
import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from nodectl.api import room

LARGEST_REQUEST = 64 << 10
_TIME_FOR_A_REQUEST = 30.0
_TIME_TO_BEGIN = 0.05
"""How long a daemon that is ending waits for the request of a client that has just connected."""
_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
    b"content-length: 34\r\n\r\nthe request is larger than 64 KiB\n"
)


def reply(body: object, status: int = 200) -> Response:
    # Through the json module, which unlike msgspec takes text that is not UTF-8.
    content = json.dumps(msgspec.to_builtins(body), separators=(",", ":"))
    return Response(content, status, media_type="application/json")


class Stream(StreamingResponse):
    """A streamed response without AnyIO, whose late import could fail during a stop."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sides = self.stream_response(send), self.listen_for_disconnect(receive)
        tasks = [*map(asyncio.create_task, sides)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        for task in done:
            task.result()


def _application(routes: list[Route]) -> Starlette:
    async def refuse(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return reply({"error": error.detail}, error.status_code)

    application = Starlette(routes=routes, exception_handlers={HTTPException: refuse})
    application.router.redirect_slashes = False  # Many health checkers take a 307 for a pass.
    return application


class _Protocol(H11Protocol):
    """Keeps silent or endless clients from using up the daemon's descriptors and memory."""

    _head_bytes = 0

    def __init__(self, server: "Server", **arguments: Any) -> None:
        super().__init__(**arguments)
        self._server = server

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.born = self.loop.time()
        self._deadline = self.loop.call_later(_TIME_FOR_A_REQUEST, self._close_if_silent)
        self._server.take(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.clients.pop(self, None)
        self._deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_idle():
            head, ended, _ = data.partition(b"\r\n\r\n")
            too_large = self._head_bytes + len(head) > LARGEST_REQUEST
            self._head_bytes = 0 if ended else self._head_bytes + len(head)
            if too_large:
                self.transport.write(_TOO_LARGE)
                self.transport.close()
                return
        super().data_received(data)
        if not self._is_idle():
            self._head_bytes = 0

    def _is_idle(self) -> bool:
        return not self.transport.is_closing() and (not self.cycle or self.cycle.response_complete)

    def waits_for_us(self) -> bool:
        """Return whether a whole request has come, and we have yet to make all of the answer."""
        cycle = self.cycle
        unanswered = cycle and not cycle.response_complete and not self.flow.write_paused
        return bool(unanswered) and self.conn.their_state is not h11.SEND_BODY

    def _close_if_silent(self) -> None:
        if not self.cycle or self.conn.their_state is h11.SEND_BODY:
            self.transport.abort()


class Server(uvicorn.Server):
    def __init__(
        self,
        routes: list[Route],
        listener: socket.socket,
        admits: Callable[[socket.socket], bool] = lambda client: True,
    ) -> None:
        super().__init__(
            uvicorn.Config(
                _application(routes),
                http=functools.partial(_Protocol, self),  # type: ignore[arg-type]
                ws="none",
                lifespan="off",
                proxy_headers=False,
                server_header=False,
                h11_max_incomplete_event_size=LARGEST_REQUEST,
                access_log=False,
                log_config=None,
                log_level="error",
            )
        )
        self._listener = listener
        self._admits = admits
        self._room = room.descriptors_per_port()
        self.clients: dict[_Protocol, None] = {}
        """The oldest first."""

    def take(self, client: _Protocol) -> None:
        """Admit a client. If the port is full, drop the oldest for which no work is being done."""
        if not self._admits(client.transport.get_extra_info("socket")):
            client.transport.abort()
            return
        self.clients[client] = None
        if len(self.clients) > self._room:
            del self.clients[idle := next(c for c in self.clients if not c.waits_for_us())]
            idle.transport.abort()

    async def serve_listener(self) -> None:
        await self.serve([self._listener])

    async def main_loop(self) -> None:
        await asyncio.Event().wait()  # Uvicorn's own wakes ten times a second.

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def see_clients_out(self, seconds: float) -> None:
        """Wait until every client that has made a request is answered, for `seconds` at most."""
        waiting = select.poll()
        waiting.register(self._listener, select.POLLIN)
        now = asyncio.get_running_loop().time

        def is_owed(client: _Protocol) -> bool:
            if client.waits_for_us() or client.transport.get_write_buffer_size():
                return True
            has_asked = client.cycle and client.cycle.response_complete
            return not has_asked and now() < client.born + _TIME_TO_BEGIN

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.sleep(0.001)
                while any(map(is_owed, self.clients)) or waiting.poll(0):
                    await asyncio.sleep(0.001)
