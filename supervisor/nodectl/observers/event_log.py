"""Logs each event to the standard error of `nodectl run`.

It is text on a terminal and in systemd's journal, and JSON elsewhere or with `--log-format json`.
"""

import os
import sys

from nodectl.core import text
from nodectl.core.reports import Report
from nodectl.engine.observers import Observer
from nodectl.host import journald
from nodectl.observers.outlet import Console
from nodectl.store.history import Event, PartEnd

_TROUBLE = (
    *("warning", "refused", "unready", "failed", "survivor", "evidence"),
    *("preemption", "orphan", "worker", "disk"),
)
_BEYOND_REPAIR = ("failed", "survivor")


def is_trouble(event: Event) -> bool:
    if isinstance(event.details, Report | PartEnd) and event.details.exit.kind.failed:
        return True
    return event.kind in _TROUBLE


def event_log(console: Console, log_format: str | None) -> Observer:
    if log_format == "json":
        return _StreamLog(console, terminal=False)
    return _JournalLog(console) if journald.has_stderr() else _StreamLog(console, os.isatty(2))


def _in_words(event: Event) -> str:
    return ": ".join(filter(None, [event.service, event.message]))


class _JournalLog(Observer):
    name = "the log of events"

    def __init__(self, console: Console) -> None:
        self._console = console

    def on_event(self, event: Event) -> None:
        priority = journald.WARNING if is_trouble(event) else journald.INFO
        if event.kind in _BEYOND_REPAIR:
            priority = journald.ERROR
        self._console.write(f"<{priority}>{text.printable(_in_words(event))}\n")
        self._console.flush()


class _StreamLog(Observer):
    name = "the log of events"

    def __init__(self, console: Console, terminal: bool) -> None:
        sys.modules["rich"] = None  # type: ignore[assignment]  # structlog would load 6 MB of it.
        import structlog

        self._terminal = terminal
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
            write(_in_words(event))
        else:
            write(event.message, kind=event.kind, service=event.service)
