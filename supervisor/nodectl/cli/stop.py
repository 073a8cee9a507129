"""`stop`: stop the node, or services in it."""

import click

from nodectl.cli import options, progress, render
from nodectl.cli.options import json_option, node_options, services_argument
from nodectl.lifecycle import listing
from nodectl.lifecycle import stop as stopping
from nodectl.lifecycle.connection import StopOptions
from nodectl.lifecycle.errors import NotRunningError


@click.command()
@services_argument
@options.stop_options
@click.option("--log-style", hidden=True, expose_value=False)
@click.option("--log-color", hidden=True, expose_value=False)
@json_option
@node_options
def stop(
    services: tuple[str, ...],
    force: bool,
    grace_period: float | None,
    no_drain: bool,
    reason: str,
    verbose: bool,
    as_json: bool,
) -> int:
    """Stop the node, or services in it: drain, SIGTERM, SIGKILL.

    Exits 0 only when no process is left, and 4 if one survived or that cannot be proved.

    \b
    Example:
      nodectl stop
      nodectl stop --grace-period 110s --reason spot
      nodectl stop api --force
    """
    how = StopOptions(grace_period, force, not no_drain, reason)
    target, others = options.target(needs_disk=False), None
    with progress.shown(target.folder, "stop", verbose) as daemon:
        try:
            result = stopping.stop(daemon, services, how, render.complain)
        except NotRunningError as error:
            result = {"code": 0, "message": str(error)}
            others = listing.others_running(target.folder, target.state_dir_option)
    if as_json:
        render.say_json({"services": [], **result})
    else:
        render.say(*render.stop_report(result.get("services", [])), result["message"])
    if others:
        render.complain(others)
    return result["code"]
