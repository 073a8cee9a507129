"""`check`: validate the config without starting anything."""

import collections

import click
import msgspec

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.config import services
from nodectl.core import order, text
from nodectl.lifecycle.errors import NodectlError
from nodectl.lifecycle.target import load_config


@click.command()
@json_option
@node_options
def check(as_json: bool) -> int:
    """Report every fault in the config. With none, show the start order and the longest stop.

    \b
    Example:
      nodectl check -c config/ray-with-services.toml
    """
    invocation = options.any_target().invocation()
    try:
        specs = load_config(invocation).services
    except NodectlError as error:
        if not as_json:
            raise
        render.say_json({"config": invocation.config, "faults": str(error).splitlines()})
        return error.code
    stages = order.stages(order.graph(specs))
    longest = order.longest_stop(specs)
    missing = {spec.group: services.missing(spec, invocation.env) for spec in specs}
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
                "config": invocation.config,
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
        text.printable(f"{invocation.config}: ok")
        if invocation.config
        else "no config: `start` gives a private Ray head",
        f"start order:   {' → '.join(', '.join(names[g] for g in stage) for stage in stages)}",
        f"longest stop:  {text.duration(longest)} until the last SIGKILL",
        *(text.printable(f"warning: {warning}") for warning in warnings),
    )
    return 0
