"""Logs each event to the standard error of `nodectl run`: as text on a terminal, else as JSON."""

import os
import sys

from nodectl.engine.observers import Observer
from nodectl.observers.outlet import Console
from nodectl.store.history import Event

_TROUBLE = ("warning", "refused", "unready", "failed", "survivor", "evidence")


def is_trouble(event: Event) -> bool:
    return event.kind in _TROUBLE or bool(event.report and event.report.exit.kind.failed)


class EventLog(Observer):
    name = "the log of events"

    def __init__(self, console: Console) -> None:
        sys.modules["rich"] = None  # type: ignore[assignment]  # structlog would load 6 MB of it.
        import structlog

        self._terminal = terminal = os.isatty(2)
        coloured = structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"))
        self._log = structlog.wrap_logger(
            structlog.WriteLogger(console),  # type: ignore[arg-type]
            processors=[
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", not terminal),
                coloured if terminal else structlog.processors.JSONRenderer(),
            ],
        )

    def on_event(self, event: Event) -> None:
        write = self._log.warning if is_trouble(event) else self._log.info
        if self._terminal:
            write(": ".join(filter(None, [event.service, event.message])))
        else:
            write(event.message, kind=event.kind, service=event.service)
