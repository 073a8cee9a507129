"""The real engine and its real files, over simulated keepers and in simulated time.

Each daemon has an event loop of its own, so killing one is a matter of no longer running its loop.
"""

import asyncio
import contextlib
import itertools
import json
import math
import os
import selectors
import signal
from pathlib import Path
from unittest import mock

import msgspec

from nodectl.core.run import Member
from nodectl.core.spec import Invocation, NodeSpec
from nodectl.engine import adoption, blocking, keepers
from nodectl.engine.context import Context
from nodectl.engine.engine import Engine
from nodectl.engine.operations import Operations
from nodectl.engine.plain import PlainBackend
from nodectl.engine.storage import Disk
from nodectl.engine.views import Views
from nodectl.host import protocol
from nodectl.linux import procfs
from nodectl.store import history
from nodectl.store.state import Launch

NO_SUCH_PID = 1 << 23
SILENCE = "no answer"


class _Selector(selectors.DefaultSelector):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def select(self, timeout=None):
        assert timeout is not None, "a deadlock"
        self._world.now += timeout
        return []


async def _call_at_once(resource, work, timeout):
    return work()


class Keeper:
    """Its run has one process. A helper's obeys SIGTERM, and a service's unless it is "deaf"."""

    def __init__(self, world, request, number):
        self.world = world
        self.request = request
        self.pid = NO_SUCH_PID + 2 * number
        self.journal = []
        self.grown = None
        self.term_at = self.kill_at = math.inf
        self.terminated = self.detached = self.ended = False
        self.label = None
        fields = {key: request[key] for key in ("cgroup", "marker", "remains")}
        self.note(
            "began", protocol=2, boot=procfs.boot(), keeper=[self.pid + 1, 1], offset=0, **fields
        )
        self.note("launched", leader=[self.pid, 1])
        if request["stop"]:
            self.schedule(request["stop"])

    def note(self, kind, **fields):
        self.journal.append({"type": kind, "at": self.world.now, **fields})
        if self.grown:
            self.grown.set()

    def schedule(self, deadlines):
        self.term_at = min(self.term_at, deadlines["term_at"])
        self.kill_at = min(self.kill_at, deadlines["kill_at"])
        self.arm()

    def arm(self):
        for moment in {self.term_at, self.kill_at} - {math.inf}:
            self.world.loop.call_at(moment, self.send_signals, moment)

    def send_signals(self, moment):
        if not self.ended and moment >= self.kill_at:
            self.note("killing")
            self.note("signalled", signal=9, count=1, named=[[0, ["program"]]])
            self.exit(signum=signal.SIGKILL)
        elif not (self.ended or self.terminated):
            self.terminated = True
            self.note("signalled", signal=15, count=1, named=[[0, ["program"]]])
            if "deaf" not in self.request["argv"]:
                self.exit(signum=signal.SIGTERM)

    def exit(self, code=None, signum=None):
        how = {"pid": self.pid, "code": code, "signal": signum, "ours": bool(signum), "oom": False}
        if not self.detached:
            self.note("exited", label="leader", **how)
            if code == 0 and "forks" in self.request["argv"]:
                self.detached = True
                return
        elif self.label:
            self.note("exited", label=self.label, **how)
        self.ended = True
        self.note(
            "ended",
            last=how if self.detached and not self.label else None,
            dropped=0,
            output=f"said {code}",
        )


class _Connection:
    def __init__(self, world, run):
        self._world, self._run, self._loop = world, run, world.loop
        self._refusal = None

    def spawn(self, request):
        self._refusal = self._world.trouble
        if self._refusal:
            self._world.refused.append(request["run"])
        else:
            self._world.spawn(request)

    def send(self, message):
        keeper = self._world.keepers.get(self._run)
        if keeper and message["type"] == "stop" and self._loop is self._world.loop:
            keeper.schedule(message)
        elif keeper and message["type"] == "watch":
            [(_, keeper.label)] = message["processes"]

    async def messages(self):
        if self._refusal == SILENCE:
            await asyncio.Event().wait()
        if self._refusal:
            yield protocol.refusal_in_shortage(self._refusal, self._world.now)
            return
        keeper = self._world.keepers[self._run]
        keeper.grown, replayed = asyncio.Event(), keeper.ended
        for index in itertools.count():
            while index == len(keeper.journal):
                if keeper.ended:
                    return
                if not replayed:
                    replayed = True
                    yield {"type": "replayed", "dropped": 0}
                    continue
                keeper.grown.clear()
                await keeper.grown.wait()
            yield keeper.journal[index]


