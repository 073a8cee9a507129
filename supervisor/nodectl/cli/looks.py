"""The commands that look at a running node: status, ps and nodes."""

import contextlib
from collections.abc import Mapping

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.client import NotRunningError
from nodectl.core import text
from nodectl.host import records
from nodectl.host.folder import Folder

_BYTES = ("memory", "object_store_memory")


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
    client, folder = options.connect()
    try:
        found = client.status()
    except NotRunningError:
        code, reason = _without_daemon(folder)
        if as_json:
            down = {"running": False, "ready": False, "reasons": [reason], "services": []}
            render.say_json({"name": folder.name, **down})
        else:
            render.say(f"{folder.name}  {reason}")
        return code
    if as_json:
        render.say_json(found)
    else:
        render.say(*render.status(found))
    return 0 if found["ready"] else 1


def _without_daemon(folder: Folder) -> tuple[int, str]:
    state = None
    with contextlib.suppress(records.UnreadableError):
        state = records.read(folder.node)
    stopped = bool(state and state.get("node", {}).get("shutdown"))
    live = text.listing(sorted({run.partition("@")[0] for run in folder.live_runs()}))
    if live and stopped:
        return 4, f"NOT STOPPED: processes of {live} are left (`nodectl stop` names them)"
    if live:
        return (
            1,
            f"UNSUPERVISED: the launcher died, and {live} ran on (`nodectl start` adopts them)",
        )
    if folder.has_leftovers() and not stopped:
        return 3, "not running, but not stopped cleanly (`nodectl stop` sweeps what is left)"
    return 3, "not running"


@click.command()
@options.services_argument
@click.option("-a", "--all", "own", is_flag=True, help="Also launcher, daemon and keepers.")
@json_option
@node_options
def ps(services: tuple[str, ...], own: bool, as_json: bool) -> None:
    """Show every process as a tree, with its role and usage.

    \b
    Example:
      nodectl ps
      nodectl ps ray --json
    """
    client, _ = options.connect()
    found = client.processes(own=own)
    if services:
        chosen = options.choose(services, [s["name"] for s in client.status()["services"]])
        found = [process for process in found if process["service"] in chosen]
    if as_json:
        render.say_json(found)
    else:
        width = render.terminal_width() or 200
        render.say(*(text.shorten(line, width) for line in render.ps(found)))


@click.command()
@json_option
@node_options
def nodes(as_json: bool) -> None:
    """Show the Ray cluster, one row a node. Resources are used/total.

    \b
    Example:
      nodectl nodes
    """
    cluster = options.connect()[0].nodes()
    if as_json:
        render.say_json(cluster)
        return
    names = sorted(cluster["totals"], key=lambda n: (n not in ("CPU", "GPU"), n not in _BYTES, n))

    def amounts(resources: Mapping[str, Mapping[str, float]]) -> list[str]:
        return [_amount(name, resources.get(name, {"used": 0, "total": 0})) for name in names]

    rows = [["NODE", "ADDRESS", "ROLE", "STATE", *names, ""]]
    for node in cluster["nodes"]:
        role = ("head" if node["head"] else "worker") + (" (this)" if node["self"] else "")
        dead = node["state"] == "dead"
        columns = ["-"] * len(names) if dead else amounts(node["resources"])
        state = "DEAD" if dead else node["state"]
        rows.append(
            [node["node_id"][:8], node["address"], role, state, *columns, node["cause"] or ""]
        )
    alive = sum(node["state"] != "dead" for node in cluster["nodes"])
    rows.append(["total", "", "", f"{alive} alive", *amounts(cluster["totals"]), ""])
    render.say(*render.table(rows, right=range(4, 4 + len(names))))


def _amount(name: str, amount: Mapping[str, float]) -> str:
    if name in _BYTES:
        return f"{text.size(amount['used'])}/{text.size(amount['total'])}"
    return f"{round(amount['used'], 4):g}/{amount['total']:g}"
