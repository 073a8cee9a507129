"""Requests keepers for runs and helpers, follows their journals, and replaces a killed keeper.

A helper's journal stays until it is dismissed. So one that ends while no daemon watches is found
by the next daemon, which takes its result and does not run it again.
"""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from resource import RLIMIT_NOFILE

import msgspec

from nodectl.core import exits
from nodectl.core.exits import Exit, Kind
from nodectl.core.ids import RunId
from nodectl.core.order import HELPER_KILL_AFTER
from nodectl.core.run import HelperResult
from nodectl.core.spec import ServiceSpec
from nodectl.engine import blocking
from nodectl.engine.connections import LauncherConnection, RunConnection
from nodectl.engine.storage import Disk
from nodectl.engine.tasks import Changes, Tasks
from nodectl.host.protocol import Began, Handover, RunUpdate, Spawn, Wave
from nodectl.linux import Identity, cgroups, procfs
from nodectl.store.state import Launch

_NO_SERVICE = ServiceSpec("", "", ())


class Keepers:
    """What all keepers of a node have in common."""

    def __init__(
        self,
        disk: Disk,
        launcher: LauncherConnection,
        launch: Launch,
        handover: Handover,
        complain: Callable[[str], None],
    ) -> None:
        self.disk = disk
        self.folder = folder = disk.folder
        self.real_runs = disk.attempt(lambda: os.path.realpath(folder.runs), folder.runs)
        self.launcher = launcher
        self.launch = launch
        self.sole_reaper = handover["sole_reaper"]
        self.inherited = set(handover["inherited"])
        self.complain = complain
        self.launcher_identity = procfs.identify(os.getppid())
        self.report_output = False
        """Whether the warden should notify the daemon whenever a log has grown."""

    def request(
        self,
        run: RunId,
        spec: ServiceSpec | None = None,
        argv: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> Spawn:
        """Return the request for a keeper that runs `argv` as the service's user, in its folder.

        A helper does not get the service's log, streams, cgroup limits or NOTIFY_SOCKET.
        """
        launch, own = self.launch, spec is not None and not run.helper
        spec = spec or _NO_SERVICE
        logs = f"{self.folder.logs}/{spec.name}"
        return {
            "type": "spawn",
            "run": str(run),
            "marker": f"{launch.token}:{run}",
            "argv": argv,
            "env": {**spec.inherited(launch.invocation.env, os.geteuid()), **(env or {})},
            "directory": spec.directory,
            "user": msgspec.to_builtins(spec.user),
            "umask": launch.umask if spec.umask is None else spec.umask,
            "inherited_limits": [
                (
                    number,
                    spec.soft_file_limit(soft, hard) if number == RLIMIT_NOFILE else soft,
                    hard,
                )
                for number, soft, hard in launch.limits
            ],
            "limits": spec.limits,
            "cgroup": launch.cgroup and f"{launch.cgroup}/{run}",
            "cgroup_limits": spec.cgroup_limits if own else {},
            "log": {"folder": logs, "size": spec.log.size, "total": spec.log.total}
            if own and not spec.attached
            else None,
            "attached": own and spec.attached,
            "discard_stdout": False,
            "notify": own and spec.notifies,
            "keep_oom_score": own and spec.ray is not None,
            "stop": None,
            "remains": None,
        }

    def forget(self, run: RunId) -> None:
        """Have the warden remove the journal and the pipe of a run that has ended."""
        self.launcher.warden.forget(str(run))


class KeeperHandle:
    """The daemon's handle on one run or helper: its keeper, and the warden's journal of it.

    It stores nothing: all that it knows comes from the journal, which a new daemon reads again.
    """

    def __init__(self, keepers: Keepers, request: Spawn) -> None:
        self._keepers = keepers
        self.request = request
        self.connection = RunConnection(
            keepers.launcher.warden, keepers.disk, request["run"], keepers.complain
        )
        self.fifo = f"{keepers.real_runs}/{request['run']}.fifo"
        self.began: Began | None = None
        self.is_killing = False

    @property
    def identity(self) -> Identity | None:
        return self.began["keeper"] if self.began else None

    @property
    def lost(self) -> bool:
        """Whether the run's first keeper was killed."""
        return bool(self.began and self.began["remains"])

    @property
    def proved(self) -> bool:
        """Whether the keeper's end will prove that no process is left."""
        remains = self.began and self.began["remains"]
        return remains["proved"] if remains else True

    def spawn(self) -> None:
        self.connection.spawn(self.request)

    def stop(
        self, signum: int, term_at: float, kill_at: float, waves: list[Wave] | None = None
    ) -> None:
        self.connection.send(
            {
                "type": "stop",
                "signal": signum,
                "term_at": term_at,
                "kill_at": kill_at,
                "waves": waves,
            }
        )

    def stop_within(self, seconds: float) -> None:
        self.stop(signal.SIGTERM, time.monotonic(), time.monotonic() + seconds)

    async def follow(self) -> AsyncIterator[RunUpdate]:
        """Yield the messages about the run until no process of the run is left."""
        replacing = False
        while True:
            ended = has_keeper = False
            async with contextlib.aclosing(self.connection.messages()) as messages:
                async for message in messages:
                    if message["type"] == "began":
                        self.began, self.is_killing, has_keeper = message, False, True
                    elif message["type"] == "refused" and not has_keeper:
                        if replacing:
                            await self._make_room()
                            continue
                        ended = True
                    self.is_killing |= message["type"] == "killing"
                    ended |= message["type"] == "ended"
                    yield message
            if ended or (self.began and not procfs.is_this_boot(self.began["boot"])):
                return
            await blocking.retry(self._replace_keeper)
            replacing = True

    async def _replace_keeper(self) -> None:
        request = self._request_for_remains()
        # A keeper's files close a moment before its children are given their new parent.
        while self.identity and procfs.send_signal(self.identity, signal.SIGKILL):
            await asyncio.sleep(0.005)
        if self.lost:  # Whatever killed two keepers could make this a busy loop.
            await asyncio.sleep(0.1)
        self.connection.spawn(request)

    async def _make_room(self) -> None:
        """Kill the run's cgroup, since the limit on processes left no room for a second keeper."""
        self.kill_cgroup()
        await asyncio.sleep(0.5)

    def kill_cgroup(self) -> None:
        if cgroup := (self.began or self.request)["cgroup"]:
            cgroups.kill(cgroup)

    def _request_for_remains(self) -> Spawn:
        keepers, began = self._keepers, self.began
        origin = began or self.request
        earlier = began["remains"] if began else None
        # A dead keeper's children go to the launcher that forked it, so all of them can be found.
        caught = keepers.sole_reaper and self.request["run"] not in keepers.inherited
        in_job = (earlier or began).get("in_job", False) if began else self.request["attached"]
        return {
            **self.request,
            "cgroup": origin["cgroup"],
            "marker": origin["marker"],
            "attached": False,
            "remains": {
                "leader": earlier["leader"] if earlier else began.get("leader") if began else None,
                "reaper": keepers.launcher_identity if keepers.sole_reaper else None,
                "proved": bool(origin["cgroup"] or (self.proved and caught and not in_job)),
                "in_job": in_job,
            },
        }


_GONE_AFTER = 3.0
_NODE = RunId("", 0)


class Helper:
    def __init__(self, run: RunId, keeper: KeeperHandle, tasks: Tasks, changes: Changes) -> None:
        self.run = run
        self.keeper = keeper
        self.caught_up = False
        """Whether every entry that was in the journal when we connected has been read."""
        self.outcome: HelperResult | None = None
        """How its command ended. The output is added when its last process is gone."""
        self.spared_until = 0.0
        """Until this time it may keep running, even if the node has stopped."""
        self.dismissed = False
        self._changes = changes
        self.task = tasks.spawn(self._follow())

    async def _follow(self) -> HelperResult:
        output, signalled = "", False
        async for message in self.keeper.follow():
            match message["type"]:
                case "refused":
                    self._end(exits.of_refusal(message, bool(self.keeper.began)), message["at"])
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
        """Start a helper that belongs to no run. Its name gets a random suffix."""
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
        helper.dismissed = True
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
