"""`signal`: send a signal to services, such as one that makes a server reload."""

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.lifecycle.connection import Connection


@click.command()
@click.argument("which", metavar="SIGNAL")
@click.argument(
    "services",
    nargs=-1,
    required=True,
    metavar="SERVICE...",
    shell_complete=options.complete_services,
)
@click.option(
    "-a", "--all", "whole_tree", is_flag=True, help="Send it to every process of each service."
)
@json_option
@node_options
def signal(which: str, services: tuple[str, ...], whole_tree: bool, as_json: bool) -> int:
    """Send a signal to the leader of each service.

    This is not a stop: if the signal kills a service, its restart policy applies.

    \b
    Example:
      nodectl signal HUP nginx
      nodectl signal USR1 api --all
    """
    daemon = Connection(options.target(needs_disk=False).folder)
    result = daemon.signal(which, services, whole_tree)
    if as_json:
        render.say_json(result)
    elif not result["code"]:
        render.say(result["message"])
    return render.conclude(result)
