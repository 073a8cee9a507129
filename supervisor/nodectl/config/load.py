"""Reads a node's whole config, and checks that its services fit together."""

import itertools
import os
import re
import tomllib
import urllib.parse
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from nodectl.config import files, limits, ray, services, table
from nodectl.config.table import ConfigError, Notes, Table
from nodectl.config.variables import Scope
from nodectl.core import order, text
from nodectl.core.records import EventKind
from nodectl.core.spec import (
    Containment,
    Invocation,
    LogCap,
    NodeSpec,
    OnEvent,
    Preemption,
    Provider,
    Reactions,
    ServiceSpec,
    Sources,
)

MOST_INSTANCES = 2000
_LARGEST_EXPANSION = 16 << 20
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){200}""")
_LOOKALIKES = {
    "curly quotes": "\u2018\u2019\u201c\u201d",
    "an invisible character": "\xa0\u200b\ufeff",
}
COMMAND = "command"
"""The name of the service that `run -- COMMAND` adds."""


class Reading(NamedTuple):
    """The result of loading a valid config."""

    spec: NodeSpec
    sources: Sources | None
    warnings: list[str]
    notes: Notes


def load(invocation: Invocation) -> Reading:
    """Read the config file and apply the flags. Raises one `ConfigError` with every fault."""
    faults: list[str] = []
    given, notes = invocation.config, Notes()
    if given and (link := invocation.link):
        invocation = replace(invocation, config=files.rebased(given, link, os.path.realpath(link)))
    path = invocation.config
    if path and invocation.found and (why := files.why_untrusted(path)):
        raise ConfigError([why])
    found = Sources(files.real_folder(path), notes.files) if path else None
    try:
        content, data = _parse(path)
        notes.files[given or ""] = files.checksum(content)
        spec = read(Table(data, path or "", "", faults, notes), invocation)
    except RecursionError:
        raise ConfigError([f"{path}: is nested too deeply"]) from None
    if faults:
        raise ConfigError(faults)
    return Reading(spec, found, table.for_people(notes.warnings), notes)


def _parse(path: str | None) -> tuple[str, dict[str, Any]]:
    try:
        content = files.read_text(path) if path else ""
        # tomllib takes quadratic time and memory for a key with hundreds of dots.
        if _ENDLESS_KEY.search(content):
            raise RecursionError
        return content, tomllib.loads(content, parse_float=table.Decimal)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError([f"{path}: is not valid TOML: {error}{_hint(content, error)}"]) from None
    except ValueError as error:
        raise ConfigError([f"{path}: {error}"]) from None


def _hint(content: str, error: tomllib.TOMLDecodeError) -> str:
    """A hint for a TOML error that is hard to see, such as curly or missing quotes, or nothing."""
    place = re.search(r"at line (\d+)", str(error))
    line = content.split("\n")[int(place[1]) - 1 if place else -1]
    for what, characters in _LOOKALIKES.items():
        if set(characters) & set(line):
            return f"; the line holds {what}"
    if re.search(r"=\s*+(?:[A-Za-z/~$]|[\d.]++[A-Za-z:])", re.sub(r'"[^"]*"', '""', line)):
        return "; text needs quotes, and true and false are in lower case"
    return ""


def read(root: Table, invocation: Invocation) -> NodeSpec:
    """Build the spec from parsed TOML. Faults are collected in `root`, and not raised."""
    node = root.table("node")
    scope = _scope(root, invocation)
    log = limits.read_log(node.table("log"), scope, LogCap())
    found = _read_ray(root, invocation, log) + _read_services(root, invocation, log)
    _check_together(root, found, invocation)
    specs = [spec for spec, _ in found]
    if invocation.command:
        specs.append(_command(root, specs, invocation))

    def setting(key: str, parse: Any, default: str, override: str | None, origin: str) -> Any:
        configured = node.get(key, scope.expanded(parse), default)
        try:
            return parse(override) if override else configured
        except ValueError as error:
            root.fault_outside(f"{origin}: {error}")
            return configured

    default, variable = NodeSpec(()), "NODECTL_CONTAINMENT"
    containments = table.choice(get_args(Containment))
    spec = NodeSpec(
        services=tuple(specs),
        http=setting("http", _endpoint, default.http, invocation.http, "--http"),
        grpc=setting("grpc", _endpoint, default.grpc, invocation.grpc, "--grpc"),
        containment=setting(
            "containment", containments, "auto", invocation.env.get(variable), variable
        ),
        reactions=_read_reactions(node, scope),
    )
    if spec.http == spec.grpc != default.grpc and text.parse_address(spec.grpc)[1]:
        node.fault("grpc", 'is the address of "http" too (each needs a port of its own)')
    if alert := spec.reactions.on_event:
        as_service = ServiceSpec("", "", alert.command, directory=alert.directory)
        if fault := services.missing(as_service, invocation.env):
            node.table("on_event").fault("command", fault[1])
    root.close()
    return spec


def _endpoint(value: object) -> str:
    return text.join_address(*text.parse_address(value))


def _scope(root: Table, invocation: Invocation, /, **defined: str) -> Scope:
    folder = os.path.dirname(invocation.config) if invocation.config else invocation.cwd
    scope = Scope(invocation.env, folder, root.notes.used)
    scope.defined |= defined
    return scope


def _read_ray(root: Table, invocation: Invocation, log: LogCap) -> list[tuple[ServiceSpec, Table]]:
    source = root.table("ray")
    if "ray" not in root.data and invocation.config and not invocation.ray_words:
        if invocation.durable:
            root.fault("", "has no [ray], so there is no head for --durable")
        return []
    spec = ray.read_ray(source, _scope(root, invocation), log, invocation)
    if spec.ray and spec.ray.private and invocation.config and "ray" not in root.data:
        word = invocation.ray_words[0].partition("=")[0]
        root.fault("", f"has no [ray], and {word} is not nodectl's (for Ray, add --head)")
    return [(replace(spec, named_ray="executable" in source.data), source)]


def _read_services(
    root: Table, invocation: Invocation, log: LogCap
) -> list[tuple[ServiceSpec, Table]]:
    every = root.table("services")
    found: list[tuple[ServiceSpec, Table]] = []
    room = _LARGEST_EXPANSION
    for group in every.data:
        source = every.table(group)
        try:
            if text.parse_name(group) == ray.NAME:
                raise ValueError('the name "ray" belongs to [ray]')
        except ValueError as error:
            every.fault("", str(error))
        if not isinstance(every.data[group], dict):
            continue
        replicas = source.get("replicas", _scope(root, invocation).expanded(table.whole(1)))
        if len(found) + (replicas or 1) + ("ray" in root.data) > MOST_INSTANCES:
            source.refuse(f"a node runs at most {MOST_INSTANCES:,} instances")
        earlier_faults = root.fault_count
        for replica in range(replicas or 1):
            name = f"{group}.{replica}" if replicas else group
            scope = _scope(root, invocation, NODECTL_SERVICE=name, NODECTL_REPLICA=str(replica))
            found.append((services.read_service(source, name, group, scope, log), source))
            if replica == 0 and (room := room - len(repr(found[-1][0])) * (replicas or 1)) < 0:
                source.refuse("with replicas and variables filled in, the config is over 16 MiB")
            if root.fault_count > earlier_faults:  # The other replicas would only repeat them.
                break
    return found


def _check_together(
    root: Table, found: list[tuple[ServiceSpec, Table]], invocation: Invocation
) -> None:
    after = order.graph(spec for spec, _ in found)
    last = {spec.group for spec, _ in found if spec.essential and spec.type == "oneshot"}
    pid_files: dict[str, ServiceSpec] = {}
    for spec, source in found:
        other = (
            pid_files.setdefault(os.path.realpath(spec.pid_file), spec) if spec.pid_file else spec
        )
        if other.group != spec.group:
            source.fault("pid_file", f'is that of "{other.group}" too (each needs its own)')
        elif other is not spec:
            source.fault("pid_file", "is the same for every replica (put ${NODECTL_REPLICA} in it)")
        if spec.name not in (spec.group, f"{spec.group}.0"):
            continue
        if spec.user and (why := services.withheld(spec, invocation.env)):
            source.fault("user", why)
        for earlier in spec.after:
            key = "restart_with" if earlier in spec.restart_with else "after"
            if earlier not in after:
                source.fault(key, f'no service is named "{earlier}"{source.hint(earlier, after)}')
            elif earlier in last:
                source.fault(key, f'"{earlier}" is an essential oneshot, so it ends the node')
        # A missing program or folder is a fault only for a required service that starts first:
        # whatever runs earlier could create it. A missing helper is only a warning of `check`.
        first = spec.autostart and not (spec.after or spec.hooks.before_start)
        certain = spec.command and spec.required and first
        if certain and (fault := services.missing(spec, invocation.env)) and "." not in fault[0]:
            source.fault("executable" if spec.ray and fault[0] == "command" else fault[0], fault[1])
    if cycle := order.cycle(after):
        root.fault("services", _describe_cycle(cycle, {spec.group: spec for spec, _ in found}))
    if not (root.data.get("services") or found or invocation.command):
        root.fault("", "has nothing to run (add [ray] or [services.NAME])")


def _describe_cycle(cycle: list[str], specs: dict[str, ServiceSpec]) -> str:
    links = [
        ("restart_with" if earlier in specs[later].restart_with else "after", earlier)
        for later, earlier in itertools.pairwise(cycle)
    ]
    keys = sorted({key for key, _ in links})
    subject = '"after" and "restart_with" form' if keys[1:] else f'"{keys[0]}" forms'
    why = '"restart_with" also means "after", so ' if "restart_with" in keys else ""
    chain = " ".join([cycle[0], *itertools.chain(*links)])
    return f"{subject} a cycle: {chain} ({why}none of them could start; remove one link)"


def _command(root: Table, others: list[ServiceSpec], invocation: Invocation) -> ServiceSpec:
    """The service for the COMMAND of `run`, which starts after every required service."""
    spec = ServiceSpec(
        name=COMMAND,
        group=COMMAND,
        command=invocation.command,
        directory=invocation.cwd,
        attached=True,
        after=tuple(dict.fromkeys(o.group for o in others if o.required and o.autostart)),
        essential=True,
        restart="never",
    )
    if any(other.group == COMMAND for other in others):
        root.fault("services", f'the name "{COMMAND}" is taken by the COMMAND of `run`')
    if "/" not in spec.command[0] and (fault := services.missing(spec, invocation.env)):
        root.fault_outside(fault[1])
    return spec


def _read_reactions(node: Table, scope: Scope) -> Reactions:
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

    found = OnEvent(
        command=source.get("command", scope.command, ()),
        directory=scope.folder,
        kinds=source.get("kinds", kinds, ()),
        timeout=source.get("timeout", scope.expanded(table.positive), OnEvent((), "").timeout),
    )
    return found if found.command else None


def _preemption(node: Table, scope: Scope) -> Preemption | None:
    source, default = _section(node, "preemption", "provider"), Preemption("gcp")
    provider = source.get("provider", scope.expanded(table.choice(get_args(Provider))))
    endpoint = source.get("endpoint", scope.expanded(_metadata_endpoint), default.endpoint)
    notice = source.get("notice", scope.expanded(table.positive), default.notice)
    if "notice" in source.data and provider not in ("gcp", None):
        source.fault("notice", f'is for "gcp" alone: a notice from "{provider}" has its own time')
    return Preemption(provider, endpoint, notice) if provider else None


def _metadata_endpoint(value: object) -> str:
    """Parse `http://HOST:PORT`, in which the scheme and the port are optional."""
    written = table.string(value).strip()
    try:
        url = urllib.parse.urlsplit(written if "://" in written else f"http://{written}")
        plain = url.path in ("", "/") and not (url.query or url.fragment or "@" in url.netloc)
        host, port = url.hostname or "", 80 if url.port is None else url.port
        if url.scheme == "http" and plain and host and port and not host.isdigit():
            return text.join_address(*text.parse_address(text.join_address(host, port)))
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
