"""Options that several commands share, and what they select."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import click

from nodectl.client import Client, NodectlError
from nodectl.config.find import config_path
from nodectl.core import text, units
from nodectl.host import notify, records
from nodectl.host.folder import Folder

if TYPE_CHECKING:
    from nodectl.core.spec import Invocation, NodeSpec

F = TypeVar("F", bound=Callable[..., Any])


def duration(value: object) -> float:
    return units.duration(value)


def reason(value: str) -> str:
    """No wording of a reason should stand in the way of a stop."""
    return text.shorten(text.printable(value), 1000)


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _remember(ctx: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta[f"nodectl.{option.name}"] = value


def _shared(*names: str, **details: Any) -> Callable[[F], F]:
    return click.option(*names, expose_value=False, callback=_remember, **details)


node_options: Callable[[Any], Any] = together(
    _shared(
        "-c",
        "--config",
        type=click.Path(readable=False),
        metavar="FILE",
        help="The config file [NODECTL_CONFIG].",
    ),
    _shared("--name", metavar="NAME", help="Which node on this machine [NODECTL_NAME; default]."),
    _shared(
        "--state-dir",
        type=click.Path(readable=False),
        metavar="DIR",
        help="Where nodes keep state [NODECTL_STATE_DIR].",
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
    click.option("-g", "--grace-period", type=duration, help="The whole time until SIGKILL."),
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


def given(option: str) -> str | None:
    value: str | None = click.get_current_context().meta.get(f"nodectl.{option}")
    return value


def connect() -> tuple[Client, Folder]:
    client = Client(given("name"), given("state_dir"))
    return client, client._folder


def config() -> str | None:
    return config_path(given("config") or os.environ.get("NODECTL_CONFIG"), os.environ)


def invocation(name: str, **typed: Any) -> "Invocation":
    from nodectl.core.spec import Invocation

    env = {key: value for key, value in os.environ.items() if key not in notify.VARIABLES}
    try:
        return Invocation(name, config(), os.getcwd(), env, **typed)
    except FileNotFoundError:
        raise NodectlError("the current folder no longer exists (cd to one that does)", 2) from None


@contextlib.contextmanager
def config_faults() -> Iterator[None]:
    from nodectl.config.table import ConfigError

    try:
        yield
    except ConfigError as error:
        raise NodectlError(str(error), 2) from None


def load(typed: "Invocation") -> "NodeSpec":
    from nodectl.config.load import load

    with config_faults():
        return load(typed)


def is_named(instance: str, words: Collection[str]) -> bool:
    return instance in words or instance.partition(".")[0] in words


def choose(words: Collection[str], instances: list[str]) -> list[str]:
    """The instances that these names stand for. With no names, all."""
    known = {*instances, *(name.partition(".")[0] for name in instances)}
    for word in words:
        if word not in known:
            raise NodectlError(text.no_such_service(word, known), 2)
    return [name for name in instances if not words or is_named(name, words)]


def complete_services(ctx: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    """From the stored state, or else the config. Completion must not wait for a daemon."""
    with (
        ctx.scope(cleanup=False),
        contextlib.suppress(NodectlError, records.UnreadableError, OSError),
    ):
        folder = connect()[1]
        if stored := records.read(folder.node):
            names = list(stored["node"]["services"])
        else:
            names = [spec.name for spec in load(invocation(folder.name)).services]
        every = {*names, *(name.partition(".")[0] for name in names)}
        return sorted(name for name in every if name.startswith(begun))
    return []


services_argument = click.argument(
    "services", nargs=-1, metavar="[SERVICE]...", shell_complete=complete_services
)
