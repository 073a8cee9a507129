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


def begin_restart(engine: Engine, name: str, request: StopRequest) -> str | None:
    """Return why the part cannot be restarted, or None if its restart has begun."""
    service, _, part = name.partition(".")
    if name not in states(engine):
        return f"{name} is not running"
    if why := engine.runners[service].driver.restart_part(part, request):
        return f"{name} cannot be restarted alone: {why} (`nodectl restart {service}`)"
    return None


async def restart(
    engine: Engine, names: Sequence[str], request: StopRequest, timeout: float | None
) -> Result:
    engine.recorder.add(request_event("restart", text.listing(names), request))
    for name in names:
        if why := begin_restart(engine, name, request):
            return Result(1, why, services=[])
    if timeout is None:
        return Result(0, "asked", services=[])
    services = {name.partition(".")[0] for name in names}
    runners = [engine.runners[service] for service in services]

    def pending(state: PartState) -> list[str]:
        now = states(engine)
        return [name for name in names if now.get(name, "down") == state]

    def is_settled() -> bool:
        ready = all(runner.context.service.ready for runner in runners)
        return bool(pending("down")) or (ready and not pending("restarting"))

    if not await engine.changes.until(is_settled, timeout):
        late = f"{text.listing(names)} is not ready after {text.duration(timeout)}"
        return Result(1, f"{late}, and still trying (see `nodectl why`)", services=[])
    if down := pending("down"):
        return Result(1, f"{text.listing(down)} did not come back (see `nodectl why`)", services=[])
    return Result(0, "ready", services=[])
