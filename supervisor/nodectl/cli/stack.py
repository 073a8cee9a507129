"""`stack`: where the node's processes are now. py-spy runs here, with the caller's rights."""

import os
import subprocess
from multiprocessing.pool import ThreadPool
from typing import cast

import click
import msgspec
from msgspec.structs import replace

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options, services_argument
from nodectl.control import errors, target, users
from nodectl.control.connection import Connection
from nodectl.control.errors import NodectlError
from nodectl.core import stacks, text
from nodectl.core.answers import Process, StuckProcess
from nodectl.core.reports import ProcessEvidence
from nodectl.engine import processes
from nodectl.engine.stacks import find_py_spy, is_python
from nodectl.host.folder import Folder
from nodectl.linux import procfs
from nodectl.store import state

_TIMEOUT = 5.0
_AT_ONCE = 8
_TRIES = 3
"""py-spy does not pause the process, so a read can fail because the stack has just changed."""


@click.command()
@services_argument
@click.option("--pid", type=click.IntRange(1), metavar="PID", help="Only this process.")
@json_option
@node_options
def stack(services: tuple[str, ...], pid: int | None, as_json: bool) -> None:
    """Show where each process is now, with its Python stacks.

    Of Ray, it shows the workers that have a task or an actor, and what jobs have started.

    \b
    Example:
      nodectl stack ray
      nodectl stack --pid 4121
    """
    if services and pid:
        raise click.UsageError("Give services or --pid, and not both.")
    folder = options.target(needs_disk=False).folder
    rows = _choose(Connection(folder), services, pid)
    py_spy = _find_py_spy(folder)
    with ThreadPool(_AT_ONCE) as pool:
        looks = zip(rows, pool.map(lambda row: _look(row["pid"], py_spy), rows), strict=True)
    found = [(row, cast(StuckProcess, msgspec.to_builtins(one))) for row, one in looks if one]
    if as_json:
        keys = ("service", "role", "owner")
        render.say_json([{**{key: row.get(key) for key in keys}, **one} for row, one in found])
        return
    by_heading: dict[str, list[StuckProcess]] = {}
    for row, one in found:
        heading = ", ".join(filter(None, [row["service"] or "nodectl", render.owner(row)]))
        by_heading.setdefault(text.printable(heading), []).append(one)
    for heading, some in by_heading.items():
        render.say(f"{heading}:", *(f"  {line}" for line in render.stacks(some)))
    if not found:
        render.say("no process is at work")


def _choose(daemon: Connection, services: tuple[str, ...], pid: int | None) -> list[Process]:
    rows = daemon.processes(own=pid is not None)
    if pid:
        if not (rows := [row for row in rows if row["pid"] == pid]):
            raise NodectlError(f"pid {pid} is no process of {daemon.folder.name} (see `ps`)", 2)
        return rows
    chosen = target.choose_services(services, [s["name"] for s in daemon.status()["services"]])
    return [row for row in rows if row["service"] in chosen and render.is_work(row)]


def _find_py_spy(folder: Folder) -> str | None:
    """Find py-spy. Look beside the node's Ray only if the node is ours: its owner set that path."""
    is_ours = errors.disk_answers(folder.path) and users.uid_of(folder) == os.geteuid()
    ray = stored.node.services.get("ray") if is_ours and (stored := state.read(folder)) else None
    return find_py_spy(ray.spec if ray else None, os.environ)


def _look(pid: int, py_spy: str | None) -> ProcessEvidence | None:
    """Return a process's thread states and Python stacks, or None if it has just exited."""
    if not (process := procfs.read(pid)):
        return None
    found = processes.evidence(process)
    if not is_python(pid):
        return found
    if not py_spy:
        return replace(found, missing=stacks.NOT_INSTALLED)
    for _ in range(_TRIES):
        argv, pipe = [py_spy, *stacks.PY_SPY_OPTIONS, str(pid)], subprocess.PIPE
        # After a timeout `subprocess.run` waits for the child, which a hung disk makes unkillable.
        child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
        try:
            output, said = child.communicate(timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            child.kill()
            return stacks.with_stacks(found, b"", "")
        if not (found := stacks.with_stacks(found, output, said.decode(errors="replace"))).missing:
            break
    return found
