"""`doctor`: checks of the machine, the config and the node. None of them changes anything."""

import asyncio
import contextlib
import os
import resource
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

import click
import psutil

from nodectl.cli import accelerators, options, render
from nodectl.cli.options import json_option, node_options
from nodectl.config import ray_command
from nodectl.config.ray import SOCKET_PATH
from nodectl.control import locate, users
from nodectl.control.connection import Connection
from nodectl.control.errors import NodectlError
from nodectl.control.target import Target, load_config
from nodectl.core import text
from nodectl.core.answers import Status
from nodectl.core.spec import NodeSpec, RaySpec, ServiceSpec
from nodectl.engine.ports import is_free
from nodectl.linux import cgroups, procfs
from nodectl.observers.accelerators import holders
from nodectl.observers.disks import measure
from nodectl.observers.disks import rules as disks
from nodectl.ray import roles
from nodectl.ray.session import files
from nodectl.ray.settings import Settings
from nodectl.ray.start import ports
from nodectl.ray.start.launch import STORE_SHARE
from nodectl.store import state

_FILES_FOR_RAY = 8192
_LITTLE_DISK = 1 << 30
_LONGEST_SOCKET = "/session_2030-01-31_14-00-00_000000_4194304/sockets/plasma_store.1"


class Finding(NamedTuple):
    """The outcome of one check, and how to fix it if it is not ok."""

    check: str
    level: Literal["ok", "warning", "failed"]
    found: str
    fix: str | None = None


