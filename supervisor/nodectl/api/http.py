"""Serves routes on a socket that the launcher holds.

The daemon accepts each connection itself, so that it can bound their number, and passes it to
uvicorn's HTTP protocol. `uvicorn.Server.serve` would take the signals, and wake ten times a second.
"""

import asyncio
import contextlib
import enum
import select
import socket
import time
from collections.abc import AsyncIterator, Callable
from typing import cast

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.server import ServerState

from nodectl.core import records, text
from nodectl.engine import blocking

LARGEST_REQUEST = 64 << 10
_REQUEST_TIMEOUT = 30.0
_LAST_REQUEST_TIMEOUT = 0.05
"""How long a daemon that is ending waits for the request of a client that has just connected."""
_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
    b"content-length: 34\r\n\r\nthe request is larger than 64 KiB\n"
)


def reply(body: object, status: int = 200) -> Response:
    return Response(records.to_json(body), status, media_type="application/json")


def stream(lines: AsyncIterator[bytes]) -> ASGIApp:
    """Return a response of JSON lines, to a request whose body has been read.

    Starlette's `StreamingResponse` imports AnyIO on first use, which could fail during a stop.
    """

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"application/x-ndjson")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        disconnect = asyncio.ensure_future(receive())
        async for chunk in lines:
            if disconnect.done():
                return
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    return respond


def why_unable(error: Exception) -> str:
    return text.printable(f"the daemon cannot do that for now: {str(error) or 'it timed out'}")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return reply({"error": error.detail}, error.status_code)
    return reply({"error": why_unable(error)}, 503)


_Stage = enum.Enum("_Stage", "CONNECTED SENDING_BODY AWAITING_ANSWER ANSWERED")


class _Client(asyncio.Protocol):
    """One connection. It keeps a silent or endless client from using up descriptors and memory."""

    def __init__(self, server: "Server") -> None:
        self.stage = _Stage.CONNECTED
        self.connected_at = time.monotonic()
        self._server = server
        self._http = server.http_protocol(self)
        self._head_bytes = 0
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(_REQUEST_TIMEOUT, self._close_if_silent)
        self._http.connection_made(transport)
        self._server.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.clients.pop(self, None)
        self._timer.cancel()
        self._http.connection_lost(exc)
        del self._http  # It refers to us, and the cycle would wait for the garbage collector.

    def data_received(self, data: bytes) -> None:
        if self.stage in (_Stage.CONNECTED, _Stage.ANSWERED):
            self._head_bytes += len(data.partition(b"\r\n\r\n")[0])
        if self._head_bytes > LARGEST_REQUEST:
            self.transport.write(_TOO_LARGE)
            self.transport.close()
        else:
            self._http.data_received(data)

    def pause_writing(self) -> None:
        self._paused = True
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._paused = False
        self._http.resume_writing()

    async def answer(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_body() -> Message:
            if (message := await receive())["type"] == "http.request" and not message["more_body"]:
                self.stage = _Stage.AWAITING_ANSWER
            return message

        self.stage = _Stage.SENDING_BODY if scope["method"] == "POST" else _Stage.AWAITING_ANSWER
        self._head_bytes = 0
        try:
            await app(scope, receive_body, send)
        finally:
            self.stage = _Stage.ANSWERED

    @property
    def waits_for_us(self) -> bool:
        return self.stage is _Stage.AWAITING_ANSWER and not self._paused

    def _close_if_silent(self) -> None:
        if self.stage in (_Stage.CONNECTED, _Stage.SENDING_BODY):
            self.transport.abort()


class Server:
    def __init__(
        self,
        routes: list[Route],
        listener: socket.socket,
        is_allowed: Callable[[socket.socket], bool] = lambda client: True,
    ) -> None:
        handlers = dict.fromkeys([HTTPException, *blocking.NO_ANSWER], _refuse)
        app = Starlette(routes=routes, exception_handlers=handlers)
        app.router.redirect_slashes = False  # Many health checkers take a 307 for a pass.

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            await scope["state"]["client"].answer(app, scope, receive, send)

        self._config = uvicorn.Config(
            answer,
            http="h11",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            h11_max_incomplete_event_size=LARGEST_REQUEST,
            access_log=False,
            log_config=None,
            log_level="error",
        )
        self._config.load()
        self._state = ServerState()
        self._listener = listener
        self._is_allowed = is_allowed
        self._most_clients = blocking.descriptors_per_port()
        self.clients: dict[_Client, None] = {}
        """The open connections, oldest first."""

    async def serve(self) -> None:
        loop, backlog = asyncio.get_running_loop(), self._config.backlog
        self._accepting = await loop.create_server(
            lambda: _Client(self), sock=self._listener, backlog=backlog
        )

    def http_protocol(self, client: _Client) -> asyncio.Protocol:
        make: Callable[..., asyncio.Protocol] = self._config.http_protocol_class
        return make(config=self._config, server_state=self._state, app_state={"client": client})

    def admit(self, client: _Client) -> None:
        """Admit a client. If there are too many, drop the oldest that is not awaiting an answer."""
        if not self._is_allowed(client.transport.get_extra_info("socket")):
            client.transport.abort()
            return
        self.clients[client] = None
        if len(self.clients) > self._most_clients:
            del self.clients[idle := next(c for c in self.clients if not c.waits_for_us)]
            idle.transport.abort()

    async def finish_requests(self, timeout: float) -> None:
        """Wait until every client that has made a request is answered."""
        unaccepted = select.poll()
        unaccepted.register(self._listener, select.POLLIN)

        def is_pending(client: _Client) -> bool:
            if client.waits_for_us or client.transport.get_write_buffer_size():
                return True
            is_new = time.monotonic() < client.connected_at + _LAST_REQUEST_TIMEOUT
            return is_new and client.stage is not _Stage.ANSWERED

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await asyncio.sleep(0.001)
                while any(map(is_pending, self.clients)) or unaccepted.poll(0):
                    await asyncio.sleep(0.001)
