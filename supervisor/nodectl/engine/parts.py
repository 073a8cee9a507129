"""Restarts single parts of a run, such as `ray.dashboard`, while the rest of it goes on."""

from collections.abc import Sequence

from nodectl.core import text
from nodectl.core.order import StopRequest
from nodectl.core.reports import Result
from nodectl.engine.driver import PartState
from nodectl.engine.engine import Engine
from nodectl.engine.recorder import request_event


def states(engine: Engine) -> dict[str, PartState]:
    """Return the parts of all runs that are up, by their full names."""
    return {
        f"{service}.{part}": state
        for service, runner in engine.runners.items()
        if runner.context.service.serving
        for part, state in runner.driver.parts().items()
    }


def why_not_restart(engine: Engine, name: str) -> str | None:
    service, _, part = name.partition(".")
    if name not in states(engine):
        return f"{name} is not running"
    if why := engine.runners[service].driver.why_not_restart(part):
        return f"{name} cannot be restarted alone: {why} (`nodectl restart {service}`)"
    return None


def _begin_restart(engine: Engine, name: str, request: StopRequest) -> None:
    service, _, part = name.partition(".")
    engine.runners[service].driver.restart_part(part, request)


def revive(engine: Engine, services: Sequence[str], by: str) -> str | None:
    """Start the parts of these services that are down. Return why one that is needed cannot be."""
    for name, state in states(engine).items():
        if state == "down" and (service := name.partition(".")[0]) in services:
            if not (why := why_not_restart(engine, name)):
                _begin_restart(engine, name, StopRequest(by))
            elif not engine.runners[service].context.service.ready:
                return why
    return None


async def restart(
    engine: Engine, names: Sequence[str], request: StopRequest, timeout: float | None
) -> Result:
    for name in names:
        if why := why_not_restart(engine, name):
            return Result(1, why, services=[])
    runners = [engine.runners[name.partition(".")[0]] for name in names]
    were_ready = [runner for runner in runners if runner.context.service.ready]
    engine.recorder.add(request_event("restart", text.listing(names), request))
    for name in names:
        _begin_restart(engine, name, request)
    if timeout is None:
        return Result(0, "asked", services=[])

    def pending(state: PartState) -> list[str]:
        now = states(engine)
        return [name for name in names if now.get(name, "down") == state]

    def is_settled() -> bool:
        ready = all(runner.context.service.ready for runner in were_ready)
        return bool(pending("down")) or (ready and not pending("restarting"))

    if not await engine.changes.until(is_settled, timeout):
        late = f"{text.listing(names)} is not ready after {text.duration(timeout)}"
        return Result(1, f"{late}, and still trying (see `nodectl why`)", services=[])
    if down := pending("down"):
        return Result(1, f"{text.listing(down)} did not come back (see `nodectl why`)", services=[])
    return Result(0, "ready", services=[])
