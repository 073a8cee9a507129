"""Says why a signal has not ended a process, and reads the Python stacks that py-spy prints."""

from collections.abc import Collection
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.reports import ProcessEvidence, PythonStack

PY_SPY_OPTIONS = ("dump", "--json", "--nonblocking", "--pid")
"""With these, py-spy only reads memory. It never stops the process, and prints no variable."""
NOT_INSTALLED = "py-spy is not installed (`pip install py-spy`)"
_MOST_STACKS, _MOST_FRAMES = 12, 30
"""The most stacks of one process, and frames of one stack, that are saved in the history."""
_LONGEST_LEAD = 2.5


class Masks(NamedTuple):
    """A process's pending, ignored and caught signals."""

    pending: Collection[int]
    ignored: Collection[int]
    caught: Collection[int]


def times_to_look(term_at: float, kill_at: float) -> list[float]:
    """Return when to save the evidence: late, but in time for py-spy to finish before SIGKILL.

    In a long stop it is also saved early, since an operator may cut that short with `--force`.
    """
    last = kill_at - min((kill_at - term_at) / 2, _LONGEST_LEAD)
    return [term_at + _LONGEST_LEAD, last] if last >= term_at + 2 * _LONGEST_LEAD else [last]


def why_alive(process: ProcessEvidence, masks: Masks, signum: int, was_sent: bool) -> str:
    """Return why the stop signal has not ended this process."""
    name, states = text.signal_name(signum), {process.state, *(t.state for t in process.threads)}
    if states & {"T", "t"}:
        return f"stopped by a signal or a debugger, so it cannot act on {name}"
    if signum in masks.ignored:
        return f"{name} is ignored"
    if process.state == "D" or (process.state == "Z" and "D" in states):
        return f"in the kernel, in a wait that {name} cannot interrupt"
    if signum in masks.pending:
        return f"{name} is blocked, so it was never delivered"
    if not was_sent:
        return f"nodectl had left {name} to its parent, or was waiting for another process first"
    if signum in masks.caught:
        return f"{name} was caught, but its handler never ran or did not exit"
    return f"it took {name}, and did not exit"


class _Frame(Struct):
    name: str
    filename: str
    line: int
    short_filename: str | None = None


class _Thread(Struct):
    frames: list[_Frame]
    thread_name: str | None = None
    owns_gil: bool = False


def with_stacks(process: ProcessEvidence, output: bytes, errors: str) -> ProcessEvidence:
    """Return the evidence with the stacks in py-spy's output, or with why there are none."""
    try:
        threads = msgspec.json.decode(output, type=list[_Thread])
    except (msgspec.DecodeError, UnicodeError):
        return replace(process, missing=_why_none(errors))
    stacks: dict[tuple[str, ...], PythonStack] = {}
    for thread in sorted(threads, key=lambda t: (not t.owns_gil, t.thread_name != "MainThread")):
        frames = [
            _shown(f"{frame.name} ({frame.short_filename or frame.filename}:{frame.line})")
            for frame in thread.frames
        ]
        if frames:
            stack = stacks.setdefault(tuple(frames), PythonStack([], frames, thread.owns_gil))
            stack.threads.append(_shown(thread.thread_name or "a thread"))
    missing = None if stacks else "it is running no Python code"
    return replace(process, stacks=[*stacks.values()], missing=missing)


def shortened(process: ProcessEvidence) -> ProcessEvidence:
    """Return evidence that is small enough to be saved, and that says what is left out."""

    def cut(stack: PythonStack) -> PythonStack:
        more = len(stack.frames) - _MOST_FRAMES
        return replace(
            stack, frames=[*stack.frames[:_MOST_FRAMES], *[f"({more} more)"] * (more > 0)]
        )

    others = [name for stack in process.stacks[_MOST_STACKS:] for name in stack.threads]
    rest = [PythonStack(others[:_MOST_FRAMES], ["(not saved)"], False)] if others else []
    return replace(process, stacks=[*map(cut, process.stacks[:_MOST_STACKS]), *rest])


def _why_none(errors: str) -> str:
    if "permission denied" in errors.lower() or "not permitted" in errors:
        return "py-spy may not read it (that needs root, CAP_SYS_PTRACE or a ptrace_scope of 0)"
    said = text.last_lines(errors)
    return f"py-spy failed: {said[0]}" if said else "py-spy did not finish in time"


def _shown(words: str) -> str:
    return text.shorten(text.printable(words[:1000]), 200)
