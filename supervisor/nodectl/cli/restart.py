"""`restart`: stop services and start them again."""

import click

from nodectl.cli import options, progress, render
from nodectl.cli.options import json_option, node_options, services_argument, wait_options
from nodectl.lifecycle.connection import StopOptions


@click.command()
@services_argument
@click.option("--rolling", is_flag=True, help="One at a time; halt at one that is not ready.")
@options.stop_options
@wait_options
@json_option
@node_options
def restart(
    services: tuple[str, ...],
    rolling: bool,
    force: bool,
    grace_period: float | None,
    no_drain: bool,
    reason: str,
    verbose: bool,
    timeout: float,
    no_wait: bool,
    as_json: bool,
) -> int:
    """Stop services and start them again. To apply a changed config, use `reload`.

    \b
    Example:
      nodectl restart
      nodectl restart --rolling api
    """
    how = StopOptions(grace_period, force, not no_drain, reason)
    with progress.shown(options.target(needs_disk=False).folder, "restart", verbose) as daemon:
        result = daemon.restart(services, how, rolling=rolling, timeout=timeout, wait=not no_wait)
    if as_json:
        render.say_json(result)
    else:
        stopped = [r for r in result.get("services", []) if r["exit"]["kind"] == "stopped"]
        render.say(*render.stop_report(stopped))
        if not result["code"]:
            render.say("restarting" if no_wait else "restarted: ready")
    return render.conclude(result)
