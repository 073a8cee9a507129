"""Whether this machine can hold a node in the way that its config asks for."""

from collections.abc import Iterable

from nodectl.config.table import ConfigError
from nodectl.core.spec import NodeSpec, ServiceSpec
from nodectl.host import cgroups

_KEYS = {"memory": "memory", "cpu": "cpu", "pids": "tasks"}
_REMEDY = "run nodectl in a cgroup of its own, as systemd gives one with Delegate=yes"


def establish(spec: NodeSpec, cgroup_name: str) -> tuple[str | None, str]:
    """Make the node's cgroup if it is to have one. Return it, and why there is or is none."""
    cgroup, note = None, 'containment is set to "keeper"'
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
    available = cgroups.controllers(cgroup) if cgroup else []
    faults = []
    for spec in specs:
        for controller in {file.partition(".")[0] for file in spec.cgroup_limits} - {*available}:
            table = spec.group if spec.ray else f"services.{spec.group}"
            why = "our cgroup is not given it" if cgroup else note
            faults.append(
                f"{table}.limits.{_KEYS[controller]}: needs the {controller} controller"
                f" of cgroup v2, but {why} ({_REMEDY})"
            )
    if faults:
        raise ConfigError(faults)
