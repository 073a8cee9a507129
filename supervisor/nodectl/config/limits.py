"""Reads the tables `limits` and `log`."""

import resource
from collections.abc import Callable, Collection, Iterable

from nodectl.config import table
from nodectl.config.table import Table
from nodectl.config.variables import Scope
from nodectl.core import units
from nodectl.core.spec import LogCap, ServiceSpec
from nodectl.host import linux, procfs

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
    parsers = {"nofile": count, "nproc": count, "memlock": units.size, "core": units.size}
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
    """Return a warning for each rlimit that a launch would fail to set, or that the node outgrows.

    `inherited` has the rlimits of a running node. Without it, those of this process count.
    """
    of_node = {number: hard for number, _, hard in inherited}
    wanted = {(s.table, name): value for s in specs for name, value in s.limits.items()}
    found = []
    for (where, name), value in wanted.items():
        number = getattr(resource, f"RLIMIT_{name.upper()}")
        hard = of_node.get(number, linux.get_limit(number)[1])
        if value and (why := _why_unsettable(name, value, hard)):
            found.append(f"{where}.limits.{name}: {value} cannot be set, since {why}")
    hard = of_node.get(resource.RLIMIT_NOFILE, linux.get_limit(resource.RLIMIT_NOFILE)[1])
    if hard < (needed := _DESCRIPTORS_OF_A_NODE + _DESCRIPTORS_OF_AN_INSTANCE * len(specs)):
        found.append(
            f"{len(specs)} instances need {needed} descriptors, and nodectl's own hard limit is"
            f" {hard}, so some may not start (raise `ulimit -Hn`, or LimitNOFILE= in its unit)"
        )
    return found


def _why_unsettable(name: str, value: int, hard: int) -> str | None:
    if (
        name == "nofile"
        and 0 < (most := int(procfs.read_file("/proc/sys/fs/nr_open") or 0)) < value
    ):
        return f'Linux allows {most} (write "max", or raise the sysctl fs.nr_open)'
    if 0 <= hard < value and not _may_raise_limits():
        raise_it = f"raise that where nodectl is started, as with Limit{name.upper()}= in its unit"
        return f'nodectl\'s own hard limit is {hard} (write "max", or {raise_it})'
    return None


def _may_raise_limits() -> bool:
    """Return whether we have CAP_SYS_RESOURCE. In a user namespace, it does not count for this."""
    status = procfs.read_file("/proc/self/status").partition(b"CapEff:")[2].split()
    all_users = procfs.read_file("/proc/self/uid_map").split()[2:] in ([], [b"4294967295"])
    return bool(status and int(status[0], 16) >> _CAP_SYS_RESOURCE & 1) and all_users


def _memory(value: object) -> int:
    if (size := units.size(value)) < 1 << 20:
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
    total = source.get("total", scope.expanded(units.size))
    size = source.get("size", scope.expanded(units.size))
    if total is None:
        total = max(default.total, 2 * (size or 0))
    if size is None:
        size = min(default.size, total // 2)
    if source.data and (size < _SMALLEST_LOG or total < 2 * size):
        source.fault("", '"size" must be 1 KiB or more, and "total" at least twice "size"')
    return LogCap(size, total)