class World:
    """Stands in for the launcher and the warden too."""

    def __init__(self, folder, specs):
        self.now = 1000.0
        self.folder = Path(folder)
        self.warden = self
        self.keepers = {}
        self.spawned = []
        self.refused = []
        self.trouble = None
        """Why no keeper can be had, or SILENCE."""
        self.loop = self.engine = self.operations = None
        self.hello = {"signals": [], "kill_at": None, "replaced": None}
        (self.folder / "runs").mkdir(parents=True)
        launch = Launch(
            *("token", procfs.boot(), self.now, Invocation("test", None, "/", {})),
            *(NodeSpec(specs), 0o22, (), None, "", None, tuple(s.name for s in specs), 0.0),
        )
        (self.folder / "launch").write_text(json.dumps(msgspec.to_builtins(launch)))

    def send(self, message):
        pass

    def spawn(self, request):
        run = request["run"]
        assert not (self.folder / "runs" / f"{run}.json").exists(), f"{run} is launched twice"
        (self.folder / "runs" / f"{run}.json").touch()
        self.spawned.append(run)
        self.keepers[run] = Keeper(self, request, len(self.spawned))

    def flush(self):
        pass

    async def known_runs(self):
        return []

    def forget(self, run):
        (self.folder / "runs" / f"{run}.json").unlink(missing_ok=True)

    def start_daemon(self, *observers):
        """`observers` are functions that make one from the engine."""
        self.loop = asyncio.SelectorEventLoop(_Selector(self))
        for keeper in self.keepers.values():
            keeper.arm()
        self.loop.run_until_complete(self._boot(observers))

    async def _boot(self, observers):
        with open(self.folder / "launch") as launch:
            handover = {"folder": str(self.folder), "fds": {"launch": launch.fileno()}}
            handover |= {"sole_reaper": True, "inherited": [], "upgraded": False, "stop": None}
            state, is_new = adoption.load_state(handover, mock.Mock(side_effect=AssertionError))
        self.engine = Engine(state, self, handover, PlainBackend)
        self.operations = Operations(Views(self.engine, "test"))
        for make in observers:
            self.engine.observers.add(make(self.engine))
        await adoption.take_over(self.engine, handover, is_new, "test", None)
        self.engine.observers.start()

    def kill_daemon(self):
        loop, self.loop = self.loop, None
        assert not self.engine.tasks.broken.done()
        self.engine.keepers.forget = lambda run: None
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        loop.run_until_complete(asyncio.wait([*tasks, loop.create_task(asyncio.sleep(0))]))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
        self.engine.recorder.close()
        for keeper in self.keepers.values():
            keeper.grown = None

    def run(self, work):
        return self.loop.run_until_complete(work)

    def wait(self, seconds):
        self.run(asyncio.sleep(seconds))

    def members(self, run):
        keeper = self.keepers.get(str(run))
        return (
            [Member(keeper.pid, 1, keeper.pid + 1, ["program"])]
            if keeper and not keeper.ended
            else []
        )

    def running(self):
        return sorted(run for run, keeper in self.keepers.items() if not keeper.ended)

    def events(self):
        return history.read(os.path.join(self.folder, "events.jsonl"))


@contextlib.contextmanager
def simulated(folder, specs):
    world = World(folder, specs)
    with (
        mock.patch("time.monotonic", lambda: world.now),
        mock.patch("os.fdatasync"),
        mock.patch.object(Context, "members", lambda context: world.members(context.run)),
        mock.patch.object(blocking, "call", _call_at_once),
        mock.patch.object(Disk, "attempt", lambda _, work, *__: work()),
        mock.patch.object(keepers, "RunConnection", lambda *given: _Connection(world, given[2])),
    ):
        world.start_daemon()
        yield world
        world.kill_daemon()
