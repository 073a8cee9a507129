"""Reads the tables `limits` and `log`, and checks that this machine can enforce the limits."""

import os
import resource
from collections.abc import Callable, Collection, Iterable

from nodectl.config import table
from nodectl.config.table import ConfigError, Table
from nodectl.config.variables import Scope
from nodectl.core import text
from nodectl.core.spec import LogCap, NodeSpec, ServiceSpec
from nodectl.linux import cgroups, fs, procfs, syscalls

_CPU_PERIOD = 100_000
_SMALLEST_LOG = 1024
_CAP_SYS_RESOURCE = 24
_DESCRIPTORS_OF_A_NODE, _DESCRIPTORS_OF_AN_INSTANCE = 64, 2
_NO_LIMIT = ("max", "unlimited", "infinity")


def read_limits(source: Table, scope: Scope) -> tuple[dict[str, int | None], dict[str, str]]:
    """Return the rlimits by name (None for "max"), and the cgroup limits by file name."""

    def read(key: str, parse: Callable[[object], int]) -> int | None:
        def or_max(value: object) -> int | None:
            return None if str(value).strip().lower() in _NO_LIMIT else parse(value)

        return source.get(key, scope.expanded(or_max))

    count = table.whole(1)
    parsers = {"nofile": count, "nproc": count, "memlock": text.parse_size, "core": text.parse_size}
    limits = {key: read(key, parse) for key, parse in parsers.items()}
    memory, cpu, tasks = read("memory", _memory), read("cpu", _cpu_quota), read("tasks", count)
    files = {"memory.max": memory, "cpu.max": cpu and f"{cpu} {_CPU_PERIOD}", "pids.max": tasks}
    return (
        {key: value for key, value in limits.items() if key in source.data},
        {file: str(value) for file, value in files.items() if value},
    )


def unsettable(
    specs: Collection[ServiceSpec], inherited: Iterable[tuple[int, int, int]] = ()
) -> list[str]:
    """Return a warning for each rlimit that cannot be set, and if nodectl's own NOFILE is too low.

    `inherited` has the rlimits of a running node. Without it, those of this process count.
    """
    of_node = {number: hard for number, _, hard in inherited}
    wanted = {(s.table, name): value for s in specs for name, value in s.limits.items()}
    found = []
    for (where, name), value in wanted.items():
        number = getattr(resource, f"RLIMIT_{name.upper()}")
        hard = of_node.get(number, syscalls.get_limit(number)[1])
        if value and (why := _why_unsettable(name, value, hard)):
            found.append(f"{where}.limits.{name}: {value} cannot be set, since {why}")
    hard = of_node.get(resource.RLIMIT_NOFILE, syscalls.get_limit(resource.RLIMIT_NOFILE)[1])
    if hard < (needed := _DESCRIPTORS_OF_A_NODE + _DESCRIPTORS_OF_AN_INSTANCE * len(specs)):
        found.append(
            f"{len(specs)} instances need {needed} descriptors, and nodectl's own hard limit is"
            f" {hard}, so some may not start (raise `ulimit -Hn`, or LimitNOFILE= in its unit)"
        )
    return found


def _why_unsettable(name: str, value: int, hard: int) -> str | None:
    if (
        name == "nofile"
        and 0 < (most := int(fs.read_or_empty("/proc/sys/fs/nr_open") or 0)) < value
    ):
        return f'Linux allows {most} (write "max", or raise the sysctl fs.nr_open)'
    if 0 <= hard < value and not procfs.has_capability(_CAP_SYS_RESOURCE):
        raise_it = f"raise that where nodectl is started, as with Limit{name.upper()}= in its unit"
        return f'nodectl\'s own hard limit is {hard} (write "max", or {raise_it})'
    return None


def _memory(value: object) -> int:
    if (size := text.parse_size(value)) < 1 << 20:
        raise ValueError(f'{size} bytes is too little for any process (write "512MiB")')
    return size


def _cpu_quota(value: object) -> int:
    word = table.scalar(value).strip()
    try:
        cores = float(word[:-1]) / 100 if word.endswith("%") else float(word)
    except ValueError:
        cores = 0
    if not 0.01 <= cores <= 1e6:
        raise ValueError(f'{value!r} is not a number of cores (write 2, 0.5 or "50%")')
    return round(cores * _CPU_PERIOD)


def read_log(source: Table, scope: Scope, default: LogCap) -> LogCap:
    """Read the log caps. If only one is set, the other is adjusted to fit it."""
    total = source.get("total", scope.expanded(text.parse_size))
    size = source.get("size", scope.expanded(text.parse_size))
    if total is None:
        total = max(default.total, 2 * (size or 0))
    if size is None:
        size = min(default.size, total // 2)
    if source.data and (size < _SMALLEST_LOG or total < 2 * size):
        source.fault("", '"size" must be 1 KiB or more, and "total" at least twice "size"')
    return LogCap(size, total)


_KEYS = {"memory": "memory", "cpu": "cpu", "pids": "tasks"}
_KEEPER = 'containment is set to "keeper"'
_REMEDY = "run nodectl in a cgroup of its own, as systemd gives one with Delegate=yes"


def establish_containment(spec: NodeSpec, cgroup_name: str) -> tuple[str | None, str]:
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


def foresee_containment(spec: NodeSpec) -> list[str]:
    """Return the limits' faults that `establish_containment` would raise, but create no cgroup."""
    if spec.containment == "keeper":
        return _faults(spec.services, [], None, _KEEPER)
    try:
        parent = cgroups.own()
    except cgroups.CgroupError as error:
        return _faults(spec.services, [], None, str(error))
    # As in `cgroups.create_node`, controllers can be enabled only if no other process is there.
    alone = fs.read_or_empty(f"{parent}/cgroup.procs").split() == [b"%d" % os.getpid()]
    file = "cgroup.controllers" if alone else "cgroup.subtree_control"
    return _faults(spec.services, fs.read_or_empty(f"{parent}/{file}").decode().split(), parent, "")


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
    return list(dict.fromkeys(faults))  # Replicas repeat the same faults.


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
