"""`logs ray.ROLE` and `logs --pid`: what Ray's components and workers wrote."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence

import click

from nodectl.core import text
from nodectl.host.folder import Folder
from nodectl.lifecycle import ray_logs
from nodectl.lifecycle.errors import NodectlError
from nodectl.lifecycle.ray_logs import Tail

_POLL = 0.1
_FIND_EVERY = 1.0


def show(
    folder: Folder,
    words: Sequence[str],
    pid: int | None,
    follow: bool,
    lines: int | None,
    timed: bool,
) -> str | None:
    """Print the logs. If `pid` is of another service, return that one's name instead."""
    if words and (pid or not all(word.startswith("ray.") for word in words)):
        raise NodectlError("give one of these: services, roles such as ray.raylet, or --pid", 2)
    process = ray_logs.running(folder, pid) if pid else None
    if process and (process["service"] != "ray" or process["role"] == "ray-start"):
        return process["service"]
    if timed:
        raise NodectlError("--since and --timestamps are for services: Ray keeps its own logs", 2)
    if pid:
        paths = dict.fromkeys(ray_logs.of_pid(folder, pid, process), "")
        _print(lambda: paths, follow, lines)
    else:
        _print(lambda: _of_roles(folder, words), follow, lines)
    return None


def _of_roles(folder: Folder, words: Sequence[str]) -> dict[str, str]:
    """Return each file with the prefix for its lines."""
    return {
        path: f"{word} | " if len(words) > 1 else ""
        for word in words
        for path in ray_logs.of_role(folder, word)
    }


def _print(find: Callable[[], dict[str, str]], follow: bool, lines: int | None) -> None:
    prefixes, found_at, current = find(), time.monotonic(), None
    tails = {path: Tail(path, lines) for path in prefixes}
    while True:
        for path, tail in tails.items():
            for line in tail.lines(finish=not follow):
                if path != current:
                    sys.stdout.flush()
                    click.echo(f"==> {text.printable(current := path)} <==", err=True)
                sys.stdout.write(f"{prefixes[path]}{line}\n")
        sys.stdout.flush()
        if not follow:
            return
        time.sleep(_POLL)
        if time.monotonic() > found_at + _FIND_EVERY:  # A restart of Ray brings new files.
            found_at = time.monotonic()
            with contextlib.suppress(NodectlError, FileNotFoundError):
                prefixes |= find()
                for path in prefixes.keys() - tails.keys():
                    tails[path] = Tail(path, None)
