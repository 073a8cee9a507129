"""`list`: the nodes on this machine."""

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.core import text
from nodectl.lifecycle import listing


@click.command("list")
@json_option
@node_options
def list_nodes(as_json: bool) -> None:
    """List your nodes on this machine, and the system's.

    \b
    Example:
      nodectl list
    """
    nodes = listing.nodes(options.any_target().state_dir_option)
    if as_json:
        render.say_json(nodes)
    elif nodes:
        header = ["NAME", "STATE", "UP", "SERVICES", "RAY", "OWNER", "FOLDER"]
        render.say(*render.table([header, *map(_row, nodes)]))
    else:
        render.say("there is no node")


def _row(node: listing.Listed) -> list[str]:
    up = services = address = "-"
    if status := node["status"]:
        up = text.duration(round(status["seconds"]))
        ready = sum(service["ready"] for service in status["services"])
        services = f"{ready}/{len(status['services'])} ready"
        address = (status["ray"] and status["ray"]["address"]) or "-"
    cells = [node["name"], node["state"], up, services, address, node["owner"], node["state_dir"]]
    return [text.printable(cell) for cell in cells]
