"""What anyone may know of a node: over TCP, from another user's `status`, and from systemd.

That is names, states, numbers and addresses. Free text is left out, since it can quote a command
line, a probe's output or the reason for a stop.
"""

import asyncio
import contextlib
import socket
from typing import Any

from nodectl.core import health, records, text
from nodectl.core.service import Service
from nodectl.engine import blocking
from nodectl.engine.observer import Observer
from nodectl.engine.views import Views
from nodectl.host import folder

_PAUSE = 0.05
"""The seconds between two answers or updates, so that they cannot keep the daemon busy."""
_SEND_TIMEOUT = 1.0
_BIND_INTERVAL = 1.0
_DISK_TIMEOUT = 5.0
_RAY_FIELDS = ("address", "node_id", "joined", "head", "store", "restarts")
_RAY_BLANKS = {
    "session_dir": "",
    "dashboard": None,
    "flags": "",
    "tables": None,
    "store_on_disk": None,
}


def reasons(unready: list[Service]) -> list[str]:
    return health.capped(unready, lambda one: f"{one.spec.name} is not ready ({one.phase})")


def readiness(views: Views) -> dict[str, Any]:
    """Return the body of `/readyz`."""
    found = views.health()
    stopping = ["the node is being stopped"] if views.engine.node.shutdown else []
    warnings = reasons(found.unready_optional)
    if others := len(found.warnings) - len(warnings):
        warnings.append(f"{text.counted(others, 'warning')}, which the node's owner can read")
    return {
        "ready": found.ready,
        "reasons": stopping + reasons(found.unready_required),
        "degraded": bool(warnings),
        "warnings": warnings,
        "ray": _ray(views.engine.observers.sections()["ray"]),
    }


def _ray(full: dict[str, Any] | None) -> dict[str, Any] | None:
    if not full:
        return None
    shown = {key: full[key] for key in _RAY_FIELDS if key in full}
    if "checks" in full:
        checks = {name: {"ok": one["ok"], "detail": None} for name, one in full["checks"].items()}
        shown |= {**_RAY_BLANKS, "checks": checks}
    return shown


def _status(views: Views) -> dict[str, Any]:
    shown = views.status()
    for service in shown["services"]:
        service["detail"] = ""
        if service["last_exit"]:
            service["last_exit"]["cause"] = ""
    return {**shown, **readiness(views), "changed_files": []}


class PublicStatus(Observer):
    """Sends the status as one JSON object to whoever connects. Nothing is read from them."""

    name = "the status for other users"

    def __init__(self, views: Views) -> None:
        self._views = views

    async def run(self) -> None:
        loop, ours = asyncio.get_running_loop(), self._views.engine.folder
        address = await blocking.call(self.name, lambda: folder.public_address(ours), _DISK_TIMEOUT)
        with socket.socket(socket.AF_UNIX) as listener:
            await _bind(listener, address)
            listener.setblocking(False)
            listener.listen()
            while True:
                connection, _ = await loop.sock_accept(listener)
                answer = records.to_json(_status(self._views))
                with connection, contextlib.suppress(OSError):
                    await asyncio.wait_for(loop.sock_sendall(connection, answer), _SEND_TIMEOUT)
                await asyncio.sleep(_PAUSE)


async def _bind(listener: socket.socket, address: str) -> None:
    """Bind, retrying while the address is taken: another user must not degrade the node."""
    while True:
        with contextlib.suppress(OSError):
            return listener.bind(address)
        await asyncio.sleep(_BIND_INTERVAL)


class SystemdStatus(Observer):
    """Tells systemd when the node is ready, and keeps the line of `systemctl status` current."""

    name = "the status line for systemd"

    def __init__(self, views: Views) -> None:
        self._views = views

    async def run(self) -> None:
        engine, sent = self._views.engine, ""
        self._notify(f"EXTEND_TIMEOUT_USEC={int((engine.state.launch.strict_for + 10) * 1e6)}")
        while True:
            now, revision = readiness(self._views), engine.changes.revision
            line = "; ".join(now["reasons"] or now["warnings"])
            line = line if not now["ready"] else f"degraded: {line}" if line else "ready"
            if not (engine.told_ready or engine.node.shutdown) and (
                now["ready"] or health.only_waits_outside(engine.node)
            ):
                self._notify("READY=1")
                engine.told_ready = True
            if line != sent:
                self._notify(f"STATUS={text.shorten(line, 500)}")
                sent = line
            await asyncio.sleep(_PAUSE)
            await engine.changes.after(revision)

    def _notify(self, message: str) -> None:
        self._views.engine.launcher.send({"type": "notify", "text": message})
