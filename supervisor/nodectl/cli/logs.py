"""`logs` and `events`: what a node has stored. `ray_logs.py` has Ray's own logs."""

import heapq
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence

import click

from nodectl.cli import options, render
from nodectl.cli.options import history_options, node_options, services_argument
from nodectl.control import target, users
from nodectl.control.errors import NodectlError, Notify
from nodectl.core import text
from nodectl.host.folder import Folder
from nodectl.store import history
from nodectl.store import logs as stored_logs
from nodectl.store.logs import Lines, Log


def existing_folder(folder: Folder) -> Folder:
    """Return the folder, or raise if its node has never run."""
    if not os.path.exists(folder.path):
        raise NodectlError(f"{folder.name} has never run (there is no {folder.path})", 3)
    return folder


def known_services(folder: Folder, events: Sequence[history.Event] = ()) -> list[str]:
    """The instances that have a log, are in the stored state, or appear in `events`."""
    in_events = (event.service for event in events if event.service)
    return sorted({*stored_logs.names(folder.logs), *target.stored_services(folder), *in_events})


def read_events(folder: Folder, reader: history.Reader, notify: Notify) -> list[history.Event]:
    """The whole history so far. Lines that cannot be read are counted in one notice."""
    events = list(reader.read())
    if reader.skipped:
        lines = text.counted(reader.skipped, "line")
        notify(f"{folder.events}: passed over {lines}: torn, or from a newer nodectl")
    return events


_POLL = 0.1
_RAY_ADVICE = (
    "stop this node with `nodectl stop`, not `ray stop`, which drains nothing and kills by name."
    " Ray's own logs are in `nodectl logs ray.raylet` and `ray.gcs`"
)


@click.command()
@services_argument
@history_options
@click.option("--pid", type=click.IntRange(1), metavar="PID", help="The log of this process.")
@click.option("--job", metavar="ID", help="The output of this Ray job.")
@click.option("-t", "--timestamps", is_flag=True, help="Put the time before each line.")
@node_options
def logs(
    services: tuple[str, ...],
    follow: bool,
    lines: int | None,
    since: float | None,
    pid: int | None,
    job: str | None,
    timestamps: bool,
) -> None:
    """Show what services wrote. For one service, this prints its exact bytes.

    \b
    Example:
      nodectl logs api -f -n 20
      nodectl logs --since 10m -t
      nodectl logs ray.raylet -n 50
    """
    folder = existing_folder(options.target().folder)
    if pid or job is not None or any(word.startswith("ray.") for word in services):
        from nodectl.cli import ray_logs

        users.become_owner(folder)  # The owner chose the paths, so root must not read them.
        timed = since is not None or timestamps
        if not (service := ray_logs.show(folder, services, pid, job, follow, lines, timed)):
            return
        services = (service,)
    known, roles = known_services(folder), list[str]()
    if not set(services) <= target.with_groups(known):
        from nodectl.cli.ray_logs import ROLES

        # A service that never wrote anything has no log, but the history knows it.
        known = known_services(folder, history.read(folder.events))
        roles = ROLES if "ray" in known else []
    chosen = target.choose_services(services, known, roles)
    labelled = len(chosen) != 1 or not services
    streams = {name: _Stream(Log(folder.logs, name), labelled, timestamps) for name in chosen}
    for stream in streams.values():
        stream.seek(lines, since)
    wrote_at, advice = time.monotonic(), _RAY_ADVICE if "ray" in chosen else None
    while True:
        pieces = [stream.pieces() for stream in streams.values()]
        for _, data in heapq.merge(*pieces, key=lambda piece: piece[0]):
            sys.stdout.buffer.write(data)
            wrote_at = time.monotonic()
        if not follow or time.monotonic() > wrote_at + Lines.FLUSH_AFTER:
            sys.stdout.buffer.write(b"".join(stream.rest() for stream in streams.values()))
        sys.stdout.buffer.flush()
        if advice and streams["ray"].tells_of_ray_stop:
            render.complain(advice)
            advice = None
        if not follow:
            return
        time.sleep(_POLL)
        for name in set(stored_logs.names(folder.logs)) - set(streams):
            if not services or name.partition(".")[0] in services:
                streams[name] = _Stream(Log(folder.logs, name), True, timestamps)


class _Stream:
    """One service's log, how far it has been printed, and the prefix for its lines."""

    def __init__(self, log: Log, labelled: bool, timestamps: bool) -> None:
        self._log = log
        self._label = f"{log.name} | " if labelled else ""
        self._timestamps = timestamps
        self._lines = Lines()
        self._offset = 0
        self._begun = False
        self.tells_of_ray_stop = False

    def seek(self, lines: int | None, since: float | None) -> None:
        self._offset = max(
            0 if lines is None else self._log.start_of_last(lines),
            0 if since is None else self._log.start_of_time(since),
        )

    def pieces(self) -> Iterator[tuple[float, bytes]]:
        """Yield the output since the last call, each piece with the time when it was written."""
        if (resumed := self._log.resume_at(self._offset)) != self._offset:
            self._offset, self._begun = resumed, False
        for written, offset, data in self._log.pieces(self._offset, self._log.end()):
            if self._begun and offset > self._offset:
                lost = text.size(offset - self._offset)
                render.complain(
                    f"{lost} of {self._log.name} were rotated away before they were read"
                )
            self._offset, self._begun = offset + len(data), True
            self.tells_of_ray_stop |= b"ray stop" in data
            stamp = f"{render.clock(written)} " if self._timestamps else ""
            prefix = (stamp + self._label).encode()
            yield written, self._lines.feed(data, prefix) if prefix else data

    def rest(self) -> bytes:
        """Return the unfinished last line that `pieces` has held back."""
        return self._lines.flush()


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
    folder = existing_folder(options.target().folder)
    reader = history.Reader(folder.events)
    found = read_events(folder, reader, render.complain)
    known = known_services(folder, found)
    width = max(map(len, target.choose_services(services, known)), default=0)

    def chosen(events: list[history.Event]) -> list[history.Event]:
        return [
            event
            for event in events
            if event.time >= (since or 0)
            and (not services or target.is_named(event.service or "", services))
        ]

    found = chosen(found)
    found = found if lines is None else found[max(len(found) - lines, 0) :]
    while True:
        render.say(*(json.dumps(e.to_json()) if as_json else render.event(e, width) for e in found))
        if not follow:
            return
        time.sleep(_POLL)
        found = chosen(list(reader.read()))
