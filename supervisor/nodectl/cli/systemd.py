"""`systemd print` and `systemd install`: make a unit for the node."""

import click

from nodectl.cli import options, render
from nodectl.cli.options import node_options
from nodectl.lifecycle import install as units


@click.group()
@node_options
def systemd() -> None:
    """Make a systemd unit for this installation and config.

    \b
    Example:
      sudo nodectl systemd install -c /etc/nodectl/nodectl.toml
    """


_user = click.option("--user", is_flag=True, help="For your own systemd, not the machine's.")


@systemd.command("print")
@_user
@node_options
def print_unit(user: bool) -> None:
    """Print the unit.

    \b
    Example:
      nodectl systemd print --name gpu -c gpu.toml
    """
    click.echo(units.plan(options.target(), user=user).content, nl=False)


@systemd.command()
@_user
@click.option("--force", is_flag=True, help="Replace a unit that differs.")
@node_options
def install(user: bool, force: bool) -> None:
    """Write the unit, and a config if there is none. It is not started.

    From then on, `nodectl start` and `nodectl stop` go through systemd.

    \b
    Example:
      nodectl systemd install --user
    """
    target = options.target()
    planned = units.plan(target, user=user)
    running = units.install(
        target,
        planned,
        force=force,
        notify=render.complain,
        on_written=lambda path: render.say(f"wrote {path}"),
    )
    first = "If systemd does not run the node yet, `nodectl stop` it first. " if running else ""
    render.say(f"{first}Start it now and at boot with `{planned.unit.hint('enable --now')}`.")
