"""The commands that change a running node: restart, reload and upgrade."""

import os
import sys
import time
from typing import Any

import click

from nodectl.cli import options, progress, render
from nodectl.cli.options import json_option, node_options, services_argument, wait_options
from nodectl.client import NodectlError
from nodectl.host import procfs


@click.command()
@services_argument
@click.option("--rolling", is_flag=True, help="One at a time; halt at one that is not ready.")
@options.stop_options
@wait_options
@json_option
@node_options
def restart(
    services: tuple[str, ...],
    no_drain: bool,
    no_wait: bool,
    verbose: bool,
    as_json: bool,
    **how: Any,
) -> int:
    """Stop services and start them again. They keep the node's config and environment.

    \b
    Example:
      nodectl restart
      nodectl restart --rolling api
    """
    client, _ = options.connect()
    with progress.shown(client, "restart", verbose):
        result = client.restart(*services, drain=not no_drain, wait=not no_wait, **how)
    if as_json:
        render.say_json(result)
    else:
        stopped = [r for r in result.get("services", []) if r["exit"]["kind"] == "stopped"]
        render.say(*render.stop_report(stopped))
        if not result["code"]:
            render.say("restarting" if no_wait else "restarted: ready")
    return render.conclude(result)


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
    client, _ = options.connect()
    if options.given("config") and options.config() != (own := client.status()["config"]):
        has = f"keeps its config, {own}" if own else "has no config"
        raise NodectlError(f"the running node {has} (for another, stop and start it)", 2)
    with progress.shown(client, "reload"):
        result = client.reload(dry_run=dry_run, timeout=timeout, wait=not no_wait)
    if as_json:
        render.say_json(result)
    elif changes := result.get("changes"):
        rows = [["add", name, ""] for name in changes["added"]]
        rows += [["remove", name, ""] for name in changes["removed"]]
        for verb, key in (("restart", "restarted"), ("update", "updated")):
            rows += [[verb, name, ", ".join(keys)] for name, keys in changes[key].items()]
        rows += [
            ["skip", key, "changes only with a stop and a start"] for key in changes["ignored"]
        ]
        render.say(*render.table(rows))
        if not result["code"]:
            render.say(
                "no difference" if not rows else "nothing changed" if dry_run else "reloaded"
            )
    return render.conclude(result)


@click.command()
@json_option
@node_options
def upgrade(as_json: bool) -> int:
    """Move launcher and daemon to this installation. Services keep running.

    If the new code does not start, the running version stays.

    \b
    Example:
      pip install --upgrade . && nodectl upgrade
    """
    client, folder = options.connect()
    old = client.status()["pids"]["daemon"]
    result = client._once("upgrade", python=sys.executable)
    while not result["code"] and (new := client.status()["pids"]["daemon"]) == old:
        time.sleep(0.02)
    python = os.fsencode(sys.executable) + b"\0"
    if not (result["code"] or procfs.read_file(f"/proc/{new}/cmdline").startswith(python)):
        why = f"the installed one did not come up (see {folder.own_log})"
        result = {"code": 1, "message": f"the running version stays, since {why}"}
    if as_json:
        render.say_json(result)
    elif not result["code"]:
        render.say(result["message"])
    return render.conclude(result)
