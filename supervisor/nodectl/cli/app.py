"""The group of all commands. It turns their exceptions into a message and an exit code."""

import importlib
import io
import sys
from collections.abc import Iterator, Mapping

import click

from nodectl import __version__
from nodectl.cli.options import node_options
from nodectl.cli.render import complain
from nodectl.lifecycle.errors import NodectlError

_NAMES = (
    *("start", "run", "stop", "restart", "reload", "upgrade"),
    *("status", "ps", "nodes", "top", "logs", "events", "why"),
    *("check", "doctor", "prune", "systemd"),
)


class _Commands(Mapping[str, click.Command]):
    """The commands by name, in the order of the help. Each is imported when it is looked up."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in _NAMES:
            raise KeyError(name)
        module = importlib.import_module(f"nodectl.cli.{'start' if name == 'run' else name}")
        command: click.Command = getattr(module, name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)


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
    try:
        return int(nodectl.main(prog_name="nodectl", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return 130
    except NodectlError as error:
        for line in str(error).splitlines():
            complain(line)
        return error.code
    except OSError as error:
        complain(": ".join(map(str, filter(None, [error.filename, error.strerror or error]))))
        return 1
