"""`sweep`: stop the processes that have outlived their owners."""

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options, services_argument
from nodectl.core import text
from nodectl.lifecycle import describe
from nodectl.lifecycle.answers import Orphan
from nodectl.lifecycle.connection import Connection

_OUTCOMES = {"found": "would stop", "survived": "SURVIVED"}


@click.command()
@services_argument
@click.option("--dry-run", is_flag=True, help="Only show what would be stopped.")
@click.option("-g", "--grace-period", type=options.duration, help="The time until SIGKILL.")
@json_option
@node_options
def sweep(
    services: tuple[str, ...], dry_run: bool, grace_period: float | None, as_json: bool
) -> int:
    """Stop the orphans whose owners are gone, and nothing else.

    \b
    Example:
      nodectl sweep --dry-run
      nodectl sweep ray
    """
    result = Connection(options.target().folder).sweep(services, dry_run, grace_period)
    if as_json:
        render.say_json(result)
    else:
        render.say(*render.table(map(_row, result.get("orphans", []))))
        if not result["code"]:
            render.say(result["message"])
    return render.conclude(result)


def _row(orphan: Orphan) -> list[str]:
    owner = describe.owner(orphan["owner"])
    if orphan["outcome"] == "spared":
        owner = f"{owner}, which runs on" if owner else "its owner is unknown, and may run on"
    outcome = _OUTCOMES.get(orphan["outcome"], orphan["outcome"])
    return [orphan["service"], outcome, text.printable(describe.process(orphan)), owner]
