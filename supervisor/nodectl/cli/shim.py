"""`shim`: write a `ray` command that gives `start` and `stop` to nodectl."""

import os
import shlex
import shutil

import click

from nodectl.cli import render
from nodectl.lifecycle import shim as shims


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, readable=False))
def shim(directory: str) -> None:
    """Write DIR/ray, which gives `ray start` and `ray stop` to nodectl.

    With DIR first on PATH, tools that call those two need no change. All else goes to the real Ray.

    \b
    Example:
      nodectl shim ~/.local/share/nodectl/bin
    """
    path = shims.write(directory)
    render.say(f"wrote {path}")
    first = shutil.which("ray")
    if not (first and os.path.samefile(first, path)):
        render.say(f'Put it first: export PATH={shlex.quote(os.path.dirname(path))}:"$PATH"')
    if not shims.real_ray():
        render.complain("there is no real `ray` on PATH or beside nodectl yet")
