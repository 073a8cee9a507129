"""The commands together, and how their failures become one message and an exit code."""

import io
import sys

import click

from nodectl import __version__
from nodectl.cli import changing, doctor, looks, past, setup, starting, stopping, systemd, top, why
from nodectl.cli.options import node_options
from nodectl.cli.render import complain
from nodectl.client import NodectlError

_COMMANDS = (
    *(starting.start, starting.run, stopping.stop),
    *(changing.restart, changing.reload, changing.upgrade),
    *(looks.status, looks.ps, looks.nodes, top.top, past.logs, past.events, why.why),
    *(setup.check, doctor.doctor, setup.prune, systemd.systemd),
)


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Group,
    commands=list(_COMMANDS),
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
