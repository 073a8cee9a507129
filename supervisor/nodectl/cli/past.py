"""The commands that read what happened: logs, events and why. They need no daemon."""

import contextlib
import datetime
import heapq
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options, services_argument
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
        return time.time() - units.duration(value)
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(value).timestamp()
    try:
        clock = datetime.time.fromisoformat(value)
    except ValueError:
        raise ValueError(f'"{value}" is neither like "10m" nor like "2030-01-31 14:00"') from None
    return datetime.datetime.combine(datetime.date.today(), clock).timestamp()


_follow = click.option("-f", "--follow", is_flag=True, help="Keep printing what comes.")
_since = click.option("--since", type=moment, metavar="TIME", help='From "10m" ago, or a time.')
_last = click.option("-n", "--lines", type=click.IntRange(0), metavar="N", help="The last N lines.")


def _folder() -> Folder:
    folder = options.connect()[1]
    if not os.path.exists(folder.path):
        raise NodectlError(f"{folder.name} has never run (there is no {folder.path})", 3)
    return folder


def _known(folder: Folder, events: Sequence[history.Event] = ()) -> list[str]:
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
    folder = _folder()
    names = _known(folder)
    if not set(services) <= {*names, *(name.partition(".")[0] for name in names)}:
        names = _known(folder, history.read(folder.events))  # One that never wrote a byte.
    names = options.choose(services, names)
    labelled = len(names) != 1 or not services
    streams = {name: _Stream(Log(folder.logs, name), labelled, timestamps) for name in names}
    for stream in streams.values():
        stream.seek(lines, since)
    while True:
        pieces = [stream.pieces() for stream in streams.values()]
        for _, data in heapq.merge(*pieces, key=lambda piece: piece[0]):
            sys.stdout.buffer.write(data)
        if not follow:
            sys.stdout.buffer.write(b"".join(stream.rest() for stream in streams.values()))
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
        self._prefix = b""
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
            self._prefix = (stamp + self._label).encode()
            yield written, self._lines.feed(data, self._prefix) if self._prefix else data

    def rest(self) -> bytes:
        return self._lines.flush(self._prefix)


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
    folder = _folder()
    reader = history.Reader(folder.events)
    found = list(reader.read())
    _warn_of_skipped(folder, reader)
    known = _known(folder, found)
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


def _warn_of_skipped(folder: Folder, reader: history.Reader) -> None:
    if reader.skipped:
        lines = text.counted(reader.skipped, "line")
        render.complain(f"{folder.events}: passed over {lines}: torn, or from a newer nodectl")


@click.command()
@services_argument
@json_option
@node_options
def why(services: tuple[str, ...], as_json: bool) -> None:
    """Explain the last exit of each service, with its last output.

    \b
    Example:
      nodectl why api
    """
    folder = _folder()
    with contextlib.closing(history.Reader(folder.events)) as reader:
        found = list(reader.read())
    _warn_of_skipped(folder, reader)
    about: dict[str, list[history.Event]] = {
        n: [] for n in options.choose(services, _known(folder, found))
    }
    for event in found:
        about.get(event["service"], []).append(event)
    answers = [_explain(name, events) for name, events in about.items()]
    if as_json:
        render.say_json(answers)
        return
    told = [answer for answer in answers if services or answer["exit"] or answer["trouble"]]
    render.say("\n\n".join("\n".join(_in_words(a)) for a in told) or "no service has exited")


def _explain(name: str, events: list[history.Event]) -> dict[str, Any]:
    ends = [index for index, event in enumerate(events) if event["kind"] in ("exit", "survivor")]
    troubled = bool(events) and events[-1]["kind"] in ("waiting", "unready", "failed", "warning")
    answer = {"service": name, "exit": None, "trouble": events[-1]["message"] if troubled else None}
    if not ends:
        return answer
    # A stop that was asked for must not hide the crash that someone was woken by.
    failed = [index for index in ends[-2:-1] if events[index]["exit"]["kind"] != "stopped"]
    asked = events[ends[-1]]["exit"]["kind"] == "stopped"
    before = _ending(events, failed[0]) if asked and failed else None
    return answer | _ending(events, ends[-1]) | {"before": before}


def _ending(events: list[history.Event], index: int) -> dict[str, Any]:
    end, evidence = events[index], None
    for earlier in reversed(events[:index]):
        if earlier["kind"] in ("start", "exit"):
            break
        evidence = earlier["processes"] if earlier["kind"] == "evidence" else evidence
    hidden = ("format", "kind", "message", "service")
    return {key: value for key, value in end.items() if key not in hidden} | {"evidence": evidence}


def _in_words(answer: dict[str, Any]) -> list[str]:
    name = answer["service"]
    lines = _ending_in_words(f"{name}: ", answer) if answer["exit"] else [f"{name}: has not exited"]
    if answer.get("before"):
        lines += _ending_in_words("before that: ", answer["before"])
    lines += [f"  since then: {answer['trouble']}"] if answer["trouble"] else []
    return [text.printable(line) for line in lines]


def _ending_in_words(subject: str, end: dict[str, Any]) -> list[str]:
    ago = text.duration(round(time.time() - end["time"]))
    lines = [f"{subject}{end['exit']['cause']}", f"  at {render.clock(end['time'])}, {ago} ago"]
    if end["terminated"] or end["killed_count"] or "draining" in end["steps"]:
        lines.append(f"  {render.ladder(end)}")
    lines += [f"  SURVIVED {render.stuck(process)}" for process in end["survivors"]]
    lines += [f"  NOT PROVED: {end['unproved']}"] if end["unproved"] else []
    for process in (end["evidence"] or [])[:10]:
        states = [f"{t['state']} {t['wchan'] or ''}".strip() for t in process["threads"]]
        summary = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
        lines.append(f"  before the kill: {render.process(process)}; threads: {summary}")
    return [*lines, *render.quoted(end["output"])]
