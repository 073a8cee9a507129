"""Connections and an event loop for the launcher and the keepers, which do without asyncio."""

import json
import select
import socket
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from nodectl.host.protocol import encode

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing", bound=Mapping[str, object])


class Channel(Generic[Incoming, Outgoing]):
    """One end of a connection that never blocks, whatever the other end does."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.open = True
        self._incoming = b""
        self._outgoing = bytearray()

    @property
    def backlog(self) -> int:
        return len(self._outgoing)

    def send(self, message: Outgoing) -> None:
        self._outgoing += encode(message)
        self.flush()

    def flush(self) -> None:
        try:
            del self._outgoing[: self.connection.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()

    def receive(self) -> list[Incoming]:
        try:
            data = self.connection.recv(1 << 16)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        self.open = bool(data)
        *lines, self._incoming = (self._incoming + data).split(b"\n")
        return [json.loads(line) for line in lines]


class Poller:
    """One turn of an event loop: register a handler for each descriptor, then `wait`."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def on(self, fd: int, handler: Callable[[], object], events: int = select.POLLIN) -> None:
        self._poll.register(fd, events)
        self._handlers[fd] = handler

    def on_channel(
        self, channel: Channel[Incoming, Outgoing], handler: Callable[[Incoming], object]
    ) -> None:
        def serve() -> None:
            if channel.backlog:
                channel.flush()
            for message in channel.receive():
                handler(message)

        events = select.POLLIN | (select.POLLOUT if channel.backlog else 0)
        self.on(channel.connection.fileno(), serve, events)

    def wait(self, seconds: float) -> None:
        for fd, _ in self._poll.poll(min(max(seconds, 0), 3600) * 1000):
            self._handlers[fd]()
