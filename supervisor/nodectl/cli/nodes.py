"""`nodes`: the Ray cluster as a table."""

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.core import text
from nodectl.lifecycle.answers import Amount
from nodectl.lifecycle.cluster import await_nodes
from nodectl.lifecycle.connection import Connection

_BYTES = ("memory", "object_store_memory")
_TIMEOUT = 120.0


@click.command()
@click.option("--wait", type=click.IntRange(1), metavar="N", help="Wait until N nodes are alive.")
@click.option("--timeout", type=options.duration, help="How long to wait for them [2m].")
@json_option
@node_options
def nodes(wait: int | None, timeout: float | None, as_json: bool) -> None:
    """Show the Ray cluster, one row a node. Resources are used/total.

    \b
    Example:
      nodectl nodes
      nodectl nodes --wait 4 --timeout 5m
    """
    daemon = Connection(options.target(needs_disk=False).folder)
    if wait:
        cluster = await_nodes(daemon, wait, _TIMEOUT if timeout is None else timeout)
    elif timeout is None:
        cluster = daemon.nodes()
    else:
        raise click.UsageError("--timeout needs --wait.")
    if as_json:
        render.say_json(cluster)
        return
    names = sorted(cluster["totals"], key=lambda n: (n not in ("CPU", "GPU"), n not in _BYTES, n))

    def amounts(resources: dict[str, Amount]) -> list[str]:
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


def _amount(name: str, amount: Amount) -> str:
    if name in _BYTES:
        return f"{text.size(amount['used'])}/{text.size(amount['total'])}"
    return f"{round(amount['used'], 4):g}/{amount['total']:g}"
