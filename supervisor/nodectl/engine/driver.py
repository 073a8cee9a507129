"""How a kind of service is launched, probed, drained and stopped. This is the plain kind."""

import asyncio
import time
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import Order
from nodectl.core.spec import Probe
from nodectl.engine import probes
from nodectl.engine.keepers import exit_of
from nodectl.engine.probes import ProbeError
from nodectl.host.procfs import Process
from nodectl.host.wire import Message

if TYPE_CHECKING:
    from nodectl.engine.runner import Runner

SETTLE = 0.3
"""A service without a readiness probe is ready once it has lived this long."""
_FIRST_PROBE_GAP = 0.05


class RefusedError(Exception):
    """The run cannot be launched."""

    def __init__(self, cause: str, kind: Kind = Kind.NOT_LAUNCHED) -> None:
        self.exit = Exit(kind, cause)


class Driver:
    """One for each run. Another kind of service overrides what it does differently."""

    def __init__(self, runner: "Runner") -> None:
        self.runner = runner
        self.run = runner.run
        self.post = runner.engine.post
        self.holding = ""
        """What the drain waits for."""

    # Launching

    async def prepare(self) -> None:
        """Wait until the run can be launched, or raise `RefusedError`."""

    def command(self) -> tuple[tuple[str, ...], dict[str, str]]:
        """The arguments, and variables to lay over the node's."""
        spec = self.runner.spec
        env = self.runner.environment()
        if spec.live and spec.live.kind == "notify":
            env["WATCHDOG_USEC"] = str(int(spec.live.timing.interval * 1e6))
        return spec.command, env

    # Watching

    async def watch(self) -> None:
        """Runs from the launch until the run begins to end, and posts its readiness."""
        spec = self.runner.spec
        if spec.type == "oneshot":
            return
        if spec.type == "forking":
            await self.runner.leader_finished.wait()
            members = self.runner.members()
            self.post(e.LeaderFound(self.run, members[0].pid if members else None))
        await self._await_ready(spec.ready)
        self.post(e.BecameReady(self.run))
        async with asyncio.TaskGroup() as watchers:
            if spec.ready and spec.ready.kind != "notify":
                watchers.create_task(self._watch_readiness(spec.ready))
            if spec.live:
                watchers.create_task(self._watch_liveness(spec.live))

    async def _await_ready(self, probe: Probe | None) -> None:
        if self.runner.service.ready:  # Adopted.
            return
        if probe is None:
            await asyncio.sleep(SETTLE)
        elif probe.kind == "notify":
            self.post(e.BecameUnready(self.run, "it has not sent READY=1"))
            await self.runner.notified.wait()
        else:
            gap = _FIRST_PROBE_GAP
            while fault := await self._ask(probe):
                self.post(e.BecameUnready(self.run, fault))
                await asyncio.sleep(min(gap, probe.timing.interval))
                gap = min(gap * 1.3, probe.timing.interval)

    async def _watch_readiness(self, probe: Probe) -> None:
        while True:
            self.post(e.BecameUnready(self.run, await self._await_failures(probe)))
            await self._await_ready(probe)
            self.post(e.BecameReady(self.run))

    async def _watch_liveness(self, probe: Probe) -> None:
        fault = await self._await_failures(probe)
        times = text.counted(probe.timing.failures, "time")
        await self.runner.give_up(f"failed its liveness probe {times} in a row ({fault})")

    async def _await_failures(self, probe: Probe) -> str:
        """Probe, one at a time, until enough in a row have failed. Return the last fault."""
        failures = 0
        while True:
            await asyncio.sleep(probe.timing.interval)
            fault = await self._ask(probe)
            failures = failures + 1 if fault else 0
            if fault and failures >= probe.timing.failures:
                return fault

    async def _ask(self, probe: Probe) -> str | None:
        """Why the probe failed, if it did."""
        try:
            if probe.kind == "exec":
                await self._ask_command(probe)
            elif probe.kind == "notify":
                if not self.runner.take_watchdog():
                    raise ProbeError("no WATCHDOG=1")
            else:
                async with asyncio.timeout(probe.timing.timeout):
                    await _NETWORK_PROBES[probe.kind](*probe.target)
        except ProbeError as error:
            return text.printable(f"{probe.kind} probe: {error}")
        except TimeoutError:
            return f"{probe.kind} probe: no answer in {text.duration(probe.timing.timeout)}"
        return None

    async def _ask_command(self, probe: Probe) -> None:
        result = await self.runner.run_helper(probe.target, time.monotonic() + probe.timing.timeout)
        if result.exit.kind is not Kind.FINISHED:
            raise ProbeError(": ".join([result.exit.cause, *text.last_lines(result.output, 1)]))

    async def judge(self, exited: Message) -> Exit | None:
        """What a watched process's exit means for the run. None: it goes on."""
        ended = exit_of(exited)
        forked = self.runner.spec.type == "forking" and ended.kind is Kind.FINISHED
        return None if forked else ended

    async def finish(self, last: Message | None) -> Exit:
        """Tidy up after the last process. Return how the run ended, unless that is known."""
        if last is None:
            return Exit(Kind.CRASHED, "left no process running")
        ended = exit_of(last)
        return replace(ended, cause=f"its last process {ended.cause}")

    def close(self) -> None:
        """The run is over, launched or not."""

    # Stopping

    async def drain(self, order: Order) -> None:
        spec = self.runner.spec
        self.holding = text.command_line(spec.stop.drain)
        env = {"NODECTL_STOP_REASON": order.reason}
        result = await self.runner.run_helper(spec.stop.drain, order.term_at, "drain", env)
        if result.exit.kind is not Kind.FINISHED:
            words = [f"the drain command {result.exit.cause}", *text.last_lines(result.output, 1)]
            self.runner.drain_failed(": ".join(words))

    def terminate(self, order: Order) -> None:
        self.runner.kept.stop(self.runner.spec.stop.signal, order.term_at, order.kill_at)

    # Telling

    def roles(self, members: list[Process]) -> dict[int, str]:
        keeper = self.runner.kept.keeper
        return {
            process.pid: "leader"
            if process.pid == self.runner.service.pid
            else "orphan"
            if keeper and process.ppid == keeper[0]
            else "child"
            for process in members
        }

    def exports(self) -> dict[str, str]:
        """Variables for the services that come after this one."""
        return {}

    def facts(self) -> dict[str, Any]:
        """What `status` adds under the service's name."""
        return {}

    def warnings(self) -> list[str]:
        """What makes the node degraded."""
        return []


_NETWORK_PROBES: dict[str, Any] = {
    "http": probes.http,
    "tcp": probes.tcp,
    "grpc": probes.grpc_health,
}
