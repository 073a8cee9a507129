"""What an operator can ask for. Each operation posts events, waits, and returns a `Result`."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence

from msgspec import to_builtins
from msgspec.structs import asdict, replace

from nodectl.core import events as e
from nodectl.core import node as core
from nodectl.core import operations, order, reloads, reports, text
from nodectl.core.answers import Result, failure
from nodectl.core.operations import Awaited
from nodectl.core.order import KILL_WAIT, StopRequest
from nodectl.core.service import Service
from nodectl.engine import blocking, parts, processes
from nodectl.engine.storage import request_event
from nodectl.engine.views import Views
from nodectl.linux import procfs
from nodectl.linux.fs import OutOfResourcesError
from nodectl.store import history
from nodectl.store.history import Event

_OPTIONAL_WAIT = 1.0
_CHECK_TIME = 60.0
_READ_TIME = 20.0
_FIXED_KEYS = ("http", "grpc", "containment")


class UnknownServiceError(Exception):
    pass


class Operations:
    """The operations of the control API. With a `timeout` of None, an operation does not wait."""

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
                if word.partition(".")[0] == "ray" and "ray" in groups and not known_parts:
                    raise UnknownServiceError("Ray is not running, or is being stopped")
                hint = "" if text.suggest(word, groups) else " (if it is new, `nodectl reload`)"
                raise UnknownServiceError(text.no_such_service(word, groups) + hint)
        return list(dict.fromkeys(name for word in words for name in groups[word]))

    def _services(self, names: Sequence[str]) -> list[Service]:
        return operations.named(self.engine.node, names)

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
        were_off = [s.spec.name for s in self._services(names) if operations.is_off(s)]
        self._record_request("start", text.listing(names), StopRequest(by))
        awaited = operations.before_start(self.engine.node, names)
        if why := parts.start_missing(self.engine, names, by):
            return failure(why)
        self._ask(e.StartAsked(tuple(names)))
        result = await self._await_ready(awaited, timeout)
        if result.get("failures") and were_off:
            await self.stop(were_off, StopRequest("nodectl", "the start failed"), wait=True)
        return result

    async def _await_node(self, timeout: float | None) -> Result:
        def wanted() -> list[Service]:
            return self._services(operations.wanted(self.engine.node))

        required = [service.spec.name for service in wanted() if service.spec.required]
        result = await self._await_ready(Awaited(required), timeout)
        if result["code"] == 0 and timeout is not None:
            await self._until(lambda: all(s.ready or s.last_exit for s in wanted()), _OPTIONAL_WAIT)
        return result

    async def _await_ready(self, awaited: Awaited, timeout: float | None) -> Result:
        engine = self.engine

        def outcome() -> Result | None:
            return operations.outcome(engine.node, engine.state.reports, awaited)

        if timeout is not None:
            await self._until(lambda: engine.node.shutdown or outcome(), timeout)
        if engine.node.shutdown:
            return await self._overtaken_by_shutdown()
        if timeout is None:
            return Result(code=0, message="asked")
        reasons = "; ".join(self.views.reasons(operations.unready(engine.node, awaited)))
        late = f"not ready after {text.duration(timeout)}, and still trying: {reasons}"
        return outcome() or failure(late)

    async def _await_replaced(self, awaited: Awaited, timeout: float | None) -> Result:
        if timeout is not None:  # The timeout begins only once the old runs are gone.
            await self._until(lambda: operations.old_runs_are_gone(self.engine.node, awaited))
        return await self._await_ready(awaited, timeout)

    async def _overtaken_by_shutdown(self) -> Result:
        engine = self.engine
        await self._until(lambda: engine.is_done)
        shutdown = engine.node.shutdown
        assert shutdown
        code = 1 if reports.is_clean(reports.since(engine.state.reports, shutdown.began)) else 4
        if not shutdown.culprit:
            return Result(
                code=code, message=f"the node was {shutdown.request.cause}", failures=[], ended=True
            )
        failures = [to_builtins(engine.state.reports[shutdown.culprit])]
        message = f"{shutdown.culprit} did not start, so the node was stopped"
        return Result(code=code, message=message, failures=failures, ended=True)

    # Stopping

    async def stop(
        self, names: list[str], request: StopRequest, wait: bool, first_asked: float | None = None
    ) -> Result:
        began = first_asked or time.monotonic()
        if not first_asked or any(service.wanted for service in self._services(names)):
            self._record_request("stop", text.listing(names), request)
        numbers = {s.spec.name: s.number for s in self._services(names)}
        self._ask(e.StopAsked(tuple(names), request))
        if not wait and any(service.live for service in self._services(names)):
            return Result(code=0, message="asked", services=[])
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
        if not (first and request.bare):  # A plain repeat changes nothing, so skip the save.
            self._ask(e.ShutdownAsked(request))
        if not wait:
            return Result(code=0, message="asked", services=[])
        await self._until(lambda: engine.is_done)
        return await blocking.retry(self._final_result) | {"ended": True}

    async def _final_result(self) -> Result:
        """Return the result of the node's stop, including any of its helpers that are stuck."""
        shutdown = self.engine.node.shutdown
        assert shutdown
        result, stuck = self._stop_result(shutdown.began), await self.engine.helpers.stop_unneeded()
        left = [process for helper in stuck for process in processes.members(helper.keeper)]
        if not left:
            return result
        found = await blocking.call("helpers", lambda: [*map(processes.evidence, left)], KILL_WAIT)
        return reports.with_stuck_helpers(result, found)

    def _stop_result(self, began: float, names: list[str] | None = None) -> Result:
        found = reports.since(self.engine.state.reports, began, names)
        return reports.stop_result(found, time.monotonic() - began)

    async def conclude(self) -> int:
        """Record the end of the node's stop, and return the exit code of `run`."""
        engine, shutdown = self.engine, self.engine.node.shutdown
        assert shutdown
        await engine.observers.finish()
        result = await blocking.retry(self._final_result)
        details = history.NodeEnd(result["code"], result["seconds"])
        engine.recorder.add_once(Event("stopped", None, result["message"], details=details))
        await engine.observers.send_last_event()
        if not (engine.runners or result["code"]):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(engine.helpers.stop_all(), KILL_WAIT)
        return result["code"] or shutdown.code

    # Restarting and reloading

    async def restart(
        self, names: list[str], request: StopRequest, rolling: bool, timeout: float | None
    ) -> Result:
        engine = self.engine
        if named_parts := [name for name in names if name not in engine.node.services]:
            result = await parts.restart(engine, named_parts, request, timeout)
            if result["code"] or not (names := [name for name in names if name not in named_parts]):
                return result
        were_wanted = operations.wanted(engine.node)
        names = names or were_wanted
        if refusal := operations.refuse_restart(engine.node, names):
            return refusal
        self._record_request("restart", text.listing(names), request)
        began = time.monotonic()
        async with self._rolling if rolling else contextlib.nullcontext():
            plan = operations.begin_rollout(engine.node, names, rolling, were_wanted)
            result = await self._roll(plan, request, timeout)
        result["services"] = to_builtins(reports.since(engine.state.reports, began, names))
        return result

    async def _roll(
        self, plan: operations.Rollout, request: StopRequest, timeout: float | None
    ) -> Result:
        engine, result = self.engine, failure("nothing to restart: all were stopped")
        while following := operations.advance_rollout(plan, engine.node):
            plan = following
            self._ask(e.StopAsked(plan.step, request, then_start=True))
            result = await self._await_replaced(
                operations.awaited_in_rollout(plan, engine.node), timeout
            )
            if result["code"]:
                return operations.halt_rollout(plan, result)
        return await self._overtaken_by_shutdown() if engine.node.shutdown else result

    async def reload(self, by: str, dry_run: bool, timeout: float | None) -> Result:
        """Reload the config. Never raises, or a repeated SIGHUP would crash each new daemon."""
        # Imported late, so that a new daemon's launches come first.
        from nodectl.config.table import ConfigError

        try:
            return await self._reload(by, dry_run, timeout)
        except ConfigError as error:
            result = Result(code=2, message="nothing changed", faults=error.faults)
        except TimeoutError:
            result = failure("nothing changed: the disk of the config does not answer")
        except OutOfResourcesError as error:
            result = failure(f"nothing changed: {error}")
        except Exception as error:
            logging.exception("the reload failed")
            result = failure(text.printable(f"the reload failed: {error!r}"))
        if not dry_run:
            why = result["message"]
            if "faults" in result:
                why = f"reload refused, {why}: {'; '.join(result['faults'])}"
            self.engine.recorder.add(Event("refused", None, why))
        return result

    async def _reload(self, by: str, dry_run: bool, timeout: float | None) -> Result:
        from nodectl.config import files, limits, load

        engine, launch = self.engine, self.engine.state.launch
        async with self._reloading:
            spec, read, warnings, _ = await blocking.call(
                "the disk of the config", lambda: load.load(launch.invocation), _READ_TIME
            )
        if any(service.ray for service in spec.services):  # Or its launch would import on the loop.
            await blocking.load("nodectl.ray.backend")
        limits.check_limits(spec.services, launch.cgroup, launch.containment_note)
        if engine.node.shutdown:
            return failure("nothing changed: the node is being stopped")
        fixed = [key for key in _FIXED_KEYS if getattr(spec, key) != getattr(launch.spec, key)]
        changes = reloads.compare(engine.node.services, spec.services)
        before, after = asdict(engine.state.reactions), asdict(spec.reactions)
        if keys := [key for key in after if after[key] != before[key]]:
            changes.updated["[node]"] = keys
        changes.ignored.extend(f"node.{key}" for key in fixed)
        warnings += limits.unsettable(spec.services, launch.limits)
        ending = {*changes.restarted, *changes.removed}
        live = [service for service in engine.node.services.values() if service.live]
        kept = [(s.spec, s.pid) for s in live if s.spec.name not in ending]
        warnings += files.left_behind(launch.invocation.config, engine.state.sources, read, kept)
        held = reloads.explain(changes.waiting) if changes.waiting else ""
        result = Result(
            code=int(bool(held)), message=held or "nothing changed", changes=to_builtins(changes)
        )
        if warnings:
            result["warnings"] = warnings
        if dry_run:
            return result
        reloaded = e.Reloaded(spec.services, by)
        core.step(engine.node, reloaded, time.monotonic())  # A trial, so an error changes nothing.
        details = history.Request(by, changes=changes)
        engine.recorder.add(Event("request", None, f"{by} asked to reload", details=details))
        earlier = engine.node.departed | {n: s.number for n, s in engine.node.services.items()}
        for warning in warnings:
            engine.recorder.warn(warning)
        engine.state.reactions, engine.state.sources = spec.reactions, read
        if held:
            engine.recorder.add(Event("refused", None, held))
        self._ask(reloaded)
        engine.tell_budget()
        engine.storage.save_fingerprints()
        result |= await self._await_reloaded(changes, earlier, timeout)
        if held:
            message = f"{result['message']}\n{held}" if result["code"] else held
            result |= {"code": result["code"] or 1, "message": message}
        return result

    async def _await_reloaded(
        self, changes: reloads.Difference, earlier: dict[str, int], timeout: float | None
    ) -> Result:
        engine = self.engine
        first = [name for name in changes.updated if earlier.get(name) == 0]
        named = [*changes.added, *changes.restarted, *first]
        touched = [service for service in self._services(named) if service.wanted]
        required = [s.spec.name for s in touched if (s.successor or s.spec).required]
        result = await self._await_replaced(Awaited(required, earlier), timeout)
        if timeout is None or result["code"]:
            return result
        await self._until(
            lambda: all(
                s.survived or not s.stop_plan
                for s in engine.node.services.values()
                if s.retired or s.successor
            )
        )
        if optional := [s.spec.name for s in touched if s.spec.name not in required]:
            tried = await self._await_replaced(Awaited(optional, earlier), _OPTIONAL_WAIT)
            if tried.get("failures"):
                engine.recorder.warn(f"degraded: {tried['message']} (see `nodectl why`)")
        return result

    # Signalling

    async def signal(self, names: list[str], number: int, whole_tree: bool, by: str) -> Result:
        engine, word = self.engine, text.signal_name(number)
        children = await processes.scan()
        sent: dict[str, list[int]] = {}
        for name in filter(engine.runners.__contains__, names):
            context = engine.runners[name].context
            # The leader too is looked up in the tree: its PID may have been reused.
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
            return failure(f"cannot write {engine.folder.node}, so the running version stays")
        argv = [python, "-P", "-m", "nodectl.daemon", "--check", engine.folder.path]
        helper = engine.helpers.start_for_node("upgrade", argv, time.monotonic() + _CHECK_TIME)
        try:
            check = await asyncio.wait_for(helper.result(), _CHECK_TIME + KILL_WAIT)
        except TimeoutError:
            return failure("the running version stays, since the installed one was never checked")
        finally:
            engine.helpers.dismiss(helper)
        lines = text.last_lines(check.output)
        if check.fault or not lines:
            why = check.fault or check.exit.cause
            engine.recorder.warn(f"upgrade refused: the installed version {why}")
            return failure(f"the running version stays, since the installed one {why}")
        if engine.node.shutdown or self.upgrade_to.done():
            return failure("the node is being stopped or upgraded")
        version, details = lines[-1], history.Request(by)
        message = f"{by} asked to upgrade to {version}"
        engine.recorder.add(Event("request", None, message, details=details))
        self.upgrade_to.set_result(python)
        return Result(
            code=0, message=f"upgraded from {self.views.version} to {version}", version=version
        )
