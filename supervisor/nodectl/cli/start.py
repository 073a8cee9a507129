"""`start` and `run`: bring a node up, in the background or in the foreground."""

import os
from typing import NoReturn

import click

from nodectl.cli import options, progress, render
from nodectl.cli.options import json_option, node_options, wait_options
from nodectl.config import ray_command
from nodectl.control.start import Starter, StartOptions
from nodectl.control.target import Flags
from nodectl.core.answers import Report, Status
from nodectl.linux import fs


class _Launching(click.Command):
    """A command that passes unknown options on to Ray, and sets the COMMAND after `--` aside."""

    ignore_unknown_options = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            cut = args.index("--")
            args, ctx.meta["nodectl.command"] = args[:cut], tuple(args[cut + 1 :])
        return super().parse_args(ctx, args)


class _Running(_Launching):
    """`run`, whose usage line ends with the COMMAND."""

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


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
    click.option("--durable", is_flag=True, help="Keep a head's cluster through its restarts."),
    click.option("--fresh", is_flag=True, help="Begin a new cluster on a durable head."),
    wait_options,
    node_options,
)


def _sort_words(words: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of services and the words for `ray start`. One of the two is empty."""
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
    words: tuple[str, ...],
    http: str | None,
    grpc: str | None,
    durable: bool,
    fresh: bool,
    timeout: float,
    no_wait: bool,
    as_json: bool,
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
    flags = Flags(http=http, grpc=grpc, durable=durable)
    if "--block" in words:
        _run(words, flags, timeout, no_wait, fresh)
    services, ray_words = _sort_words(words)
    target = options.target()
    asked = StartOptions(services, flags._replace(ray_words=ray_words), timeout, not no_wait, fresh)
    target.refuse_other_config(here_too=not services)
    render.complain_if(target.note_on_environment())
    starter = Starter(target, asked, render.complain, _show_sweep)
    with starter.in_background():
        with progress.shown(target.folder, "start") as daemon:
            result, status = starter.await_ready(daemon)
        if as_json:
            render.say_json({**status, **result} if status else result)
        elif status and not no_wait:
            render.say(*render.status(status))
            result.pop("changed_files", None)  # The status above has already listed them.
            if starter.launched and status["ray"]:
                render.say(_how_to_use(status))
        elif status:
            render.say(f"{target.folder.name} is {'ready' if status['ready'] else 'starting'}")
        return render.conclude(result)


def _show_sweep(reports: list[Report]) -> None:
    for line in render.stop_report(reports):
        render.complain(line)


def _how_to_use(status: Status) -> str:
    name = "" if status["name"] == "default" else f" --name {status['name']}"
    ray, use = status["ray"], ""
    if ray and ray.get("head"):
        # This is where a driver that is given no address looks for one.
        default = os.environ.get("RAY_ADDRESS", "auto").encode()
        if default in (b"auto", b""):
            default = fs.read_or_empty(
                f"{ray_command.temp_dir((), os.environ)}/ray_current_cluster"
            )
        address = ray_command.for_drivers(ray["address"] or "")
        argument = "" if os.fsdecode(default).strip() == address else f'"{address}"'
        use = f"Use it with ray.init({argument}). "
        if address != ray["address"]:  # "auto" and Ray's CLI read 127.0.0.1 from the raylet's argv.
            use += f'For "auto" and Ray\'s commands, export RAY_ADDRESS={address}\n'
    return f"\n{use}Stop it with `nodectl stop{name}`."


@click.command(cls=_Running)
@_launch_options
@click.option(
    "--log-format",
    type=click.Choice(["prefixed", "raw", "json"]),
    help="How to print services' output [prefixed].",
)
def run(
    words: tuple[str, ...],
    http: str | None,
    grpc: str | None,
    durable: bool,
    fresh: bool,
    timeout: float,
    no_wait: bool,
    log_format: str | None,
) -> None:
    """Run the node in the foreground, for systemd or a container.

    SIGTERM or Ctrl-C stops it, and a second Ctrl-C forces the stop. With a COMMAND, runs it
    once the node is ready, then stops the node and exits with the command's code. Ctrl-C and
    signals such as SIGUSR1 then go to the command. With --no-wait, a service that fails its
    first launch is retried and does not end the node.

    \b
    Example:
      nodectl run -c nodectl.toml
      nodectl run --head -- python train.py
    """
    flags = Flags(http=http, grpc=grpc, log_format=log_format, durable=durable)
    _run(words, flags, timeout, no_wait, fresh)


def _run(
    words: tuple[str, ...], flags: Flags, timeout: float, no_wait: bool, fresh: bool
) -> NoReturn:
    services, ray_words = _sort_words(words)
    command = click.get_current_context().meta.get("nodectl.command")
    if command == ():
        raise click.UsageError("No COMMAND follows --.")
    if command and services:
        raise click.UsageError("A COMMAND needs the whole node, so no SERVICE can be named.")
    flags = flags._replace(ray_words=ray_words, command=command or ())
    asked = StartOptions(services, flags, timeout, not no_wait, fresh)
    Starter(options.target(), asked, render.complain, _show_sweep).in_foreground()
