"""The driver of a service from the config: simple, forking or oneshot."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import exits, masters, probes, text
from nodectl.core import run as runs
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan, StopRequest
from nodectl.core.orphans import Identity, Lineage, Owner
from nodectl.core.ray import roles as ray_roles
from nodectl.core.run import DRAIN, Member
from nodectl.core.spec import Probe
from nodectl.engine import shortage
from nodectl.engine.driver import Command, PartState, RunContext
from nodectl.engine.masters import Follower
from nodectl.engine.shortage import HinderedError
from nodectl.host.protocol import Exited, Reaped, Started, Wave

_RETRY_DRAIN_AFTER = 0.5


class PlainDriver:
    def __init__(self, context: RunContext) -> None:
        self._context = context

    async def prepare(self) -> Command:
        spec, env = self._context.service.spec, {}
        if spec.live and spec.live.kind == "notify":
            env["WATCHDOG_USEC"] = str(int(spec.live.timing.interval * 1e6))
        return Command(spec.command, env)

    # Probing

    def probes_due(self) -> set[str]:
        return probes.due(self._context.service, self._context.state)

    async def probe(self, name: str) -> None:
        context, spec = self._context, self._context.service.spec
        if name == probes.MASTER:
            await Follower(context).run()
        probe = spec.live if name == probes.LIVE else spec.ready
        if wait := probes.too_young_for(context.service, time.monotonic()):
            if spec.ready_after:
                why = f"it has not yet lived for {text.duration(spec.ready_after)}"
                context.post(e.BecameUnready(context.run, why))
            await asyncio.sleep(wait)
        if probe and probe.kind == "notify" and name == probes.READY:
            context.post(e.BecameUnready(context.run, "it has not sent READY=1"))
            await context.until(lambda: context.state.notified)
        elif probe:
            await self._repeat(name, probe)
            return
        context.post(e.BecameReady(context.run))

    async def _repeat(self, name: str, probe: Probe) -> None:
        context, tries = self._context, 0
        while True:
            routine = name == probes.LIVE or context.service.ready
            if not context.has_helper(name):
                await asyncio.sleep(probes.pause(probe.timing, None if routine else tries))
            tries = 0 if routine else tries + 1
            try:
                fault, at = await self._ask(name, probe)
            except HinderedError as error:
                context.hindered(name, str(error))
                await context.dismiss_helper(name)
                continue
            context.hindered(name, None)
            fault = fault and text.printable(f"{probe.kind} probe: {fault}")
            state, event = probes.after_probe(
                context.service, context.state, name, probe.timing, fault, at
            )
            context.save(state)
            if isinstance(event, e.Ended):
                context.give_up(event.exit)
                return
            if event:
                context.post(event)
            await context.dismiss_helper(name)

    async def _ask(self, name: str, probe: Probe) -> tuple[str | None, float]:
        """Probe once. Return why that failed, if it did, and when it ended.

        Raises `HinderedError` if nodectl could not make the probe.
        """
        context, timeout, fault = self._context, probe.timing.timeout, None
        if probe.kind == "exec":
            command = Command(probe.target, {})
            result = await context.run_helper(name, command, time.monotonic() + timeout)
            if result.exit.hindered:
                raise HinderedError(result.exit.cause)
            return result.fault, result.at
        if probe.kind == "notify":
            return None if context.take_watchdog() else "no WATCHDOG=1", time.monotonic()
        if probe.kind == "process":
            with shortage.importing():
                from nodectl.engine import process_probe  # Imported late: few nodes need `regex`.
            fault = await process_probe.probe(context, name, probe.target[0], timeout)
            return fault, time.monotonic()
        with shortage.importing():
            from nodectl.engine import network_probes  # Imported late: no launch is to wait.

            if not (ask := network_probes.BY_KIND.get(probe.kind)):
                from nodectl.engine import grpc_probe

                ask = grpc_probe.probe
        deadline = time.monotonic() + timeout
        try:
            async with asyncio.timeout(timeout):
                await ask(*probe.target)
        except network_probes.ProbeError as error:
            fault = str(error)
        except TimeoutError:
            fault = f"no answer in {text.duration(timeout)}"
        if fault:
            shortage.check_failure(deadline)
        return fault, time.monotonic()

    # Ending

    async def judge(self, exited: Exited) -> Exit | None:
        context, ended = self._context, exits.of_entry(exited)
        if context.service.spec.type != "forking" or (exited["label"] == "leader" and ended.failed):
            return ended
        context.save(masters.after_exit(context.state, exited))
        if context.service.pid == exited["pid"]:
            context.post(e.LeaderFound(context.run, None))
        return None

    async def drain(self, plan: StopPlan) -> str | None:
        context, argv = self._context, self._context.service.spec.stop.drain
        context.save(replace(context.state, holding=text.command_line(argv)))
        command = Command(argv, {"NODECTL_STOP_REASON": plan.reason})
        while True:
            ended = (await context.run_helper(DRAIN, command, plan.term_at)).exit
            if not (ended.hindered and ended.kind is Kind.NOT_LAUNCHED):
                return None  # `run.drain_fault` judges the result, however the drain ends.
            context.save(replace(context.state, holding=f"nodectl's own trouble ({ended.cause})"))
            await context.dismiss_helper(DRAIN)
            await asyncio.sleep(_RETRY_DRAIN_AFTER)
            context.save(replace(context.state, holding=text.command_line(argv)))

    def waves(self, plan: StopPlan) -> list[Wave] | None:
        return runs.waves(self._context.state, self._context.service.spec.stop.scope, plan)

    def terminate(self, plan: StopPlan) -> None:
        self._context.signal(plan, self.waves(plan))

    def before_kill(self) -> None:
        pass

    async def finish(self, last: Reaped | None, proved: bool) -> Exit:
        return masters.without_processes(self._context.state.vacancy, last)

    def close(self) -> None:
        pass

    # A plain service has no parts.

    def parts(self) -> dict[str, PartState]:
        return {}

    def why_not_restart(self, part: str) -> str | None:
        return "it has no such part"

    def restart_part(self, part: str, request: StopRequest) -> None:
        pass

    def on_started(self, entry: Started) -> None:
        pass

    # Showing

    def roles(self, members: Sequence[Member]) -> dict[int, str]:
        pids = {process.pid for process in members}
        found = {p.pid: "child" if p.ppid in pids else "orphan" for p in members}
        leader = self._context.service.pid
        return found | ({leader: "leader"} if leader else {})

    async def trace(
        self, members: Sequence[Member], known: Mapping[Identity, Owner]
    ) -> dict[int, Lineage]:
        service, role = self._context.service, self.roles(members)
        has_orphans = service.spec.type != "forking" and service.pid is not None
        found: dict[int, Lineage] = {}
        for process in members:
            if role[process.pid] != "orphan":
                parent = found.get(process.ppid)
                found[process.pid] = Lineage(
                    role[process.pid], None, bool(parent and parent.abandoned)
                )
            elif has_orphans and not ray_roles.is_daemon(process.argv):  # As after `ray start &&`.
                found[process.pid] = Lineage("orphan", None, process.readable, not process.readable)
            else:
                found[process.pid] = Lineage("child")
        return found

    def exports(self) -> dict[str, str]:
        return {}
