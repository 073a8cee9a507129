"""Reads the `[ray]` table, and overrides it with the `ray start` flags on the command line."""

import json
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import get_args

from msgspec.structs import replace

from nodectl.config import files, ray_command, services, table
from nodectl.config.ray_command import beside_nodectl, real_rays
from nodectl.config.table import Table
from nodectl.config.variables import Scope
from nodectl.core import text as units
from nodectl.core.spec import Interrupt, Invocation, LogCap, RaySpec, ServiceSpec, Stop
from nodectl.linux import fs, procfs

NAME = "ray"
_GCS_PORT = 6379
_DRAIN_TIMEOUT = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
_OWN_STORAGE = ("RAY_REDIS_ADDRESS", "RAY_gcs_storage", "RAY_gcs_storage_path")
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
    words = ray_command.merge(
        ray_command.without(words, *(_ROLES if _has_role(typed) else ())), typed
    )
    if blocks := ray_command.value(words, "--block") is not None:
        spec = replace(spec, essential=True, required=True, restart="never")
    words = ray_command.without(words, "--block")
    default = RaySpec(())
    address = _head_to_join(source, words, invocation.env | spec.env)
    if address and address != ray_command.value(words, "--address"):
        words = ray_command.merge(words, [f"--address={address}"])  # Ray needs the port spelt out.
    ray = RaySpec(
        args=words,
        address=address,
        private=not _has_role(words),
        watch=services.read_timing(source.table("live"), scope, default.watch),
        watch_is_set=bool(source.data.get("live")),
        retention=source.get("retention", scope.expanded(_retention)),
        uses_redis=bool((invocation.env | spec.env).get("RAY_REDIS_ADDRESS")),
        blocks=blocks and source.data.get("restart") != "never",
    )
    ray = replace(
        ray,
        durable=_durable(source, scope, spec, ray, invocation),
        interface=_interface(source, scope, ray, typed),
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
        stop=_stop(source.table("stop"), scope, invocation.env | spec.env),
        hooks=services.read_hooks(source.table("hooks"), scope, scope.command),
    )


def _durable(
    source: Table, scope: Scope, spec: ServiceSpec, ray: RaySpec, invocation: Invocation
) -> bool | str:
    def parse(value: object) -> bool | str:
        word = scope.expand(table.scalar(value)).strip().lower()
        if not (word in ("true", "false", ".", "~") or "/" in word):
            raise ValueError('must be true, false, or the path of a folder, such as "./tables"')
        return table.boolean(word) if word in ("true", "false") else scope.path(value)

    durable, env = (
        source.get("durable", parse, False) or invocation.durable,
        invocation.env | spec.env,
    )
    if not durable or (ray.address and _has_role(invocation.ray_words) and not invocation.durable):
        return False  # With `--address`, a worker node can share its head's config.
    own = [name for name in _OWN_STORAGE if env.get(name)]
    own += ["--system-config"] * (
        "gcs_storage" in (ray_command.value(ray.args, "--system-config") or "")
    )
    has_cloud = ray_command.value(ray.args, "--autoscaling-config")
    if ray.address:
        source.fault("durable", "is for a head, and this is a worker node")
    elif own:
        source.fault("durable", f"gives the GCS storage, and so does {own[0]} (keep one of them)")
    elif has_cloud and env.get("RAY_enable_autoscaler_v2", "").lower() not in ("0", "false"):
        why = "it would find the last head listed as dead, and end this machine"
        source.fault("durable", f"cannot go with Ray's autoscaler v2 (--autoscaling-config): {why}")
    elif durable is True and spec.user and spec.user.uid != os.geteuid():
        why = f"{spec.user.name} cannot enter the state folder"
        source.fault("durable", f"{why} (name a folder that this user can write)")
    return durable


def _interface(source: Table, scope: Scope, ray: RaySpec, typed: Sequence[str]) -> str | None:
    name = source.get("interface", scope.expanded(table.string))
    if name is None or ray_command.value(typed, "--node-ip-address") is not None:
        return None
    if not re.fullmatch(r"[^\s/]{1,15}", name) or re.fullmatch(r"[\d.]+", name):
        source.fault("interface", f'"{name}" is not the name of an interface, such as "eth0"')
    elif ray.private:
        source.fault("interface", 'a private head stays on loopback (set "head" or "address")')
    elif ray_command.value(ray.args, "--node-ip-address") is not None:
        source.fault("interface", "sets the address, and so does --node-ip-address (keep one)")
    return name


def _retention(value: object) -> float:
    written = table.scalar(value).strip()
    # From "0m" to "24m", the user is as likely to mean months as minutes.
    if not written[-1:].isalpha() or re.fullmatch(r"(1?\d|2[0-4])\s*(m|mo|months?)", written):
        raise ValueError('needs a unit that cannot be misread, as in "90d", "12h" or "3min"')
    return table.positive(value)


