"""`check`: validate the config without starting anything."""

import collections

import click
import msgspec

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.config import containment, limits, services
from nodectl.core import order, text
from nodectl.core.spec import NodeSpec
from nodectl.host.folder import Folder
from nodectl.lifecycle import disk, locate, owners
from nodectl.lifecycle.errors import NodectlError
from nodectl.lifecycle.target import load_config
from nodectl.store import state


@click.command()
@json_option
@node_options
def check(as_json: bool) -> int:
    """Report every fault in the config. If it has none, show the start order and longest stop.

    \b
    Example:
      nodectl check -c config/ray-with-services.toml
    """
    target = options.any_target()
    invocation = target.invocation()
    try:
        node, _, warnings = load_config(invocation)
    except NodectlError as error:
        if not as_json:
            raise
        render.say_json({"config": invocation.config, "faults": str(error).splitlines()})
        return error.code
    specs = node.services
    started = set(order.at_start(specs))
    stages = order.stages(order.graph(spec for spec in specs if spec.name in started))
    longest = order.longest_stop(specs)
    missing = {spec.group: services.missing(spec, invocation.env) for spec in specs}
    warnings += [
        f"{name}.{fault[0]}: {fault[1]}, as yet" for name, fault in missing.items() if fault
    ]
    if any(spec.limits or spec.cgroup_limits for spec in specs):
        warnings += _limit_warnings(node, target.folder)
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
    shown_order = " → ".join(", ".join(names[group] for group in stage) for stage in stages)
    manual = dict.fromkeys(names[spec.group] for spec in specs if spec.name not in started)
    render.say(
        text.printable(f"{invocation.config}: ok")
        if invocation.config
        else "no config: `start` gives a private Ray head",
        f"start order:   {shown_order or 'none'}",
        *([f"only by name:  {', '.join(manual)}"] if manual else []),
        f"longest stop:  {text.duration(longest)} until the last SIGKILL",
        *(text.printable(f"warning: {warning}") for warning in warnings),
    )
    return 0


def _limit_warnings(spec: NodeSpec, folder: Folder) -> list[str]:
    """The limits that the running node could not set, or else one that was started from here."""
    runs = disk.answers(folder.path) and not owners.is_foreign(folder) and locate.is_running(folder)
    if runs and (stored := state.read(folder)):
        launch = stored.launch
        faults = containment.unenforceable(spec.services, launch.cgroup, launch.containment_note)
        return limits.unsettable(spec.services, launch.limits) + faults
    return limits.unsettable(spec.services) + containment.foresee(spec)
