"""The HTTP and TCP probes, and a small HTTP client. A probe that fails raises `ProbeError`."""

import asyncio
import contextlib
import encodings.idna  # noqa: F401  (`ssl` would import it on the loop)
import ipaddress
import os
import socket
import ssl
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple

import h11

from nodectl.core import text
from nodectl.engine import blocking
from nodectl.linux.fs import check_error

_LOOKUP_TIMEOUT = 30.0
_LARGEST_RESPONSE = 1 << 20


class ProbeError(Exception):
    pass


class Response(NamedTuple):
    status: int
    headers: Mapping[bytes, bytes]
    body: bytes


@contextlib.asynccontextmanager
async def _connection(
    host: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    try:
        reader, writer = await _connect(host, port, tls)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()
    except (OSError, UnicodeError, h11.ProtocolError) as error:
        check_error(error)
        reason = (
            os.strerror(error.errno)
            if isinstance(error, ConnectionError) and error.errno
            else error
        )
        raise ProbeError(f"{text.join_address(host, port)}: {reason}") from None


async def _connect(
    host: str, port: int, tls: ssl.SSLContext | None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    *others, last = await _addresses(host)
    connect = partial(asyncio.open_connection, ssl=tls, server_hostname=host if tls else None)
    for address in others:
        try:
            return await connect(address, port)
        except OSError as error:
            check_error(error)
    return await connect(last, port)


async def _addresses(host: str) -> list[str]:
    """Resolve a name. The loop's own resolver has two threads, which one dead name can fill."""
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    look_up = partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    found = await blocking.call(f"the lookup of {host}", look_up, _LOOKUP_TIMEOUT)
    return [str(address[0]) for *_, address in found]


async def tcp(address: str) -> None:
    async with _connection(*text.parse_address(address)):
        pass


async def http(url: str) -> None:
    """Probe a URL. As in Kubernetes, 200 to 399 passes, and certificates are not checked."""
    if not 200 <= (status := (await request(url)).status) < 400:
        raise ProbeError(f"HTTP status {status}")


async def request(
    url: str, method: str = "GET", headers: Mapping[str, str] | None = None, read_body: bool = False
) -> Response:
    """Make one HTTP request, with no proxy and no redirect. The caller sets the timeout."""
    parts, tls = urllib.parse.urlsplit(url), None
    if parts.scheme == "https":
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    target = urllib.parse.urlunsplit(("", "", parts.path or "/", parts.query, ""))
    fields = {"Host": parts.netloc.rpartition("@")[2], "Connection": "close", **(headers or {})}
    port = parts.port or (443 if tls else 80)
    async with _connection(parts.hostname or "", port, tls) as (reader, writer):
        peer, received, body = h11.Connection(h11.CLIENT), 0, b""
        target = urllib.parse.quote(target, safe="%/?&=:@!$'()*+,;")
        writer.write(
            peer.send(h11.Request(method=method, target=target, headers=[*fields.items()]))
        )
        while not isinstance(event := peer.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                head = event
                if not read_body:
                    await _discard(reader)
                    break
            elif isinstance(event, h11.Data):
                body += event.data
            elif event is h11.NEED_DATA:
                data = await reader.read(1 << 16)
                if not data and peer.their_state is h11.SEND_RESPONSE:
                    raise ProbeError("the connection was closed without an answer")
                if (received := received + len(data)) > _LARGEST_RESPONSE:
                    raise ProbeError("the answer is larger than 1 MiB")
                peer.receive_data(data)
    return Response(head.status_code, dict(head.headers), body)


async def _discard(reader: asyncio.StreamReader) -> None:
    """Read and drop a short body, so that the server does not log a broken pipe."""
    with contextlib.suppress(TimeoutError, OSError):
        async with asyncio.timeout(0.05):
            for _ in range(16):
                if not await reader.read(1 << 16):
                    break


BY_KIND: dict[str, Callable[..., Awaitable[None]]] = {"http": http, "tcp": tcp}
