"""Prepares `ray start`: waits for the head, and chooses the token, the ports and the arguments."""

import asyncio
import contextlib
import os
import shutil
import socket
import time
from collections.abc import Mapping, Sequence

import psutil
from msgspec.structs import replace

from nodectl.config import ray_command
from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Kind
from nodectl.core.pacing import backoff
from nodectl.engine import blocking
from nodectl.engine.backend import Command, RefusedError
from nodectl.host.folder import Folder
from nodectl.ray.rpc import CallError
from nodectl.ray.run import RayRun
from nodectl.ray.settings import ENVIRONMENT, LOOPBACK
from nodectl.ray.start import durable, ports, tables
from nodectl.ray.start.ports import Claims

JOINING = "joining"
"""The claim that serializes joins: nodes that share a session folder race for socket names."""
_TOKEN = "token"
_TURN = 60.0
_HEAD_TIMEOUT = 3.0
_SHORTEST_GAP = 0.5
_LONGEST_GAP = 5.0


async def prepare(run: RayRun, claims: Claims, folder: Folder) -> Command:
    """Wait until `ray start` can run, and return its command."""
    ray, settings, seed = run.spec, run.settings, folder.path
    try:
        await settings.credentials()
    except ValueError as error:
        is_slow = isinstance(error.__cause__, TimeoutError)
        raise RefusedError(str(error), Kind.NOT_LAUNCHED if is_slow else Kind.REJECTED) from None
    if ray.address:
        await _await_head(run, seed)
        await claims.wait_for(JOINING, _TURN)
    else:
        await _ensure_token(run, claims)
    args, env = ray.args, {}
    if ray.interface:
        address = await _await_address(run, ray.interface)
        args, env = (
            (*args, f"--node-ip-address={address}"),
            LOOPBACK if address == "127.0.0.1" else {},
        )
    elif why := ports.node_ip_warning(args):
        run.context.record("warning", why)
    if ray.private:
        args = ray_command.merge(
            ["--head", "--node-ip-address=127.0.0.1", "--disable-usage-stats"], args
        )
        env = {**LOOPBACK, "RAY_USAGE_STATS_ENABLED": "0"}
    env = env | {k: v for k, v in ENVIRONMENT.items() if k not in settings.env}
    args = (*args, *_sizes(args, run.context.service.spec.cgroup_limits))
    try:
        moved, variables = ports.assign(
            args, settings.env, not ray.address, ray.private, claims, seed
        )
    except ports.PortTakenError as error:
        raise RefusedError(str(error)) from None
    if stored := tables.of(run.context.service.spec, folder):
        await durable.open_tables(run, stored, claims)
        env |= stored.environment
    elif run.is_head:
        await durable.set_aside_if_dropped(run, folder)
    await run.keep_token()
    flags = text.command_line([*args, *moved])
    run.save(replace(run.state, flags=flags, keeps_state=run.is_head and run.keeps_state))
    argv = (*run.context.service.spec.command, "start", *args, *moved)
    return await run.command(argv, env | variables)


async def _await_address(run: RayRun, interface: str) -> str:
    """Wait until the interface has an address, which at boot it may not, and return that."""
    while True:
        known = psutil.net_if_addrs()
        if interface not in known:
            there = text.listing(sorted(known), 10)
            raise RefusedError(text.printable(f'there is no interface "{interface}", only {there}'))
        for family in (socket.AF_INET, socket.AF_INET6):  # "%" marks a link-local address.
            for one in known[interface]:
                if one.family == family and "%" not in one.address:
                    return one.address
        run.context.post(
            e.Delayed(run.context.run, f"the interface {interface} has no address yet")
        )
        await asyncio.sleep(_SHORTEST_GAP)


def _sizes(args: Sequence[str], limits: Mapping[str, str]) -> list[str]:
    if not limits:
        return []
    given = {
        name: ray_command.value(args, name) or ""
        for name in map(ray_command.name, ray_command.split(args))
    }
    shm = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    return size_flags(limits, given, os.cpu_count() or 1, psutil.virtual_memory().total, shm)


async def _await_head(run: RayRun, seed: str) -> None:
    failures, address = 0, run.gcs.address
    while True:
        try:
            # In Ray 2.9, a worker that registers before the head's raylet fails the head's start.
            if await run.gcs.has_nodes(_HEAD_TIMEOUT):
                return
            failures, how = 0, "still starting"
        except CallError as error:
            if error.refused and not blocking.shortage():  # EMFILE can hide the token file.
                raise RefusedError(f"cannot join {address}: {error}", Kind.REJECTED) from None
            failures, how = failures + 1, f"away ({error})"
        gap = backoff(_SHORTEST_GAP, _LONGEST_GAP, failures, f"{seed} {time.monotonic()}")
        why = f"the head at {address} is {how}; next try in {text.duration(gap)}"
        run.context.post(e.Delayed(run.context.run, why))
        await asyncio.sleep(gap)


async def _ensure_token(run: RayRun, claims: Claims) -> None:
    context, settings = run.context, run.settings

    async def is_missing() -> bool:
        with contextlib.suppress(ValueError):
            return settings.may_need_token and not (await settings.credentials()).token
        return False

    if context.has_helper(_TOKEN) or await is_missing():
        await claims.wait_for(_TOKEN, _TURN)  # Two heads must not each generate a token.
    if context.has_helper(_TOKEN) or await is_missing():
        # `get-auth-token` prints the token, so its output is discarded. A failure is ignored:
        # either this Ray has no tokens, or `ray start` will report the error.
        argv = (*context.service.spec.command, "get-auth-token", "--generate")
        command = await run.command(argv, {})
        await context.run_helper(_TOKEN, command, time.monotonic() + _TURN, discard_stdout=True)
        run.save(replace(run.state, made_token=not await is_missing()))
    claims.release(_TOKEN)


STORE_SHARE = 0.3
"""Ray's default for the object store's share of the memory."""
_SMALLEST_STORE = 75 << 20
_STORE_WITHOUT_SHM = 10**10
"""Up to this size, Ray accepts a store that does not fit into /dev/shm."""


def size_flags(
    limits: Mapping[str, str], given: Mapping[str, str], cores: int, memory: int, shm: int
) -> list[str]:
    """Return the flags of `ray start` that follow from `limits`, less those that are `given`.

    `limits` has the content of cgroup files. `cores`, `memory` and `shm` are the machine's.
    """
    sizes: dict[str, int] = {}
    if cpu := limits.get("cpu.max"):
        quota, period = map(int, cpu.split())
        if quota < cores * period:
            sizes["--num-cpus"] = max(quota // period, 1)
    if (limit := int(limits.get("memory.max", memory))) < memory:
        share = min(limit * STORE_SHARE, max(shm * 0.95, _STORE_WITHOUT_SHM))
        typed = given.get("--object-store-memory", "")
        store = int(typed) if typed.isdecimal() else max(int(share), _SMALLEST_STORE)
        sizes |= {"--object-store-memory": store, "--memory": max(limit - store, limit // 10)}
    return [f"{name}={value}" for name, value in sizes.items() if name not in given]
