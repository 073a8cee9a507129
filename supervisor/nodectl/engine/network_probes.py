"""Asks a service over the network whether it is well. A probe that fails raises `ProbeError`."""

import asyncio
import contextlib
import os
import ssl
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable

import h11

from nodectl.core import units
from nodectl.engine import shortage


class ProbeError(Exception):
    pass


@contextlib.asynccontextmanager
async def connection(
    host: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    try:
        reader, writer = await asyncio.open_connection(host, port, ssl=tls)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()
    except (OSError, UnicodeError, h11.ProtocolError) as error:
        shortage.check_error(error)
        reason = (
            os.strerror(error.errno)
            if isinstance(error, ConnectionError) and error.errno
            else error
        )
        raise ProbeError(f"{units.join_address(host, port)}: {reason}") from None


async def tcp(address: str) -> None:
    async with connection(*units.address(address)):
        pass


async def http(url: str) -> None:
    """As in Kubernetes, a status from 200 to 399 passes, and certificates are not checked."""
    if not 200 <= (status := await http_status(url)) < 400:
        raise ProbeError(f"HTTP status {status}")


async def http_status(url: str) -> int:
    parts = urllib.parse.urlsplit(url)
    tls = None
    if parts.scheme == "https":
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    target = urllib.parse.urlunsplit(("", "", parts.path or "/", parts.query, ""))
    headers = [("Host", parts.netloc.rpartition("@")[2]), ("Connection", "close")]
    port = parts.port or (443 if tls else 80)
    async with connection(parts.hostname or "", port, tls) as (reader, writer):
        peer = h11.Connection(h11.CLIENT)
        target = urllib.parse.quote(target, safe="%/?&=:@!$'()*+,;")
        writer.write(peer.send(h11.Request(method="GET", target=target, headers=headers)))
        while not isinstance(event := peer.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                if not (data := await reader.read(1 << 16)):
                    raise ProbeError("the connection was closed without an answer")
                peer.receive_data(data)
        # Taking a short body spares the server a broken pipe, and its log the traceback.
        with contextlib.suppress(TimeoutError, OSError):
            async with asyncio.timeout(0.05):
                for _ in range(16):
                    if not await reader.read(1 << 16):
                        break
    return event.status_code


BY_KIND: dict[str, Callable[..., Awaitable[None]]] = {"http": http, "tcp": tcp}
