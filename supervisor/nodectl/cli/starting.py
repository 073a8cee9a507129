"""The commands that bring a node up: start and run."""

import contextlib
import time
from typing import Any

import click

from nodectl.cli import options, progress, render, systemd
from nodectl.cli.options import json_option, node_options, wait_options
from nodectl.client import Client, NodectlError, NotRunningError, Result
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
    if status and not (services or no_wait or status["ready"]):
        off = [s["name"] for s in status["services"] if s["required"] and s["state"] == "stopped"]
        hint = f" (`nodectl start {' '.join(off[:5])}`)" if off else ""
        result = {"code": 1, "message": f"not ready: {status['reasons'][0]}{hint}"}
    if as_json:
        render.say_json({**status, **result} if status else result)
    elif status and not no_wait:
        render.say(*render.status(status))
        if launched and status["ray"]:
            render.say(_how_to_use(status))
    elif status:
        render.say(f"{folder.name} is {'ready' if status['ready'] else 'starting'}")
    return render.conclude(result)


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

        invocation = options.invocation(folder.name, **typed)
        if booting := boot.claim(folder, client, invocation):
            adopting = booting.can_adopt
            if adopting:
                _note_differences(folder, typed, services)
            strict_for = 0 if no_wait else timeout
            booting.in_background(booting.prepare(invocation, services, strict_for))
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


@click.command(cls=_Launching, options_metavar="[OPTIONS] [-- COMMAND...]")
@_launch_options
def run(words: tuple[str, ...], timeout: float, no_wait: bool, **endpoints: str | None) -> int:
    """Run the node in the foreground, for systemd or a container.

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
    typed = options.invocation(folder.name, ray_words=ray_words, command=command or (), **endpoints)
    while not (booting := boot.claim(folder, client, typed)):
        with contextlib.suppress(NotRunningError):
            if not client.status()["stopping"]:
                message = f"{folder.name} is already running (stop it, or use --name for another)"
                raise NodectlError(message, 2)
            client.stop()
    if command and booting.can_adopt:
        raise NodectlError(f"services of {folder.name} are still running (`nodectl stop` first)", 2)
    if not command:  # Or a later `start` would have systemd run the job again.
        systemd.record_owner(folder)
    booting.in_foreground(booting.prepare(typed, services, 0 if no_wait else timeout))
