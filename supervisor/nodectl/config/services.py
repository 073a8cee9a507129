"""One `[services.NAME]` table, and the keys that `[ray]` shares with it."""

import os
import pwd
import shutil
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, get_args

from msgspec.structs import replace

from nodectl.config import table
from nodectl.config.table import Table
from nodectl.config.variables import Scope
from nodectl.core import units
from nodectl.core.spec import (
    Account,
    Backoff,
    LogCap,
    Probe,
    ProbeKind,
    RestartPolicy,
    ServiceSpec,
    ServiceType,
    Stop,
    Timing,
)

_READY = Timing(interval=2.0, timeout=2.0, failures=3)
_LIVE = Timing(interval=5.0, timeout=5.0, failures=3)
_CPU_PERIOD = 100_000
_SMALLEST_LOG = 1024


def read_service(source: Table, name: str, group: str, scope: Scope, log: LogCap) -> ServiceSpec:
    spec = read_shared(source, name, group, scope, log)
    shell = source.get("shell", table.boolean, False)
    command = _script if shell else scope.command
    if "command" not in source.data:
        source.fault("", 'needs a "command"')
    spec = replace(
        spec,
        command=source.get("command", command, ()),
        type=source.get("type", table.choice(get_args(ServiceType)), "simple"),
        ready=_probe(source, "ready", scope, command, _READY),
        live=_probe(source, "live", scope, command, _LIVE),
        stop=_stop(source.table("stop"), scope, command),
    )
    if spec.type == "oneshot":
        if spec.ready or spec.live:
            source.fault("type", "a oneshot is ready once it has exited 0, so it takes no probe")
        if spec.restart == "always":
            source.fault("restart", 'a oneshot runs once, so it cannot be "always"')
    return spec


def read_shared(source: Table, name: str, group: str, scope: Scope, log: LogCap) -> ServiceSpec:
    user = source.get("user", scope.expanded(_account))
    if user:
        home = pwd.getpwuid(user.uid).pw_dir
        scope.defined |= {"HOME": home, "USER": user.name, "LOGNAME": user.name}
    _read_environment(source, scope)
    essential = source.get("essential", table.boolean, False)
    limits, cgroup_limits = _limits(source.table("limits"), scope)
    spec = ServiceSpec(
        name=name,
        group=group,
        command=(),
        env=scope.defined,
        directory=source.get("directory", scope.path, scope.folder),
        user=user,
        umask=source.get("umask", _umask),
        limits=limits,
        cgroup_limits=cgroup_limits,
        log=read_log(source.table("log"), scope, log),
        after=tuple(dict.fromkeys(source.get("after", table.strings, []))),
        essential=essential,
        required=source.get("required", table.boolean, True),
        restart=source.get(
            "restart", table.choice(get_args(RestartPolicy)), "never" if essential else "on-failure"
        ),
        backoff=_backoff(source.table("backoff"), scope),
    )
    if essential and not spec.required:
        source.fault("required", "an essential service cannot be optional")
    return spec


def missing(spec: ServiceSpec, env: Mapping[str, str]) -> tuple[str, str] | None:
    """The key and the fault, if the service could not be launched as things stand."""
    if not os.path.isdir(spec.directory):
        return "directory", f"there is no folder {spec.directory}"
    program = spec.command[0]
    path = spec.env.get("PATH", env.get("PATH", os.defpath))
    folders = [os.path.join(spec.directory, folder) for folder in path.split(":")]
    if shutil.which(program, path=":".join(folders)):
        return None
    if "/" not in program:
        return "command", f'there is no program "{program}" on PATH'
    if os.path.isfile(program):
        return "command", f"{program} is not executable (chmod +x it)"
    return "command", f"there is no program {program}"


def _read_environment(source: Table, scope: Scope) -> None:
    source.get("env_file", scope.load_all)
    env = source.table("env")
    env.data = _flattened(env.data)
    templates = {name: env.get(name, table.scalar, "") for name in env.data}
    scope.declare(templates)
    for name in templates:
        if not name or "=" in name or "\0" in name:
            env.fault("", f"{name!r} cannot be the name of a variable")
        try:
            scope.lookup(name)
        except ValueError as error:
            env.fault(name, str(error))
            scope.defined[name] = "0"  # So that its uses are not reported as well.


