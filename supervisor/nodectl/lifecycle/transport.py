"""One HTTP exchange over the control socket."""

import json
import socket
from collections.abc import Iterator
from typing import Any

import h11


class InterruptedExchangeError(Exception):
    """The daemon died or timed out before its answer was complete."""


def exchange(connection: socket.socket, path: str, body: object) -> Iterator[tuple[int, Any]]:
    """POST `body`, or GET without one. Yield the status with each line of JSON in the answer."""
    peer = h11.Connection(h11.CLIENT)
    data = b"" if body is None else json.dumps(body).encode()
    headers = [("Host", "nodectl"), ("Connection", "close"), ("Content-Length", str(len(data)))]
    head = h11.Request(method="GET" if body is None else "POST", target=path, headers=headers)
    status, pending = 0, b""
    try:
        connection.sendall(peer.send(head) + data, socket.MSG_NOSIGNAL)
        while not isinstance(event := peer.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                peer.receive_data(connection.recv(1 << 18))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                *lines, pending = (pending + event.data).split(b"\n")
                yield from ((status, json.loads(line)) for line in lines)
            else:
                raise InterruptedExchangeError
        if pending:
            yield status, json.loads(pending)
    except (OSError, ValueError, h11.ProtocolError) as error:
        raise InterruptedExchangeError from error