class Doctor:
    """Checks the running node, or if there is none, the node that `start` would launch."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._folder = target.folder
        self._daemon = Connection(target.folder)
        self._status: Status | None = None
        self._env = dict(os.environ)
        self._nofile = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._spec = NodeSpec(())

    def findings(self) -> Iterator[Finding]:
        """Run each check. The first loads the config, which the others use."""
        yield self._config()
        yield self._containment()
        if self._status and (warnings := self._status["warnings"]):
            fix = "mend what it names; `nodectl events` shows when it began"
            yield Finding("degraded", "warning", "\n".join(warnings), fix)
        disk = partial(_disk, limit=self._spec.reactions.disk_full)
        yield disk("state disk", self._folder.path, "free some, or choose another --state-dir")
        ray = next((spec for spec in self._spec.services if spec.ray), None)
        yield self._ports(ray.ray if ray else None)
        if ray and ray.ray:
            settings = Settings(self._env | ray.env, ray.directory)
            temp = ray_command.temp_dir(ray.ray.args, settings.env)
            yield _version(ray, settings)
            yield _token(ray.ray, settings)
            if why := ports.node_ip_warning(ray.ray.args):
                yield Finding("address", "warning", why, "correct it, or set `interface` in [ray]")
            running = self._status and self._status["ray"]
            if address := ray.ray.address or (running and running["address"]):
                yield asyncio.run(_head(address, settings))
            yield self._file_limit(ray)
            yield _shared_memory(ray.ray)
            yield disk("ray disk", temp, "run `nodectl prune`, or move it with --temp-dir")
            for spill in files.configured_spills(ray.ray.args, self._env | ray.env):
                fix = "free some, or move it with --object-spilling-directory"
                yield disk("spill disk", os.path.join(ray.directory, spill), fix)
            yield _socket_path(temp)
        yield self._other_ray()
        if present := holders.present():
            yield self._accelerators(sorted(present))

    def _config(self) -> Finding:
        with contextlib.suppress(NodectlError):
            self._status = self._daemon.status()
        if self._status and (stored := state.read(self._folder)):
            self._env = stored.launch.invocation.env
            self._nofile = next(
                (s, h) for n, s, h in stored.launch.limits if n == resource.RLIMIT_NOFILE
            )
            services = tuple(service.spec for service in stored.node.services.values())
            self._spec = NodeSpec(services, reactions=stored.reactions)
            return Finding("config", "ok", f"that of the running node {self._folder.name}")
        invocation = self._target.invocation()
        try:
            self._spec, _, warnings, _ = load_config(invocation)
        except NodectlError as error:
            return Finding("config", "failed", str(error), "mend that, then run doctor again")
        if warnings:
            return Finding("config", "warning", warnings[0], "see `nodectl check`")
        return Finding("config", "ok", invocation.config or "none, so a private Ray head")

    def _containment(self) -> Finding:
        if self._status:
            kind, note = self._status["containment"], self._status["containment_note"]
        elif self._spec.containment == "keeper":
            kind, note = "keeper", 'containment is set to "keeper"'
        else:
            try:
                kind, note = "cgroup", f"{cgroups.own()} is writable"
            except cgroups.CgroupError as error:
                kind, note = "keeper", str(error)
        if kind == "cgroup":
            return Finding("containment", "ok", f"cgroup: {note}")
        limited = any(spec.cgroup_limits for spec in self._spec.services)
        return Finding(
            "containment",
            "failed" if limited or self._spec.containment == "cgroup" else "warning",
            f"keeper, since {note}",
            "none is needed for stops; for limits and OOM evidence, `nodectl systemd install`",
        )

    def _ports(self, ray: RaySpec | None) -> Finding:
        if self._status:
            return Finding(
                "ports", "ok", f"held by the running node: {render.endpoints(self._status)}"
            )
        wanted = {
            f"node.{key}": text.parse_address(getattr(self._spec, key))[1]
            for key in ("http", "grpc")
        }
        wanted |= ports.pinned(ray.args, not ray.address, ray.private) if ray else {}
        wanted = {name: port for name, port in wanted.items() if port}
        taken = [
            f"{port} ({name}) is held by {ports.holder(port)}"
            for name, port in wanted.items()
            if not is_free(port)
        ]
        if taken:
            return Finding("ports", "failed", "\n".join(taken), "stop the holder, or pin another")
        free = ", ".join(map(str, wanted.values()))
        return Finding("ports", "ok", f"free: {free}" if free else "none is pinned")

    def _file_limit(self, ray: ServiceSpec) -> Finding:
        limit = ray.limits.get("nofile", ray.soft_file_limit(*self._nofile)) or self._nofile[1]
        if limit >= _FILES_FOR_RAY:
            return Finding("file limit", "ok", str(limit))
        found = f"{limit}, which a busy raylet can exhaust"
        fix = 'set limits = { nofile = "max" } in [ray]' if limit < self._nofile[1] else None
        return Finding("file limit", "warning", found, fix or "raise `ulimit -Hn` or LimitNOFILE=")

    def _accelerators(self, present: list[str]) -> Finding:
        if found := accelerators.in_words(accelerators.foreign_holders(self._folder)):
            fix = "nodectl leaves them alone; if they are leftovers, end them by PID"
            return Finding("accelerators", "warning", "\n".join(found), fix)
        whose = "no process" if os.geteuid() == 0 else "no process that you can see"
        told = f"{whose} outside this node holds {text.listing(present, 8)}"
        return Finding("accelerators", "ok", told)

    def _other_ray(self) -> Finding:
        table = procfs.scan()
        children = procfs.by_parent(table)
        node_of = {
            process.pid: folder
            for keeper in table
            if keeper.name == "nodectl-keeper" and (folder := locate.folder_of(keeper))
            for process in procfs.below(keeper.pid, children)
        }
        rays = [p for p in table if p.alive and roles.looks_like_ray(procfs.argv(p))]
        found = [
            render.process({"pid": p.pid, "command": text.command_line(procfs.argv(p))})
            for p in rays
            if p.pid not in node_of
        ]
        if not found:
            folders = [node_of[p.pid] for p in rays]
            siblings = sorted({f.name for f in folders if f.path != self._folder.path})
            told = text.printable(f"only that of other nodes: {text.listing(siblings)}")
            return Finding(
                "other ray", "ok", told if siblings else "no Ray process that is not this node's"
            )
        more = [f"and {len(found) - 10} more"] if len(found) > 10 else []
        fix = "nodectl leaves them alone; if they are leftovers, end them by PID"
        return Finding("other ray", "warning", "\n".join(found[:10] + more), fix)


def _version(ray: ServiceSpec, settings: Settings) -> Finding:
    command = text.command_line(ray.command)
    try:
        done = subprocess.run(
            [*ray.command, "--version"],
            env=settings.env,
            cwd=ray.directory,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
            check=False,
        )
        said = done.stdout + done.stderr
    except (OSError, subprocess.TimeoutExpired) as error:
        said = str(error)
    if not (version := ray_command.VERSION.search(said)):
        found = ": ".join([f"{command} does not run", *text.last_lines(said, 1)])
        return Finding("ray", "failed", found, "pip install 'ray[default]'")
    if (int(version[2]), int(version[3])) < (2, 9):
        return Finding(
            "ray", "warning", f"{version[1]} is older than any tried", "use 2.9 or later"
        )
    return Finding("ray", "ok", f"{version[1]} ({command})")


def _token(ray: RaySpec, settings: Settings) -> Finding:
    source = settings.token_source
    if not settings.may_need_token:
        return Finding("token", "ok", "none: RAY_AUTH_MODE is disabled")
    if not settings.read_token():
        if not ray.address:
            return Finding(
                "token", "ok", f"none yet: if Ray needs one, `start` has it made in {source}"
            )
        return Finding(
            "token", "warning", f"none in {source}", "if the head has one, copy it there"
        )
    if os.path.isfile(source) and os.stat(source).st_mode & 0o044:
        return Finding("token", "warning", f"others can read {source}", f"chmod 600 {source}")
    if "RAY_AUTH_MODE" not in settings.env:
        source += "; Ray 2.56 and older ignore it, unless RAY_AUTH_MODE=token is set"
    return Finding("token", "ok", f"in {source}")


async def _head(address: str, settings: Settings) -> Finding:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from nodectl.ray.rpc import CallError, Gcs, Login

    try:
        nodes = await Gcs(address, Login(settings)).nodes(3.0)
    except CallError as error:
        fix = "start the head, and check the address and any firewall on the way"
        return Finding(
            "head",
            "failed",
            f"{address}: {error}",
            "use the head's credentials" if error.refused else fix,
        )
    return Finding("head", "ok", f"{address} answers, and lists {text.counted(len(nodes), 'node')}")


def _shared_memory(ray: RaySpec) -> Finding:
    place = ray_command.value(ray.args, "--plasma-directory") or "/dev/shm"
    given = ray_command.value(ray.args, "--object-store-memory") or ""
    needed = int(given) if given.isdecimal() else STORE_SHARE * psutil.virtual_memory().available
    size = shutil.disk_usage(place).total if os.path.isdir(place) else 0
    found = f"{place} holds {text.size(size)}, and the object store takes {text.size(needed)}"
    if size >= needed:
        return Finding("shared memory", "ok", found)
    fix = "enlarge it (--shm-size, or an emptyDir of medium Memory), or lower --object-store-memory"
    return Finding("shared memory", "warning", found, fix)


def _disk(check: str, path: str, fix: str, limit: float) -> Finding:
    existing = os.path.abspath(path)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK)):
        return Finding(
            check, "failed", f"{existing} is not a folder that can be written", "choose another"
        )
    free = (room := measure.measure(existing)).free
    found = f"{text.size(free)} free for {path}"
    if disks.is_full(room, limit, was_full=False):
        found += (
            f", and {room.share:.0%} of its {'inodes' if room.lacks_inodes else 'bytes'} in use"
        )
    elif free >= _LITTLE_DISK:
        return Finding(check, "ok", found)
    return Finding(check, "warning" if free else "failed", found, fix)


def _socket_path(temp: str) -> Finding:
    length = len(os.fsencode(temp + _LONGEST_SOCKET))
    found = f"up to {length} bytes under {temp}, and Linux allows {SOCKET_PATH}"
    if length <= SOCKET_PATH:
        return Finding("socket path", "ok", found)
    return Finding("socket path", "failed", found, "choose a shorter --temp-dir or RAY_TMPDIR")


_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@json_option
@node_options
def doctor(as_json: bool) -> int:
    """Check what makes nodes fail, and give the fix for each. It changes nothing.

    Exits 1 if a check fails. A warning is no failure.

    \b
    Example:
      nodectl doctor -c worker.toml
    """

    target = options.target()
    users.become_owner(target.folder)
    findings = list(Doctor(target).findings())
    if as_json:
        render.say_json([finding._asdict() for finding in findings])
    else:
        width = max(len(finding.check) for finding in findings)
        for check, level, found, fix in findings:
            mark = click.style(level.ljust(7), fg=_COLOURS[level])
            indent = "\n" + " " * (width + 11)
            lines = [*found.split("\n"), *([f"fix: {fix}"] if fix else [])]
            render.say(f"{mark}  {check.ljust(width)}  {indent.join(lines)}")
    return int(any(finding.level == "failed" for finding in findings))
