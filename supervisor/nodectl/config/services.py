"""Reads one `[services.NAME]` table, and the keys that `[ray]` shares with it."""

import os
import pwd
import shutil
from collections.abc import Mapping
from typing import Any, get_args

from msgspec.structs import replace

from nodectl.config import env_files, limits, probes, table, variables
from nodectl.config.table import Table
from nodectl.config.variables import Scope
from nodectl.core import units
from nodectl.core.spec import (
    Account,
    Backoff,
    Hooks,
    LogCap,
    Orphans,
    RestartPolicy,
    ServiceSpec,
    ServiceType,
    Stop,
    StopScope,
)


def read_service(source: Table, name: str, group: str, scope: Scope, log: LogCap) -> ServiceSpec:
    """Build the spec of the instance `name` of the service `group`."""
    spec = read_shared(source, name, group, scope, log)
    shell = source.get("shell", scope.expanded(table.boolean), False)
    command = _script if shell else scope.command

    def hook(value: object) -> tuple[str, ...]:
        """Parse a hook, or a drain or probe command. With `shell = true`, a string is a script."""
        return scope.command(value) if isinstance(value, list) else command(value)

    if "command" not in source.data:
        source.fault("", 'needs a "command"')
    spec = replace(
        spec,
        command=source.get("command", command, ()),
        type=source.get("type", scope.expanded(table.choice(get_args(ServiceType))), "simple"),
        pid_file=source.get("pid_file", scope.path),
        ready=probes.read_probe(source, "ready", scope, hook),
        ready_after=source.table("ready").get("after", scope.expanded(units.duration)),
        live=probes.read_probe(source, "live", scope, hook),
        stop=_stop(source.table("stop"), scope, hook),
        hooks=read_hooks(source.table("hooks"), scope, hook),
    )
    if spec.type == "forking" and spec.orphans == "stop":
        source.fault("orphans", "a forking service has none: all of its processes are its own")
    if spec.pid_file and spec.type != "forking":
        source.fault("pid_file", 'is only for type = "forking"; set that, or leave it out')
    if spec.start_timeout and spec.start_timeout <= (spec.ready_after or 0):
        source.fault("start_timeout", 'must be longer than "ready.after"')
    if spec.type == "oneshot":
        if spec.ready or spec.live or spec.ready_after is not None:
            source.fault("type", "a oneshot is ready once it has exited 0, so it takes no probe")
        if spec.restart == "always":
            source.fault("restart", 'a oneshot runs once, so it cannot be "always"')
    return spec


def read_shared(source: Table, name: str, group: str, scope: Scope, log: LogCap) -> ServiceSpec:
    """Read the keys that services and Ray share, into a spec that has no command yet."""
    user = source.get("user", scope.expanded(_account))
    if user:
        home = pwd.getpwuid(user.uid).pw_dir
        scope.defined |= {"HOME": home, "USER": user.name, "LOGNAME": user.name}
    _read_environment(source, scope)
    essential = source.get("essential", scope.expanded(table.boolean), False)
    rlimits, cgroup_limits = limits.read_limits(source.table("limits"), scope)
    policy = scope.expanded(table.choice(get_args(RestartPolicy)))
    restart_with = tuple(dict.fromkeys(source.get("restart_with", table.strings, [])))
    spec = ServiceSpec(
        name=name,
        group=group,
        command=(),
        env=scope.defined,
        directory=source.get("directory", scope.path, scope.folder),
        user=user,
        umask=source.get("umask", scope.expanded(_umask)),
        limits=rlimits,
        cgroup_limits=cgroup_limits,
        log=limits.read_log(source.table("log"), scope, log),
        after=tuple(dict.fromkeys([*source.get("after", table.strings, []), *restart_with])),
        restart_with=restart_with,
        essential=essential,
        required=source.get("required", scope.expanded(table.boolean), True),
        restart=source.get("restart", policy, "never" if essential else "on-failure"),
        backoff=_backoff(source.table("backoff"), scope),
        orphans=source.get("orphans", scope.expanded(table.choice(get_args(Orphans))), "warn"),
        start_timeout=source.get("start_timeout", scope.expanded(table.positive)),
        autostart=source.get("autostart", scope.expanded(table.boolean), True),
    )
    if (grace := source.get("orphan_grace", scope.expanded(units.duration))) is not None:
        spec = replace(spec, orphan_grace=grace)
        if spec.orphans != "stop":
            source.warn("orphan_grace", 'has no effect without orphans = "stop"')
    if essential and not spec.required:
        source.fault("required", "an essential service cannot be optional")
    return spec


