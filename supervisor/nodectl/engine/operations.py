"""What an operator can ask for. Each operation posts events, waits, and returns a `Result`."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence

from msgspec.structs import asdict, replace

from nodectl.core import events as e
from nodectl.core import node as core
from nodectl.core import order, reports, rollout, starts, text
from nodectl.core.order import KILL_WAIT, StopRequest
from nodectl.core.reports import Changes, Result
from nodectl.core.service import Service
from nodectl.core.starts import Awaited
from nodectl.engine import parts, processes
from nodectl.engine.recorder import request_event
from nodectl.engine.views import Views
from nodectl.host import procfs
from nodectl.store import history
from nodectl.store.history import Event

_OPTIONAL_WAIT = 1.0
_CHECK_TIME = 60.0
_READ_TIME = 20.0
_FIXED_KEYS = ("http", "grpc", "containment")


class UnknownServiceError(Exception):
    pass


class Operations:
    """A `timeout` of None means that the operation does not wait."""

    def __init__(self, views: Views) -> None:
        self.views = views
        self.engine = views.engine
        self.upgrade_to: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._reloading = asyncio.Lock()
        self._rolling = asyncio.Lock()

    def resolve(self, words: Sequence[str], with_parts: bool = False) -> list[str]:
        """Return the instances, or the parts of runs, that these names stand for."""
        groups, known_parts = self.views.health().groups, parts.states(self.engine)
        groups = groups | {name: [name] for name in known_parts if with_parts}
        for word in words:
            if word not in groups:
                if word in known_parts:
                    raise UnknownServiceError(
                        f"{word} is a part of a service: only `restart` takes it"
                    )
                hint = "" if text.suggest(word, groups) else " (if it is new, `nodectl reload`)"
                raise UnknownServiceError(text.no_such_service(word, groups) + hint)
        return list(dict.fromkeys(name for word in words for name in groups[word]))

    def _services(self, names: Sequence[str]) -> list[Service]:
        return starts.named(self.engine.node, names)

    def _ask(self, event: e.NodeEvent) -> None:
        self.engine.post(event)
        self.engine.launcher.warden.flush()  # First, so that a slow disk delays no signal.
        self.engine.storage.save()

    def _record_request(self, verb: str, what: str, request: StopRequest) -> None:
        self.engine.recorder.add(request_event(verb, what, request))

    async def _until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        await self.engine.changes.until(condition, timeout)

    # Starting

    async def start(self, names: list[str], by: str, timeout: float | None) -> Result:
        if not names:
            return await self._await_node(timeout)
        names = order.with_needs([s.spec for s in self.engine.node.services.values()], names)
        were_off = [s.spec.name for s in self._services(names) if starts.is_off(s)]
        self._record_request("start", text.listing(names), StopRequest(by))
        awaited = starts.before_start(self.engine.node, names)
        if why := parts.revive(self.engine, names, by):
            return Result(1, why)
        self._ask(e.StartAsked(tuple(names)))
        result = await self._await_ready(awaited, timeout)
        if result.failures and were_off:
            await self.stop(were_off, StopRequest("nodectl", "the start failed"), wait=True)
        return result

    async def _await_node(self, timeout: float | None) -> Result:
        def wanted() -> list[Service]:
            return self._services(starts.wanted(self.engine.node))

        required = [service.spec.name for service in wanted() if service.spec.required]
        result = await self._await_ready(Awaited(required), timeout)
        if result.code == 0 and timeout is not None:
            await self._until(lambda: all(s.ready or s.last_exit for s in wanted()), _OPTIONAL_WAIT)
        return result

    async def _await_ready(self, awaited: Awaited, timeout: float | None) -> Result:
        engine = self.engine

        def outcome() -> Result | None:
            return starts.outcome(engine.node, engine.state.reports, awaited)

        if timeout is not None:
            await self._until(lambda: engine.node.shutdown or outcome(), timeout)
        if engine.node.shutdown:
            return await self._overtaken_by_shutdown()
        if timeout is None:
            return Result(0, "asked")
        reasons = "; ".join(self.views.reasons(starts.unready(engine.node, awaited)))
        late = f"not ready after {text.duration(timeout)}, and still trying: {reasons}"
        return outcome() or Result(1, late)

    async def _await_replaced(self, awaited: Awaited, timeout: float | None) -> Result:
        if timeout is not None:  # The time for starting does not run while the old run stops.
            await self._until(lambda: starts.old_runs_are_gone(self.engine.node, awaited))
        return await self._await_ready(awaited, timeout)

    async def _overtaken_by_shutdown(self) -> Result:
        engine = self.engine
        await self._until(lambda: engine.node.over)
        shutdown = engine.node.shutdown
        assert shutdown
        code = 1 if reports.is_clean(reports.since(engine.state.reports, shutdown.began)) else 4
        if not shutdown.culprit:
            return Result(code, f"the node was {shutdown.request.cause}", failures=[], ended=True)
        failures = [engine.state.reports[shutdown.culprit]]
        message = f"{shutdown.culprit} did not start, so the node was stopped"
        return Result(code, message, failures=failures, ended=True)

    # Stopping

    async def stop(
        self, names: list[str], request: StopRequest, wait: bool, first_asked: float | None = None
    ) -> Result:
        began = first_asked or time.monotonic()
        if not first_asked or any(service.wanted for service in self._services(names)):
            self._record_request("stop", text.listing(names), request)
        numbers = {s.spec.name: s.number for s in self._services(names)}
        self._ask(e.StopAsked(tuple(names), request))
        if not wait:
            return Result(0, "asked", services=[])
        await self._until(
            lambda: all(
                not s.live or s.survived or s.number != numbers[s.spec.name]
                for s in self._services(names)
            )
        )
        return self._stop_result(began, names)

    async def shut_down(self, request: StopRequest, wait: bool) -> Result:
        engine = self.engine
        if (first := engine.node.shutdown) and request != StopRequest(first.request.by):
            self._record_request("stop", "the node too", request)
        if not (first and request.bare):  # Such a repeat changes nothing, and a save takes time.
            self._ask(e.ShutdownAsked(request))
        if not wait:
            return Result(0, "asked", services=[])
        await self._until(lambda: engine.node.over)
        return replace(await self._final_result(), ended=True)

    async def _final_result(self) -> Result:
        """Return the result of the node's stop, in which its own helpers count too."""
        shutdown = self.engine.node.shutdown
        assert shutdown
        result, stuck = self._stop_result(shutdown.began), await self.engine.helpers.stop_unneeded()
        left = [process for helper in stuck for process in processes.members(helper.keeper)]
        return reports.with_stuck_helpers(result, [*map(processes.evidence, left)])

    def _stop_result(self, began: float, names: list[str] | None = None) -> Result:
        found = reports.since(self.engine.state.reports, began, names)
        return reports.stop_result(found, time.monotonic() - began)

    async def conclude(self) -> int:
        """Record the end of the node's stop, and return the exit code of `run`."""
        engine, shutdown = self.engine, self.engine.node.shutdown
        assert shutdown
        await engine.observers.finish()
        result = await self._final_result()
        details = history.NodeEnd(result.code, result.seconds or 0.0)
        engine.recorder.add_once(Event("stopped", None, result.message, details=details))
        await engine.observers.see_off()
        if not (engine.runners or result.code):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(engine.helpers.stop_all(), KILL_WAIT)
        return result.code or shutdown.code

    # Restarting and reloading

    async def restart(
        self, names: list[str], request: StopRequest, rolling: bool, timeout: float | None
    ) -> Result:
        engine = self.engine
        if named_parts := [name for name in names if name not in engine.node.services]:
            result = await parts.restart(engine, named_parts, request, timeout)
            if result.code or not (names := [name for name in names if name not in named_parts]):
                return result
        were_wanted = starts.wanted(engine.node)
        names = names or were_wanted
        if refusal := starts.refuse_restart(engine.node, names):
            return refusal
        self._record_request("restart", text.listing(names), request)
        began = time.monotonic()
        async with self._rolling if rolling else contextlib.nullcontext():
            plan = rollout.begin(engine.node, names, rolling, were_wanted)
            result = await self._roll(plan, request, timeout)
        return replace(result, services=reports.since(engine.state.reports, began, names))

    async def _roll(
        self, plan: rollout.Rollout, request: StopRequest, timeout: float | None
    ) -> Result:
        engine, result = self.engine, rollout.NOTHING_LEFT
        while following := rollout.advance(plan, engine.node):
            plan = following
            self._ask(e.StopAsked(plan.step, request, then_start=True))
            result = await self._await_replaced(rollout.awaited(plan, engine.node), timeout)
            if result.code:
                return rollout.halted(plan, result)
        return await self._overtaken_by_shutdown() if engine.node.shutdown else result

    async def reload(self, by: str, dry_run: bool, timeout: float | None) -> Result:
        # Imported late, so that a new daemon's launches come first.
        from nodectl.config import containment, limits, load, sources
        from nodectl.config.table import ConfigError

        engine, launch = self.engine, self.engine.state.launch
        async with self._reloading:
            try:
                async with asyncio.timeout(_READ_TIME):
                    spec, read, warnings = await asyncio.to_thread(load.load, launch.invocation)
                containment.check_limits(spec.services, launch.cgroup, launch.containment_note)
            except TimeoutError:
                return Result(1, "nothing changed: the disk of the config does not answer")
            except ConfigError as error:
                if not dry_run:
                    message = f"reload refused, nothing changed: {'; '.join(error.faults)}"
                    engine.recorder.add(Event("refused", None, message))
                return Result(2, "nothing changed", faults=error.faults)
        if engine.node.shutdown:
            return Result(1, "nothing changed: the node is being stopped")
        fixed = [key for key in _FIXED_KEYS if getattr(spec, key) != getattr(launch.spec, key)]
        difference = asdict(core.compare(engine.node, spec.services))
        before, after = asdict(engine.state.reactions), asdict(spec.reactions)
        if keys := [key for key in after if after[key] != before[key]]:
            difference["updated"]["[node]"] = keys
        changes = Changes(**difference, ignored=[f"node.{key}" for key in fixed])
        warnings += limits.unsettable(spec.services, launch.limits)
        ending = {*changes.restarted, *changes.removed}
        live = [service for service in engine.node.services.values() if service.live]
        kept = [(s.spec, s.pid) for s in live if s.spec.name not in ending]
        warnings += sources.left_behind(launch.invocation.config, engine.state.sources, read, kept)
        if dry_run:
            return Result(0, "nothing changed", changes=changes, warnings=warnings or None)
        details = history.Request(by, changes=changes)
        engine.recorder.add(Event("request", None, f"{by} asked to reload", details=details))
        earlier = engine.node.departed | {n: s.number for n, s in engine.node.services.items()}
        for warning in warnings:
            engine.recorder.warn(warning)
        engine.state.reactions, engine.state.sources = spec.reactions, read
        self._ask(e.Reloaded(spec.services, by))
        engine.tell_budget()
        result = await self._await_reloaded(changes, earlier, timeout)
        return replace(result, changes=changes, warnings=warnings or None)

    async def _await_reloaded(
        self, changes: Changes, earlier: dict[str, int], timeout: float | None
    ) -> Result:
        engine = self.engine
        first = [name for name in changes.updated if earlier.get(name) == 0]
        named = [*changes.added, *changes.restarted, *first]
        touched = [service for service in self._services(named) if service.wanted]
        required = [s.spec.name for s in touched if (s.successor or s.spec).required]
        result = await self._await_replaced(Awaited(required, earlier), timeout)
        if timeout is None or result.code:
            return result
        await self._until(
            lambda: all(
                s.survived for s in engine.node.services.values() if s.retired or s.successor
            )
        )
        if optional := [s.spec.name for s in touched if s.spec.name not in required]:
            tried = await self._await_replaced(Awaited(optional, earlier), _OPTIONAL_WAIT)
            if tried.failures:
                engine.recorder.warn(f"degraded: {tried.message} (see `nodectl why`)")
        return result

    # Signalling

    async def signal(self, names: list[str], number: int, whole_tree: bool, by: str) -> Result:
        engine, word = self.engine, text.signal_name(number)
        try:
            children = procfs.by_parent(await asyncio.to_thread(procfs.scan))
        except OSError as error:
            return Result(1, f"{word} was not sent: the daemon cannot read /proc: {error.strerror}")
        sent: dict[str, list[int]] = {}
        for name in filter(engine.runners.__contains__, names):
            context = engine.runners[name].context
            # The leader too is looked up in the tree: its PID could be a stranger's by now.
            tree = processes.members(context.keeper, children)
            chosen = [p for p in tree if whole_tree or p.pid == context.service.pid]
            if pids := [p.pid for p in chosen if procfs.send_signal(p.identity, number)]:
                sent[name] = pids
                context.save(replace(context.state, requested=tuple((p, number) for p in pids)))
                message = f"{by} sent {word} to {text.listing([*map(str, pids)])}"
                engine.recorder.add(Event("request", name, message, details=history.Request(by)))
        return reports.signal_result(word, names, sent)

    # Upgrading

    async def upgrade(self, python: str, by: str) -> Result:
        engine = self.engine
        if not engine.storage.save():
            return Result(1, f"cannot write {engine.folder.node}, so the running version stays")
        argv = [python, "-P", "-m", "nodectl.daemon", "--check", engine.folder.path]
        helper = engine.helpers.start_for_node("upgrade", argv, time.monotonic() + _CHECK_TIME)
        try:
            check = await asyncio.wait_for(helper.result(), _CHECK_TIME + KILL_WAIT)
        except TimeoutError:
            return Result(1, "the running version stays, since the installed one was never checked")
        finally:
            engine.helpers.dismiss(helper)
        lines = text.last_lines(check.output)
        if check.fault or not lines:
            why = check.fault or check.exit.cause
            engine.recorder.warn(f"upgrade refused: the installed version {why}")
            return Result(1, f"the running version stays, since the installed one {why}")
        if engine.node.shutdown or self.upgrade_to.done():
            return Result(1, "the node is being stopped or upgraded")
        version, details = lines[-1], history.Request(by)
        message = f"{by} asked to upgrade to {version}"
        engine.recorder.add(Event("request", None, message, details=details))
        self.upgrade_to.set_result(python)
        return Result(0, f"upgraded from {self.views.version} to {version}", version=version)
