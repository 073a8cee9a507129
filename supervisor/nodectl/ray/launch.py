"""All that comes before `ray start`: the head to join, the token, the ports, the arguments."""

import asyncio
import time

from nodectl.config import flags
from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Kind
from nodectl.core.spec import RaySpec
from nodectl.engine.driver import RefusedError
from nodectl.engine.runner import Runner
from nodectl.ray import ports
from nodectl.ray.errors import CallError
from nodectl.ray.ports import Claims
from nodectl.ray.rpc import Gcs
from nodectl.ray.settings import LOOPBACK, Settings

JOINING = "joining"
"""Nodes that share a session folder race for socket names in it, so they take turns to start."""
_TURN = 60.0
_HEAD_TIMEOUT = 3.0
_SHORTEST_GAP = 0.5
_LONGEST_GAP = 5.0


async def prepare(
    runner: Runner, ray: RaySpec, settings: Settings, claims: Claims
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return the command, and the variables to add."""
    try:
        settings.tls()
    except ValueError as error:
        raise RefusedError(str(error), Kind.REJECTED) from None
    if ray.address:
        await _await_head(runner, ray.address, settings)
        await claims.wait_for(JOINING, _TURN)
    else:
        await _ensure_token(runner, settings, claims)
    args, env = ray.args, {}
    if ray.private:
        args = flags.merge(["--head", "--node-ip-address=127.0.0.1", "--disable-usage-stats"], args)
        env = {**LOOPBACK, "RAY_USAGE_STATS_ENABLED": "0"}
    seed = runner.engine.folder.path
    try:
        moved, variables = ports.assign(
            args, settings.env, not ray.address, ray.private, claims, seed
        )
    except ports.PortTakenError as error:
        raise RefusedError(str(error)) from None
    return (*runner.spec.command, "start", *args, *moved), env | variables


async def _await_head(runner: Runner, address: str, settings: Settings) -> None:
    gap = _SHORTEST_GAP
    while True:
        try:
            # In Ray 2.9, a worker that registers before the head's raylet fails the head's start.
            if await Gcs(address, settings).nodes(_HEAD_TIMEOUT):
                return
            gap, how = _SHORTEST_GAP, "still starting"
        except CallError as error:
            if error.refused:
                raise RefusedError(f"cannot join {address}: {error}", Kind.REJECTED) from None
            how = f"away ({error})"
        why = f"the head at {address} is {how}; next try in {text.duration(gap)}"
        runner.engine.post(e.Delayed(runner.run, why))
        await asyncio.sleep(gap)
        gap = min(gap * 2, _LONGEST_GAP)


async def _ensure_token(runner: Runner, settings: Settings, claims: Claims) -> None:
    if not settings.may_need_token or settings.token():
        return
    await claims.wait_for("token", _TURN)  # Two heads must not each write their own.
    if not settings.token():
        # It prints the token, hence no standard output. If it fails, this Ray has no tokens,
        # or `ray start` is about to say what is wrong.
        argv = (*runner.spec.command, "get-auth-token", "--generate")
        await runner.run_helper(argv, time.monotonic() + _TURN, "token", discard_stdout=True)
        if settings.token():
            where = settings.token_source
            runner.record(
                "notice", f"Ray generated a token in {where}; nodes that join need a copy"
            )
    claims.release("token")
