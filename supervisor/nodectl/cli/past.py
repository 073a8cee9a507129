"""The commands that read what happened: logs and events. They need no daemon."""

import contextlib
import datetime
import heapq
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence

import click

from nodectl.cli import options, render
from nodectl.cli.options import node_options, services_argument
from nodectl.client import NodectlError
from nodectl.core import text, units
from nodectl.host import records
from nodectl.host.folder import Folder
from nodectl.store import history
from nodectl.store import logs as stored_logs
from nodectl.store.logs import Lines, Log

_POLL = 0.1


def moment(value: str) -> float:
    with contextlib.suppress(ValueError):
        return time.time() - units.duration(value.removesuffix("ago"))
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(value).timestamp()
    try:
        clock = datetime.time.fromisoformat(f"0{value}" if value[1:2] == ":" else value)
    except ValueError:
        raise ValueError(f'"{value}" is neither like "10m" nor like "2030-01-31 14:00"') from None
    today = datetime.datetime.combine(datetime.date.today(), clock)
    return (today - datetime.timedelta(days=today.timestamp() > time.time())).timestamp()


_follow = click.option("-f", "--follow", is_flag=True, help="Keep printing what comes.")
_since = click.option("--since", type=moment, metavar="TIME", help='From "10m" ago, or a time.')
_last = click.option("-n", "--lines", type=click.IntRange(0), metavar="N", help="The last N lines.")


def state_folder() -> Folder:
    folder = options.connect()[1]
    if not os.path.exists(folder.path):
        raise NodectlError(f"{folder.name} has never run (there is no {folder.path})", 3)
    return folder


def known_services(folder: Folder, events: Sequence[history.Event] = ()) -> list[str]:
    names = {*stored_logs.names(folder.logs), *(e["service"] for e in events if e["service"])}
    with contextlib.suppress(records.UnreadableError, LookupError, TypeError):
        names.update((records.read(folder.node) or {})["node"]["services"])
    return sorted(names)


@click.command()
@services_argument
@_follow
@_last
@_since
@click.option("-t", "--timestamps", is_flag=True, help="Put the time before each line.")
@node_options
def logs(
    services: tuple[str, ...],
    follow: bool,
    lines: int | None,
    since: float | None,
    timestamps: bool,
) -> None:
    """Show what services wrote. For one service, these are its bytes as they came.

    \b
    Example:
      nodectl logs api -f -n 20
      nodectl logs --since 10m -t
    """
    folder = state_folder()
    names = known_services(folder)
    if not set(services) <= {*names, *(name.partition(".")[0] for name in names)}:
        names = known_services(folder, history.read(folder.events))  # One that never wrote a byte.
    names = options.choose(services, names)
    labelled = len(names) != 1 or not services
    streams = {name: _Stream(Log(folder.logs, name), labelled, timestamps) for name in names}
    for stream in streams.values():
        stream.seek(lines, since)
    wrote_at = time.monotonic()
    while True:
        pieces = [stream.pieces() for stream in streams.values()]
        for _, data in heapq.merge(*pieces, key=lambda piece: piece[0]):
            sys.stdout.buffer.write(data)
            wrote_at = time.monotonic()
        if not follow or time.monotonic() > wrote_at + Lines.PATIENCE:
            sys.stdout.buffer.write(b"".join(stream.rest() for stream in streams.values()))
        if not follow:
            return
        sys.stdout.buffer.flush()
        time.sleep(_POLL)
        for name in set(stored_logs.names(folder.logs)) - set(streams):
            if not services or name.partition(".")[0] in services:
                streams[name] = _Stream(Log(folder.logs, name), True, timestamps)


class _Stream:
    def __init__(self, log: Log, labelled: bool, timestamps: bool) -> None:
        self._log = log
        self._label = f"{log.name} | " if labelled else ""
        self._timestamps = timestamps
        self._lines = Lines()
        self._offset = 0
        self._begun = False

    def seek(self, lines: int | None, since: float | None) -> None:
        self._offset = max(
            0 if lines is None else self._log.start_of_last(lines),
            0 if since is None else self._log.start_of_time(since),
        )

    def pieces(self) -> Iterator[tuple[float, bytes]]:
        for written, offset, data in self._log.pieces(self._offset, self._log.end()):
            if self._begun and offset > self._offset:
                lost = text.size(offset - self._offset)
                render.complain(
                    f"{lost} of {self._log.name} were rotated away before they were read"
                )
            self._offset, self._begun = offset + len(data), True
            stamp = f"{render.clock(written)} " if self._timestamps else ""
            prefix = (stamp + self._label).encode()
            yield written, self._lines.feed(data, prefix) if prefix else data

    def rest(self) -> bytes:
        return self._lines.flush()


@click.command()
@services_argument
@_follow
@_last
@_since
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
    folder = state_folder()
    reader = history.Reader(folder.events)
    found = list(reader.read())
    warn_of_skipped(folder, reader)
    known = known_services(folder, found)
    width = max(map(len, options.choose(services, known)), default=0)

    def chosen(events: list[history.Event]) -> list[history.Event]:
        return [
            event
            for event in events
            if event["time"] >= (since or 0)
            and (not services or options.is_named(event["service"] or "", services))
        ]

    found = chosen(found)
    found = found if lines is None else found[max(len(found) - lines, 0) :]
    while True:
        render.say(*(json.dumps(e) if as_json else render.event(e, width) for e in found))
        if not follow:
            return
        time.sleep(_POLL)
        found = chosen(list(reader.read()))


def warn_of_skipped(folder: Folder, reader: history.Reader) -> None:
    if reader.skipped:
        lines = text.counted(reader.skipped, "line")
        render.complain(f"{folder.events}: passed over {lines}: torn, or from a newer nodectl")
