"""Asks the raylet's main thread, the plasma store, the GCS and its Redis whether they are well."""

import asyncio
import contextlib
import math
import socket
import time

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.ray import exits, health
from nodectl.ray import leftovers, logs
from nodectl.ray.rpc import CallError
from nodectl.ray.run import RayRun


class Checks:
    def __init__(self, ray: RayRun) -> None:
        self._ray = ray
        self._listed_at = -math.inf

    async def repeat(self, name: str) -> None:
        ray, timing = self._ray, self._ray.setup.timing
        ask = {
            "raylet": ray.raylet.check,
            "plasma": self._ask_plasma,
            "gcs": self._ask_gcs,
            "redis": ray.gcs.check_tables,
        }[name]
        while True:
            began, fault = time.monotonic(), None
            try:
                await ask(timing.timeout)
            except CallError as error:
                fault = str(error)
            ray.save(health.after_check(ray.state, name, fault, began))
            self._act()
            await asyncio.sleep(began + health.interval(ray.state, name, timing) - time.monotonic())

    def _act(self) -> None:
        ray, context, now = self._ray, self._ray.context, time.monotonic()
        state, setup = ray.state, ray.setup
        if why := health.why_not_ready(state, setup, now):
            context.post(e.BecameUnready(context.run, why))
        elif health.is_ready(state, setup, now):
            context.post(e.BecameReady(context.run))
            if setup.is_head and state.session:
                leftovers.offer_address(state.session, ray.gcs.address)
        if why := health.why_restart(state, setup, now):
            quote = logs.quote(state, "gcs" if "GCS" in why else "raylet")
            context.save(replace(context.state, quote=quote))
            context.give_up(exits.of_failed_checks(why, state, setup))

    async def _ask_gcs(self, timeout: float) -> None:
        ray = self._ray
        if health.needs_listing(ray.state, ray.setup, time.monotonic() - self._listed_at):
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
            raise CallError(error.strerror or str(error)) from None
        with contextlib.suppress(CallError):
            usage = await ray.raylet.store_usage(min(timeout, 1.0))
            ray.save(replace(ray.state, store=usage))
