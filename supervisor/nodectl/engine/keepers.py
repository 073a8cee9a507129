"""Has keepers forked and follows them to their end, even if that takes a second keeper."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

import msgspec
from msgspec import Struct

from nodectl.core import exits
from nodectl.core.exits import Exit, Kind
from nodectl.core.spec import ServiceSpec
from nodectl.engine.links import KeeperLink, LauncherLink
from nodectl.host import cgroups, procfs
from nodectl.host.folder import Folder
from nodectl.host.launcher import Handover
from nodectl.host.procfs import Identity
from nodectl.host.wire import Message
from nodectl.store.state import Launch

_SWEEP_AFTER = 1.0


def exit_of(entry: Message) -> Exit:
    return exits.of_process(entry["code"], entry["signal"], ours=entry["ours"], oom=entry["oom"])


class Keepers:
    def __init__(
        self,
        folder: Folder,
        launcher: LauncherLink,
        launch: Launch,
        handover: Handover,
        complain: Callable[[str], None],
    ) -> None:
        self.folder = folder
        self.launcher = launcher
        self.launch = launch
        self.sole_reaper = handover["sole_reaper"]
        self.inherited = set(handover["inherited"])
        self.complain = complain
        self.launcher_identity = procfs.identify(os.getppid())
        self.followed = False
        """Whether keepers are to say when they have logged something."""
        self._helpers: dict[str, tuple[Kept, asyncio.Task[Result]]] = {}

    def request(
        self, run: str, spec: ServiceSpec, argv: Sequence[str], env: Mapping[str, str]
    ) -> Message:
        """What a keeper needs in order to run `argv` as the service's user, in its folder."""
        launch = self.launch
        return {
            "run": run,
            "marker": f"{launch.token}:{run}",
            "argv": argv,
            "env": {**launch.invocation.env, **env},
            "directory": spec.directory,
            "user": msgspec.to_builtins(spec.user),
            "umask": launch.umask if spec.umask is None else spec.umask,
            "inherited_limits": launch.limits,
            "limits": spec.limits,
            "cgroup": launch.cgroup and f"{launch.cgroup}/{run}",
            "cgroup_limits": {},
            "log": None,
            "attached": False,
            "discard_stdout": False,
            "notify": False,
            "stop": None,
            "remains": None,
        }

    def forget(self, run: str) -> None:
        self.launcher.send("forget", run=run)
        self.folder.forget(run)

    # Helpers: hooks and exec probes, named "RUN+PURPOSE"

    async def run_helper(self, request: Message, until: float) -> "Result":
        """Run a helper, or join it if it runs already. It is stopped at `until`, or on cancel."""
        if request["run"] not in self._helpers:
            stop = {"signal": signal.SIGTERM, "term_at": until, "kill_at": until + _SWEEP_AFTER}
            self.follow_helper({**request, "stop": {**stop, "waves": None}}, spawn=True)
        kept, task = self._helpers[request["run"]]
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            kept.stop_within(_SWEEP_AFTER)
            raise

    def follow_helper(self, request: Message, *, spawn: bool) -> "Kept":
        kept = Kept(self, request)
        if spawn:
            kept.spawn()
        self._helpers[kept.run] = kept, asyncio.create_task(self._see_out(kept))
        return kept

    async def _see_out(self, kept: "Kept") -> "Result":
        ended, output = None, ""
        async for message in kept.follow():
            match message["type"]:
                case "refused":
                    ended = Exit(Kind.NOT_LAUNCHED, message["error"])
                case "exited":
                    ended = exit_of(message)
                    if message["ours"] or kept.signalled:
                        ended = Exit(Kind.UNRESPONSIVE, "did not end in time")
                case "ended":
                    output = message["output"]
            if ended or kept.lost:
                kept.stop_within(_SWEEP_AFTER)
        del self._helpers[kept.run]
        self.forget(kept.run)
        return Result(ended or Exit(Kind.LOST, "lost its keeper"), output)

    def helpers(self, prefix: str = "") -> list["Kept"]:
        return [kept for run, (kept, _) in self._helpers.items() if run.startswith(prefix)]

    async def clear_helpers(self, prefix: str) -> None:
        while found := self.helpers(prefix):
            for kept in found:
                kept.stop_within(_SWEEP_AFTER)
            await asyncio.wait([self._helpers[kept.run][1] for kept in found])


class Result(Struct, frozen=True):
    exit: Exit
    output: str


class Kept:
    """One run's processes, and the keeper that holds them."""

    def __init__(self, keepers: Keepers, request: Message) -> None:
        self._keepers = keepers
        self._spawned: asyncio.Future[str | None] | None = None
        self.request = request
        self.run: str = request["run"]
        self.link = KeeperLink(keepers.folder, self.run, keepers.complain)
        self.fifo = keepers.folder.fifo(self.run)
        self.began: Message | None = None
        self.signalled = False

    @property
    def keeper(self) -> Identity | None:
        return (self.began["keeper"][0], self.began["keeper"][1]) if self.began else None

    @property
    def lost(self) -> bool:
        """Its first keeper was killed."""
        return bool(self.began and self.began["remains"])

    @property
    def proved(self) -> bool:
        """Whether its end will prove that no process is left."""
        return not (self.began and self.lost) or bool(self.began["remains"]["proved"])

    def spawn(self) -> None:
        self._spawned = self._keepers.launcher.spawn(self.request)

    def stop(
        self, signum: int, term_at: float, kill_at: float, waves: list[Message] | None = None
    ) -> None:
        self.link.send("stop", signal=signum, term_at=term_at, kill_at=kill_at, waves=waves)

    def stop_within(self, seconds: float) -> None:
        self.stop(signal.SIGTERM, time.monotonic(), time.monotonic() + seconds)

    async def follow(self) -> AsyncIterator[Message]:
        """The keeper's messages. They end when no process of the run is left."""
        if self._spawned and (error := await self._spawned):
            yield {"type": "refused", "at": time.monotonic(), "error": error}
            return
        while True:
            ended = False
            async with contextlib.aclosing(self.link.messages()) as messages:
                async for message in messages:
                    if message["type"] == "began":
                        self.began = message
                    self.signalled |= message["type"] == "signalled"
                    ended |= message["type"] == "ended"
                    yield message
            if ended or (self.began and not procfs.is_this_boot(self.began["boot"])):
                return
            await self._replace_keeper()

    async def _replace_keeper(self) -> None:
        keepers, began = self._keepers, self.began or {}
        # The orphans of a keeper go to the launcher that forked it, where none can hide.
        caught = keepers.sole_reaper and self.run not in keepers.inherited
        cgroup = began.get("cgroup", self.request["cgroup"])
        remains = began.get("remains") or {"leader": began.get("leader"), "proved": True}
        request = self.request | {
            "cgroup": cgroup,
            "marker": began.get("marker", self.request["marker"]),
            "attached": False,
            "remains": {
                "leader": remains["leader"],
                "reaper": keepers.launcher_identity if keepers.sole_reaper else None,
                "proved": bool(cgroup or (remains["proved"] and caught)),
            },
        }
        # A keeper's socket closes a moment before its children are given their new parent.
        while self.keeper and procfs.send_signal(self.keeper, signal.SIGKILL):
            await asyncio.sleep(0.005)
        if self.lost:  # Whatever killed two keepers could make this a busy loop.
            await asyncio.sleep(0.1)
        while await keepers.launcher.spawn(request):
            if cgroup:  # With no room for a process, this is the only way to make some.
                cgroups.kill(cgroup)
            await asyncio.sleep(0.5)