def _default_directory(folder: str, invocation: Invocation) -> str:
    """Return Ray's working directory. Symlinks stay, so repointing one does not restart Ray."""
    link = invocation.link
    if invocation.ray_words:
        # A path in a typed flag is relative to where it was typed, as with `ray start`.
        return invocation.env["PWD"] if link else invocation.cwd
    return files.rebased(folder, os.path.realpath(link), link) if link else folder


def _stop(source: Table, scope: Scope, env: Mapping[str, str]) -> Stop:
    stop, orders = services.read_stop_times(source, scope), table.choice(get_args(Interrupt))
    if _DRAIN_TIMEOUT in env and "drain_timeout" not in source.data:
        try:  # Ray reads it as seconds, and takes a negative number, like 0, as no drain.
            seconds = units.parse_duration(max(float(env[_DRAIN_TIMEOUT]), 0.0))
            pinned = stop.pinned or seconds == stop.drain_timeout
            stop = replace(stop, drain_timeout=seconds, pinned=pinned)
        except ValueError:
            fault = f'{_DRAIN_TIMEOUT} is "{env[_DRAIN_TIMEOUT]}", which is not a number of seconds'
            source.fault("drain_timeout", f"is not set, and {fault}")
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
    temp = ray_command.temp_dir(ray.args, invocation.env | spec.env)
    excess = len(os.fsencode(temp + _SHORTEST_SOCKET)) - SOCKET_PATH
    named = ray_command.value(ray.args, "--plasma-store-socket-name")
    if excess > 0 and not (ray.address or named):
        source.fault(
            "",
            f"the temp folder {temp} is {excess} bytes too long for Ray's sockets"
            " (choose a shorter --temp-dir or RAY_TMPDIR)",
        )
    if (
        spec.cgroup_limits
        and ray_command.value(ray.args, "--enable-resource-isolation") is not None
    ):
        source.fault(
            "limits",
            "would not hold, since --enable-resource-isolation moves Ray into cgroups of its own"
            " (use one or the other)",
        )


_ROLES = ("--head", "--address")


def _has_role(words: Sequence[str]) -> bool:
    return any(ray_command.value(words, role) is not None for role in _ROLES)


def _configured_words(source: Table, scope: Scope, overridden: bool) -> tuple[str, ...]:
    words = []
    if source.get("head", scope.expanded(table.boolean)):
        words.append("--head")
    # An address that a flag overrides is not expanded, so its variables need not be set.
    if address := source.get("address", table.string if overridden else scope.expanded(_address)):
        words.append(f"--address={address}")
    if resources := source.get("resources", lambda value: _resources(value, scope)):
        words.append(f"--resources={json.dumps(resources)}")
    return ray_command.merge(words, source.get("args", lambda value: _args(scope.words(value)), ()))


def _args(words: tuple[str, ...]) -> tuple[str, ...]:
    if words and not words[0].startswith("-"):
        raise ValueError(f'"{words[0]}" is not a flag (write the words that follow `ray start`)')
    if found := next((word for word in words if word.startswith(("#", "&", "|", ">"))), None):
        raise ValueError(f'"{found[0]}" is for a shell, and no shell reads these words')
    for name in map(ray_command.name, ray_command.split(words)):
        if " " in name:
            raise ValueError(f'"{name}" is one word (write "{"=".join(name.split(None, 1))}")')
    return words


def _head_to_join(source: Table, words: Sequence[str], env: Mapping[str, str]) -> str | None:
    address = ray_command.value(words, "--address")
    if address is None:
        return None
    if ray_command.value(words, "--head") is not None:
        source.fault("", "a node is either the head or joins an address, not both")
    try:
        return _address(_resolve_auto_address(env, words) if address == "auto" else address)
    except ValueError as error:
        source.fault("address", str(error))
        return None


def _address(value: object) -> str:
    text = table.string(value).strip()
    if text == "auto":
        return text
    if "://" in text or not text:
        raise ValueError(f'"{text}" is not the address of a head (write "HOST:{_GCS_PORT}")')
    host, port = units.parse_address(
        text if ":" in text else f"{text}:{_GCS_PORT}", default_host=""
    )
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


def _resolve_auto_address(env: Mapping[str, str], args: Sequence[str]) -> str:
    """Return the address of the head to join. Raises ValueError if there is none to be found."""
    if (given := env.get("RAY_ADDRESS", "")) not in ("", "auto"):
        return given
    path = f"{ray_command.temp_dir(args, env)}/ray_current_cluster"
    latest = fs.read_or_empty(path).decode(errors="replace").strip()
    running = _heads_of_local_raylets()
    if len(running) == 1 or (running and not latest):
        return min(running)
    if not latest:
        raise ValueError(
            f'"auto" finds no cluster: RAY_ADDRESS is not set, no raylet runs here, and there is'
            f' no {path} (write "HOST:PORT")'
        )
    return latest


def _heads_of_local_raylets() -> set[str]:
    raylets = [process for process in procfs.scan() if process.name == "raylet"]
    return {
        head for p in raylets if (head := ray_command.value(procfs.argv(p)[1:], "--gcs-address"))
    }
