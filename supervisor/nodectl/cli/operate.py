"""The commands that change a running node: restart, reload, signal, sweep, upgrade and prune."""

import click

from nodectl.cli import options, progress, render
from nodectl.cli.options import json_option, node_options, services_argument, wait_options
from nodectl.control import upgrade as upgrading
from nodectl.control import users
from nodectl.control.connection import Connection, StopOptions
from nodectl.control.errors import NodectlError
from nodectl.core import text
from nodectl.core.answers import Orphan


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
    target = options.target(needs_disk=False)
    render.complain_if(target.note_on_environment())
    with progress.shown(target.folder, "restart", verbose) as daemon:
        result = daemon.restart(services, how, rolling=rolling, timeout=timeout, wait=not no_wait)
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
    target = options.target()
    render.complain_if(target.note_on_environment())
    with progress.shown(target.folder, "reload") as daemon:
        result = daemon.reload(dry_run=dry_run, timeout=timeout, wait=not no_wait)
    if dry_run:  # A real reload has already shown its warnings as events.
        for warning in result.get("warnings", []):
            render.complain(f"warning: {warning}")
    if as_json:
        render.say_json(result)
    elif changes := result.get("changes"):
        rows = [["add", name, ""] for name in changes["added"]]
        rows += [["remove", name, ""] for name in changes["removed"]]
        for verb, changed in (("restart", changes["restarted"]), ("update", changes["updated"])):
            rows += [[verb, name, ", ".join(keys)] for name, keys in changed.items()]
        for name, keys in changes.get("waiting", {}).items():
            rows.append(["hold", name, ", ".join(keys) or "its removal"])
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
@click.argument("which", metavar="SIGNAL")
@click.argument(
    "services",
    nargs=-1,
    required=True,
    metavar="SERVICE...",
    shell_complete=options.complete_services,
)
@click.option(
    "-a", "--all", "whole_tree", is_flag=True, help="Send it to every process of each service."
)
@json_option
@node_options
def signal(which: str, services: tuple[str, ...], whole_tree: bool, as_json: bool) -> int:
    """Send a signal to the leader of each service.

    This is not a stop: if the signal kills a service, its restart policy applies.

    \b
    Example:
      nodectl signal HUP nginx
      nodectl signal USR1 api --all
    """
    daemon = Connection(options.target(needs_disk=False).folder)
    result = daemon.signal(which, services, whole_tree)
    if as_json:
        render.say_json(result)
    elif not result["code"]:
        render.say(result["message"])
    return render.conclude(result)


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
    owner = render.owner_name(orphan["owner"])
    if orphan["outcome"] == "spared":
        owner = f"{owner}, which runs on" if owner else "its owner is unknown, and may run on"
    outcome = _OUTCOMES.get(orphan["outcome"], orphan["outcome"])
    return [orphan["service"], outcome, text.printable(render.process(orphan)), owner]


@click.command()
@json_option
@node_options
def upgrade(as_json: bool) -> int:
    """Move the running node to this installation. Services keep running.

    If the new code does not start, the running version stays.

    \b
    Example:
      /opt/nodectl-new/bin/nodectl upgrade
    """
    result = upgrading.upgrade(Connection(options.target().folder))
    if as_json:
        render.say_json(result)
    elif not result["code"]:
        render.say(result["message"])
    for warning in result.get("warnings", []):
        render.complain(f"warning: {warning}")
    return render.conclude(result)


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

    from nodectl.ray.session import files

    folder = options.target().folder
    users.become_owner(folder)
    if folder.is_locked_elsewhere():  # Its PIDs are not visible here, so workers would look dead.
        raise NodectlError(
            f"{folder.name} runs in another container or on another machine, so what it uses"
            " cannot be seen from here (run `nodectl prune` there)"
        )
    told = files.prune(folder, dry_run=dry_run)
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
