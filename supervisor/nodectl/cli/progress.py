"""Shows an operation's progress: as a live table on a terminal, and else as occasional lines."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from nodectl.cli import render
from nodectl.control.connection import Connection
from nodectl.core.answers import Event, Message, Service
from nodectl.host.folder import Folder

if TYPE_CHECKING:
    from rich.live import Live

_REMIND_EVERY = 10.0


class _Progress:
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._terminal = sys.stderr.isatty()
        self._live: Live | None = None
        self._said_at = time.monotonic() - _REMIND_EVERY + 2

    def take(self, message: Message) -> None:
        if message["type"] == "event":
            self._tell(message["event"])
        elif message["type"] == "progress":
            self._show(message["services"], message["count"])

    def _tell(self, event: Event) -> None:
        subject = f"{event['service']}: " if event["service"] else ""
        if event["kind"] in ("warning", "notice", "waiting"):
            warning = "warning: " if event["kind"] == "warning" else ""
            self._line(f"{warning}{subject}{event['message']}")
        elif event["kind"] == "signal" and self._verbose:
            for process in event["processes"]:
                self._line(f"{subject}{event['signal']} to {render.process(process)}", err=False)

    def _line(self, line: str, err: bool = True) -> None:
        self.close()
        click.echo(line, err=err or click.get_current_context().params.get("as_json", False))

    def _show(self, services: list[Service], count: int) -> None:
        rows = [
            [s["name"], s["state"], f"{s['seconds']:.0f}s", render.deadline(s), s["detail"]]
            for s in services[:10]
        ]
        more = [f"and {count - len(rows)} more"] if count > len(rows) else []
        lines = [*render.table(rows, right=[2]), *more]
        if self._terminal:
            self._draw(lines)
        elif time.monotonic() > self._said_at + _REMIND_EVERY:
            held = [
                f"{s['name']}: {render.detail(s)}" for s in services if s["state"] == "draining"
            ]
            if held:
                self._said_at = time.monotonic()
                self._line("\n".join(held))

    def _draw(self, lines: list[str]) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            self._live = Live(
                console=Console(stderr=True),
                transient=True,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


@contextlib.contextmanager
def shown(folder: Folder, what: str, verbose: bool = False) -> Iterator[Connection]:
    """Yield a connection that shows progress. `what` names the operation in the Ctrl-C message."""
    progress = _Progress(verbose)
    try:
        with contextlib.closing(progress):
            yield Connection(folder, progress.take)
    except KeyboardInterrupt:
        render.complain(f"no longer waiting, but the {what} goes on (see `nodectl status`)")
        raise
