"""`/v1`, the control API. It is served on the Unix socket alone."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import ASGIApp

from nodectl.api import health, http
from nodectl.api.http import LARGEST_REQUEST, reply, why_unable
from nodectl.core import records, text
from nodectl.core.answers import Cluster, Result
from nodectl.core.order import StopRequest
from nodectl.core.service import Service
from nodectl.engine import blocking
from nodectl.engine.operations import Operations, UnknownServiceError
from nodectl.host import folder
from nodectl.observers.orphans import sweep
from nodectl.store import history

Seconds = Annotated[float, Meta(ge=0, le=3650 * 86400)]
Words = Annotated[str, Meta(max_length=1000)]

_PROGRESS_EVERY = 0.2
_MOST_PENDING = 20


class _Body(Struct, forbid_unknown_fields=True):
    by: Words = "an API client"


class _Waiting(_Body):
    wait: bool = True
    timeout: Seconds = 120.0

    @property
    def wait_for(self) -> float | None:
        return self.timeout if self.wait else None


class _Start(_Waiting):
    services: list[str] = []


class _Reload(_Waiting):
    dry_run: bool = False


class _Stop(_Start):
    grace_period: Seconds | None = None
    force: bool = False
    drain: bool = True
    reason: Words = ""

    @property
    def request(self) -> StopRequest:
        return StopRequest.from_options(
            self.by, self.grace_period, self.force, self.drain, self.reason
        )


class _Restart(_Stop):
    rolling: bool = False


class _Signal(_Body):
    signal: Words | int = ""
    services: list[str] = []
    all: bool = False


class _Sweep(_Body):
    services: list[str] = []
    dry_run: bool = False
    grace_period: Seconds | None = None


class _Upgrade(_Body):
    python: str = ""


B = TypeVar("B", bound=_Body)


def _line(message: object) -> bytes:
    return records.to_json(message) + b"\n"


async def _read(request: Request, kind: type[B]) -> B:
    data = b""
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > LARGEST_REQUEST:
                raise HTTPException(413, "the request is larger than 64 KiB")
        body = msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError, ClientDisconnect) as error:
        raise HTTPException(400, f"bad request: {error}") from None
    body.by = text.printable(body.by)
    return body


def _first_asked(request: Request) -> float | None:
    """Return when a request that is being repeated to a new daemon was first made."""
    try:
        return float(given) if (given := request.query_params.get("first_asked")) else None
    except ValueError:
        raise HTTPException(400, '"first_asked" must be a number') from None


class Control:
    def __init__(
        self, operations: Operations, nodes: Callable[[], Awaitable[Cluster | str]]
    ) -> None:
        self._operations = operations
        self._views = operations.views
        self._engine = operations.engine
        self._nodes = nodes

    def routes(self) -> list[Route]:
        queries = (self.status, self.processes, self.nodes)
        actions = (
            *(self.start, self.stop, self.restart, self.reload),
            *(self.signal, self.sweep, self.upgrade),
        )
        return [Route(f"/v1/{get.__name__}", get) for get in queries] + [
            Route(f"/v1/{post.__name__}", post, methods=["POST"]) for post in actions
        ]

    async def status(self, request: Request) -> ASGIApp:
        changed = await self._views.changed_files()
        return reply(self._views.status() | {"changed_files": changed})

    async def processes(self, request: Request) -> ASGIApp:
        return reply(await self._views.processes(own=request.query_params.get("all") == "true"))

    async def nodes(self, request: Request) -> ASGIApp:
        found = await self._nodes()
        return reply({"error": found}, 503) if isinstance(found, str) else reply(found)

    async def start(self, request: Request) -> ASGIApp:
        body = await _read(request, _Start)
        names = self._resolve(body.services)
        work = self._operations.start(names, body.by, body.wait_for)
        return self._stream(self._with_changed_files(work) if names else work, names)

    async def stop(self, request: Request) -> ASGIApp:
        body = await _read(request, _Stop)
        if names := self._resolve(body.services):
            work = self._operations.stop(names, body.request, body.wait, _first_asked(request))
            return self._stream(work, names, True)
        return self._stream(self._operations.shut_down(body.request, body.wait), names, True)

    async def restart(self, request: Request) -> ASGIApp:
        body = await _read(request, _Restart)
        names = self._resolve(body.services, with_parts=True)
        if body.rolling and not body.wait:
            raise HTTPException(400, "a rolling restart has to wait for each replica")
        work = self._operations.restart(names, body.request, body.rolling, body.wait_for)
        return self._stream(self._with_changed_files(work), names)

    async def _with_changed_files(self, work: Awaitable[Result]) -> Result:
        result = await work
        changed = [] if result.get("ended") else await self._views.changed_files()
        return result | {"changed_files": changed} if changed else result

    async def reload(self, request: Request) -> ASGIApp:
        body = await _read(request, _Reload)
        return self._stream(self._operations.reload(body.by, body.dry_run, body.wait_for), [])

    async def signal(self, request: Request) -> ASGIApp:
        body = await _read(request, _Signal)
        try:
            number = text.parse_signal(body.signal)
        except ValueError as error:
            raise HTTPException(400, text.printable(str(error))) from None
        if not (names := self._resolve(body.services)):
            raise HTTPException(400, "name the services that are to get the signal")
        return self._stream(self._operations.signal(names, number, body.all, body.by), names)

    async def sweep(self, request: Request) -> ASGIApp:
        body = await _read(request, _Sweep)
        names, asked = self._resolve(body.services), StopRequest(body.by, grace=body.grace_period)
        return self._stream(sweep.sweep(self._engine, names, asked, body.dry_run), names)

    async def upgrade(self, request: Request) -> ASGIApp:
        body = await _read(request, _Upgrade)
        if not os.path.isabs(body.python):
            raise HTTPException(400, '"python" must be the full path of an interpreter')
        return self._stream(self._operations.upgrade(body.python, body.by), [])

    def _resolve(self, words: list[str], with_parts: bool = False) -> list[str]:
        try:
            return self._operations.resolve(words, with_parts)
        except UnknownServiceError as error:
            raise HTTPException(404, str(error)) from None

    def _stream(
        self, work: Coroutine[None, None, Result], names: list[str], stopping: bool = False
    ) -> ASGIApp:
        """Run an operation to its end, whatever the client does, and stream its progress."""
        events: list[history.Event] = []

        async def operate() -> Result:
            with self._engine.recorder.listening(events.append):
                try:
                    return await work
                except blocking.NO_ANSWER as error:
                    return Result(code=1, message=why_unable(error))
                finally:
                    # Save before answering, so that the answer still holds if the daemon dies.
                    self._engine.storage.save_if_changed()

        task = self._engine.tasks.spawn(operate())
        chosen = set(names)

        def is_pending(service: Service) -> bool:
            if chosen and service.spec.name not in chosen:
                return False
            return (
                service.live
                if stopping
                else bool(service.stop_plan or (service.wanted and not service.ready))
            )

        def news() -> list[object]:
            wanted = [event for event in events if not chosen or event.service in chosen]
            events.clear()
            return [{"type": "event", "event": event.to_json()} for event in wanted]

        async def lines() -> AsyncIterator[bytes]:
            launcher = self._engine.keepers.launcher_identity
            yield _line({"type": "accepted", "launcher": launcher, "time": time.time()})
            while not task.done():
                await asyncio.wait([task], timeout=_PROGRESS_EVERY)
                told = news()
                if not task.done():
                    pending = list(filter(is_pending, self._engine.node.services.values()))
                    shown = [self._views.service(service) for service in pending[:_MOST_PENDING]]
                    told.append({"type": "progress", "count": len(pending), "services": shown})
                yield b"".join(map(_line, told))
            yield b"".join(map(_line, news()))
            yield _line({"type": "result", **task.result()})

        return http.stream(lines())


def start_servers(
    fds: Mapping[str, int], operations: Operations, nodes: Callable[[], Awaitable[Cluster | str]]
) -> list[http.Server]:
    """Serve the health port and the control sockets. Return the control sockets' servers."""
    views, tasks = operations.views, operations.engine.tasks
    if "http" in fds:
        listener = socket.socket(fileno=fds["http"])
        views.endpoints["http"] = text.join_address(*listener.getsockname()[:2])
        tasks.spawn(http.Server(health.routes(views, for_owner=False), listener).serve())
    routes = health.routes(views, for_owner=True) + Control(operations, nodes).routes()
    servers = []
    if "control" in fds:
        servers.append(http.Server(routes, socket.socket(fileno=fds["control"])))
    if "spare" in fds:
        servers.append(http.Server(routes, socket.socket(fileno=fds["spare"]), folder.may_control))
    for server in servers:
        tasks.spawn(server.serve())
    return servers
