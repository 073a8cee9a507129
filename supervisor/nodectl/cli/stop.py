"""`stop`: stop the node, or services in it."""

import click

from nodectl.cli import options, progress, render, status
from nodectl.cli.options import json_option, node_options, services_argument
from nodectl.control import stop as stopping
from nodectl.control.connection import StopOptions
from nodectl.control.errors import NotRunningError


@click.command()
@services_argument
@options.stop_options
@click.option("--no-wait", is_flag=True, help="Return once the stop has begun.")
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
    no_wait: bool,
    as_json: bool,
) -> int:
    """Stop the node, or services in it: drain, SIGTERM, SIGKILL.

    Exits 0 only when no process is left, and 4 if one survived or that cannot be proved.

    \b
    Example:
      nodectl stop
      nodectl stop --grace-period 110s --reason spot
      nodectl stop api --force
      nodectl stop ray --grace-period 24h --no-wait
    """
    how = StopOptions(grace_period, force, not no_drain, reason)
    target, others = options.target(needs_disk=False), None
    with progress.shown(target.folder, "stop", verbose) as daemon:
        try:
            result = stopping.stop(daemon, services, how, render.complain, not no_wait)
        except NotRunningError as error:
            result = {"code": 0, "message": str(error)}
            others = status.others_running(target.folder, target.state_dir_option)
    if as_json:
        render.say_json({"services": [], **result})
    else:
        render.say(*render.stop_report(result.get("services", [])), result["message"])
    render.complain_if(others)
    return result["code"]
