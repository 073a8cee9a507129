"""Restarts one part of a run, such as `ray.dashboard`, while the rest of the run goes on."""

from collections.abc import Sequence

from nodectl.core import text
from nodectl.core.answers import Result
from nodectl.core.order import StopRequest
from nodectl.engine.backend import PartState
from nodectl.engine.engine import Engine
from nodectl.engine.storage import request_event


def states(engine: Engine) -> dict[str, PartState]:
    """Return the parts of all runs that are up, by their full names."""
    return {
        f"{service}.{part}": state
        for service, runner in engine.runners.items()
        if runner.context.service.serving
        for part, state in runner.backend.parts().items()
    }


def _why_not_restart(engine: Engine, name: str) -> str | None:
    service, _, part = name.partition(".")
    if name not in states(engine):
        return f"{name} is not running"
    if why := engine.runners[service].backend.why_not_restart(part):
        return f"{name} cannot be restarted alone: {why} (`nodectl restart {service}`)"
    return None


def _begin_restart(engine: Engine, name: str, request: StopRequest) -> None:
    service, _, part = name.partition(".")
    engine.runners[service].backend.restart_part(part, request)


def start_missing(engine: Engine, services: Sequence[str], by: str) -> str | None:
    """Start these services' parts that are down. Return an error if a vital one cannot start."""
    for name, state in states(engine).items():
        if state == "down" and (service := name.partition(".")[0]) in services:
            if not (why := _why_not_restart(engine, name)):
                _begin_restart(engine, name, StopRequest(by))
            elif not engine.runners[service].context.service.ready:
                return why
    return None


async def restart(
    engine: Engine, names: Sequence[str], request: StopRequest, timeout: float | None
) -> Result:
    for name in names:
        if why := _why_not_restart(engine, name):
            return Result(code=1, message=why, services=[])
    runners = [engine.runners[name.partition(".")[0]] for name in names]
    were_ready = [runner for runner in runners if runner.context.service.ready]
    engine.recorder.add(request_event("restart", text.listing(names), request))
    for name in names:
        _begin_restart(engine, name, request)
    if timeout is None:
        return Result(code=0, message="asked", services=[])

    def pending(state: PartState) -> list[str]:
        now = states(engine)
        return [name for name in names if now.get(name, "down") == state]

    def is_settled() -> bool:
        ready = all(runner.context.service.ready for runner in were_ready)
        return bool(pending("down")) or (ready and not pending("restarting"))

    if not await engine.changes.until(is_settled, timeout):
        late = f"{text.listing(names)} is not ready after {text.duration(timeout)}"
        return Result(code=1, message=f"{late}, and still trying (see `nodectl why`)", services=[])
    if down := pending("down"):
        return Result(
            code=1,
            message=f"{text.listing(down)} did not come back (see `nodectl why`)",
            services=[],
        )
    return Result(code=0, message="ready", services=[])
