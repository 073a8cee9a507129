"""Has keepers forked, and follows each to its end, even if that takes a second keeper."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

import msgspec

from nodectl.core.ids import RunId
from nodectl.core.spec import ServiceSpec
from nodectl.engine.connections import KeeperConnection, LauncherConnection
from nodectl.engine.disk import Disk
from nodectl.host import cgroups, procfs
from nodectl.host.protocol import Began, FromKeeper, Handover, Identity, Spawn, Wave
from nodectl.store import journals
from nodectl.store.state import Launch

_WAKE_EVERY = 5.0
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
        """Whether the warden is to say when it has logged something."""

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
            "env": {**launch.invocation.env, **(env or {})},
            "directory": spec.directory,
            "user": msgspec.to_builtins(spec.user),
            "umask": launch.umask if spec.umask is None else spec.umask,
            "inherited_limits": launch.limits,
            "limits": spec.limits,
            "cgroup": launch.cgroup and f"{launch.cgroup}/{run}",
            "cgroup_limits": spec.cgroup_limits if own else {},
            "log": {"folder": logs, "size": spec.log.size, "total": spec.log.total}
            if own and not spec.attached
            else None,
            "attached": own and spec.attached,
            "discard_stdout": False,
            "notify": own and any(p and p.kind == "notify" for p in (spec.ready, spec.live)),
            "stop": None,
            "remains": None,
        }

    def forget(self, run: RunId) -> None:
        """Have the warden remove the journal and the pipe of a run that has ended."""
        self.launcher.warden.forget(str(run))


def _keep_awake(keeper: Identity) -> None:
    """Continue a keeper of protocol 1 whenever it is stopped. It may not be the launcher's."""
    if process := procfs.find(keeper):
        if process.state == "T":
            procfs.send_signal(keeper, signal.SIGCONT)
        asyncio.get_running_loop().call_later(_WAKE_EVERY, _keep_awake, keeper)


class KeeperHandle:
    """The daemon's hold on one run or helper: its keeper, and the warden's journal of it.

    It stores nothing: all that it knows comes from the journal, which a new daemon reads again.
    """

    def __init__(self, keepers: Keepers, request: Spawn) -> None:
        self._keepers = keepers
        self.request = request
        self.connection = KeeperConnection(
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

    def kill_unless_killing(self) -> None:
        """Kill a keeper of protocol 1 that should be sending SIGKILL, so that another takes over.

        Later ones are the warden's to watch.
        """
        disk, run = self._keepers.disk, self.request["run"]
        began = self.began or disk.attempt(lambda: journals.began(disk.folder, run), None)
        if began and began["protocol"] == 1 and not self.is_killing:
            procfs.send_signal(began["keeper"], signal.SIGKILL)

    async def follow(self) -> AsyncIterator[FromKeeper]:
        """Yield the messages about the run until no process of the run is left."""
        replacing = False
        while True:
            ended = has_keeper = False
            async with contextlib.aclosing(self.connection.messages()) as messages:
                async for message in messages:
                    if message["type"] == "began":
                        self.began, self.is_killing, has_keeper = message, False, True
                        if message["protocol"] == 1:
                            _keep_awake(message["keeper"])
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
            await self._replace_keeper()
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
