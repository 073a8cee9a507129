"""`doctor`: print what the checks of `lifecycle.doctor` find."""

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.lifecycle import owners

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@json_option
@node_options
def doctor(as_json: bool) -> int:
    """Check what makes nodes fail, and give the fix for each. It changes nothing.

    Exits 1 if a check fails. A warning is no failure.

    \b
    Example:
      nodectl doctor -c worker.toml
    """
    from nodectl.lifecycle.doctor import Doctor  # Not above: `--help` need not wait for it.

    target = options.target()
    owners.become_owner(target.folder)
    findings = list(Doctor(target).findings())
    if as_json:
        render.say_json([finding._asdict() for finding in findings])
    else:
        width = max(len(finding.check) for finding in findings)
        for check, level, found, fix in findings:
            mark = click.style(level.ljust(7), fg=_COLOURS[level])
            indent = "\n" + " " * (width + 11)
            lines = [*found.split("\n"), *([f"fix: {fix}"] if fix else [])]
            render.say(f"{mark}  {check.ljust(width)}  {indent.join(lines)}")
    return int(any(finding.level == "failed" for finding in findings))
