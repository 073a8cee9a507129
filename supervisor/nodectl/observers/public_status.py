"""Shows the status of a system's node to every user of the machine, as `systemctl status` does.

Whoever connects gets one JSON object. Nothing is read from them.
"""

import asyncio
import contextlib
import json
import socket

import msgspec

from nodectl.core import text
from nodectl.engine.observers import Observer
from nodectl.engine.views import ServiceStatus, Status, Views
from nodectl.store import public

_PAUSE = 0.05
"""Between two answers, so that no user can keep the daemon busy."""
_SEND_WITHIN = 1.0
_BIND_EVERY = 1.0


class PublicStatus(Observer):
    name = "the status for other users"

    def __init__(self, views: Views) -> None:
        self._views = views

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        with socket.socket(socket.AF_UNIX) as listener:
            await _bind(listener, public.address(self._views.engine.folder))
            listener.setblocking(False)
            listener.listen()
            while True:
                connection, _ = await loop.sock_accept(listener)
                answer = self._answer()
                with connection, contextlib.suppress(OSError, asyncio.TimeoutError):
                    await asyncio.wait_for(loop.sock_sendall(connection, answer), _SEND_WITHIN)
                await asyncio.sleep(_PAUSE)

    def _answer(self) -> bytes:
        shown = msgspec.to_builtins(redacted(self._views.status()))
        ray = msgspec.to_builtins(self._views.engine.observers.sections().get("ray"))
        shown["ray"] = ray and {key: ray[key] for key in _RAY_FIELDS if key in ray}
        shown["changed_files"] = []  # Their names are for the owner.
        if ray and "checks" in ray:
            checks = ray["checks"].items()
            shown["ray"]["checks"] = {name: {"ok": c["ok"], "detail": None} for name, c in checks}
        return json.dumps(shown).encode()


_RAY_FIELDS = ("address", "node_id", "joined", "head", "store")


async def _bind(listener: socket.socket, address: str) -> None:
    """Wait for the address. Any user could hold it, and that must not degrade the node."""
    while True:
        with contextlib.suppress(OSError):
            return listener.bind(address)
        await asyncio.sleep(_BIND_EVERY)


def redacted(status: Status) -> Status:
    """Return the status without its free text, which may quote command lines and output."""
    unready = [s for s in status.services if s.required and not s.ready]
    reasons = ["the node is being stopped"] if status.stopping else []
    reasons += [f"{service.name} is not ready" for service in unready]
    warnings = f"{text.counted(len(status.warnings), 'warning')}, which its owner can read"
    return msgspec.structs.replace(
        status,
        reasons=[] if status.ready else reasons,
        warnings=[warnings] if status.warnings else [],
        services=[_redacted_service(service) for service in status.services],
    )


def _redacted_service(service: ServiceStatus) -> ServiceStatus:
    ended = service.last_exit and msgspec.structs.replace(service.last_exit, cause="")
    return msgspec.structs.replace(service, detail="", last_exit=ended)