def _flattened(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads `A.B = 1` as a table, but here it is a name with a dot."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        nested = isinstance(value, dict)
        flat |= _flattened(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def _script(value: object) -> tuple[str, ...]:
    if isinstance(value, list):
        raise ValueError("with shell = true, write one string and not a list")
    if not table.string(value).strip():
        raise ValueError("is empty")
    return "/bin/sh", "-c", table.string(value)


def _account(value: object) -> Account:
    word = table.scalar(value)
    try:
        entry = pwd.getpwuid(int(word)) if word.isdigit() else pwd.getpwnam(word)
    except (KeyError, OverflowError):
        raise ValueError(f'there is no user "{word}"') from None
    if os.geteuid() not in (0, entry.pw_uid):
        raise ValueError(f'only root can run a service as "{word}"')
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups)


def _umask(value: object) -> int:
    if not isinstance(value, str):  # 0o22 and 18 look the same by now, and 22 is neither.
        raise ValueError('write it in quotes, as in "022"')
    digits = value.strip().removeprefix("0o")
    if not digits or digits.strip("01234567") or int(digits, 8) > 0o777:
        raise ValueError(f'"{value}" is not an octal mask such as "022"')
    return int(digits, 8)


def _limits(source: Table, scope: Scope) -> tuple[dict[str, int | None], dict[str, str]]:
    def read(key: str, parse: Callable[[object], int]) -> int | None:
        def or_max(value: object) -> int | None:
            return None if str(value).strip().lower() in ("max", "unlimited") else parse(value)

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
    total = source.get("total", scope.expanded(units.size))
    size = source.get("size", scope.expanded(units.size))
    if total is None:
        total = max(default.total, 2 * (size or 0))
    if size is None:
        size = min(default.size, total // 2)
    if size < _SMALLEST_LOG or total < 2 * size:
        source.fault("", '"size" must be 1 KiB or more, and "total" at least twice "size"')
    return LogCap(size, total)


def _backoff(source: Table, scope: Scope) -> Backoff:
    default = Backoff()
    first = source.get("first", scope.expanded(positive), default.first)
    backoff = Backoff(
        first=first,
        max=source.get("max", scope.expanded(positive), max(default.max, first)),
        reset=source.get("reset", scope.expanded(units.duration), default.reset),
        limit=source.get("limit", scope.expanded(table.whole(0))),
    )
    if "first" in source.data and backoff.first > backoff.max:
        source.fault("first", 'is longer than "max"')
    return backoff


def read_stop_times(source: Table, scope: Scope) -> Stop:
    default, duration = Stop(), scope.expanded(units.duration)
    return Stop(
        timeout=source.get("timeout", duration, default.timeout),
        drain_timeout=source.get("drain_timeout", duration, default.drain_timeout),
    )


def _stop(source: Table, scope: Scope, command: Callable[[object], tuple[str, ...]]) -> Stop:
    return replace(
        read_stop_times(source, scope),
        signal=source.get("signal", scope.expanded(units.signal_number), Stop().signal),
        drain=source.get("drain", _either(command, scope), ()),
    )


def _either(
    command: Callable[[object], tuple[str, ...]], scope: Scope
) -> Callable[[object], tuple[str, ...]]:
    """A hook given as a string is read as the service's command is. A list needs no shell."""
    return lambda value: scope.command(value) if isinstance(value, list) else command(value)


def positive(value: object) -> float:
    if (seconds := units.duration(value)) <= 0:
        raise ValueError("must be longer than 0")
    return seconds


def read_timing(source: Table, scope: Scope, default: Timing) -> Timing:
    return Timing(
        interval=source.get("interval", scope.expanded(positive), default.interval),
        timeout=source.get("timeout", scope.expanded(positive), default.timeout),
        failures=source.get("failures", scope.expanded(table.whole(1)), default.failures),
    )


def _probe(
    service: Table,
    key: str,
    scope: Scope,
    command: Callable[[object], tuple[str, ...]],
    default: Timing,
) -> Probe | None:
    source = service.table(key)
    parsers: dict[ProbeKind, Callable[[object], tuple[str, ...]]] = {
        "http": scope.expanded(_url),
        "tcp": scope.expanded(lambda value: (units.join_address(*units.address(value)),)),
        "grpc": scope.expanded(_grpc_target),
        "exec": _either(command, scope),
        "notify": _notify,
    }
    targets = {kind: source.get(kind, parse, ()) for kind, parse in parsers.items()}
    timing = read_timing(source, scope, default)
    kinds = [kind for kind in targets if kind in source.data]
    if isinstance(service.data.get(key), dict) and len(kinds) != 1:
        source.fault("", f"needs exactly one of {', '.join(parsers)}")
    return Probe(kinds[0], targets[kinds[0]], timing) if kinds else None


def _url(value: object) -> tuple[str, ...]:
    url = table.string(value).strip()
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f'"{url}" is not a URL such as "http://127.0.0.1:8000/healthz"')
    return (url,)


def _grpc_target(value: object) -> tuple[str, ...]:
    address, _, service = table.scalar(value).partition("/")
    return units.join_address(*units.address(address)), service


def _notify(value: object) -> tuple[str, ...]:
    if not table.boolean(value):
        raise ValueError("can only be true; leave the probe out to have none")
    return ()
