"""The options and arguments that several commands share."""

import contextlib
import datetime
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import click

from nodectl.control import errors, users
from nodectl.control import target as names
from nodectl.control.errors import NodectlError
from nodectl.control.locate import locate
from nodectl.control.target import Target, load_config
from nodectl.core import text

F = TypeVar("F", bound=Callable[..., Any])


def duration(value: object) -> float:
    """Parse seconds. The help shows this function's name as the option's placeholder."""
    try:
        return text.parse_duration(value)
    except ValueError as error:  # For a ValueError, click 8.1 shows the value but not the message.
        raise click.BadParameter(str(error)) from None


def reason(value: str) -> str:
    """Make a reason short and printable, so that the daemon never refuses a stop over it."""
    return text.shorten(text.printable(value), 1000)


def moment(value: str) -> float:
    """Parse "10m" (ago), a date and time, or "14:00" (the most recent), to epoch seconds."""
    with contextlib.suppress(ValueError):
        return time.time() - text.parse_duration(value.removesuffix("ago"))
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(value).timestamp()
    try:
        clock = datetime.time.fromisoformat(f"0{value}" if value[1:2] == ":" else value)
    except ValueError:
        message = f'"{value}" is neither like "10m" nor like "2030-01-31 14:00"'
        raise click.BadParameter(message) from None
    today = datetime.datetime.combine(datetime.date.today(), clock)
    return (today - datetime.timedelta(days=today.timestamp() > time.time())).timestamp()


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    """Combine several click decorators into one."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _remember(ctx: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta[f"nodectl.{option.name}"] = value


def _shared(*flags: str, **details: Any) -> Callable[[F], F]:
    """An option that may stand before or after the command's name. `target` reads its value."""
    return click.option(*flags, expose_value=False, callback=_remember, **details)


node_options: Callable[[Any], Any] = together(
    _shared(
        "-c",
        "--config",
        type=click.Path(readable=False),
        metavar="FILE",
        help="The config file. Or set NODECTL_CONFIG.",
    ),
    _shared("--name", metavar="NAME", help="Which node on this machine. Or set NODECTL_NAME."),
    _shared(
        "--state-dir",
        type=click.Path(readable=False),
        metavar="DIR",
        help="Where nodes keep state. Or set NODECTL_STATE_DIR.",
    ),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
wait_options: Callable[[Any], Any] = together(
    click.option(
        "--timeout", type=duration, default="2m", help="How long to wait for readiness [2m]."
    ),
    click.option("--no-wait", is_flag=True, help="Do not wait for readiness."),
)
stop_options: Callable[[Any], Any] = together(
    click.option("-f", "--force", is_flag=True, help="SIGKILL at once."),
    click.option("-g", "--grace-period", type=duration, help="Time until SIGKILL, drain included."),
    click.option("--no-drain", is_flag=True, help="Do not wait for running work."),
    click.option(
        "--reason",
        default="",
        type=reason,
        metavar="TEXT",
        help="Why, for the history and for Ray.",
    ),
    click.option("-v", "--verbose", is_flag=True, help="List each signal sent."),
)
history_options: Callable[[Any], Any] = together(
    click.option("-f", "--follow", is_flag=True, help="Keep printing what comes."),
    click.option("-n", "--lines", type=click.IntRange(0), metavar="N", help="The last N lines."),
    click.option("--since", type=moment, metavar="TIME", help='Begin "10m" ago, or at "14:00".'),
)


class Preset(NamedTuple):
    """What the `ray` shim has chosen before a command runs. See `Target` for the last three."""

    name: str | None = None
    ray: str | None = None
    finds_config: bool = True
    as_ray: bool = False


def any_target() -> Target:
    """The node and the config that `node_options` select. The node may be another user's."""
    context = click.get_current_context()
    preset = context.find_object(Preset) or Preset()
    name, config, state_dir = (
        context.meta.get(f"nodectl.{key}") for key in ("name", "config", "state_dir")
    )
    folder = locate(preset.name or name, state_dir)
    return Target(folder, config, state_dir, preset.ray, preset.finds_config, preset.as_ray)


def target(needs_disk: bool = True) -> Target:
    """As `any_target`, but raises if we may not use the node, or it runs with another config."""
    users.require_access((chosen := any_target()).folder)
    if needs_disk:
        errors.require_disk(chosen.folder.path)
    chosen.refuse_other_config()
    return chosen


def complete_services(ctx: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    """Complete a name from the stored state or the config, so as never to wait for a daemon."""
    with ctx.scope(cleanup=False), contextlib.suppress(NodectlError, OSError):
        node = target()
        instances = names.stored_services(node.folder) or [
            spec.name for spec in load_config(node.invocation()).spec.services
        ]
        return sorted(name for name in names.with_groups(instances) if name.startswith(begun))
    return []


services_argument = click.argument(
    "services", nargs=-1, metavar="[SERVICE]...", shell_complete=complete_services
)
