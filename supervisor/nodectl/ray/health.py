"""Probes the raylet's main thread, the plasma store, the GCS and its Redis, each on its own."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from nodectl.core import text
from nodectl.core.spec import Timing
from nodectl.ray import messages
from nodectl.ray.errors import CallError
from nodectl.ray.rpc import Gcs, Raylet

_SPARINGLY = 5
"""Costly questions are asked once in this many intervals."""
_BEHIND = {"plasma": "raylet", "redis": "gcs"}
"""The first is silent whenever the second is down, and is then not worth naming."""


class Check:
    def __init__(self) -> None:
        self.fault: str | None = "not asked yet"
        self.failures = 0
        self.answered_at = time.monotonic()

    def describe(self) -> dict[str, Any]:
        return {"ok": self.fault is None, "detail": self.fault}


class Health:
    def __init__(
        self, gcs: Gcs, node_id: str, raylet: Raylet, plasma: str, timing: Timing, is_head: bool
    ) -> None:
        self.gcs = gcs
        self._plasma = plasma
        self._timing = timing
        self._is_head = is_head
        self.node_id = bytes.fromhex(node_id)
        self._listed_at = 0.0
        self.raylet = raylet
        self.checks = {"raylet": Check(), "plasma": Check(), "gcs": Check()}
        self.listed_alive = True
        self._times_unknown = 0
        self.draining = False
        self.others = 0
        """Live nodes beside this one."""
        self.store: dict[str, int] | None = None
        self.changed = asyncio.Event()

    def include_redis(self) -> None:
        self.checks["redis"] = Check()

    @property
    def joined(self) -> bool:
        return self.listed_alive and not self.checks["gcs"].failures

    @property
    def failing(self) -> list[str]:
        return [name for name, check in self.checks.items() if check.failures]

    async def run(self) -> None:
        interval = self._timing.interval
        async with asyncio.TaskGroup() as probes:
            probes.create_task(self._repeat("raylet", self.raylet.check, interval))
            # Each probe of the store puts a line in the raylet's log.
            probes.create_task(self._repeat("plasma", self._ask_plasma, interval * _SPARINGLY))
            probes.create_task(self._repeat("gcs", self._ask_gcs, interval))
            if "redis" in self.checks:
                probes.create_task(self._repeat("redis", self.gcs.check_tables, interval))

    async def _repeat(self, name: str, ask: Callable[[float], Awaitable[None]], gap: float) -> None:
        check = self.checks[name]
        while True:
            began = time.monotonic()
            try:
                await ask(self._timing.timeout)
            except CallError as error:
                check.fault, check.failures = str(error), check.failures + 1
            else:
                check.fault, check.failures, check.answered_at = None, 0, time.monotonic()
            self.changed.set()
            await asyncio.sleep(
                began + (self._timing.interval if check.fault else gap) - time.monotonic()
            )

    async def _ask_gcs(self, timeout: float) -> None:
        # A list of all nodes, asked for by all nodes, is costly in a large cluster.
        fresh = time.monotonic() - self._listed_at < self._timing.interval * _SPARINGLY
        if fresh and self.joined and not self._is_head:
            await self.gcs.check(timeout)
        else:
            await self.list_nodes(timeout)

    async def list_nodes(self, timeout: float) -> Any | None:
        """Our own entry."""
        nodes = await self.gcs.nodes(timeout)
        self._listed_at = time.monotonic()
        ours = next((node for node in nodes if node.id == self.node_id), None)
        self.listed_alive = ours is not None and ours.state != messages.NODE_DEAD
        self._times_unknown = 0 if ours else self._times_unknown + 1
        self.draining |= ours is not None and ours.snapshot.state == messages.SNAPSHOT_DRAINING
        self.others = sum(n.state != messages.NODE_DEAD and n.id != self.node_id for n in nodes)
        return ours

    async def _ask_plasma(self, timeout: float) -> None:
        # The kernel accepts a connection for a frozen store. Only a live one closes it.
        loop = asyncio.get_running_loop()
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as store:
                store.connect(self._plasma)
                store.shutdown(socket.SHUT_WR)
                async with asyncio.timeout(timeout):
                    await loop.sock_recv(store, 1)
        except TimeoutError:
            raise CallError(f"no answer in {text.duration(timeout)}") from None
        except ConnectionResetError:
            pass
        except OSError as error:
            raise CallError(error.strerror or str(error)) from None
        with contextlib.suppress(CallError):
            used = (await self.raylet.stats(min(timeout, 1.0))).store
            self.store = {"used": used.used, "capacity": used.capacity}

    def _allowed_failures(self, name: str) -> int | None:
        """None: no restart would help."""
        if name == "redis" or (name == "gcs" and not self._is_head):
            return None
        # A raylet may be blocked on its absent GCS, and a head's restart costs the whole cluster.
        return self._timing.failures * (2 if self.checks["gcs"].failures else 1)

    def verdict(self) -> str | None:
        """Why Ray must be restarted, if it must."""
        for name, check in self.checks.items():
            allowed = self._allowed_failures(name)
            if allowed and check.failures >= allowed:
                return self._silence(name)
        # Left alone, the raylet may go on trying for a minute.
        if self._times_unknown > 1 and not self.draining:
            return f"the head at {self.gcs.address} was replaced, and does not know this node"
        return None

    def why_not_ready(self) -> str | None:
        if failing := self.failing:
            return self._trouble([name for name in failing if _BEHIND.get(name) not in failing])
        if not self.listed_alive:
            return "the cluster does not list this node as alive"
        return "it is being drained from outside" if self.draining else None

    def _trouble(self, failing: list[str]) -> str:
        words = [self._silence(name) for name in failing]
        if "gcs" not in failing and not self._is_head:
            words.append("the head is reachable")
        left = [a - self.checks[n].failures for n in failing if (a := self._allowed_failures(n))]
        if left:
            each = max(self._timing.timeout, self._timing.interval)
            words.append(f"restart in {text.duration(min(left) * each)} at most")
        return "; ".join(words)

    def _silence(self, name: str) -> str:
        check = self.checks[name]
        subject = {
            "raylet": "the raylet's main thread",
            "plasma": "the plasma store",
            "gcs": "the GCS" if self._is_head else f"the head at {self.gcs.address}",
            "redis": "the GCS's Redis",
        }[name]
        silent = text.duration(round(time.monotonic() - check.answered_at))
        how = "" if str(check.fault).startswith("no answer") else f" ({check.fault})"
        return f"{subject} has not answered for {silent}{how}"
