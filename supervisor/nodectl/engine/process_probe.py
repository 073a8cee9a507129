"""The `process` probe: whether one of a run's own processes has a matching command line."""

import asyncio

from msgspec.structs import replace

from nodectl.core import patterns
from nodectl.core.run import Member
from nodectl.engine import shortage
from nodectl.engine.driver import RunContext
from nodectl.engine.shortage import HinderedError


async def probe(context: RunContext, name: str, pattern: str, timeout: float) -> str | None:
    """Return why the probe fails, if it does. Raises `HinderedError` if it has no result."""
    earlier = context.state.matched.get(name)
    try:
        async with asyncio.timeout(timeout):
            found = await shortage.in_thread(lambda: _find(context, pattern, earlier))
    except TimeoutError:
        raise HinderedError("the run's command lines could not be read in time") from None
    if found is None:
        return f'none of its processes matches "{pattern}"'
    context.save(replace(context.state, matched={**context.state.matched, name: found.identity}))
    return None


def _find(context: RunContext, pattern: str, earlier: tuple[int, int] | None) -> Member | None:
    # Try the last match first. It still counts while disk sleep hides its command line.
    known = context.find(earlier) if earlier else None
    if known and (not known.readable or _matches(pattern, known)):
        return known
    members = context.members()
    found = next((process for process in members if _matches(pattern, process)), None)
    hidden = [process.pid for process in members if not process.readable]
    if hidden and context.service.ready and not (found or earlier):
        raise HinderedError(f"the command line of pid {hidden[0]} cannot be read")
    return found


def _matches(pattern: str, process: Member) -> bool:
    try:
        return patterns.is_in(pattern, " ".join(process.argv))
    except TimeoutError:
        raise HinderedError(
            f'"{pattern}" takes too long on the command line of pid {process.pid}; simplify it'
        ) from None
