"""What an operator can ask for. Each operation posts events, waits, and returns a result.

A result has "code", the exit code that it deserves, and "message".
"""

import asyncio
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from nodectl.config import containment, load
from nodectl.config.table import ConfigError
from nodectl.core import events as e
from nodectl.core import node as core
from nodectl.core import order, text
from nodectl.core.order import StopRequest
from nodectl.core.service import Phase, Service
from nodectl.core.spec import ServiceSpec
from nodectl.engine import reports
from nodectl.engine.views import Views

Result = dict[str, Any]

_OPTIONAL_WAIT = 1.0
_CHECK_TIME = 60.0
_OFF = (Phase.STOPPED, Phase.DONE, Phase.FAILED)


class UsageError(Exception):
    pass


def _result(code: int, message: str, **details: Any) -> Result:
    return {"code": code, "message": message, **details}


class Operations:
    def __init__(self, views: Views) -> None:
        self.views = views
        self.engine = views.engine
        self.upgrade_to: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._reloading = asyncio.Lock()
        self._rolling = asyncio.Lock()

    def resolve(self, words: Sequence[str]) -> list[str]:
        """The instances that these names stand for."""
        groups = self.views.health().groups
        for word in words:
            if word not in groups:
                hint = "" if text.suggest(word, groups) else " (if it is new, `nodectl reload`)"
                raise UsageError(text.no_such_service(word, groups) + hint)
        return list(dict.fromkeys(name for word in words for name in groups[word]))

    def _services(self, names: Sequence[str]) -> list[Service]:
        return [service for name in names if (service := self.engine.node.services.get(name))]

    def _wanted(self) -> list[str]:
        services = self.engine.node.services
        return [name for name, s in services.items() if s.wanted and not s.spec.attached]

    def _ask(self, event: e.NodeEvent) -> None:
        self.engine.post(event)
        self.engine.save()

    # Starting

    async def start(self, names: list[str], by: str, timeout: float | None) -> Result:
        if not names:
            return await self._await_node(timeout)
        names = order.with_needs([s.spec for s in self.engine.node.services.values()], names)
        were_off = [s.spec.name for s in self._services(names) if s.phase in _OFF and not s.ready]
        self.engine.record_request("start", text.listing(names), StopRequest(by))
        earlier = self._run_numbers(names)
        self._ask(e.StartAsked(tuple(names)))
        result = await self._await_ready(names, earlier, timeout)
        if result.get("failures") and were_off:
            await self.stop(were_off, StopRequest("nodectl", "the start failed"), wait=True)
        return result

    async def _await_node(self, timeout: float | None) -> Result:
        engine = self.engine
        required = [s.spec.name for s in self._services(self._wanted()) if s.spec.required]
        result = await self._await_ready(required, None, timeout)
        if result["code"] == 0 and timeout is not None:
            await engine.until(
                lambda: all(s.ready or s.last_exit for s in self._services(self._wanted())),
                _OPTIONAL_WAIT,
            )
        return result

    def _run_numbers(self, names: Sequence[str]) -> dict[str, int]:
        """The last run of each that will not count as an attempt to start."""
        return {
            s.spec.name: s.number - (s.preparing or (s.live and not s.order))
            for s in self._services(names)
        }

    async def _await_ready(
        self, names: list[str], earlier: dict[str, int] | None, timeout: float | None
    ) -> Result:
        """With `earlier`, the first run to fail is a failure. Without, only a final one is."""
        engine = self.engine

        def has_failed(service: Service) -> bool:
            if service.survived or service.phase in _OFF:
                return True
            report = engine.state.reports.get(service.spec.name)
            tried = (
                earlier is not None and report and report["run"] > earlier.get(report["service"], 0)
            )
            return bool(tried and report and report["exit"]["kind"] != "stopped")

        def unready() -> list[Service]:
            return [service for service in self._services(names) if not service.ready]

        def is_settled() -> bool:
            left = unready()
            stuck = any(map(has_failed, left)) or self._blockers(s for s in left if s.awaits_start)
            return bool(engine.node.shutdown or not left or stuck)

        if timeout is not None:
            await engine.until(is_settled, timeout)
        if engine.node.shutdown:
            return await self._start_overtaken()
        if timeout is None or not (left := unready()):
            return _result(0, "asked" if timeout is None else "ready")
        known = engine.state.reports
        if failed := list(filter(has_failed, left)):
            failures = [known[s.spec.name] for s in failed if s.spec.name in known]
            code = 4 if any(service.survived for service in failed) else 1
            return _result(code, f"{_listed(failed)} did not become ready", failures=failures)
        if blockers := self._blockers(waiting := [s for s in left if s.awaits_start]):
            failures = [known[s.spec.name] for s in blockers if s.phase is Phase.FAILED]
            return _result(1, _blocked(waiting, blockers), failures=failures)
        reasons = "; ".join(self.views.reasons(left))
        return _result(1, f"not ready after {text.duration(timeout)}, and still trying: {reasons}")

    def _blockers(self, waiting: Iterable[Service]) -> list[Service]:
        """What these wait for, directly or not, and nothing is going to start."""
        if not (groups := {service.spec.group for service in waiting if service.spec.after}):
            return []
        services = self.engine.node.services.values()
        gates = order.graph(s.spec for s in services if s.awaits_start or s.spec.group in groups)
        needed = order.needed_by(groups, gates)
        return [s for s in services if s.spec.group in needed and s.phase in _OFF and not s.ready]

    async def _start_overtaken(self) -> Result:
        engine = self.engine
        await engine.until(lambda: engine.node.over)
        shutdown = engine.node.shutdown
        assert shutdown
        failures = [engine.state.reports[shutdown.culprit]] if shutdown.culprit else []
        clean = reports.is_clean(reports.since(engine, shutdown.began))
        if not failures:
            message = f"the node was {shutdown.request.cause}"
        else:
            message = f"{shutdown.culprit} did not start, so the node was stopped"
        return _result(1 if clean else 4, message, failures=failures, ended=True)

    # Stopping

    async def stop(self, names: list[str], request: StopRequest, wait: bool) -> Result:
        engine, began = self.engine, time.monotonic()
        engine.record_request("stop", text.listing(names), request)
        numbers = {s.spec.name: s.number for s in self._services(names)}
        self._ask(e.StopAsked(tuple(names), request))
        if not wait:
            return _result(0, "asked", services=[])
        await engine.until(
            lambda: all(
                not s.live or s.survived or s.number != numbers[s.spec.name]
                for s in self._services(names)
            )
        )
        return stop_result(reports.since(engine, began, names), began)

    async def shut_down(self, request: StopRequest, wait: bool) -> Result:
        engine = self.engine
        if (first := engine.node.shutdown) and request != StopRequest(first.request.by):
            engine.record_request("stop", "the node too", request)
        self._ask(e.ShutdownAsked(request))
        if not wait:
            return _result(0, "asked", services=[])
        await engine.until(lambda: engine.node.over)
        return self.shutdown_result() | {"ended": True}

    def shutdown_result(self) -> Result:
        shutdown = self.engine.node.shutdown
        assert shutdown
        return stop_result(reports.since(self.engine, shutdown.began), shutdown.began)

    # Restarting and reloading

    async def restart(
        self, names: list[str], request: StopRequest, rolling: bool, timeout: float | None
    ) -> Result:
        names = names or self._wanted()
        services = self._services(names)
        if any(service.spec.attached for service in services):
            raise UsageError("the COMMAND of `run` cannot be restarted")
        if self.engine.node.shutdown:
            return _result(1, "nothing to restart: the node is being stopped")
        if not names:
            return _result(1, "nothing to restart: every service was stopped by name")
        if blockers := [s for s in self._blockers(services) if s.spec.name not in names]:
            hindered = [service for service in services if self._blockers([service])]
            return _result(1, f"nothing was restarted: {_blocked(hindered, blockers)}")
        self.engine.record_request("restart", text.listing(names), request)
        began = time.monotonic()
        if rolling:
            result = await self._roll(names, request, timeout)
        else:
            result = await self._replace(names, {}, request, timeout)
        return result | {"services": reports.since(self.engine, began, names)}

    async def _roll(self, names: list[str], request: StopRequest, timeout: float | None) -> Result:
        were_wanted, done = set(self._wanted()), dict[str, int]()
        async with self._rolling:
            left = self._in_rolling_order(names)
            while left:
                name = left.pop(0)
                if name in were_wanted and name not in self._wanted():  # Stopped meanwhile.
                    continue
                if (result := await self._replace([name], done, request, timeout))["code"]:
                    halted = f"; halted before {text.listing(left)}" if left else ""
                    return result | {"message": result["message"] + halted}
        if self.engine.node.shutdown:
            return await self._start_overtaken()
        return _result(0, "ready") if done else _result(1, "nothing to restart: all were stopped")

    async def _replace(
        self, names: list[str], done: dict[str, int], request: StopRequest, timeout: float | None
    ) -> Result:
        """Add them to `done`, with the numbers of their old runs, and wait for all in it."""
        done |= {service.spec.name: service.number for service in self._services(names)}
        self._ask(e.StopAsked(tuple(names), request, then_start=True))
        awaited = [s.spec.name for s in self._services(list(done)) if s.wanted]
        return await self._await_replaced(awaited or names, done, timeout)

    async def _await_replaced(
        self, names: list[str], earlier: dict[str, int], timeout: float | None
    ) -> Result:
        if timeout is not None:  # The time for starting does not run while the old run stops.
            await self.engine.until(
                lambda: all(
                    s.survived or not s.order or s.number > earlier.get(s.spec.name, 0)
                    for s in self._services(names)
                )
            )
        return await self._await_ready(names, earlier, timeout)

    def _in_rolling_order(self, names: list[str]) -> list[str]:
        """That of a start, with the unready first: no good replica goes while one is down."""
        stages = order.stages(core.latest_graph(self.engine.node.services.values()))
        stage = {group: index for index, groups in enumerate(stages) for group in groups}
        ordered = sorted(self._services(names), key=lambda s: (stage[s.spec.group], s.ready))
        return [service.spec.name for service in ordered]

    async def reload(self, by: str, dry_run: bool, timeout: float | None) -> Result:
        engine, launch = self.engine, self.engine.state.launch
        async with self._reloading:
            try:
                spec = await asyncio.to_thread(load.load, launch.invocation)
                containment.check_limits(spec.services, launch.cgroup, launch.containment_note)
            except ConfigError as error:
                if not dry_run:
                    faults = "; ".join(error.faults)
                    engine.record("refused", None, f"reload refused, nothing changed: {faults}")
                return _result(2, "nothing changed", faults=error.faults)
        if engine.node.shutdown:
            return _result(1, "nothing changed: the node is being stopped")
        difference = core.compare(engine.node, spec.services)
        fixed = ("http", "grpc", "containment")
        changes = msgspec.to_builtins(difference) | {
            "ignored": [f"node.{k}" for k in fixed if getattr(spec, k) != getattr(launch.spec, k)]
        }
        if dry_run:
            return _result(0, "nothing changed", changes=changes)
        engine.record("request", None, f"{by} asked to reload", by=by, changes=changes)
        earlier = engine.node.departed | {n: s.number for n, s in engine.node.services.items()}
        self._ask(e.Reloaded(spec.services, by))
        engine.tell_budget()
        touched = self._services([*difference.added, *difference.restarted])
        names = [s.spec.name for s in touched if s.wanted and (s.successor or s.spec).required]
        result = await self._await_replaced(names, earlier, timeout)
        if timeout is not None and not result["code"]:
            await engine.until(lambda: all(s.survived for s in self._leaving()))
        optional = [s.spec.name for s in touched if s.wanted and s.spec.name not in names]
        if timeout is not None and optional and not result["code"]:
            tried = await self._await_replaced(optional, earlier, _OPTIONAL_WAIT)
            if tried.get("failures"):
                engine.warn(f"degraded: {tried['message']} (see `nodectl why`)")
        return result | {"changes": changes}

    def _leaving(self) -> list[Service]:
        return [s for s in self.engine.node.services.values() if s.retired or s.successor]

    # Upgrading

    async def upgrade(self, python: str, by: str) -> Result:
        engine = self.engine
        if not engine.save():
            return _result(1, f"cannot write {engine.folder.node}, so the running version stays")
        argv = [python, "-P", "-m", "nodectl.daemon", "--check", engine.folder.path]
        run = f"+upgrade{os.urandom(3).hex()}"
        request = engine.keepers.request(run, ServiceSpec(run, run, ()), argv, {})
        check = await engine.keepers.run_helper(request, time.monotonic() + _CHECK_TIME)
        lines = text.last_lines(check.output)
        if check.exit.failed or not lines:
            why = ": ".join([check.exit.cause, *lines[-1:]])
            engine.warn(f"upgrade refused: the installed version {why}")
            return _result(1, f"the running version stays, since the installed one {why}")
        if engine.node.shutdown or self.upgrade_to.done():
            return _result(1, "the node is being stopped or upgraded")
        engine.record("request", None, f"{by} asked to upgrade to {lines[-1]}", by=by)
        self.upgrade_to.set_result(python)
        return _result(0, f"upgraded from {self.views.version} to {lines[-1]}", version=lines[-1])


def _listed(services: Iterable[Service]) -> str:
    return text.listing([service.spec.name for service in services])


def _blocked(waiting: Iterable[Service], blockers: Sequence[Service]) -> str:
    first = blockers[0].spec.group
    return f"{_listed(waiting)} cannot start without {_listed(blockers)} (`nodectl start {first}`)"


def stop_result(found: list[dict[str, Any]], began: float) -> Result:
    seconds = round(time.monotonic() - began, 3)
    if survived := [report for report in found if report["survived"]]:
        count = sum(len(report["survivors"]) for report in survived)
        message = f"not stopped: {text.counted(count, 'process')} outlasted SIGKILL"
    elif not reports.is_clean(found):
        message = "stopped all that could be proved to be ours; others may be left"
    else:
        return _result(0, "stopped: no process is left", services=found, seconds=seconds)
    return _result(4, message, services=found, seconds=seconds)
