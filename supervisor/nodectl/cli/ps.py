"""`ps`: the node's processes as a tree."""

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.core import text
from nodectl.lifecycle import names
from nodectl.lifecycle.connection import Connection


@click.command()
@options.services_argument
@click.option("-a", "--all", "own", is_flag=True, help="Also launcher, daemon, warden and keepers.")
@json_option
@node_options
def ps(services: tuple[str, ...], own: bool, as_json: bool) -> None:
    """Show every process as a tree, with its role, usage and owner.

    \b
    Example:
      nodectl ps
      nodectl ps ray --json
    """
    daemon = Connection(options.target(needs_disk=False).folder)
    found = daemon.processes(own=own)
    if services:
        chosen = names.choose(services, [s["name"] for s in daemon.status()["services"]])
        found = [process for process in found if process["service"] in chosen]
    if as_json:
        render.say_json(found)
    else:
        width = render.terminal_width() or 200
        render.say(*(text.shorten(line, width) for line in render.ps(found)))
