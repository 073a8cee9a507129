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
_run_as = click.option("--run-as", metavar="USER", help="Run the machine's node as this user.")


@systemd.command("print")
@_user
@_run_as
@node_options
def print_unit(user: bool, run_as: str | None) -> None:
    """Print the unit.

    \b
    Example:
      nodectl systemd print --name gpu -c gpu.toml
    """
    click.echo(units.plan(options.any_target(), user=user, run_as=run_as).content, nl=False)


@systemd.command()
@_user
@_run_as
@click.option("--force", is_flag=True, help="Replace a unit that differs.")
@node_options
def install(user: bool, run_as: str | None, force: bool) -> None:
    """Write the unit, and a config if there is none. It is not started.

    From then on, `nodectl start` and `nodectl stop` go through systemd.

    \b
    Example:
      nodectl systemd install --user
      sudo nodectl systemd install --run-as ray
    """
    target = options.any_target()
    planned = units.plan(target, user=user, run_as=run_as)
    running = units.install(
        target,
        planned,
        force=force,
        notify=render.complain,
        on_written=lambda path: render.say(f"wrote {path}"),
    )
    first = "If systemd does not run the node yet, `nodectl stop` it first. " if running else ""
    render.say(f"{first}Start it now and at boot with `{planned.unit.hint('enable --now')}`.")
