"""Creates the node's cgroup, and checks that this machine can enforce the config's limits."""

import os
from collections.abc import Iterable

from nodectl.config.table import ConfigError
from nodectl.core.spec import NodeSpec, ServiceSpec
from nodectl.host import cgroups, procfs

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
    if faults := unenforceable(specs, cgroup, note):
        raise ConfigError(faults)


def unenforceable(specs: Iterable[ServiceSpec], cgroup: str | None, note: str) -> list[str]:
    """Return the faults that `check_limits` raises."""
    if not cgroup:
        return _faults(specs, [], None, note)
    return _faults(specs, cgroups.controllers(cgroup), os.path.dirname(cgroup), note)


def foresee(spec: NodeSpec) -> list[str]:
    """Return the faults of limits that `establish` would raise, without creating a cgroup."""
    if spec.containment == "keeper":
        return _faults(spec.services, [], None, _KEEPER)
    try:
        parent = cgroups.own()
    except cgroups.CgroupError as error:
        return _faults(spec.services, [], None, str(error))
    # As in `cgroups.create_node`, only a cgroup that is ours alone can hand more down.
    alone = procfs.read_file(f"{parent}/cgroup.procs").split() == [b"%d" % os.getpid()]
    file = "cgroup.controllers" if alone else "cgroup.subtree_control"
    return _faults(spec.services, procfs.read_file(f"{parent}/{file}").decode().split(), parent, "")


def _faults(
    specs: Iterable[ServiceSpec], available: list[str], parent: str | None, note: str
) -> list[str]:
    faults = [
        f"{spec.table}.limits.{key}: needs the {controller} controller of cgroup v2,"
        f" but {_why_missing(controller, parent, note)}"
        for spec in specs
        for controller, key in _KEYS.items()
        if f"{controller}.max" in spec.cgroup_limits and controller not in available
    ]
    return list(dict.fromkeys(faults))  # Each fault once, not once a replica.


def _why_missing(controller: str, parent: str | None, note: str) -> str:
    if note == _KEEPER:
        return f'{note} (use "auto")'
    if cgroups.is_on_v1(controller):
        return "this machine gives it to cgroup v1 (boot with systemd.unified_cgroup_hierarchy=1)"
    if not parent:
        return f"{note} ({_REMEDY})"
    if controller in cgroups.controllers(parent):
        return f"other processes share {parent}, so it cannot be handed down ({_REMEDY})"
    return f"{parent} is not given it (enable it in the cgroups above, as Delegate=yes does)"
