"""Runs the command of `node.on_event` for each chosen event, one at a time and in order.

An event waits in the stored state until its command has ended. So if the daemon is replaced
meanwhile, the command runs again: an alert may come twice, but it is not lost.
"""

import asyncio
import collections
import json
import os
import time
from collections.abc import Sequence

from nodectl.core.order import KILL_WAIT
from nodectl.engine.backend import Command
from nodectl.engine.engine import Engine
from nodectl.engine.keepers import Helper
from nodectl.engine.observer import LAST_EVENT_WITHIN, Metric, Observer
from nodectl.store.history import Event

MOST_WAITING = 100
MOST_A_MINUTE = 60
_BACKLOG_TIME = 1.0
"""How long the node's last event waits for the queue, before it is sent out of turn."""
_KILL_TIME = 0.5
_PIECE = 100_000
"""Linux limits one environment variable to 128 KiB, and an event with evidence can be longer."""


def with_input(argv: Sequence[str], line: str) -> Command:
    """Return a command that runs `argv` with this line of ASCII on its standard input.

    Keepers give their processes no input, and a file could not be written on a full disk. So the
    line goes to a shell as variables, which its built-in `printf` writes to a pipe.
    """
    starts = range(0, len(line), _PIECE)
    pieces = {f"NODECTL_INPUT_{start}": line[start : start + _PIECE] for start in starts}
    joined = "".join(f"${name}" for name in pieces)
    script = f"""printf '%s\\n' "{joined}" | {{ unset {" ".join(pieces)}; exec "$@"; }}"""
    return Command(["/bin/sh", "-c", script, "on_event", *argv], pieces)


class Alerts(Observer):
    name = "the command of on_event"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._queue = engine.state.alerts
        self._starts: collections.deque[float] = collections.deque(maxlen=MOST_A_MINUTE)
        self._running: list[Helper] = []
        self._troubles: set[str] = set()
        self._complaining = False

    def on_event(self, event: Event) -> None:
        wanted, waiting = self._engine.state.reactions.on_event, self._queue.waiting
        if not wanted or self._complaining or event.kind not in (wanted.kinds or [event.kind]):
            return
        waiting.append(json.dumps(event.to_json()))
        if len(waiting) > MOST_WAITING:
            del waiting[1]  # Keep the first: its command may be running.
            self._count("dropped", "events come faster than it takes them, so some are dropped")
        self._engine.storage.save_within(0)
        self._engine.changes.announce()

    async def run(self) -> None:
        engine, waiting = self._engine, self._queue.waiting
        while True:
            await engine.changes.until(lambda: waiting)
            if len(self._starts) == MOST_A_MINUTE:
                pause = self._starts[0] + 60 - time.monotonic()
                await engine.changes.until(lambda: engine.node.over, pause)
            self._starts.append(time.monotonic())
            await self._deliver(waiting[0])
            del waiting[0]
            engine.storage.touch()
            engine.changes.announce()

    async def send_last_event(self) -> None:
        engine, waiting, began = self._engine, self._queue.waiting, time.monotonic()
        if not waiting:
            return
        if engine.node.shutdown:  # Extend the deadline: 1 s after it, the launcher kills all.
            engine.launcher.send({"type": "stopping", "kill_at": began + LAST_EVENT_WITHIN})
        try:
            async with asyncio.timeout(LAST_EVENT_WITHIN - _KILL_TIME):
                await engine.changes.until(lambda: not waiting, _BACKLOG_TIME)
                if len(waiting) > 1:  # Drop the backlog, and send the last event in parallel.
                    last, waiting[1:] = waiting[-1], []
                    await self._deliver(last)
                await engine.changes.until(lambda: not waiting)
        except TimeoutError:
            del waiting[1:]
            for helper in self._running:
                helper.keeper.stop_within(0)
            await asyncio.gather(*(helper.result() for helper in self._running))

    async def _deliver(self, line: str) -> None:
        engine = self._engine
        if not (wanted := engine.state.reactions.on_event):  # A reload has removed it.
            return
        state_dir, name = os.path.split(engine.folder.path)
        argv, env, _ = with_input(wanted.command, line)
        env = {**env, "NODECTL_NAME": name, "NODECTL_STATE_DIR": state_dir}
        until = time.monotonic() + wanted.timeout
        helper = engine.helpers.start_for_node("alert", argv, until, env, wanted.directory)
        helper.spared_until = until
        self._running.append(helper)
        try:
            await asyncio.wait([helper.task], timeout=wanted.timeout + KILL_WAIT)
            if not (helper.task.done() or engine.node.over):
                engine.recorder.warn("on_event: the command outlasted SIGKILL, so alerts wait")
            fault = (await helper.result()).fault
        finally:
            if helper.task.done():
                self._running.remove(helper)
            engine.helpers.dismiss(helper)
        self._count("failed" if fault else "sent", fault and f"the command {fault}")

    def _count(self, outcome: str, trouble: str | None) -> None:
        """Count an alert's outcome, and warn of the first in a row that failed or was dropped."""
        counts, engine = self._queue.counts, self._engine
        counts[outcome] = counts.get(outcome, 0) + 1
        if not trouble:
            self._troubles -= {"failed"} if len(self._queue.waiting) > 1 else self._troubles
        elif outcome not in self._troubles and not engine.node.over:
            self._troubles.add(outcome)
            self._complaining = True  # This warning must not cause an alert, which would fail too.
            try:
                engine.recorder.warn(f"on_event: {trouble}")
            finally:
                self._complaining = False

    def metrics(self) -> list[Metric]:
        counts = self._queue.counts
        samples: dict[tuple[str, ...], float] = {
            (outcome,): counts.get(outcome, 0) for outcome in ("sent", "failed", "dropped")
        }
        return [Metric("alerts", "Events for on_event.", samples, ["outcome"], "counter")]
