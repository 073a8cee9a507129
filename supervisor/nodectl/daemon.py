"""The daemon: wires the engine to its backends, observers and servers. It may die at any time.

The launcher runs it as `python -m nodectl.daemon FOLDER`. With `--check FOLDER` it only checks
that this installation could take over the node there, and prints its version.
"""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

import uvloop

from nodectl import __version__
from nodectl.api.grpc_port import GrpcHealth
from nodectl.api.public import PublicStatus, SystemdStatus
from nodectl.core import text
from nodectl.core.service import Phase, Service
from nodectl.engine import adoption
from nodectl.engine.backend import Backend
from nodectl.engine.connections import LauncherConnection
from nodectl.engine.context import Context
from nodectl.engine.engine import Engine
from nodectl.engine.operations import Operations
from nodectl.engine.plain import PlainBackend
from nodectl.engine.signals import Signals
from nodectl.engine.views import Views
from nodectl.host import folder, protocol
from nodectl.host.folder import Folder
from nodectl.host.loop import until_tick
from nodectl.host.protocol import Handover
from nodectl.host.signals import TAKEN
from nodectl.linux import fs, procfs, syscalls
from nodectl.observers.accelerators.watch import Accelerators
from nodectl.observers.alerts import Alerts
from nodectl.observers.console import own_log
from nodectl.observers.console.mirror import Mirror
from nodectl.observers.console.outlet import Console
from nodectl.observers.disks.watch import Disks
from nodectl.observers.orphans.watch import Orphans
from nodectl.observers.shared_memory import SharedMemory
from nodectl.ray.observer import RayObserver
from nodectl.ray.session import files
from nodectl.store import state as stored
from nodectl.store import threads

_HEARTBEAT = 1.0
_HEAD_START = 0.3
_IDLE_THREADS = 5
_LATER_MODULES = (
    "difflib",
    "nodectl.api.control",
    "nodectl.config.limits",
    "nodectl.config.load",
    "nodectl.store.fingerprints",
)
"""Imported after the first launches, and not on first use: the installation may change or hang."""
_OPTIONAL_MODULES = (
    "nodectl.api.grpc_service",
    "nodectl.engine.grpc",
    "nodectl.core.patterns",
    "nodectl.ray.backend",
    "nodectl.ray.workers.deaths",
    "nodectl.observers.spot.watch",
    "structlog",
)


