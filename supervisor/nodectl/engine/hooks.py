"""Runs a service's `before_start` and `after_stop` hooks, as helpers of its run.

A hook starts only once the state that calls for it is stored, and its journal stays until the run
is over. So it runs once, however often the daemon is replaced.
"""

import asyncio
import signal
import time

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import text
from nodectl.core.exits import Exit, Kind
from nodectl.engine.context import Context, result_of
from nodectl.engine.driver import Command, RefusedError

BEFORE_START = "before_start"
AFTER_STOP = "after_stop"
_RETRY_AFTER = 0.5


async def before_start(context: Context) -> None:
    """Run the hook, if there is one. Raises `RefusedError` if it fails."""
    hooks = context.service.spec.hooks
    if not (hooks.before_start or context.has_helper(BEFORE_START)):
        return
    await context.stored()
    command = Command(hooks.before_start, {})
    helper = context.start_helper(BEFORE_START, command, time.monotonic() + hooks.timeout)
    await helper.result()
    if (result := result_of(helper)).exit.hindered:
        raise RefusedError(f"cannot run its before_start hook: {result.exit.cause}", hindered=True)
    if result.fault:
        context.save(replace(context.state, quote=tuple(text.last_lines(result.output))))
        raise RefusedError(f"its before_start hook {text.printable(result.exit.cause)}")


async def after_stop(context: Context, ended: Exit) -> None:
    """Run the hook, note how it failed if it did, and tell the core."""
    hooks = context.service.spec.hooks
    if _time_left(context):
        await context.stored()
    fault: str | None = "was skipped, since the stop left no time"
    while _time_left(context) or context.has_helper(AFTER_STOP):
        command = Command(hooks.after_stop, _variables(ended))
        helper = context.start_helper(AFTER_STOP, command, time.monotonic() + hooks.timeout)
        arm_after_stop(context)
        fault, tried = (await helper.result()).fault, result_of(helper).exit
        if not (tried.hindered and tried.kind is Kind.NOT_LAUNCHED):
            break
        await context.dismiss_helper(AFTER_STOP)
        await asyncio.sleep(_RETRY_AFTER)
    _conclude(context, fault)


def catch_up(context: Context) -> None:
    """End a run whose `after_stop` hook ended under an earlier daemon, before the next is read."""
    if context.service.cleaning and (helper := context.helper(AFTER_STOP)) and helper.task.done():
        _conclude(context, helper.task.result().fault)


def _conclude(context: Context, fault: str | None) -> None:
    if fault:
        fault = text.printable(f"the after_stop hook {fault}")
        context.save(replace(context.state, hook_fault=fault))
        context.record("warning", fault)
    context.post(e.CleanedUp(context.run))


def arm_after_stop(context: Context) -> None:
    """Give the warden the stop's deadline for the hook, so that it holds if the daemon hangs."""
    if (helper := context.helper(AFTER_STOP)) and (plan := context.service.stop_plan):
        helper.keeper.stop(signal.SIGTERM, plan.hook_kill_at, plan.hook_kill_at)


def _time_left(context: Context) -> bool:
    plan = context.service.stop_plan
    return plan is not None and time.monotonic() < plan.hook_kill_at


def _variables(ended: Exit) -> dict[str, str]:
    return {
        "NODECTL_EXIT_KIND": ended.kind.value,
        "NODECTL_EXIT_CAUSE": ended.cause,
        "NODECTL_EXIT_CODE": "" if ended.code is None else str(ended.code),
        "NODECTL_EXIT_SIGNAL": text.signal_name(ended.signal) if ended.signal else "",
    }
