"""Reads the keys of `[node]` that say how it reacts to events, to its disks and to its cloud."""

import urllib.parse
from typing import get_args

from nodectl.config import table
from nodectl.config.table import Table
from nodectl.config.variables import Scope
from nodectl.core import units
from nodectl.core.kinds import EventKind
from nodectl.core.spec import OnEvent, Preemption, Provider, Reactions


def read(node: Table, scope: Scope) -> Reactions:
    return Reactions(
        on_event=_on_event(node, scope),
        preemption=_preemption(node, scope),
        disk_full=node.get("disk_full", scope.expanded(_percentage), Reactions().disk_full),
    )


def _section(node: Table, key: str, needs: str) -> Table:
    def mapping(value: object) -> dict[str, object]:
        if isinstance(value, str | list):
            raise ValueError(f"must be a table (write {key} = {{ {needs} = … }})")
        return table.mapping(value)

    source = node.table(key, mapping)
    if isinstance(node.data.get(key), dict) and needs not in source.data:
        source.fault("", f'needs a "{needs}"')
    return source


def _on_event(node: Table, scope: Scope) -> OnEvent | None:
    source, kind = _section(node, "on_event", "command"), table.choice(get_args(EventKind))

    def kinds(value: object) -> tuple[str, ...]:
        if not (words := table.strings(value)):
            raise ValueError("is empty (leave it out to get every kind)")
        return tuple(kind(scope.expand(word)) for word in words)

    def command(value: object) -> tuple[str, ...]:
        try:
            return scope.command(value)
        except ValueError as error:
            fault = str(error).replace("set shell = true, or write a list", 'write ["sh", "-c", …]')
            raise ValueError(fault) from None

    found = OnEvent(
        command=source.get("command", command, ()),
        directory=scope.folder,
        kinds=source.get("kinds", kinds, ()),
        timeout=source.get("timeout", scope.expanded(table.positive), OnEvent((), "").timeout),
    )
    return found if found.command else None


def _preemption(node: Table, scope: Scope) -> Preemption | None:
    source, default = _section(node, "preemption", "provider"), Preemption("gcp")
    provider = source.get("provider", scope.expanded(table.choice(get_args(Provider))))
    endpoint = source.get("endpoint", scope.expanded(_endpoint), default.endpoint)
    notice = source.get("notice", scope.expanded(table.positive), default.notice)
    if "notice" in source.data and provider not in ("gcp", None):
        source.fault("notice", f'is for "gcp" alone: a notice from "{provider}" has its own time')
    return Preemption(provider, endpoint, notice) if provider else None


def _endpoint(value: object) -> str:
    """Parse `http://HOST:PORT`, in which the scheme and the port are optional."""
    written = table.string(value).strip()
    try:
        url = urllib.parse.urlsplit(written if "://" in written else f"http://{written}")
        plain = url.path in ("", "/") and not (url.query or url.fragment or "@" in url.netloc)
        host, port = url.hostname or "", 80 if url.port is None else url.port
        if url.scheme == "http" and plain and host and port and not host.isdigit():
            return units.join_address(*units.address(units.join_address(host, port)))
    except ValueError:
        pass
    raise ValueError(f'"{written}" is not an address such as "http://127.0.0.1:8169", with no path')


def _percentage(value: object) -> float:
    written = table.scalar(value).strip()
    try:
        if written.endswith("%") and 0 < (percent := float(written[:-1])) <= 100:
            return percent / 100
    except ValueError:
        pass
    raise ValueError(f'"{written}" is not a percentage up to 100, such as "90%"')
