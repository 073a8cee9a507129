"""The daemon: wires the engine to its drivers, observers and servers. It may die at any time.

The launcher runs it as `python -m nodectl.daemon FOLDER`. With `--check FOLDER` it only shows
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
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import uvloop

from nodectl import __version__
from nodectl.api.grpc_health import GrpcHealth
from nodectl.core import text
from nodectl.core.service import Phase, Service
from nodectl.engine import adoption
from nodectl.engine.connections import LauncherConnection
from nodectl.engine.driver import Driver, RunContext
from nodectl.engine.engine import Engine
from nodectl.engine.operations import Operations
from nodectl.engine.plain import PlainDriver
from nodectl.engine.signals import Signals
from nodectl.engine.views import Views
from nodectl.host import handover as handovers
from nodectl.host import journald, linux, procfs, protocol
from nodectl.host.folder import Folder
from nodectl.host.protocol import Handover
from nodectl.host.signals import TAKEN
from nodectl.observers.accelerators import Accelerators
from nodectl.observers.alerts import Alerts
from nodectl.observers.disks import Disks
from nodectl.observers.event_log import event_log
from nodectl.observers.mirror import Mirror
from nodectl.observers.orphans import Orphans
from nodectl.observers.outlet import Console, Outlet
from nodectl.observers.public_status import PublicStatus
from nodectl.observers.shared_memory import SharedMemory
from nodectl.observers.systemd import SystemdStatus
from nodectl.ray import folders
from nodectl.ray.observer import RayObserver
from nodectl.store import public
from nodectl.store import state as stored

_HEARTBEAT = 1.0
_HEAD_START = 0.3
_THREADS = 4
_LATER_MODULES = ("nodectl.api.servers", "nodectl.config.containment", "nodectl.config.load")
"""Imported after the first launches, and not on first use: the installation may change."""
_OPTIONAL_MODULES = (
    "nodectl.api.grpc_service",
    "nodectl.engine.grpc_probe",
    "nodectl.engine.process_probe",
    "nodectl.ray.driver",
    "nodectl.ray.nodes",
    "nodectl.ray.workers",
    "nodectl.observers.preemption",
    "structlog",
)


class Daemon:
    def __init__(self, handover: Handover, launcher: LauncherConnection) -> None:
        self._handover = handover
        self._launcher = launcher
        self._console = Console(2)
        self._outlets: list[Outlet] = [self._console]
        stamp = journald.prefix(journald.ERROR) or "%(asctime)s "
        logging.basicConfig(stream=self._console, format=f"{stamp}nodectl: %(message)s")
        self._complaints: list[str] = []
        state, self._is_new = adoption.load_state(handover, self._complaints.append)
        self._engine = Engine(state, launcher, handover, self._make_driver)
        self._views = Views(self._engine, __version__)
        self._operations = Operations(self._views)
        self._ray = RayObserver(self._engine)

    def _make_driver(self, context: RunContext) -> Driver:
        return self._ray.driver(context) if context.service.spec.ray else PlainDriver(context)

    def _add_observers(self) -> None:
        observers = self._engine.observers
        observers.add(self._ray)
        observers.add(Alerts(self._engine))
        observers.add(self._ray.deaths)
        observers.add(Orphans(self._engine))
        observers.add(SharedMemory(self._engine))
        observers.add(Disks(self._engine, lambda: folders.in_use(self._engine.state)))
        observers.add(Accelerators(self._engine))
        if self._handover["foreground"]:
            observers.add(event_log(self._console, self._engine.state.launch.invocation.log_format))
            observers.add(mirror := Mirror(self._engine))
            self._outlets.insert(0, mirror.outlet)
        if "NOTIFY_SOCKET" in os.environ:
            observers.add(SystemdStatus(self._views))
        if public.is_systems(self._engine.folder):
            observers.add(PublicStatus(self._views))
        if not self._handover["stop"]:
            observers.add(grpc_health := GrpcHealth(self._views))
            grpc_health.bind()

    async def run(self) -> int:
        engine, signals = self._engine, Signals(self._operations)
        self._add_observers()
        orphaned = engine.tasks.spawn(
            self._launcher.serve(signals.take, signals.pass_on, engine.recorder.warn)
        )
        taken_over = asyncio.create_task(
            adoption.take_over(engine, self._handover, self._is_new, __version__, signals.take)
        )
        await asyncio.wait([orphaned, taken_over], return_when=asyncio.FIRST_COMPLETED)
        if not taken_over.done():  # It may wait for a warden, which only a launcher could fork.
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
        if engine.tasks.broken.done():  # Before the first heartbeat, so that an upgrade is undone.
            return self._fail()
        from nodectl.api import servers

        control = servers.start(self._handover["fds"], self._operations, self._ray.nodes)
        engine.observers.start()
        engine.tasks.spawn(self._beat())
        engine.tasks.spawn(engine.disk.watch())
        over = engine.tasks.spawn(engine.changes.until(lambda: engine.node.over))
        upgrade = self._operations.upgrade_to
        ends: list[asyncio.Future[Any]] = [orphaned, over, upgrade, engine.tasks.broken]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if engine.tasks.broken.done():
            return self._fail()
        if over.done():
            self._launcher.send({"type": "exit", "code": await self._operations.conclude()})
        elif upgrade.done():
            self._launcher.send({"type": "upgrade", "python": upgrade.result()})
        elif engine.keepers.launcher_identity[0] != 1:  # With PID 1, everything dies.
            warning = "the launcher died; services run on unwatched until `start` or `stop`"
            engine.recorder.warn(warning)
        if not orphaned.done():
            await asyncio.gather(*(server.see_clients_out(1.0) for server in control))
        for outlet in self._outlets:
            outlet.finish(2.0)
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
            from nodectl.observers.preemption import PreemptionWatch

            engine.observers.add(PreemptionWatch(self._operations))
            text.command_line(["a", "b"])  # Compiles its patterns, which a stop would wait for.

    async def _beat(self) -> None:
        while True:
            self._launcher.send({"type": "alive"})
            await asyncio.sleep(_HEARTBEAT)


def _load(modules: Iterable[str]) -> None:
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.enable()


def _thread_pool() -> ThreadPoolExecutor:
    """Return a pool whose threads all run already, since later no process may be free."""
    pool, all_run = ThreadPoolExecutor(_THREADS), threading.Event()
    for _ in range(_THREADS):
        pool.submit(all_run.wait)
    all_run.set()
    return pool


def _check(folder: Folder) -> None:
    _load([*_LATER_MODULES, *_OPTIONAL_MODULES])
    stored.require(folder)
    print(__version__)


async def _serve(handover: Handover) -> NoReturn:
    launcher = await LauncherConnection.open(handover["fds"])
    if launcher.hello["protocol"] > protocol.PROTOCOL:
        sys.exit("nodectl: the running launcher is newer than the installed nodectl")
    asyncio.get_running_loop().set_default_executor(_thread_pool())
    if launcher.hello["protocol"] < protocol.PROTOCOL:  # We were installed over its code.
        launcher.send({"type": "upgrade", "python": sys.executable})
        await launcher.close()
        os._exit(0)
    with procfs.patience():
        procfs.boot()  # It is cached. Misread, it would make every run seem of another boot.
        daemon = Daemon(handover, launcher)
    # Skip the interpreter's shutdown, which waits for threads and for gRPC.
    os._exit(await daemon.run())


def main() -> None:
    if sys.argv[1] == "--check":
        _check(Folder(sys.argv[2]))
        return
    gc.freeze()  # The modules stay, so no collection need look at them.
    linux.set_name("nodectl-daemon")
    signal.pthread_sigmask(signal.SIG_BLOCK, TAKEN)  # Before any thread starts.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    uvloop.run(_serve(handovers.unpack()))


if __name__ == "__main__":
    main()
