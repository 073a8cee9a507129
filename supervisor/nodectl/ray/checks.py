"""Asks each part of Ray whether it is well, and acts on what `core/ray/health.py` makes of that."""

import asyncio
import contextlib
import math
import socket
import time

from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopRequest
from nodectl.core.ray import exits, healing, health, roles
from nodectl.core.ray.health import Activity
from nodectl.engine import shortage
from nodectl.engine.shortage import HinderedError
from nodectl.host import procfs
from nodectl.ray import components, heal, leftovers, logs
from nodectl.ray.rpc import CallError
from nodectl.ray.run import RayRun

_GCS_NOISE = 2


class Checks:
    def __init__(self, ray: RayRun) -> None:
        self._ray = ray
        self._listed_at = -math.inf

    async def repeat(self, name: str) -> None:
        ray = self._ray
        while True:
            began = time.monotonic()
            try:
                if fault := await self._ask(name, timeout := ray.setup.timing.timeout):
                    shortage.check_failure(began + 2 * timeout)  # A check makes two calls at most.
            except HinderedError as error:
                ray.context.hindered(name, str(error))
                await asyncio.sleep(ray.setup.timing.interval)
                continue
            ray.context.hindered(name, None)
            activity = self._activity(name) if fault else None
            ray.save(health.after_check(ray.state, name, fault, began, activity))
            if name in health.VITAL:
                await self._act_on_vital()
            elif why := health.why_frozen(ray.state, ray.setup, name, time.monotonic()):
                await self._act_on_frozen(name, why)
            gap = health.interval(ray.state, name, ray.setup, f"{ray.node_id} {began}")
            await asyncio.sleep(began + gap - time.monotonic())

    async def _act_on_vital(self) -> None:
        ray, context = self._ray, self._ray.context
        ray.report_readiness()
        if context.service.ready and ray.setup.is_head and ray.state.session:
            leftovers.offer_address(ray.state.session, ray.gcs.address)
        if not health.verdict(ray.state, ray.setup, time.monotonic()):
            return
        evidence = await context.evidence()
        if not (verdict := health.verdict(ray.state, ray.setup, time.monotonic())):
            return
        ended = Exit(Kind.UNRESPONSIVE, verdict.why)
        in_place = verdict.role == "raylet" and health.may_heal_raylet(ray.state, ray.setup)
        if not (in_place and heal.begin(ray, "raylet", ended, evidence)):
            context.save(replace(context.state, quote=logs.quote(ray.state, verdict.role)))
            context.give_up(exits.of_failed_checks(verdict.why, ray.state, ray.setup))

    async def _act_on_frozen(self, name: str, why: str) -> None:
        ray, ended = self._ray, Exit(Kind.UNRESPONSIVE, why)
        evidence = await ray.context.evidence()
        if name not in health.AGENTS:
            heal.begin(ray, name, ended, evidence)
            return
        # A raylet exits with either agent, so they can only be replaced together, and that must
        # not cost any work. The drain is for a task that has begun since we looked.
        members = ray.context.members()
        strangers = components.outside_clients(ray.state, members)
        unused = healing.is_unused(members, ray.roles(members), strangers, ray.state)
        if (
            unused
            and health.may_heal_raylet(ray.state, ray.setup)
            and not ray.state.drained_outside
        ):
            heal.begin(ray, "raylet", ended, evidence, StopRequest("nodectl"))

    def _activity(self, name: str) -> Activity | None:
        """Return how much a component or an agent is working."""
        if name in health.AGENTS:
            members = self._ray.context.members()
            pid = next((p.pid for p in members if roles.agent(p.argv) == name), None)
        else:
            component = self._ray.state.components.get(name)
            pid = component.identity[0] if component and name != "raylet" else None
        threads = procfs.threads(pid) if pid else {}
        # The GCS spreads its work over threads, and some use a little CPU at all times.
        # Each of the others works in its main thread.
        working = [thread for tid, thread in threads.items() if name == "gcs" or tid == pid]
        if not working:
            return None
        cpu, runnable = sum(t for _, t in working), any(state in "RD" for state, _ in working)
        return Activity(cpu, runnable, noise=_GCS_NOISE if name == "gcs" else 0)

    async def _ask(self, name: str, timeout: float) -> str | None:
        """Return why the check failed, or None if it passed."""
        ray = self._ray
        if name not in health.VITAL:
            return await components.ask(ray.state, name, timeout)
        try:
            if name == "raylet":
                await ray.raylet.check(timeout)
            elif name == "plasma":
                await self._ask_plasma(timeout)
            elif name == "gcs":
                await self._ask_gcs(timeout)
            else:
                leads = await ray.gcs.check_tables(timeout)
                ray.save(replace(ray.state, standby=not leads))
        except CallError as error:
            return str(error)
        return None

    async def _ask_gcs(self, timeout: float) -> None:
        ray = self._ray
        if not ray.state.joined:  # There is no raylet just now, and so no entry to ask for.
            await ray.gcs.has_nodes(timeout)
        elif health.needs_listing(ray.state, ray.setup, time.monotonic() - self._listed_at):
            await ray.fetch_listing(timeout)
            self._listed_at = time.monotonic()
        else:
            await ray.gcs.check(timeout)

    async def _ask_plasma(self, timeout: float) -> None:
        # The kernel accepts a connection for a frozen store. Only a live store closes it.
        ray = self._ray
        assert ray.state.raylet
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as store:
                store.connect(ray.state.raylet.store_socket)
                store.shutdown(socket.SHUT_WR)
                async with asyncio.timeout(timeout):
                    await asyncio.get_running_loop().sock_recv(store, 1)
        except TimeoutError:
            raise CallError(f"no answer in {text.duration(timeout)}") from None
        except ConnectionResetError:
            pass
        except OSError as error:
            shortage.check_error(error)
            raise CallError(error.strerror or str(error)) from None
        with contextlib.suppress(CallError):
            usage = await ray.raylet.store_usage(min(timeout, 1.0))
            ray.save(replace(ray.state, store=usage))
