"""`reload`: apply a changed config to the running node."""

import click

from nodectl.cli import options, progress, render
from nodectl.cli.options import json_option, node_options, wait_options
from nodectl.config import find
from nodectl.lifecycle.connection import Connection
from nodectl.lifecycle.errors import NodectlError


@click.command()
@click.option("--dry-run", is_flag=True, help="Only show the difference.")
@wait_options
@json_option
@node_options
def reload(dry_run: bool, timeout: float, no_wait: bool, as_json: bool) -> int:
    """Read the node's config again and apply the difference. A bad config changes nothing.

    \b
    Example:
      nodectl reload --dry-run
    """
    target = options.target()
    if target.config_option and not find.is_same(
        target.config(), own := Connection(target.folder).status()["config"]
    ):
        has = f"keeps its config, {own}" if own else "has no config"
        raise NodectlError(f"the running node {has} (for another, stop and start it)", 2)
    with progress.shown(target.folder, "reload") as daemon:
        result = daemon.reload(dry_run=dry_run, timeout=timeout, wait=not no_wait)
    if dry_run:  # Otherwise they have come as events.
        for warning in result.get("warnings", []):
            render.complain(f"warning: {warning}")
    if as_json:
        render.say_json(result)
    elif changes := result.get("changes"):
        rows = [["add", name, ""] for name in changes["added"]]
        rows += [["remove", name, ""] for name in changes["removed"]]
        for verb, changed in (("restart", changes["restarted"]), ("update", changes["updated"])):
            rows += [[verb, name, ", ".join(keys)] for name, keys in changed.items()]
        rows += [
            ["skip", key, "changes only with a stop and a start"] for key in changes["ignored"]
        ]
        render.say(*render.table(rows))
        if not result["code"]:
            render.say(
                "no difference" if not rows else "nothing changed" if dry_run else "reloaded"
            )
    return render.conclude(result)
