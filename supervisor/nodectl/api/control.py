"""`/v1`, the control API. It is served on the Unix socket alone."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from nodectl.api.http import LARGEST_REQUEST, Stream, reply
from nodectl.core import text, units
from nodectl.core.order import StopRequest
from nodectl.core.reports import Result
from nodectl.core.service import Service
from nodectl.engine import orphans
from nodectl.engine.operations import Operations, UnknownServiceError
from nodectl.host import protocol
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
    def patience(self) -> float | None:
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
        grace = 0.0 if self.force else self.grace_period
        return StopRequest(self.by, text.printable(self.reason), grace, self.drain)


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
    return protocol.encode(msgspec.to_builtins(message))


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
        self, operations: Operations, nodes: Callable[[], Awaitable[Struct | str]]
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

    async def status(self, request: Request) -> Response:
        changed = {"changed_files": await self._views.config.changed_files()}
        status = msgspec.structs.asdict(self._views.status())
        return reply(status | changed | self._engine.observers.sections())

    async def processes(self, request: Request) -> Response:
        return reply(await self._views.processes(own=request.query_params.get("all") == "true"))

    async def nodes(self, request: Request) -> Response:
        found = await self._nodes()
        return reply({"error": found}, 503) if isinstance(found, str) else reply(found)

    async def start(self, request: Request) -> Response:
        body = await _read(request, _Start)
        names = self._resolve(body.services)
        work = self._operations.start(names, body.by, body.patience)
        return self._stream(self._with_changed_files(work) if names else work, names)

    async def stop(self, request: Request) -> Response:
        body = await _read(request, _Stop)
        if names := self._resolve(body.services):
            work = self._operations.stop(names, body.request, body.wait, _first_asked(request))
            return self._stream(work, names, True)
        return self._stream(self._operations.shut_down(body.request, body.wait), names, True)

    async def restart(self, request: Request) -> Response:
        body = await _read(request, _Restart)
        names = self._resolve(body.services, with_parts=True)
        if body.rolling and not body.wait:
            raise HTTPException(400, "a rolling restart has to wait for each replica")
        work = self._operations.restart(names, body.request, body.rolling, body.patience)
        return self._stream(self._with_changed_files(work), names)

    async def _with_changed_files(self, work: Awaitable[Result]) -> Result:
        result = await work
        changed = [] if result.ended else await self._views.config.changed_files()
        return msgspec.structs.replace(result, changed_files=changed or None)

    async def reload(self, request: Request) -> Response:
        body = await _read(request, _Reload)
        return self._stream(self._operations.reload(body.by, body.dry_run, body.patience), [])

    async def signal(self, request: Request) -> Response:
        body = await _read(request, _Signal)
        try:
            number = units.signal_number(body.signal)
        except ValueError as error:
            raise HTTPException(400, text.printable(str(error))) from None
        if not (names := self._resolve(body.services)):
            raise HTTPException(400, "name the services that are to get the signal")
        return self._stream(self._operations.signal(names, number, body.all, body.by), names)

    async def sweep(self, request: Request) -> Response:
        body = await _read(request, _Sweep)
        names, asked = self._resolve(body.services), StopRequest(body.by, grace=body.grace_period)
        return self._stream(orphans.sweep(self._engine, names, asked, body.dry_run), names)

    async def upgrade(self, request: Request) -> Response:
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
    ) -> Response:
        """Run an operation to its end, whatever the client does, and stream its progress."""
        events: list[history.Event] = []

        async def operate() -> Result:
            with self._engine.recorder.listening(events.append):
                try:
                    return await work
                finally:
                    # What we answer must hold for a new daemon too.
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

        async def lines() -> AsyncIterator[bytes]:
            launcher = self._engine.keepers.launcher_identity
            yield _line({"type": "accepted", "launcher": launcher, "time": time.time()})
            while not task.done():
                await asyncio.wait([task], timeout=_PROGRESS_EVERY)
                told: list[object] = [
                    {"type": "event", "event": event.to_json()}
                    for event in events
                    if not chosen or event.service in chosen
                ]
                events.clear()
                if not task.done():
                    pending = list(filter(is_pending, self._engine.node.services.values()))
                    shown = [self._views.service(service) for service in pending[:_MOST_PENDING]]
                    told.append({"type": "progress", "count": len(pending), "services": shown})
                yield b"".join(map(_line, told))
            yield b"".join(_line({"type": "event", "event": event.to_json()}) for event in events)
            yield _line({"type": "result", **msgspec.to_builtins(task.result())})

        return Stream(lines(), media_type="application/x-ndjson")
