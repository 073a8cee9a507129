"""Tells systemd when the node is ready, and keeps its status line current."""

import asyncio

from nodectl.core import health, text
from nodectl.engine.observers import Observer
from nodectl.engine.views import Views

_PAUSE = 0.05


class SystemdStatus(Observer):
    name = "the status line for systemd"

    def __init__(self, views: Views) -> None:
        self._views = views
        self._engine = views.engine

    async def run(self) -> None:
        engine, told, ready = self._engine, "", False
        self._notify(f"EXTEND_TIMEOUT_USEC={int((engine.state.launch.strict_for + 10) * 1e6)}")
        while True:
            now, revision = self._views.health(), engine.changes.revision
            line = "; ".join(now.reasons or now.warnings)
            line = line if not now.ready else f"degraded: {line}" if line else "ready"
            if not (ready or engine.node.shutdown) and (
                now.ready or health.only_waits_outside(engine.node)
            ):
                self._notify("READY=1")
                ready = True
            if line != told:
                self._notify(f"STATUS={text.shorten(line, 500)}")
                told = line
            await asyncio.sleep(_PAUSE)
            await engine.changes.after(revision)

    def _notify(self, message: str) -> None:
        self._engine.launcher.send({"type": "notify", "text": message})
