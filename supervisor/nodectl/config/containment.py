"""Creates the node's cgroup, and checks that this machine can enforce the config's limits."""

import os
from collections.abc import Iterable

from nodectl.config.table import ConfigError
from nodectl.core.spec import NodeSpec, ServiceSpec
from nodectl.host import cgroups

_KEYS = {"memory": "memory", "cpu": "cpu", "pids": "tasks"}
_KEEPER = 'containment is set to "keeper"'
_REMEDY = "run nodectl in a cgroup of its own, as systemd gives one with Delegate=yes"


def establish(spec: NodeSpec, cgroup_name: str) -> tuple[str | None, str]:
    """Create the node's cgroup, if the config and the machine allow one.

    Returns its path or None, and a note for `status`: the path again, or why there is none.
    """
    cgroup, note = None, _KEEPER
    if spec.containment != "keeper":
        try:
            cgroup = note = cgroups.create_node(cgroup_name)
        except cgroups.CgroupError as error:
            note = str(error)
            if spec.containment == "cgroup":
                fault = f'containment is set to "cgroup", but {error} (use "auto", or {_REMEDY})'
                raise ConfigError([fault]) from None
    try:
        check_limits(spec.services, cgroup, note)
    except ConfigError:
        if cgroup:
            cgroups.remove_node(cgroup)
        raise
    return cgroup, note


def check_limits(specs: Iterable[ServiceSpec], cgroup: str | None, note: str) -> None:
    """Raise `ConfigError` for each limit whose controller the node's cgroup lacks."""
    available = cgroups.controllers(cgroup) if cgroup else []
    faults = [
        f"{spec.group if spec.ray else f'services.{spec.group}'}.limits.{key}: needs the"
        f" {controller} controller of cgroup v2, but {_why_missing(controller, cgroup, note)}"
        for spec in specs
        for controller, key in _KEYS.items()
        if f"{controller}.max" in spec.cgroup_limits and controller not in available
    ]
    if faults:
        raise ConfigError(list(dict.fromkeys(faults)))  # Each fault once, not once a replica.


def _why_missing(controller: str, cgroup: str | None, note: str) -> str:
    if note == _KEEPER:
        return f'{note} (use "auto")'
    if cgroups.is_on_v1(controller):
        return "this machine gives it to cgroup v1 (boot with systemd.unified_cgroup_hierarchy=1)"
    if not cgroup:
        return f"{note} ({_REMEDY})"
    parent = os.path.dirname(cgroup)
    if controller in cgroups.controllers(parent):
        return f"other processes share {parent}, so it cannot be handed down ({_REMEDY})"
    return f"{parent} is not given it (enable it in the cgroups above, as Delegate=yes does)"
