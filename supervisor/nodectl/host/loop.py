"""Connections and an event loop for the launcher and the warden, which do without asyncio."""

import heapq
import itertools
import json
import os
import select
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from nodectl.host.protocol import encode

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing", bound=Mapping[str, object])

_EVENTS_AT_ONCE = 128
_MOST_FDS = 253
"""The most descriptors that one message can carry (the kernel's SCM_MAX_FD)."""


class Channel(Generic[Incoming, Outgoing]):
    """One end of a stream of messages. It never blocks, whatever the other end does."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.open = True
        self._incoming = b""
        self._outgoing = bytearray()

    @property
    def backlog(self) -> int:
        return len(self._outgoing)

    def queue(self, message: Outgoing) -> None:
        if self.open:
            self._outgoing += encode(message)

    def send(self, message: Outgoing) -> None:
        self.queue(message)
        self.flush()

    def flush(self) -> None:
        try:
            if self._outgoing:
                del self._outgoing[: self.connection.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()

    def receive(self) -> list[Incoming] | None:
        """Return the messages that one read completes, or None if there was nothing to read."""
        try:
            data = self.connection.recv(1 << 16)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        self.open = bool(data)
        *lines, self._incoming = (self._incoming + data).split(b"\n")
        return [json.loads(line) for line in lines] if data else None

    def receive_all(self) -> list[Incoming]:
        found = []
        while (messages := self.receive()) is not None:
            found += messages
        return found


class FdChannel:
    """One end of a connection for short messages, which can carry descriptors."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.open = True

    @classmethod
    def pair(cls) -> tuple["FdChannel", "FdChannel"]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(one), cls(other)

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Mapping[str, object], fds: Sequence[int]) -> None:
        socket.send_fds(self.connection, [encode(message)], fds)

    def send_if_room(self, message: Mapping[str, object]) -> bool:
        try:
            return bool(self.connection.send(encode(message), socket.MSG_DONTWAIT))
        except OSError:
            return False

    def has_backlog(self) -> bool:
        """Return whether the other end has left so much unread that `send` might soon block."""
        poll = select.poll()
        poll.register(self.connection, select.POLLOUT)
        return not poll.poll(0)

    def receive(self) -> tuple[Any, list[int]] | None:
        """Return the next message and its descriptors, if one is waiting."""
        flags = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
        try:
            data, extras, _, _ = self.connection.recvmsg(1 << 14, _FDS_SPACE, flags)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        self.open = bool(data)
        if not data:
            return None
        return json.loads(data), list(memoryview(extras[0][2]).cast("i")) if extras else []


_FDS_SPACE = socket.CMSG_SPACE(4 * _MOST_FDS)
_EARLY = 0.005
"""A timer may fire this many seconds early, which must not count as the previous tick."""


def until_tick(period: float) -> float:
    """Return the seconds until the monotonic clock next reaches a multiple of `period`.

    On an idle node, waking up costs more than the work. Tasks that use this share one wake-up.
    """
    return period - (time.monotonic() + _EARLY) % period + _EARLY


class Loop:
    """An epoll event loop, with callbacks for ready descriptors and for timers."""

    def __init__(self, between_handlers: Callable[[], None] = lambda: None) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._ready: dict[int, int] = {}
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._between_handlers = between_handlers
        self._channels: dict[Channel[Any, Any], int] = {}

    def add(self, fd: int, handler: Callable[[], object], events: int = select.EPOLLIN) -> None:
        self._epoll.register(fd, events)
        self._handlers[fd] = handler

    def remove(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)
            self._ready.pop(fd, None)

    def close(self, fd: int) -> None:
        self.remove(fd)
        os.close(fd)

    def add_channel(
        self, channel: Channel[Incoming, Outgoing], handler: Callable[[Incoming], object]
    ) -> None:
        def serve() -> None:
            for message in channel.receive_all():
                handler(message)
                self._between_handlers()
            if not channel.open:
                self.remove_channel(channel)

        self._channels[channel] = select.EPOLLIN
        self.add(channel.connection.fileno(), serve)

    def remove_channel(self, channel: Channel[Incoming, Outgoing]) -> None:
        if self._channels.pop(channel, None):
            self.remove(channel.connection.fileno())

    def call_at(self, moment: float, handler: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (moment, next(self._order), handler))

    def turn(self, longest: float) -> None:
        for channel, before in self._channels.items():
            channel.flush()
            if (events := select.EPOLLIN | select.EPOLLOUT * bool(channel.backlog)) != before:
                self._epoll.modify(channel.connection, events)
                self._channels[channel] = events
        if self._timers:
            longest = min(longest, self._timers[0][0] - time.monotonic())
        self._ready = dict(self._epoll.poll(max(longest, 0), _EVENTS_AT_ONCE))
        while self._ready:  # A handler may remove a descriptor that is also ready.
            self._handlers[self._ready.popitem()[0]]()
            self._between_handlers()
        now, due = time.monotonic(), []
        while self._timers and self._timers[0][0] <= now:
            due.append(heapq.heappop(self._timers)[2])
        for handler in due:
            handler()
            self._between_handlers()
