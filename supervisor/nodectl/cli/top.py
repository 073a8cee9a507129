"""`top`: the node, its processes and its latest events on one screen."""

import collections
import contextlib
import os
import select
import signal
import sys
from collections.abc import Iterator, Sequence

import click

from nodectl.cli import options, render
from nodectl.cli.options import node_options
from nodectl.control.connection import Connection
from nodectl.control.errors import NodectlError
from nodectl.core import text
from nodectl.core.answers import Process, Status
from nodectl.store import history

_EVENTS = 6
_NARROW = 70
_LOW = 12
"""On a terminal with fewer rows, no events are shown."""


@click.command()
@click.option(
    "-d", "--interval", type=options.duration, default="1s", help="The time between updates [1s]."
)
@node_options
def top(interval: float) -> None:
    """Watch services, their processes and the latest events. Press q to leave.

    \b
    Example:
      nodectl top
    """
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    if not (sys.stdout.isatty() and sys.stdin.isatty()):
        raise NodectlError("top needs a terminal (use `status`, `ps` and `events -f`)", 2)
    folder = options.target().folder
    daemon = Connection(folder)
    daemon.status()
    console, reader = Console(), history.Reader(folder.events)
    latest: collections.deque[history.Event] = collections.deque(maxlen=_EVENTS)
    with _keys_one_by_one(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            latest.extend(reader.read())
            lines = _screen(daemon, list(latest), console.width, console.height)
            shown = "\n".join(lines if render.wants_colour() else map(click.unstyle, lines))
            live.update(Text.from_ansi(shown, no_wrap=True, overflow="ellipsis"), refresh=True)
            pressed = select.select([0], [], [], interval)[0]
            if pressed and os.read(0, 16) in (b"q", b"Q", b"\x1b", b"\x04", b""):
                return


@contextlib.contextmanager
def _keys_one_by_one() -> Iterator[None]:
    """Have the terminal pass on each key at once, and not wait for a whole line."""
    import termios
    import tty

    before = termios.tcgetattr(0)
    tty.setcbreak(0)
    # Ignore Ctrl-Z, which would give the shell a terminal that is still on the alternate screen.
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _screen(daemon: Connection, events: list[history.Event], width: int, height: int) -> list[str]:
    try:
        processes, status = daemon.processes(own=False), daemon.status()
    except NodectlError as error:
        head, body = [str(error)], []
    else:
        head = [render.headline(status)]
        if (ray := status["ray"]) and ray.get("checks"):
            head.append(render.ray_line(ray))
        head += [f"degraded: {warning}" for warning in status["warnings"][:2]]
        events = events if height >= _LOW else []
        room = height - len(head) - min(len(events), height // 4) - 2
        body = _body(status, processes, room, narrow=width < _NARROW)
    shown = events[len(events) - min(len(events), height // 4) :]
    names = max((len(event.service or "-") for event in shown), default=0)
    stamped = [render.event(event, names) for event in shown]
    return [*head, "", *body, "", *(line[11:19] + line[23:] for line in stamped)]


def _body(status: Status, processes: Sequence[Process], room: int, narrow: bool) -> list[str]:
    """The table, in `room` lines. Each service gets a row, and their processes share the rest."""
    services = status["services"]
    if len(services) >= room:
        services = sorted(services, key=lambda service: service["ready"])[: max(room - 2, 0)]
    trees: dict[str | None, list[Process]] = collections.defaultdict(list)
    for process in render.folded(processes):
        trees[process["service"]].append(process)
    spare, share = max(room - 1 - len(services), 0), {}
    for index, name in enumerate(
        sorted((s["name"] for s in services), key=lambda n: len(trees[n]))
    ):
        share[name] = min(len(trees[name]), spare // (len(services) - index))
        spare -= share[name]
    rows = [
        [
            "SERVICE",
            "STATE",
            "PID",
            "CPU",
            "MEMORY",
            "GPU" if render.accelerators(processes) else "",
            "",
        ]
    ]
    for service in services:
        tree = trees[service["name"]]
        state = (
            "unready"
            if service["state"] == "running" and not service["ready"]
            else service["state"]
        )
        restarts = text.counted(service["restarts"], "restart") if service["restarts"] else ""
        detail = "; ".join(filter(None, [render.detail(service), restarts]))
        rows.append([service["name"], state, "", *_usage(tree), detail])
        shown = (
            tree
            if share[service["name"]] == len(tree)
            else tree[: max(share[service["name"]] - 1, 0)]
        )
        for process, branch in zip(shown, render.tree(tree), strict=False):
            pid = str(process["pid"] or "-")
            command = branch + render.command(process["command"])
            command += f"  [{owner}]" if (owner := render.owner(process)) else ""
            rows.append(
                [f"  {process['role']}", process["state"], pid, *_usage([process]), command]
            )
        if shown and len(shown) < len(tree):
            rows.append(
                [f"  +{len(tree) - len(shown)} more", "", "", *_usage(tree[len(shown) :]), ""]
            )
    if narrow:
        rows = [
            [text.shorten(row[0], 14), " ".join(filter(None, row[1:3])), *row[3:]] for row in rows
        ]
    header, *lines = render.table(rows, right=[2, 3] if narrow else [2, 3, 4])
    hidden = len(status["services"]) - len(services)
    return [click.style(header, bold=True), *lines, *([f"and {hidden} more"] if hidden else [])]


def _usage(processes: Sequence[Process]) -> list[str]:
    if not processes:
        return ["", "", ""]
    cpu = sum(process["cpu_percent"] for process in processes)
    memory = sum(process["memory_bytes"] for process in processes)
    return [f"{cpu:.0f}%", text.size(memory), render.accelerators(processes)]
