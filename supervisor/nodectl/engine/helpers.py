"""Helpers: drain commands, exec probes and the like, each under a keeper of its own.

A helper's journal stays until it is dismissed. So one that ends while no daemon watches is found
by the next daemon, which takes its result and does not run it again.
"""

import asyncio
import os
import signal
import time
from collections.abc import Mapping, Sequence

from nodectl.core import exits
from nodectl.core.exits import Exit, Kind
from nodectl.core.ids import RunId
from nodectl.core.order import HELPER_KILL_AFTER
from nodectl.core.run import HelperResult
from nodectl.engine.keepers import KeeperHandle, Keepers
from nodectl.engine.tasks import Changes, Tasks
from nodectl.host.protocol import Spawn

_GONE_AFTER = 3.0
_NODE = RunId("", 0)


class Helper:
    def __init__(self, run: RunId, keeper: KeeperHandle, tasks: Tasks, changes: Changes) -> None:
        self.run = run
        self.keeper = keeper
        self.caught_up = False
        """Whether all that its journal held when we connected has been read."""
        self.outcome: HelperResult | None = None
        """How its command ended. The output is added when its last process is gone."""
        self.spared_until = 0.0
        """The time until which it may go on after the node has stopped."""
        self._changes = changes
        self.task = tasks.spawn(self._follow())

    async def _follow(self) -> HelperResult:
        output, signalled = "", False
        async for message in self.keeper.follow():
            match message["type"]:
                case "refused":
                    self._end(Exit(Kind.NOT_LAUNCHED, message["error"]), message["at"])
                case "signalled":
                    signalled = True
                case "exited" if signalled or message["ours"]:
                    self._end(Exit(Kind.UNRESPONSIVE, "did not end in time"), message["at"])
                case "exited":
                    self._end(exits.of_entry(message), message["at"])
                case "began" if message["remains"]:
                    self.stop()
                case "ended":
                    output = message["output"]
                case "replayed" if not self.outcome:
                    self._catch_up()
        ended = self.outcome or HelperResult(
            Exit(Kind.LOST, "lost its keeper"), "", time.monotonic()
        )
        self.outcome = HelperResult(ended.exit, output, ended.at)
        self._catch_up()
        return self.outcome

    def _end(self, ended: Exit, at: float) -> None:
        self.outcome = HelperResult(ended, "", at)
        self.stop()

    def _catch_up(self) -> None:
        self.caught_up = True
        self._changes.announce()

    def stop(self) -> None:
        self.keeper.stop_within(HELPER_KILL_AFTER)

    async def result(self) -> HelperResult:
        """Wait until its last process is gone. If the wait is cancelled, it is stopped."""
        try:
            return await asyncio.shield(self.task)
        except asyncio.CancelledError:
            self.stop()
            raise


class Helpers:
    def __init__(self, keepers: Keepers, tasks: Tasks) -> None:
        self._keepers = keepers
        self._tasks = tasks
        self._by_owner: dict[RunId, dict[RunId, Helper]] = {}
        self.progress = Changes()
        """Announces that a helper has caught up."""

    def get(self, run: RunId) -> Helper | None:
        return self._by_owner.get(run.owner, {}).get(run)

    def of(self, owner: RunId | None = None) -> list[Helper]:
        """Return the helpers of one run, or all helpers."""
        groups = self._by_owner.values() if owner is None else [self._by_owner.get(owner, {})]
        return [helper for group in groups for helper in group.values()]

    def running(self, owner: RunId | None = None) -> list[Helper]:
        return [helper for helper in self.of(owner) if not helper.task.done()]

    def start(self, run: RunId, request: Spawn, until: float) -> Helper:
        """Start a helper, which the warden stops at the time `until`."""
        request["stop"] = {
            "signal": signal.SIGTERM,
            "term_at": until,
            "kill_at": until + HELPER_KILL_AFTER,
            "waves": None,
        }
        keeper = KeeperHandle(self._keepers, request)
        keeper.spawn()
        return self._add(run, keeper)

    def start_for_node(
        self,
        purpose: str,
        argv: Sequence[str],
        until: float,
        env: Mapping[str, str] | None = None,
        directory: str = "/",
    ) -> Helper:
        """Start a helper that belongs to no run, under a name of its own."""
        run = _NODE.of_helper(f"{purpose}{os.urandom(3).hex()}")
        request = self._keepers.request(run, argv=argv, env=env)
        request["directory"] = directory
        return self.start(run, request, until)

    def adopt(self, run: RunId) -> Helper:
        """Follow a helper that an earlier daemon started."""
        return self._add(run, KeeperHandle(self._keepers, self._keepers.request(run)))

    def _add(self, run: RunId, keeper: KeeperHandle) -> Helper:
        helper = Helper(run, keeper, self._tasks, self.progress)
        self._by_owner.setdefault(run.owner, {})[run] = helper
        return helper

    def dismiss(self, helper: Helper) -> None:
        """Forget a helper. One that is still running is stopped first."""
        if not helper.task.done():
            helper.stop()
            helper.task.add_done_callback(lambda _: self.dismiss(helper))
        elif self.get(helper.run) is helper:
            group = self._by_owner[helper.run.owner]
            del group[helper.run]
            if not group:
                del self._by_owner[helper.run.owner]
            self._keepers.forget(helper.run)

    async def stop_unneeded(self) -> list[Helper]:
        """Stop the node's own helpers, unless they are spared. Return those that did not end."""
        found = [h for h in self.running(_NODE) if h.spared_until <= time.monotonic()]
        for helper in found:
            helper.stop()
        if found:
            await asyncio.wait([helper.task for helper in found], timeout=_GONE_AFTER)
        return [helper for helper in found if not helper.task.done()]

    async def stop_all(self, owner: RunId | None = None) -> None:
        """Stop the helpers of one run, or all helpers, and wait until they are gone."""
        while found := self.running(owner):
            for helper in found:
                helper.stop()
            await asyncio.wait([helper.task for helper in found])
