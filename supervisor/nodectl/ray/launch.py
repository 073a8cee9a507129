"""All that comes before `ray start`: the head to join, the token, the ports, the arguments."""

import asyncio
import os
import shutil
import time
from collections.abc import Mapping, Sequence

import psutil

from nodectl.config import flags
from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Kind
from nodectl.core.ray import health, interrupt, sizes
from nodectl.engine import shortage
from nodectl.engine.driver import Command, RefusedError
from nodectl.ray import ports
from nodectl.ray.ports import Claims
from nodectl.ray.rpc import CallError
from nodectl.ray.run import RayRun
from nodectl.ray.settings import LOOPBACK

JOINING = "joining"
"""Nodes that share a session folder race for socket names in it, so they take turns to start."""
_TOKEN = "token"
_TURN = 60.0
_HEAD_TIMEOUT = 3.0
_SHORTEST_GAP = 0.5
_LONGEST_GAP = 5.0


async def prepare(run: RayRun, claims: Claims, seed: str) -> Command:
    """Wait until `ray start` can run, and return its command. `seed` chooses the spare ports."""
    ray, settings = run.spec, run.settings
    try:
        settings.tls()
    except ValueError as error:
        raise RefusedError(str(error), Kind.REJECTED) from None
    if ray.address:
        await _await_head(run, seed)
        await claims.wait_for(JOINING, _TURN)
    else:
        await _ensure_token(run, claims)
    args, env = ray.args, {}
    if ray.private:
        args = flags.merge(["--head", "--node-ip-address=127.0.0.1", "--disable-usage-stats"], args)
        env = {**LOOPBACK, "RAY_USAGE_STATS_ENABLED": "0"}
    env |= {k: v for k, v in interrupt.ENVIRONMENT.items() if k not in settings.env}
    args = (*args, *_sizes(args, run.context.service.spec.cgroup_limits))
    try:
        moved, variables = ports.assign(
            args, settings.env, not ray.address, ray.private, claims, seed
        )
    except ports.PortTakenError as error:
        raise RefusedError(str(error)) from None
    return Command((*run.context.service.spec.command, "start", *args, *moved), env | variables)


def _sizes(args: Sequence[str], limits: Mapping[str, str]) -> list[str]:
    if not limits:
        return []
    given = {name: flags.value(args, name) or "" for name in map(flags.name, flags.split(args))}
    shm = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    return sizes.flags(limits, given, os.cpu_count() or 1, psutil.virtual_memory().total, shm)


async def _await_head(run: RayRun, seed: str) -> None:
    failures, address = 0, run.gcs.address
    while True:
        try:
            # In Ray 2.9, a worker that registers before the head's raylet fails the head's start.
            if await run.gcs.has_nodes(_HEAD_TIMEOUT):
                return
            failures, how = 0, "still starting"
        except CallError as error:
            if error.refused and not shortage.current():  # A shortage hides the token.
                raise RefusedError(f"cannot join {address}: {error}", Kind.REJECTED) from None
            failures, how = failures + 1, f"away ({error})"
        gap = health.retry_gap(_SHORTEST_GAP, failures, f"{seed} {time.monotonic()}", _LONGEST_GAP)
        why = f"the head at {address} is {how}; next try in {text.duration(gap)}"
        run.context.post(e.Delayed(run.context.run, why))
        await asyncio.sleep(gap)


async def _ensure_token(run: RayRun, claims: Claims) -> None:
    context, settings = run.context, run.settings

    def is_due() -> bool:
        return context.has_helper(_TOKEN) or (settings.may_need_token and not settings.token())

    if is_due():
        await claims.wait_for(_TOKEN, _TURN)  # Two heads must not each write their own.
    if is_due():
        # It prints the token, so its output is discarded. If it fails, this Ray has no tokens,
        # or `ray start` is about to say what is wrong.
        command = Command((*context.service.spec.command, "get-auth-token", "--generate"), {})
        await context.run_helper(_TOKEN, command, time.monotonic() + _TURN, discard_stdout=True)
        if settings.token():
            where = settings.token_source
            context.record(
                "notice", f"Ray generated a token in {where}; nodes that join need a copy"
            )
    claims.release(_TOKEN)
