"""The commands that change a node: start, run, stop, restart, reload and upgrade."""

import contextlib
import sys
import time
from typing import Any

import click

from nodectl.cli import options, progress, render, systemd
from nodectl.cli.options import json_option, node_options, services_argument, wait_options
from nodectl.client import Client, NodectlError, NotRunningError, Result, _caller
from nodectl.core import text
from nodectl.host import records
from nodectl.host.folder import Folder


class _Launching(click.Command):
    """Keeps what follows `--` apart from the words for Ray."""

    ignore_unknown_options = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            cut = args.index("--")
            args, ctx.meta["nodectl.command"] = args[:cut], tuple(args[cut + 1 :])
        return super().parse_args(ctx, args)


_launch_options = options.together(
    click.argument(
        "words",
        nargs=-1,
        type=click.UNPROCESSED,
        metavar="[SERVICE... | RAY_FLAGS...]",
        shell_complete=options.complete_services,
    ),
    click.option("--http", metavar="HOST:PORT", help="Where to serve health and metrics."),
    click.option("--grpc", metavar="HOST:PORT", help="Where to serve gRPC health."),
    wait_options,
    node_options,
)


def _sort_words(words: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Names of services, or words for `ray start`. Never both."""
    if not any(word.startswith("-") for word in words):
        return words, ()
    if not words[0].startswith("-"):
        flag = next(word for word in words if word.startswith("-")).partition("=")[0]
        raise click.UsageError(
            f"{flag} is not an option of nodectl, and flags for Ray cannot go with a SERVICE."
        )
    return (), words


@click.command(cls=_Launching)
@_launch_options
@json_option
def start(
    words: tuple[str, ...], timeout: float, no_wait: bool, as_json: bool, **endpoints: str | None
) -> int:
    """Start the node in the background, or services in it.

    Returns when they are ready, and is safe to repeat. With no config and no flags, it starts a
    private Ray head on loopback. Flags that nodectl does not own go to `ray start`.

    \b
    Example:
      nodectl start
      nodectl start --head --port=6379 --num-cpus=8
      nodectl start --address=10.0.0.1:6379
      nodectl start api
    """
    if "nodectl.command" in click.get_current_context().meta:
        raise click.UsageError("A COMMAND after -- needs `nodectl run`.")
    if "--block" in words:
        return _run(words, timeout, no_wait, endpoints)
    services, ray_words = _sort_words(words)
    client, folder = options.connect()
    began = time.time()
    typed = {"ray_words": ray_words, **endpoints}
    launched = _ensure_running(client, folder, typed, services, timeout, no_wait)
    try:
        with progress.shown(client, "start"):
            # A node that we launched has been told which services to start.
            result = client.start(
                *(() if launched else services), timeout=timeout, wait=not no_wait
            )
        status = client.status() if not result["code"] else None
    except NotRunningError:
        result, status = _how_it_ended(folder, began), None
    if as_json:
        render.say_json({**status, **result} if status else result)
    elif status and not no_wait:
        render.say(*render.status(status))
        if launched and status["ray"]:
            render.say(_how_to_use(status))
    elif status:
        render.say(f"{folder.name} is {'ready' if status['ready'] else 'starting'}")
    return _conclude(result)


def _ensure_running(
    client: Client,
    folder: Folder,
    typed: dict[str, Any],
    services: tuple[str, ...],
    timeout: float,
    no_wait: bool,
) -> bool:
    """Return whether this call launched a new node."""
    while True:
        with contextlib.suppress(NotRunningError):
            if not client.status()["stopping"]:
                _note_differences(folder, typed, services)
                return False
            render.complain(f"waiting for {folder.name} to stop first")
            client.stop()
        if unit := systemd.owner(folder):
            systemd.start(unit, typed, no_wait)
            return False
        from nodectl.cli import boot

        if (lock := boot.try_lock(folder)) is not None:
            booting = boot.Boot(folder, lock)
            adopting = booting.can_adopt
            if adopting:
                _note_differences(folder, typed, services)
            invocation = options.invocation(folder.name, **typed)
            strict_for = 0 if no_wait else timeout
            booting.in_background(booting.prepare(invocation, services, strict_for, client))
            return not adopting


def _note_differences(folder: Folder, typed: dict[str, Any], services: tuple[str, ...]) -> None:
    with contextlib.suppress(records.UnreadableError, LookupError, TypeError):
        running = (records.read(folder.node) or {})["launch"]["invocation"]
        asked = {**typed, "ray_words": list(typed["ray_words"]), "config": options.config()}
        if services and not options.given("config"):
            return
        if all(running[key] == value for key, value in asked.items()):
            render.complain(f"{folder.name} is already running")
            return
        flags = [f"--{key}={running[key]}" for key in ("config", "http", "grpc") if running[key]]
        how = text.command_line(["nodectl start", *flags, *running["ray_words"]])
        render.complain(
            f"{folder.name} is already running, and its flags differ from these: it was started"
            f" with `{how}`. Nothing changed; stop it first, or use --name for a second node"
        )


def _how_it_ended(folder: Folder, began: float) -> Result:
    """For a node that was gone before it could be asked."""
    from nodectl.store import history

    ends = [e for e in history.read(folder.events) if e["kind"] == "exit" and e["time"] >= began]
    failures = [end for end in ends if end["exit"]["kind"] != "stopped"][:1]
    hint = "" if ends else f" (see {folder.own_log})"
    return {"code": 1, "message": f"the node ended at once{hint}", "failures": failures}


def _how_to_use(status: Any) -> str:
    name = "" if status["name"] == "default" else f" --name {status['name']}"
    use = "Use it with ray.init(). " if status["ray"].get("head") else ""
    return f"\n{use}Stop it with `nodectl stop{name}`."


def _conclude(result: Result) -> int:
    if result["code"]:
        for report in result.get("failures", [])[:3]:
            click.echo("\n".join(render.failure(report)), err=True)
        for fault in result.get("faults", []):
            render.complain(fault)
        render.complain(result["message"])
    return result["code"]


@click.command(cls=_Launching, options_metavar="[OPTIONS] [-- COMMAND...]")
@_launch_options
def run(words: tuple[str, ...], timeout: float, no_wait: bool, **endpoints: str | None) -> int:
    """Run the node in the foreground, as under systemd or in a container.

    SIGTERM or Ctrl-C stops it, and a second Ctrl-C forces the stop. With a COMMAND, runs it
    once the node is ready, then stops the node and exits with the command's code. With
    --no-wait, a service that fails its first launch is retried and does not end the node.

    \b
    Example:
      nodectl run -c nodectl.toml
      nodectl run --head -- python train.py
    """
    return _run(words, timeout, no_wait, endpoints)


def _run(
    words: tuple[str, ...], timeout: float, no_wait: bool, endpoints: dict[str, str | None]
) -> int:
    from nodectl.cli import boot

    services, ray_words = _sort_words(words)
    command = click.get_current_context().meta.get("nodectl.command")
    if command == ():
        raise click.UsageError("No COMMAND follows --.")
    if command and services:
        raise click.UsageError("A COMMAND needs the whole node, so no SERVICE can be named.")
    client, folder = options.connect()
    while (lock := boot.try_lock(folder)) is None:
        with contextlib.suppress(NotRunningError):
            if not client.status()["stopping"]:
                message = f"{folder.name} is already running (stop it, or use --name for another)"
                raise NodectlError(message, 2)
            client.stop()
    booting = boot.Boot(folder, lock)
    if command and booting.can_adopt:
        raise NodectlError(f"services of {folder.name} are still running (`nodectl stop` first)", 2)
    typed = options.invocation(folder.name, ray_words=ray_words, command=command or (), **endpoints)
    systemd.record_owner(folder)
    booting.in_foreground(booting.prepare(typed, services, 0 if no_wait else timeout, client))


@click.command()
@services_argument
@options.stop_options
@click.option("--log-style", hidden=True, expose_value=False)
@click.option("--log-color", hidden=True, expose_value=False)
@json_option
@node_options
def stop(
    services: tuple[str, ...], no_drain: bool, verbose: bool, as_json: bool, **how: Any
) -> int:
    """Stop the node, or services in it: drain, SIGTERM, SIGKILL.

    Exits 0 only when no process is left, and 4 if one survived or that cannot be proved.

    \b
    Example:
      nodectl stop
      nodectl stop --grace-period 110s --reason spot
      nodectl stop api --force
    """
    client, folder = options.connect()
    how["drain"] = not no_drain
    with progress.shown(client, "stop", verbose):
        result = (
            _stop_services(client, folder, services, how)
            if services
            else _stop(client, folder, how)
        )
    if as_json:
        render.say_json({"services": [], **result})
    else:
        render.say(*render.stop_report(result.get("services", [])), result["message"])
    return result["code"]


def _stop_services(
    client: Client, folder: Folder, services: tuple[str, ...], how: dict[str, Any]
) -> Result:
    try:
        return client.stop(*services, **how)
    except NotRunningError as error:
        if folder.live_runs():
            raise NodectlError(
                f"the launcher of {folder.name} died (`nodectl start` first)"
            ) from None
        return {"code": 0, "message": str(error)}


def _stop(client: Client, folder: Folder, how: dict[str, Any]) -> Result:
    began = time.monotonic()
    with systemd.stopping(folder, client):
        while True:
            try:
                return client.stop(**how)
            except NotRunningError as error:
                result: Result = {"code": 0, "message": str(error)}
            if not folder.has_leftovers():
                return result
            from nodectl.cli import boot
            from nodectl.core.order import StopRequest

            if (lock := boot.try_lock(folder)) is None:
                continue
            booting = boot.Boot(folder, lock)
            if not booting.has_leftovers:
                return result
            grace = how["grace_period"] and max(how["grace_period"] - (time.monotonic() - began), 0)
            request = StopRequest(
                _caller(), how["reason"], 0 if how["force"] else grace, how["drain"]
            )
            return booting.stop_leftovers(request, client.stop)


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
    """Stop services and start them again, with the node's own config and environment.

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
    return _conclude(result)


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
    return _conclude(result)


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
    client, _ = options.connect()
    old = client.status()["pids"]["daemon"]
    result = client._once("upgrade", python=sys.executable)
    while not result["code"] and client.status()["pids"]["daemon"] == old:
        time.sleep(0.02)
    if as_json:
        render.say_json(result)
    elif not result["code"]:
        render.say(result["message"])
    return _conclude(result)
