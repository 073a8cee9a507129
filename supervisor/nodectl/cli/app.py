"""The group of all commands. It turns their exceptions into a message and an exit code."""

import importlib
import io
import sys
from collections.abc import Callable, Iterator, Mapping

import click

from nodectl import __version__
from nodectl.cli.options import Preset, node_options
from nodectl.cli.render import complain
from nodectl.control.errors import NodectlError
from nodectl.linux import systemd
from nodectl.linux.fs import OutOfResourcesError

_MODULES = {
    **dict.fromkeys(["start", "run"], "start"),
    "stop": "stop",
    **dict.fromkeys(["restart", "reload", "signal", "sweep", "upgrade"], "operate"),
    **dict.fromkeys(["status", "list", "ps", "nodes"], "status"),
    "top": "top",
    **dict.fromkeys(["logs", "events"], "logs"),
    **{name: name for name in ["why", "stack", "report", "check", "doctor"]},
    "prune": "operate",
    **{name: name for name in ["systemd", "shim"]},
}
"""The module of each command, in the order of the help."""


class _Commands(Mapping[str, click.Command]):
    """The commands by name. Each is imported when it is looked up."""

    def __getitem__(self, name: str) -> click.Command:
        module = importlib.import_module(f"nodectl.cli.{_MODULES[name]}")
        command: click.Command = getattr(module, "list_nodes" if name == "list" else name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Group,
    commands=_Commands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="nodectl %(version)s")
@node_options
def nodectl() -> None:
    """Run a Ray node and the services beside it, and stop them so that nothing is left.

    \b
    Example:
      nodectl start --head --port=6379
      nodectl status
      nodectl stop --grace-period 2m
    """


def run() -> int:
    """Run the command in `sys.argv`, and return its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] == ["--as-ray"]:
        from nodectl.cli import shim

        return _reporting(lambda: shim.answer(sys.argv[2:], _invoke))
    return _invoke(None, Preset())


def _invoke(words: list[str] | None, preset: Preset) -> int:
    return _reporting(
        lambda: nodectl.main(words, prog_name="nodectl", standalone_mode=False, obj=preset)
    )


def _reporting(command: Callable[[], int | None]) -> int:
    try:
        return int(command() or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return 130
    except NodectlError as error:
        for line in str(error).splitlines():
            complain(line, systemd.ERROR)
        return error.code
    except OutOfResourcesError as error:
        complain(str(error), systemd.ERROR)
        return 1
    except OSError as error:
        parts = filter(None, [error.filename, error.strerror or error])
        complain(": ".join(map(str, parts)), systemd.ERROR)
        return 1
