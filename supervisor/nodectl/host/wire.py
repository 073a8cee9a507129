"""How launcher, keepers and daemon talk: one JSON object a line, each with a "type".

A new daemon must adopt old keepers, so a message keeps its meaning for good. Either side
ignores types and fields that it does not know; anything more needs a new `PROTOCOL`.

daemon to launcher   spawn {run, ...}: see keeper.py   alive   notify {text}
                     budget {seconds}: the longest stop   stopping {kill_at}
                     forget {run}   exit {code}   upgrade {python}
launcher to daemon   hello {protocol, signals, kill_at, replaced}   signal {name}
                     spawned {run, error}
daemon to keeper     stop {signal, term_at, kill_at, waves}   watch {processes}
                     follow: say when there is output   taken: the journal is read to its end
keeper to daemon     its journal from the start, then each entry as it is made: began, launched,
                     refused, notified, exited, signalled, killing, ended. Not journalled:
                     replayed, output {dropped}, watchdog

Times are CLOCK_MONOTONIC, which all processes of a boot share.
"""

import json
import select
import socket
from collections.abc import Callable
from typing import Any

PROTOCOL = 1

Message = dict[str, Any]


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class Channel:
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

    def send(self, message: Message) -> None:
        self._outgoing += encode(message)
        self.flush()

    def flush(self) -> None:
        try:
            del self._outgoing[: self.connection.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()

    def receive(self) -> list[Message]:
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
    """One wait of a loop: say what to wait for, then `wait`."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def on(self, fd: int, handler: Callable[[], object], events: int = select.POLLIN) -> None:
        self._poll.register(fd, events)
        self._handlers[fd] = handler

    def on_channel(self, channel: Channel, handler: Callable[[Message], object]) -> None:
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