class Daemon:
    def __init__(self, handover: Handover, launcher: LauncherConnection) -> None:
        self._handover = handover
        self._launcher = launcher
        self._console = Console(2)
        self._mirror: Mirror | None = None
        self._complaints: list[str] = []
        state, self._is_new = adoption.load_state(handover, self._complaints.append)
        self._style = own_log.style_of(handover["foreground"], state.launch.invocation.log_format)
        own_log.log_errors(self._console, self._style)
        self._engine = Engine(state, launcher, handover, self._make_backend)
        self._views = Views(self._engine, __version__)
        self._operations = Operations(self._views)
        self._ray = RayObserver(self._engine)

    def _make_backend(self, context: Context) -> Backend:
        return self._ray.backend(context) if context.service.spec.ray else PlainBackend(context)

    def _add_observers(self) -> None:
        observers = self._engine.observers
        observers.add(self._ray)
        observers.add(Alerts(self._engine))
        observers.add(self._ray.deaths)
        observers.add(Orphans(self._engine))
        observers.add(SharedMemory(self._engine))
        rays = partial(files.folders_in_use, self._engine.state, self._engine.folder)
        observers.add(Disks(self._engine, rays))
        observers.add(Accelerators(self._engine))
        if self._handover["foreground"]:
            observers.add(own_log.EventLog(self._console, self._style))
            self._mirror = Mirror(self._engine)
            observers.add(self._mirror)
        if "NOTIFY_SOCKET" in os.environ:
            observers.add(SystemdStatus(self._views))
        if folder.is_systems(self._engine.folder):
            observers.add(PublicStatus(self._views))
        if not self._handover["stop"]:
            observers.add(grpc_health := GrpcHealth(self._views))
            grpc_health.bind()

    async def run(self) -> int:
        engine, signals = self._engine, Signals(self._operations)
        self._add_observers()
        engine.pauses.watch()
        orphaned = engine.tasks.spawn(
            self._launcher.serve(signals.take, signals.pass_on, engine.recorder.warn)
        )
        taken_over = asyncio.create_task(
            adoption.take_over(engine, self._handover, self._is_new, __version__, signals.take)
        )
        await asyncio.wait([orphaned, taken_over], return_when=asyncio.FIRST_COMPLETED)
        if not taken_over.done():  # The launcher died, so no warden may ever come to answer it.
            return 0
        try:
            taken_over.result()
        except adoption.UnrecordableError as error:
            logging.error("%s", error)
            return self._fail()
        for complaint in self._complaints:
            engine.recorder.warn(complaint)
        signals.listen()
        await self._load_servers()
        if engine.tasks.broken.done():  # Before the first heartbeat, so an upgrade rolls back.
            return self._fail()
        from nodectl.api import control as servers

        control = servers.start_servers(self._handover["fds"], self._operations, self._ray.nodes)
        engine.observers.start()
        engine.tasks.spawn(self._beat())
        engine.tasks.spawn(engine.disk.watch())
        engine.storage.save_fingerprints()
        over = engine.tasks.spawn(engine.changes.until(lambda: engine.is_done))
        upgrade = self._operations.upgrade_to
        ends: list[asyncio.Future[Any]] = [orphaned, over, upgrade, engine.tasks.broken]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if engine.tasks.broken.done():
            return self._fail()
        if over.done():
            failed = bool(self._mirror and self._mirror.has_dropped)
            code = await self._operations.conclude() or int(failed)
            if not code:  # To systemd, an exit before READY=1 is a failure, and it would restart.
                self._launcher.send({"type": "notify", "text": "READY=1"})
            self._launcher.send({"type": "exit", "code": code})
        elif upgrade.done():
            self._launcher.send({"type": "upgrade", "python": upgrade.result()})
        elif engine.keepers.launcher_identity[0] != 1:  # If PID 1 dies, so does everything.
            warning = "the launcher died; services run on unwatched until `start` or `stop`"
            engine.recorder.warn(warning)
        if not orphaned.done():
            await asyncio.gather(*(server.finish_requests(1.0) for server in control))
        if self._mirror and not over.done():
            self._mirror.outlet.finish(2.0)
            self._mirror.outlet.abandoned = True  # The next daemon goes on from the saved offsets.
        self._console.finish(2.0)
        engine.storage.close(
            keep=not over.done() or bool(engine.runners or engine.helpers.running())
        )
        with contextlib.suppress(TimeoutError):  # The launcher may be frozen.
            await asyncio.wait_for(self._launcher.close(), 2.0)
        return 0

    def _fail(self) -> int:
        self._console.finish(1)
        return 1

    async def _load_servers(self) -> None:
        """Import what no launch needs, once the first launches no longer compete for the CPU."""
        engine = self._engine

        def is_launching(service: Service) -> bool:
            return service.preparing or (service.phase is Phase.STARTING and service.pid is None)

        if self._is_new:
            await engine.changes.until(
                lambda: not any(map(is_launching, engine.node.services.values())), _HEAD_START
            )
        _load(_LATER_MODULES)
        if not self._handover["stop"]:
            from nodectl.observers.spot.watch import PreemptionWatch

            engine.observers.add(PreemptionWatch(self._operations))
            text.command_line(["a", "b"])  # Compile its regexes now, not during a stop.

    async def _beat(self) -> None:
        while True:
            self._launcher.send({"type": "alive"})
            await asyncio.sleep(until_tick(_HEARTBEAT))


def _load(modules: Iterable[str]) -> None:
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.enable()


def _check(folder: Folder) -> None:
    if why := folder.why_too_old():
        sys.exit(why)
    _load([*_LATER_MODULES, *_OPTIONAL_MODULES])
    stored.require(folder)
    print(__version__)


async def _serve(handover: Handover) -> NoReturn:
    launcher = await LauncherConnection.open(handover["fds"])
    if launcher.hello["protocol"] != protocol.PROTOCOL:  # An install has replaced its release.
        sys.exit("nodectl: the installed release cannot work with the running launcher")
    threads.keep_idle(_IDLE_THREADS)
    with fs.retrying_in_shortage():
        procfs.boot()  # Fill its cache, so that no later call needs a descriptor.
        daemon = Daemon(handover, launcher)
    code = await daemon.run()
    if threads.are_busy():  # A thread stuck on a disk would keep the lock and the ports open.
        # libuv and gRPC abort on a closed descriptor, and a core dump would wait for that thread.
        syscalls.forbid_core_dump()
        syscalls.close_all_but()
        os.closerange(0, 3)
    os._exit(code)  # Skip the interpreter's shutdown, which waits for threads and for gRPC.


def main() -> None:
    if sys.argv[1] == "--check":
        _check(Folder(sys.argv[2]))
        return
    gc.freeze()  # The modules are never freed, so garbage collections can skip them.
    gc.set_threshold(5000)  # With the default, collections take a third of a large node's stop.
    syscalls.set_name("nodectl-daemon")
    signal.pthread_sigmask(signal.SIG_BLOCK, TAKEN)  # Before any thread starts.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    uvloop.run(_serve(folder.take_handover()))


if __name__ == "__main__":
    main()
