"""Reads one `[services.NAME]` table with its probes, and the keys that `[ray]` shares with it."""

import contextlib
import os
import pwd
import re
import shutil
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, get_args

from msgspec.structs import replace

from nodectl.config import env_files, files, limits, table, variables
from nodectl.config.table import Table
from nodectl.config.variables import Scope
from nodectl.core import text
from nodectl.core.spec import (
    Account,
    Backoff,
    Hooks,
    LogCap,
    Orphans,
    Probe,
    ProbeKind,
    RestartPolicy,
    ServiceSpec,
    ServiceType,
    Stop,
    StopScope,
    Timing,
)

Words = Callable[[object], tuple[str, ...]]

_STRAY_DOLLAR = "has a dollar sign (write $$ if it is text, or ${NAME} for a variable)"
_SET_BY_SHELLS = ("PWD", "OLDPWD", "SHLVL", "SHELL", "HOSTNAME", "TERM", "RAY_ADDRESS", "_")
_TIMINGS = {
    "ready": Timing(interval=2.0, timeout=2.0, failures=3),
    "live": Timing(interval=5.0, timeout=5.0, failures=3),
}


def read_probe(service: Table, key: str, scope: Scope, hook: Words) -> Probe | None:
    """Read the probe in the table `key`, if there is one. `hook` parses an `exec` command."""
    source = service.table(key)
    parsers: dict[ProbeKind, Words] = {
        "http": scope.expanded(_url),
        "tcp": scope.expanded(lambda value: (_address(value),)),
        "grpc": scope.expanded(_grpc_target),
        "exec": hook,
        "process": scope.expanded(_pattern),
        "notify": scope.expanded(_notify),
    }
    targets = {kind: source.get(kind, parse, ()) for kind, parse in parsers.items()}
    timing = read_timing(source, scope, _TIMINGS[key])
    kinds = [kind for kind in targets if kind in source.data]
    only_after = key == "ready" and source.data.keys() == {"after"}
    if isinstance(service.data.get(key), dict) and len(kinds) != 1 and not only_after:
        source.fault("", f"needs exactly one of {', '.join(parsers)}")
    return Probe(kinds[0], targets[kinds[0]], timing) if kinds else None


def read_timing(source: Table, scope: Scope, default: Timing) -> Timing:
    """Read `interval`, `timeout` and `failures`."""
    return Timing(
        interval=source.get("interval", scope.expanded(table.positive), default.interval),
        timeout=source.get("timeout", scope.expanded(table.positive), default.timeout),
        failures=source.get("failures", scope.expanded(table.whole(1)), default.failures),
    )


def _address(value: object) -> str:
    host, port = text.parse_address(value)
    if not port:
        raise ValueError("nothing can listen on port 0")
    return text.join_address(host, port)


def _url(value: object) -> tuple[str, ...]:
    url = table.string(value).strip()
    try:
        parts = urllib.parse.urlsplit(url)
        _address(text.join_address(parts.hostname or "?", 80 if parts.port is None else parts.port))
        if parts.scheme in ("http", "https"):
            return (url,)
    except ValueError:
        pass
    raise ValueError(f'"{url}" is not a URL such as "http://127.0.0.1:8000/healthz"')


def _grpc_target(value: object) -> tuple[str, ...]:
    address, _, service = table.scalar(value).strip().partition("/")
    return _address(address), service


def _pattern(value: object) -> tuple[str, ...]:
    from nodectl.core import patterns  # Imported late: few configs need `regex`.

    return (patterns.checked(table.string(value)),)


def _notify(value: object) -> tuple[str, ...]:
    if not table.boolean(value):
        raise ValueError("can only be true; leave the probe out to have none")
    return ()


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
        ready=read_probe(source, "ready", scope, hook),
        ready_after=source.table("ready").get("after", scope.expanded(text.parse_duration)),
        live=read_probe(source, "live", scope, hook),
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
    if (grace := source.get("orphan_grace", scope.expanded(text.parse_duration))) is not None:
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
    faults = ((key, _not_runnable(argv[0], spec, env)) for key, argv in spec.commands.items())
    return next(((key, fault) for key, fault in faults if fault), None)


def withheld(spec: ServiceSpec, env: Mapping[str, str]) -> str | None:
    """Return a fault if a script of the service uses a variable that its `user` does not inherit.

    The variable would be empty, so that `rm -r "$CACHE"/*` would mean `rm -r /*`.
    """
    hidden = env.keys() - {*spec.inherited(env, os.geteuid()), *spec.env, *_SET_BY_SHELLS}
    words = {word for argv in spec.commands.values() for word in argv[:3]} if hidden else ()
    for path in sorted(os.path.join(spec.directory, word) for word in words):
        with contextlib.suppress(ValueError):
            script = files.read_text(path)
            if path.endswith(".sh") or re.match(r"#!.*sh\b", script):
                for name in re.findall(r"\$\{?(\w++)(?!:?[-=?+])", script):
                    if name in hidden and not variables.sets(script, name):
                        fix = f'write env.{name} = "${{{name}}}" to pass it on, or "" not to'
                        return f"{path} uses ${name}, which this user does not inherit ({fix})"
    return None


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
            # The error would quote a malformed reference, which may be a piece of the secret.
            stray = "$" in re.sub(r"\$\$|\$\{\w+[:}]", "", templates[name])
            env.fault(name, _STRAY_DOLLAR if stray and text.is_secret(name) else str(error))
            scope.defined[name] = variables.STAND_IN


def _flattened(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested tables: TOML reads `A.B = 1` as a table, but here it is the variable `A.B`."""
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
    variables.refuse_foreign(script)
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
        reset=source.get("reset", scope.expanded(text.parse_duration), default.reset),
        limit=source.get("limit", scope.expanded(table.whole(0))),
    )
    if "first" in source.data and backoff.first > backoff.max:
        source.fault("first", 'is longer than "max"')
    return backoff


def read_hooks(source: Table, scope: Scope, command: Words) -> Hooks:
    return Hooks(
        before_start=source.get("before_start", command, ()),
        after_stop=source.get("after_stop", command, ()),
        timeout=source.get("timeout", scope.expanded(table.positive), Hooks().timeout),
    )


def read_stop_times(source: Table, scope: Scope) -> Stop:
    """Read `timeout` and `drain_timeout`, the keys of `stop` that Ray takes too."""
    default, duration = Stop(), scope.expanded(text.parse_duration)
    stop = Stop(
        timeout=source.get("timeout", scope.expanded(_stop_timeout), default.timeout),
        drain_timeout=source.get("drain_timeout", duration, default.drain_timeout),
    )
    named = bool({"timeout", "drain_timeout"} & source.data.keys())
    return replace(stop, pinned=named and stop == default)


def _stop_timeout(value: object) -> float:
    if not (seconds := text.parse_duration(value)):
        raise ValueError('0 would be SIGKILL at once, and not "no limit" (write "1d", or "1ms")')
    return seconds


def _stop(source: Table, scope: Scope, hook: Words) -> Stop:
    return replace(
        read_stop_times(source, scope),
        scope=source.get("scope", scope.expanded(table.choice(get_args(StopScope))), Stop().scope),
        signal=source.get("signal", scope.expanded(text.parse_signal), Stop().signal),
        drain=source.get("drain", hook, ()),
    )
