"""The daemon's own log: its errors, those of its libraries, and under `nodectl run` its events."""

import functools
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any, Literal

from nodectl.core import text
from nodectl.core.reports import Report
from nodectl.engine.observer import Observer
from nodectl.linux import systemd
from nodectl.observers.console.outlet import Console
from nodectl.store.history import Event, PartEnd

Style = Literal["json", "journal", "terminal", "file"]

_TROUBLE = ("warning", "refused", "unready", "evidence", "preemption", "orphan", "worker", "disk")
_BEYOND_REPAIR = ("failed", "survivor")
_PRIORITIES = {"info": systemd.INFO, "warning": systemd.WARNING}


def style_of(foreground: bool, log_format: str | None) -> Style:
    if foreground and log_format == "json":
        return "json"
    if systemd.stderr_is_journal():
        return "journal"
    if not foreground:
        return "file"
    return "terminal" if os.isatty(2) else "json"


def _level(event: Event, style: Style) -> str:
    if event.kind in _BEYOND_REPAIR:
        return "error" if style == "journal" else "warning"
    failed = isinstance(event.details, Report | PartEnd) and event.details.exit.kind.failed
    return "warning" if failed or event.kind in _TROUBLE else "info"


@functools.cache
def _logger(style: Style) -> Any:
    """Return a logger whose methods return the entry as text. It imports structlog on first use."""
    sys.modules["rich"] = None  # type: ignore[assignment]  # structlog would load 5 MB of it.
    import structlog
    from structlog.processors import JSONRenderer, TimeStamper, add_log_level, format_exc_info

    coloured = structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"))
    steps: dict[Style, list[Any]] = {
        "json": [TimeStamper("iso"), JSONRenderer()],
        "journal": [_as_text],
        "terminal": [TimeStamper("%H:%M:%S", utc=False), coloured],
        "file": [TimeStamper("%Y-%m-%d %H:%M:%S", utc=False), _as_text],
    }
    processors: list[Any] = [add_log_level, format_exc_info, *steps[style]]
    return structlog.wrap_logger(structlog.ReturnLogger(), processors).bind()


def log_errors(console: Console, style: Style) -> None:
    """Send the records of `logging`, which asyncio and uvicorn use too, to the console."""

    class Formatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            write = getattr(_logger(style), record.levelname.lower())
            return str(write(f"nodectl: {record.getMessage()}", exc_info=record.exc_info))

    (handler := logging.StreamHandler(console)).setFormatter(Formatter())
    logging.basicConfig(handlers=[handler])


class EventLog(Observer):
    name = "the log of events"

    def __init__(self, console: Console, style: Style) -> None:
        self._console, self._style, self._logger = console, style, _logger(style)

    def on_event(self, event: Event) -> None:
        write = getattr(self._logger, _level(event, self._style))
        if self._style == "json":
            line = write(event.message, kind=event.kind, service=event.service)
        else:
            line = write(text.printable(": ".join(filter(None, [event.service, event.message]))))
        self._console.write(f"{line}\n")
        self._console.flush()


def _as_text(_: object, level: str, entry: Mapping[str, str]) -> str:
    """Return the entry as text, prefixed with its time, or for journald with its priority."""
    priority = _PRIORITIES.get(level, systemd.ERROR)
    start = f"{entry['timestamp']} " if "timestamp" in entry else f"<{priority}>"
    return "\n".join(filter(None, [start + entry["event"], entry.get("exception")]))
