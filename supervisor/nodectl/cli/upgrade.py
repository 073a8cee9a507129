"""`upgrade`: move the running node to this installation."""

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.lifecycle import upgrade as upgrading
from nodectl.lifecycle.connection import Connection


@click.command()
@json_option
@node_options
def upgrade(as_json: bool) -> int:
    """Move the running node to this installation. Services keep running.

    If the new code does not start, the running version stays.

    \b
    Example:
      /opt/nodectl-new/bin/nodectl upgrade
    """
    result = upgrading.upgrade(Connection(options.target().folder), render.complain)
    if as_json:
        render.say_json(result)
    elif not result["code"]:
        render.say(result["message"])
    return render.conclude(result)
