"""The commands that set up and tidy: check and prune."""

import collections

import click

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.client import NodectlError
from nodectl.core import text


@click.command()
@json_option
@node_options
def check(as_json: bool) -> int:
    """Report every fault in the config. With none, show the start order and the longest stop.

    \b
    Example:
      nodectl check -c config/ray-with-services.toml
    """
    import msgspec

    from nodectl.config import services
    from nodectl.core import order

    typed = options.invocation(options.connect()[1].name)
    try:
        specs = options.load(typed).services
    except NodectlError as error:
        if not as_json:
            raise
        render.say_json({"config": typed.config, "faults": str(error).splitlines()})
        return error.code
    stages = order.stages(order.graph(specs))
    longest = order.longest_stop(specs)
    missing = {spec.group: services.missing(spec, typed.env) for spec in specs}
    warnings = [
        f"{name}.{fault[0]}: {fault[1]}, as yet" for name, fault in missing.items() if fault
    ]
    if as_json:
        shown = [
            {
                "name": spec.name,
                "command": text.command_line(spec.command + (spec.ray.args if spec.ray else ())),
                "directory": spec.directory,
                "backoff": msgspec.to_builtins(spec.backoff),
                "stop": {
                    "signal": text.signal_name(spec.stop.signal),
                    "timeout": spec.stop.timeout,
                    "drain_timeout": spec.stop.drain_timeout if spec.drains else None,
                },
            }
            for spec in specs
        ]
        render.say_json(
            {
                "config": typed.config,
                "faults": [],
                "warnings": warnings,
                "start_order": stages,
                "longest_stop": longest,
                "services": shown,
            }
        )
        return 0
    counts = collections.Counter(spec.group for spec in specs)
    names = {group: f"{group} ({count})" if count > 1 else group for group, count in counts.items()}
    render.say(
        text.printable(f"{typed.config}: ok")
        if typed.config
        else "no config: `start` gives a private Ray head",
        f"start order:   {' → '.join(', '.join(names[g] for g in stage) for stage in stages)}",
        f"longest stop:  {text.duration(longest)} until the last SIGKILL",
        *(text.printable(f"warning: {warning}") for warning in warnings),
    )
    return 0


@click.command()
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@json_option
@node_options
def prune(dry_run: bool, as_json: bool) -> None:
    """Remove old Ray session folders. Only those that this node recorded and no process uses.

    \b
    Example:
      nodectl prune --dry-run
    """
    from nodectl.ray import leftovers

    told = leftovers.prune(options.connect()[1], dry_run=dry_run)
    if as_json:
        render.say_json(told)
        return
    gone = "would remove" if dry_run else "removed"
    rows = [
        [
            "kept" if one["why"] else gone,
            text.size(one["bytes"]),
            one["path"] or "",
            one["why"] or "",
        ]
        for one in told
    ]
    render.say(*(render.table(rows, right=[1]) or ["nothing to prune"]))
