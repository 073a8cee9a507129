"""`check`: validate the config without starting anything."""

import collections

import click
import msgspec

from nodectl.cli import options, render
from nodectl.cli.options import json_option, node_options
from nodectl.config import limits, services
from nodectl.control import errors, locate, users
from nodectl.control.errors import NodectlError
from nodectl.control.target import load_config
from nodectl.core import order, text
from nodectl.core.spec import NodeSpec
from nodectl.host.folder import Folder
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
    target, invocation = options.any_target(), None
    try:
        node, _, warnings, notes = load_config(invocation := target.invocation())
    except NodectlError as error:
        if not as_json:
            raise
        config = invocation and invocation.config
        render.say_json({"config": config, "faults": str(error).splitlines()})
        return error.code
    specs = node.services
    started = set(order.at_start(specs))
    stages = order.stages(order.graph(spec for spec in specs if spec.name in started))
    longest = order.longest_stop(specs)
    as_init = order.container_stop(specs, invocation.env)
    missing = {spec.group: services.missing(spec, invocation.env) for spec in specs}
    warnings += [
        f"{name}.{fault[0]}: {notes.without_secrets(fault[1])}, as yet"
        for name, fault in missing.items()
        if fault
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
                "container_stop": as_init and as_init.grace,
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
        *([f"as PID 1:      {order.describe_container_stop(as_init)}"] if as_init else []),
        *(text.printable(f"warning: {warning}") for warning in warnings),
    )
    return 0


def _limit_warnings(spec: NodeSpec, folder: Folder) -> list[str]:
    """Warn of limits that the running node cannot set, or if none runs, a node started here."""
    runs = (
        errors.disk_answers(folder.path)
        and not users.is_foreign(folder)
        and locate.is_running(folder)
    )
    if runs and (stored := state.read(folder)):
        launch = stored.launch
        faults = limits.unenforceable(spec.services, launch.cgroup, launch.containment_note)
        return limits.unsettable(spec.services, launch.limits) + faults
    return limits.unsettable(spec.services) + limits.foresee_containment(spec)
