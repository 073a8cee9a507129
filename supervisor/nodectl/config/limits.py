"""Reads the tables `limits` and `log`."""

from collections.abc import Callable

from nodectl.config import table
from nodectl.config.table import Table
from nodectl.config.variables import Scope
from nodectl.core import units
from nodectl.core.spec import LogCap

_CPU_PERIOD = 100_000
_SMALLEST_LOG = 1024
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