def missing(spec: ServiceSpec, env: Mapping[str, str]) -> tuple[str, str] | None:
    """The key and the fault for the service's first missing folder or program, or None."""
    if not os.path.isdir(spec.directory):
        return "directory", f"there is no folder {spec.directory}"
    hooks = {"ready.exec": spec.ready, "live.exec": spec.live}
    commands = {key: p.target for key, p in hooks.items() if p and p.kind == "exec"}
    commands = {"command": spec.command, **commands, "stop.drain": spec.stop.drain}
    commands |= {"hooks.before_start": spec.hooks.before_start}
    commands |= {"hooks.after_stop": spec.hooks.after_stop}
    faults = ((key, argv and _not_runnable(argv[0], spec, env)) for key, argv in commands.items())
    return next(((key, fault) for key, fault in faults if fault), None)


def _not_runnable(program: str, spec: ServiceSpec, env: Mapping[str, str]) -> str | None:
    path = spec.env.get("PATH", env.get("PATH", os.defpath))
    folders = [os.path.join(spec.directory, folder) for folder in path.split(":")]
    if shutil.which(program, path=":".join(folders)):
        return None
    if "/" not in program:
        return f'there is no program "{program}" on PATH'
    if os.path.isfile(program):
        return f"{program} is not executable (chmod +x it)"
    return f"there is no program {program}"


def _read_environment(source: Table, scope: Scope) -> None:
    env_files.read(source, scope)
    env = source.table("env")
    env.data = _flattened(env.data)
    templates = {name: env.get(name, table.scalar, "") for name in env.data}
    scope.declare(templates)
    for name in templates:
        if not variables.is_name(name):
            env.fault("", f"{name!r} cannot be the name of a variable")
        try:
            scope.lookup(name)
        except ValueError as error:
            env.fault(name, str(error))
            scope.defined[name] = variables.STAND_IN


def _flattened(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested tables: TOML reads `A.B = 1` as one, but it means the variable `A.B`."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        nested = isinstance(value, dict)
        flat |= _flattened(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def _script(value: object) -> tuple[str, ...]:
    if isinstance(value, list):
        raise ValueError("with shell = true, write one string and not a list")
    if not (script := table.string(value)).strip():
        raise ValueError("is empty")
    return "/bin/sh", "-c", variables.fitting(script)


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
    # Numbers are refused: after parsing, 0o22 cannot be told from 18, and 22 would mean 0o26.
    if not isinstance(value, str):
        raise ValueError('write it in quotes, as in "022"')
    digits = value.strip().removeprefix("0o")
    if not digits or digits.strip("01234567") or int(digits, 8) > 0o777:
        raise ValueError(f'"{value}" is not an octal mask such as "022"')
    return int(digits, 8)


def _backoff(source: Table, scope: Scope) -> Backoff:
    default = Backoff()
    first = source.get("first", scope.expanded(table.positive), default.first)
    backoff = Backoff(
        first=first,
        max=source.get("max", scope.expanded(table.positive), max(default.max, first)),
        reset=source.get("reset", scope.expanded(units.duration), default.reset),
        limit=source.get("limit", scope.expanded(table.whole(0))),
    )
    if "first" in source.data and backoff.first > backoff.max:
        source.fault("first", 'is longer than "max"')
    return backoff


def read_hooks(source: Table, scope: Scope, command: probes.Words) -> Hooks:
    return Hooks(
        before_start=source.get("before_start", command, ()),
        after_stop=source.get("after_stop", command, ()),
        timeout=source.get("timeout", scope.expanded(table.positive), Hooks().timeout),
    )


def read_stop_times(source: Table, scope: Scope) -> Stop:
    """Read `timeout` and `drain_timeout`, the keys of `stop` that Ray takes too."""
    default, duration = Stop(), scope.expanded(units.duration)
    return Stop(
        timeout=source.get("timeout", duration, default.timeout),
        drain_timeout=source.get("drain_timeout", duration, default.drain_timeout),
    )


def _stop(source: Table, scope: Scope, hook: probes.Words) -> Stop:
    return replace(
        read_stop_times(source, scope),
        scope=source.get("scope", scope.expanded(table.choice(get_args(StopScope))), Stop().scope),
        signal=source.get("signal", scope.expanded(units.signal_number), Stop().signal),
        drain=source.get("drain", hook, ()),
    )
