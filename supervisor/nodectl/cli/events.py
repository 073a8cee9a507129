"""`events`: the node's history, read from its state folder."""

import json
import time

import click

from nodectl.cli import options, render
from nodectl.cli.options import history_options, node_options, services_argument
from nodectl.lifecycle import names, past
from nodectl.store import history

_POLL = 0.1


@click.command()
@services_argument
@history_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one event a line.")
@node_options
def events(
    services: tuple[str, ...], follow: bool, lines: int | None, since: float | None, as_json: bool
) -> None:
    """Show the history: who asked for what, each signal, each exit.

    \b
    Example:
      nodectl events --since 1h
      nodectl events -f --json
    """
    folder = past.existing(options.target().folder)
    reader = history.Reader(folder.events)
    found = past.read_events(folder, reader, render.complain)
    known = past.known_services(folder, found)
    width = max(map(len, names.choose(services, known)), default=0)

    def chosen(events: list[history.Event]) -> list[history.Event]:
        return [
            event
            for event in events
            if event.time >= (since or 0)
            and (not services or names.is_named(event.service or "", services))
        ]

    found = chosen(found)
    found = found if lines is None else found[max(len(found) - lines, 0) :]
    while True:
        render.say(*(json.dumps(e.to_json()) if as_json else render.event(e, width) for e in found))
        if not follow:
            return
        time.sleep(_POLL)
        found = chosen(list(reader.read()))
