"""Reads the `[ray]` table, and overrides it with the `ray start` flags on the command line."""

import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import get_args

from msgspec.structs import replace

from nodectl.config import auto_address, find, flags, probes, services, table
from nodectl.config.executable import beside_nodectl, real_rays
from nodectl.config.table import Table
from nodectl.config.variables import Scope
from nodectl.core import units
from nodectl.core.spec import Interrupt, Invocation, LogCap, RaySpec, ServiceSpec, Stop

NAME = "ray"
_GCS_PORT = 6379
SOCKET_PATH = 107
"""The most bytes that Linux allows in the path of a Unix socket."""
_SHORTEST_SOCKET = "/session_2030-01-31_14-00-00_000000_1/sockets/plasma_store"
_NOT_INSTALLED = (
    "Ray is not installed: there is no `ray` beside nodectl or on PATH."
    f" Get it with `{sys.executable} -m pip install 'ray[default]'`,"
    " or name one with `executable` in [ray]"
)


def read_ray(source: Table, scope: Scope, log: LogCap, invocation: Invocation) -> ServiceSpec:
    """Build the spec of the service `ray`. `log` holds the node's default log caps."""
    spec = services.read_shared(source, NAME, NAME, scope, log)
    typed = invocation.ray_words
    words = _configured_words(source, scope, overridden=_has_role(typed))
    words = flags.merge(flags.without(words, *(_ROLES if _has_role(typed) else ())), typed)
    if flags.value(words, "--block") is not None:
        spec = replace(spec, essential=True, required=True, restart="never")
    words = flags.without(words, "--block")
    default = RaySpec(())
    address = _head_to_join(source, words, invocation.env | spec.env)
    if address and address != flags.value(words, "--address"):
        words = flags.merge(words, [f"--address={address}"])  # Ray needs the port spelt out.
    ray = RaySpec(
        args=words,
        address=address,
        private=not _has_role(words),
        watch=probes.read_timing(source.table("live"), scope, default.watch),
        retention=source.get("retention", scope.expanded(units.duration)),
    )
    declined = source.get("head", scope.expanded(table.boolean)) is False
    if ray.private and declined and "address" not in source.data:
        source.fault("head", 'is false, so an "address" to join is needed')
    _check_host(source, spec, ray, invocation)
    executable = source.get("executable", scope.command) or _find_ray(spec, invocation)
    if not executable and "executable" not in source.data:
        source.fault("", _NOT_INSTALLED)
    if "directory" not in source.data:
        spec = replace(spec, directory=_default_directory(spec.directory, invocation))
    return replace(
        spec,
        command=executable,
        type="forking",
        ray=ray,
        stop=_stop(source.table("stop"), scope),
        hooks=services.read_hooks(source.table("hooks"), scope, scope.command),
    )


def _default_directory(folder: str, invocation: Invocation) -> str:
    """Return Ray's folder. A link stays in it, so that moving the link does not restart Ray."""
    link = invocation.link
    if invocation.ray_words:
        # A relative path in a typed flag counts from where it was typed, as with `ray start`.
        return invocation.env["PWD"] if link else invocation.cwd
    return find.rebased(folder, os.path.realpath(link), link) if link else folder


def _stop(source: Table, scope: Scope) -> Stop:
    stop, orders = services.read_stop_times(source, scope), table.choice(get_args(Interrupt))
    waits = scope.expanded(table.boolean)
    return replace(
        stop,
        interrupt=source.get("interrupt", scope.expanded(orders), stop.interrupt),
        ignore_actors=source.get("ignore_actors", lambda value: _classes(value, scope), ()),
        wait_for_objects=source.get("wait_for_objects", waits, stop.wait_for_objects),
    )


def _classes(value: object, scope: Scope) -> tuple[str, ...]:
    names = tuple(map(scope.expand, table.strings(value)))
    for name in names:
        if not name or "." in name:
            raise ValueError(f'"{name}" is not the name of a class (write it without its module)')
    return names


def _check_host(source: Table, spec: ServiceSpec, ray: RaySpec, invocation: Invocation) -> None:
    """Refuse what Ray would accept, and then fail at or silently undo."""
    temp = flags.temp_dir(ray.args, invocation.env | spec.env)
    excess = len(os.fsencode(temp + _SHORTEST_SOCKET)) - SOCKET_PATH
    named = flags.value(ray.args, "--plasma-store-socket-name")
    if excess > 0 and not (ray.address or named):
        source.fault(
            "",
            f"the temp folder {temp} is {excess} bytes too long for Ray's sockets"
            " (choose a shorter --temp-dir or RAY_TMPDIR)",
        )
    if spec.cgroup_limits and flags.value(ray.args, "--enable-resource-isolation") is not None:
        source.fault(
            "limits",
            "would not hold, since --enable-resource-isolation moves Ray into cgroups of its own"
            " (use one or the other)",
        )


_ROLES = ("--head", "--address")


def _has_role(words: Sequence[str]) -> bool:
    return any(flags.value(words, role) is not None for role in _ROLES)


def _configured_words(source: Table, scope: Scope, overridden: bool) -> tuple[str, ...]:
    words = []
    if source.get("head", scope.expanded(table.boolean)):
        words.append("--head")
    # An address that a flag overrides is not expanded, so its variables need not be set.
    if address := source.get("address", table.string if overridden else scope.expanded(_address)):
        words.append(f"--address={address}")
    if resources := source.get("resources", lambda value: _resources(value, scope)):
        words.append(f"--resources={json.dumps(resources)}")
    return flags.merge(words, source.get("args", lambda value: _args(scope.words(value)), ()))


def _args(words: tuple[str, ...]) -> tuple[str, ...]:
    if words and not words[0].startswith("-"):
        raise ValueError(f'"{words[0]}" is not a flag (write the words that follow `ray start`)')
    for name in map(flags.name, flags.split(words)):
        if " " in name:
            raise ValueError(f'"{name}" is one word (write "{"=".join(name.split(None, 1))}")')
    return words


def _head_to_join(source: Table, words: Sequence[str], env: Mapping[str, str]) -> str | None:
    address = flags.value(words, "--address")
    if address is None:
        return None
    if flags.value(words, "--head") is not None:
        source.fault("", "a node is either the head or joins an address, not both")
    try:
        return _address(auto_address.resolve(env, words) if address == "auto" else address)
    except ValueError as error:
        source.fault("address", str(error))
        return None


def _address(value: object) -> str:
    text = table.string(value).strip()
    if text == "auto":
        return text
    if "://" in text or not text:
        raise ValueError(f'"{text}" is not the address of a head (write "HOST:{_GCS_PORT}")')
    host, port = units.address(text if ":" in text else f"{text}:{_GCS_PORT}", default_host="")
    if not host:
        raise ValueError(f'"{text}" names no host')
    return units.join_address(host, port)


def _resources(value: object, scope: Scope) -> dict[str, float]:
    amounts = {}
    for name, amount in table.mapping(value).items():
        text = scope.expand(table.scalar(amount))
        try:
            number = float(text)
        except ValueError:
            number = -1
        if not 0 <= number < math.inf:
            raise ValueError(f'the amount of "{name}" must be a number from 0 up')
        amounts[name] = int(number) if number.is_integer() else number
    return amounts


def _find_ray(spec: ServiceSpec, invocation: Invocation) -> tuple[str, ...]:
    path = spec.env.get("PATH", invocation.env.get("PATH", os.defpath))
    found = invocation.ray or next(real_rays([*beside_nodectl(), *path.split(":")]), None)
    return (found,) if found else ()
