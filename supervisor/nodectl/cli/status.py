"""`status`, `list`, `ps` and `nodes`: what is running now."""

import os
import shlex
import time
from typing import TypedDict

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.control import locate, target, users
from nodectl.control.connection import Connection, status_of
from nodectl.control.errors import NodectlError, NotRunningError
from nodectl.core import text
from nodectl.core.answers import Amount, Cluster, Status
from nodectl.host.folder import Folder
from nodectl.linux import fs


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
    (target := options.any_target()).refuse_other_config()
    folder = target.folder
    try:
        found = status_of(folder)
    except NotRunningError:
        code, reason = without_daemon(folder)
        if as_json:
            down = {"running": False, "ready": False, "reasons": [reason], "services": []}
            render.say_json({"name": folder.name, **down})
        else:
            render.say(f"{folder.name}  {reason}")
        render.complain_if(others_running(folder, target.state_dir_option))
        return code
    if as_json:
        render.say_json(found)
    else:
        render.say(*render.status(found))
        if users.is_foreign(folder):
            owner = fs.user_name(users.uid_of(folder) or 0)
            render.say(f"\nThis node is {owner}'s, so details are left out. sudo shows them.")
    return 0 if found["ready"] else 1


def without_daemon(folder: Folder) -> tuple[int, str]:
    """The exit code of `status`, and the reason for it, from what is in the state folder."""
    if users.is_foreign(folder) or not folder.has_leftovers():
        return 3, "not running"
    if why := folder.why_too_old():
        return 1, f"UNSUPERVISED: {why}"
    from nodectl.core.ids import RunId
    from nodectl.store import state

    stored = state.read(folder)
    was_stopped = bool(stored and stored.node.shutdown)
    runs = locate.leftovers(folder).runs
    live = text.listing(sorted({run.service for run in map(RunId.parse, runs) if run}))
    if live and was_stopped:
        return 4, f"NOT STOPPED: processes of {live} are left (`nodectl stop` names them)"
    if live:
        return (
            1,
            f"UNSUPERVISED: the launcher died, and {live} ran on (`nodectl start` adopts them)",
        )
    if not was_stopped:
        return 3, "not running, but not stopped cleanly (`nodectl stop` sweeps what is left)"
    return 3, "not running"


_TIMEOUT = 3.0


class Listed(TypedDict):
    """One node. `status` is None unless its daemon answered."""

    name: str
    state: str
    owner: str
    state_dir: str
    status: Status | None


def local_nodes(state_dir: str | None) -> list[Listed]:
    return [_listed(folder) for folder in locate.every(state_dir)]


def _listed(folder: Folder) -> Listed:
    found = None
    try:
        state = render.node_state(found := status_of(folder, _TIMEOUT))
    except NotRunningError:
        state = {1: "unsupervised", 3: "not running", 4: "not stopped"}[without_daemon(folder)[0]]
    except NodectlError:
        state = "no answer"
    owner = fs.user_name(os.geteuid() if (uid := users.uid_of(folder)) is None else uid)
    return Listed(name=folder.name, state=state, owner=owner, state_dir=folder.path, status=found)


def others_running(asked: Folder, state_dir: str | None) -> str | None:
    """A line that names the nodes that run, for when the one that was asked for does not."""
    others = [f for f in locate.every(state_dir) if f.path != asked.path and locate.is_running(f)]
    if not others:
        return None
    choices = [_options_for(folder, state_dir) for folder in others]
    count = "1 other node is" if len(others) == 1 else f"{len(others)} other nodes are"
    return text.printable(f"{count} running: {text.listing(choices)} (see `nodectl list`)")


def _options_for(folder: Folder, state_dir: str | None) -> str:
    options = f"--name {folder.name}"
    if locate.locate(folder.name, state_dir).path != folder.path:
        options += f" --state-dir {shlex.quote(os.path.dirname(folder.path))}"
    return options


@click.command("list")
@json_option
@node_options
def list_nodes(as_json: bool) -> None:
    """List your nodes on this machine, and the system's.

    \b
    Example:
      nodectl list
    """
    nodes = local_nodes(options.any_target().state_dir_option)
    if as_json:
        render.say_json(nodes)
    elif nodes:
        header = ["NAME", "STATE", "UP", "SERVICES", "RAY", "OWNER", "FOLDER"]
        render.say(*render.table([header, *map(_row, nodes)]))
    else:
        render.say("there is no node")


def _row(node: Listed) -> list[str]:
    up = services = address = "-"
    if status := node["status"]:
        up = text.duration(round(status["seconds"]))
        ready = sum(service["ready"] for service in status["services"])
        services = f"{ready}/{len(status['services'])} ready"
        address = (status["ray"] and status["ray"]["address"]) or "-"
    cells = [node["name"], node["state"], up, services, address, node["owner"], node["state_dir"]]
    return [text.printable(cell) for cell in cells]


@click.command()
@options.services_argument
@click.option("-a", "--all", "own", is_flag=True, help="Also each of Ray's helpers, and nodectl.")
@json_option
@node_options
def ps(services: tuple[str, ...], own: bool, as_json: bool) -> None:
    """Show the processes as a tree, with role, state and owner.

    \b
    Example:
      nodectl ps
      nodectl ps ray --json
    """
    daemon = Connection(options.target(needs_disk=False).folder)
    found = daemon.processes(own=own)
    if services:
        chosen = target.choose_services(services, [s["name"] for s in daemon.status()["services"]])
        found = [process for process in found if process["service"] in chosen]
    if as_json:
        render.say_json(found)
    else:
        width = render.terminal_width() or 200
        render.say(*render.ps(found if own else render.folded(found), width))


_SHORTEST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0


def pause(waited: float, answer_took: float) -> float:
    """Return the delay before the next poll. It grows, since each poll lists the whole cluster.

    However large the cluster, the head spends at most a tenth of the time answering.
    """
    return max(min(waited / 5, _LONGEST_PAUSE), _SHORTEST_PAUSE, 9 * answer_took)


def await_nodes(daemon: Connection, count: int, timeout: float) -> Cluster:
    """Return the cluster once `count` nodes are alive and not draining. Retries after errors."""
    began = time.monotonic()
    if not daemon.status()["ray"]:
        raise NodectlError("this node runs no Ray")
    while True:
        asked_at = time.monotonic()
        try:
            cluster = daemon.nodes()
        except NotRunningError:
            raise
        except NodectlError as error:
            fault = str(error)
        else:
            alive = sum(node["state"] == "alive" for node in cluster["nodes"])
            if alive >= count:
                return cluster
            fault = f"{alive} of {count} alive"
        now = time.monotonic()
        if (left := began + timeout - now) <= 0:
            raise NodectlError(f"gave up waiting for nodes after {text.duration(timeout)}: {fault}")
        time.sleep(min(pause(now - began, now - asked_at), left))


_BYTES = ("memory", "object_store_memory")
_CLUSTER_TIMEOUT = 120.0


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
        cluster = await_nodes(daemon, wait, _CLUSTER_TIMEOUT if timeout is None else timeout)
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
