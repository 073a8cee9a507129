"""The backend of a service from the config: simple, forking or oneshot."""

import asyncio
import time
from collections.abc import Sequence

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import exits, probes, text
from nodectl.core import run as runs
from nodectl.core.exits import Exit, Kind
from nodectl.core.order import StopPlan
from nodectl.core.run import DRAIN, Member
from nodectl.core.spec import Probe
from nodectl.engine import blocking, forking, ports
from nodectl.engine.backend import Backend, Command
from nodectl.engine.context import Context
from nodectl.engine.forking import Follower
from nodectl.host.protocol import Exited, Reaped, Wave
from nodectl.linux.fs import OutOfResourcesError

_RETRY_DRAIN_AFTER = 0.5


class PlainBackend(Backend):
    def __init__(self, context: Context) -> None:
        self._context = context

    async def prepare(self) -> Command:
        spec, env = self._context.service.spec, {}
        if spec.watchdog:
            env["WATCHDOG_USEC"] = str(int(spec.watchdog * 1e6))
        if (target := ports.of_probe(spec.ready)) and not ports.is_free(*target):
            self._context.save(replace(self._context.state, port_was_taken=True))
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
            began = time.monotonic()
            if not context.has_helper(name):
                await asyncio.sleep(probes.pause(probe.timing, None if routine else tries))
            tries = 0 if routine else tries + 1
            began = began if probe.kind == "notify" else time.monotonic()
            if (
                name == probes.READY
                and context.state.port_was_taken
                and (why := await _why_not_ours(context, probe))
            ):
                context.post(e.BecameUnready(context.run, why))
                await asyncio.sleep(probe.timing.interval / 2)
                continue
            fault, at = await self._ask(name, probe)
            context.mark_skipped(name, None)
            if fault and context.last_pause() > began:  # The service may have been paused too.
                await context.dismiss_helper(name)
                continue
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

        Raises `OutOfResourcesError` if nodectl could not make the probe.
        """
        context, timeout, fault = self._context, probe.timing.timeout, None
        if probe.kind == "exec":
            command = Command(probe.target, {})
            result = await context.run_helper(name, command, time.monotonic() + timeout)
            if result.exit.skipped:
                await context.dismiss_helper(name)
                raise OutOfResourcesError(result.exit.cause)
            return result.fault, result.at
        if probe.kind == "notify":
            return None if await context.take_watchdog() else "no WATCHDOG=1", time.monotonic()
        if probe.kind == "process":
            return await _probe_process(context, name, probe.target[0], timeout), time.monotonic()
        await blocking.load("nodectl.engine.probes")  # Loaded late, so as not to delay launches.
        from nodectl.engine import probes as network_probes

        if not (ask := network_probes.BY_KIND.get(probe.kind)):
            await blocking.load("nodectl.engine.grpc")
            from nodectl.engine import grpc

            ask = grpc.probe
        deadline = time.monotonic() + timeout
        try:
            async with asyncio.timeout(timeout):
                await ask(*probe.target)
        except network_probes.ProbeError as error:
            fault = str(error)
        except TimeoutError:
            fault = f"no answer in {text.duration(timeout)}"
        if fault:
            blocking.raise_if_daemon_at_fault(deadline)
        return fault, time.monotonic()

    # Ending

    async def judge(self, exited: Exited) -> Exit | None:
        context, ended = self._context, exits.of_entry(exited)
        if context.service.spec.type != "forking" or (exited["label"] == "leader" and ended.failed):
            return ended
        context.save(forking.after_exit(context.state, exited))
        if context.service.pid == exited["pid"]:
            context.post(e.LeaderFound(context.run, None))
        return None

    async def drain(self, plan: StopPlan) -> str | None:
        context, argv = self._context, self._context.service.spec.stop.drain
        context.save(replace(context.state, holding=text.command_line(argv)))
        command = Command(argv, {"NODECTL_STOP_REASON": plan.reason})
        while True:
            ended = (await context.run_helper(DRAIN, command, plan.term_at)).exit
            if not (ended.skipped and ended.kind is Kind.NOT_LAUNCHED):
                return None  # `runs.drain_fault` judges the result, however the drain ends.
            waiting = f"a command that nodectl cannot launch yet ({ended.cause})"
            context.save(replace(context.state, holding=waiting))
            await context.dismiss_helper(DRAIN)
            await asyncio.sleep(_RETRY_DRAIN_AFTER)
            context.save(replace(context.state, holding=text.command_line(argv)))

    def waves(self, plan: StopPlan) -> list[Wave] | None:
        return runs.waves(self._context.state, self._context.service.spec.stop.scope, plan)

    def terminate(self, plan: StopPlan) -> None:
        self._context.signal(plan, self.waves(plan))

    async def finish(self, last: Reaped | None, proved: bool) -> Exit:
        return forking.without_processes(self._context.state.master_exit, last)

    def roles(self, members: Sequence[Member]) -> dict[int, str]:
        pids = {process.pid for process in members}
        found = {p.pid: "child" if p.ppid in pids else "orphan" for p in members}
        leader = self._context.service.pid
        return found | ({leader: "leader"} if leader else {})


async def _why_not_ours(context: Context, probe: Probe) -> str | None:
    """Return a message if another program still holds the probe's port, and so would answer it."""
    if (target := ports.of_probe(probe)) and not ports.is_free(*target):
        await blocking.load("psutil")
        # Another service may hold the port, as a proxy does, unless it has the same probe target.
        own = context.service.spec
        keepers = [
            keeper
            for spec, keeper in context.keepers()
            if spec.name == own.name or not (spec.ready and spec.ready.target == probe.target)
        ]
        if who := await context.read(lambda: ports.foreign_holder(target[0], keepers)):
            return f"another program had its port {target[0]} before it, and still does: {who}"
    context.save(replace(context.state, port_was_taken=False))
    return None


async def _probe_process(context: Context, name: str, pattern: str, timeout: float) -> str | None:
    """Look for a process of the run whose command line matches. Return why that fails, if so."""
    await blocking.load("nodectl.core.patterns")  # Few nodes need `regex`.
    earlier = context.state.matched.get(name)
    found = await context.read(lambda: _find(context, pattern, earlier), timeout)
    if found is None:
        return f'none of its processes matches "{pattern}"'
    context.save(replace(context.state, matched={**context.state.matched, name: found.identity}))
    return None


def _find(context: Context, pattern: str, earlier: tuple[int, int] | None) -> Member | None:
    # Try the last match first. It still counts while disk sleep hides its command line.
    known = context.find(earlier) if earlier else None
    if known and (not known.readable or _matches(pattern, known)):
        return known
    members = context.members()
    found = next((process for process in members if _matches(pattern, process)), None)
    hidden = [process.pid for process in members if not process.readable]
    if hidden and context.service.ready and not (found or earlier):
        raise OutOfResourcesError(f"the command line of pid {hidden[0]} cannot be read")
    return found


def _matches(pattern: str, process: Member) -> bool:
    from nodectl.core import patterns

    try:
        return patterns.is_in(pattern, " ".join(process.argv))
    except TimeoutError:
        raise OutOfResourcesError(
            f'"{pattern}" takes too long on the command line of pid {process.pid}; simplify it'
        ) from None
