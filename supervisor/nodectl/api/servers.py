"""Starts the HTTP servers, on the sockets that the launcher holds."""

import socket
from collections.abc import Awaitable, Callable, Mapping

from msgspec import Struct

from nodectl.api import control, health, http
from nodectl.core import units
from nodectl.engine.operations import Operations
from nodectl.store import spare


def start(
    fds: Mapping[str, int], operations: Operations, nodes: Callable[[], Awaitable[Struct | str]]
) -> list[http.Server]:
    """Serve the health port and the control sockets. Return the servers of the latter."""
    views, tasks = operations.views, operations.engine.tasks
    routes = health.routes(views)
    if "http" in fds:
        listener = socket.socket(fileno=fds["http"])
        views.endpoints.http = units.join_address(*listener.getsockname()[:2])
        tasks.spawn(http.Server(routes, listener).serve_listener())
    routes = routes + control.Control(operations, nodes).routes()
    servers = []
    if "control" in fds:
        servers.append(http.Server(routes, socket.socket(fileno=fds["control"])))
    if "spare" in fds:
        servers.append(http.Server(routes, socket.socket(fileno=fds["spare"]), spare.may_control))
    for server in servers:
        tasks.spawn(server.serve_listener())
    return servers
