"""`prune`: remove old Ray session folders, and the logs of dead workers."""

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.core import text
from nodectl.lifecycle import owners
from nodectl.lifecycle.errors import NodectlError


@click.command()
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@json_option
@node_options
def prune(dry_run: bool, as_json: bool) -> None:
    """Remove old Ray sessions, and the logs of dead workers.

    It touches only sessions that this node recorded, and nothing that a process uses.

    \b
    Example:
      nodectl prune --dry-run
    """
    import msgspec

    from nodectl.ray import leftovers

    folder = options.target().folder
    owners.become_owner(folder)
    if folder.is_locked_elsewhere():  # All of its workers would look dead.
        raise NodectlError(
            f"{folder.name} runs in another container or on another machine, so what it uses"
            " cannot be seen from here (run `nodectl prune` there)"
        )
    told = leftovers.prune(folder, dry_run=dry_run)
    if as_json:
        render.say_json(msgspec.to_builtins(told))
        return
    gone = "would remove" if dry_run else "removed"
    rows = [
        [
            "kept" if one.why else gone,
            text.size(one.bytes),
            one.path or "",
            one.why or (f"of {text.counted(one.workers, 'dead worker')}" if one.workers else ""),
        ]
        for one in told
    ]
    render.say(*(render.table(rows, right=[1]) or ["nothing to prune"]))
