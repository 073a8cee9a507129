"""Reads the tables `ready` and `live`."""

import urllib.parse
from collections.abc import Callable

from nodectl.config import table
from nodectl.config.table import Table
from nodectl.config.variables import Scope
from nodectl.core import units
from nodectl.core.spec import Probe, ProbeKind, Timing

Words = Callable[[object], tuple[str, ...]]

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
    host, port = units.address(value)
    if not port:
        raise ValueError("nothing can listen on port 0")
    return units.join_address(host, port)


def _url(value: object) -> tuple[str, ...]:
    url = table.string(value).strip()
    try:
        parts = urllib.parse.urlsplit(url)
        _address(
            units.join_address(parts.hostname or "?", 80 if parts.port is None else parts.port)
        )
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
