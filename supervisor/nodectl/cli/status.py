"""`status`: the node and its services."""

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.lifecycle import listing, owners
from nodectl.lifecycle.errors import NotRunningError
from nodectl.lifecycle.status import ask, without_daemon


@click.command()
@json_option
@node_options
def status(as_json: bool) -> int:
    """Show the node and its services. Exits 0 if ready, 1 if not, 3 if not running.

    \b
    Example:
      nodectl status
      nodectl status --json | jq .ray.address
    """
    target = options.any_target()
    folder = target.folder
    try:
        found = ask(folder)
    except NotRunningError:
        code, reason = without_daemon(folder)
        if as_json:
            down = {"running": False, "ready": False, "reasons": [reason], "services": []}
            render.say_json({"name": folder.name, **down})
        else:
            render.say(f"{folder.name}  {reason}")
        if others := listing.others_running(folder, target.state_dir_option):
            render.complain(others)
        return code
    if as_json:
        render.say_json(found)
    else:
        render.say(*render.status(found))
        if owners.is_foreign(folder):
            owner = owners.user_name(owners.uid_of(folder) or 0)
            render.say(f"\nThis node is {owner}'s, so details are left out. sudo shows them.")
    return 0 if found["ready"] else 1
