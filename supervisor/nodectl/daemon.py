"""The daemon: wires the engine to its drivers and servers. It may die at any time.

The launcher runs it as `python -m nodectl.daemon FOLDER`. With `--check FOLDER` it only shows
that this installation could take over the node there, and prints its version.
"""

import asyncio
import contextlib
import gc
import importlib
import json
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
import uvloop
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodectl import __version__
from nodectl.api import control, grpc_health, health, http
from nodectl.core import events as e
from nodectl.core import node as core
from nodectl.core import text, units
from nodectl.core.order import KILL_WAIT, StopRequest
from nodectl.engine.driver import Driver
from nodectl.engine.engine import Engine
from nodectl.engine.links import LauncherLink
from nodectl.engine.operations import Operations
from nodectl.engine.outlets import Console, Mirror, Outlet
from nodectl.engine.runner import Runner
from nodectl.engine.views import Views
from nodectl.host import linux, records, wire
from nodectl.host.folder import Folder
from nodectl.host.launcher import HANDOVER, SIGNALS, Handover
from nodectl.ray.service import Ray
from nodectl.store import history, logs
from nodectl.store import state as stored
from nodectl.store.state import Launch, State

_HEARTBEAT = 1.0
_LAZY_MODULES = ("nodectl.api.metrics", "structlog")


class Daemon:
    def __init__(self, handover: Handover, launcher: LauncherLink) -> None:
        self._handover = handover
        self._launcher = launcher
        self._folder = Folder(handover["folder"])
        self._complaints: list[str] = []
        self._is_new = False
        self._interrupts = 0
        self._ray = Ray()
        self._console = Console(2)
        self._outlets: list[Outlet] = [self._console]
        self._grpc: object = None
        state = self._load()
        self.engine = Engine(self._folder, state, launcher, handover, self._make_driver)
        self._views = Views(self.engine, __version__, {"http": None, "grpc": None})
        self._operations = Operations(self._views)

    def _load(self) -> State:
        fd = self._handover["fds"]["launch"]
        launch = msgspec.convert(json.loads(os.pread(fd, os.fstat(fd).st_size, 0)), Launch)
        state = stored.load(self._folder.node, State, self._complaints.append)
        if state and state.launch.token == launch.token:
            return state
        self._is_new = True
        specs = launch.spec.services
        node = core.new(specs, launch.began, launch.strict_for)
        launch = replace(launch, spec=replace(launch.spec, services=()))  # They are in `node`.
        ends = {
            name: logs.Log(self._folder.logs, name).end() for name in logs.names(self._folder.logs)
        }
        return State(launch, node, mirrored=ends)

    def _make_driver(self, runner: Runner) -> Driver:
        return self._ray.driver(runner) if runner.spec.ray else Driver(runner)

    async def run(self) -> int:
        engine = self.engine
        logging.basicConfig(stream=self._console, format="%(asctime)s nodectl: %(message)s")
        with contextlib.ExitStack() as stack:
            if self._handover["foreground"]:
                stack.enter_context(engine.listening(self._echo()))
                self._start_mirror()
            if not self._handover["stop"] and not await self._serve_grpc():
                engine.spawn(self._retry_grpc())
            self._take_over()
            orphaned = engine.spawn(self._launcher.serve(self._on_signal))
            await self._catch_up()
            if engine.broken.done():  # Before we are heard, or an upgrade would pass for done.
                return self._fail()
            control_server = self._serve_http()
            engine.spawn(self._beat())
            engine.spawn(self._keep_systemd_told())
            over = engine.spawn(engine.until(lambda: engine.node.over))
            upgrade = self._operations.upgrade_to
            ends: list[asyncio.Future[Any]] = [orphaned, over, upgrade, engine.broken]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if engine.broken.done():
                return self._fail()
            if over.done():
                self._launcher.send("exit", code=await self._conclude())
            elif upgrade.done():
                self._launcher.send("upgrade", python=upgrade.result())
            else:
                engine.warn("the launcher died; services run on unwatched until `start` or `stop`")
        if not orphaned.done():
            await control_server.see_clients_out(1.0)
        for outlet in self._outlets:
            outlet.finish(2.0)
        if over.done():
            engine.close()
        else:
            engine.save()
        await self._launcher.close()
        return 0

    def _fail(self) -> int:
        self._console.finish(1)
        return 1

    def _take_over(self) -> None:
        engine, hello = self.engine, self._launcher.hello
        for complaint in self._complaints:
            engine.warn(complaint)
        if hello["replaced"]:
            engine.warn(f"the daemon {hello['replaced']} and was replaced")
        elif self._is_new and not self._handover["stop"]:
            engine.record("node", None, f"nodectl {__version__} started the node")
        else:
            engine.record("node", None, f"nodectl {__version__} took over the node")
        engine.adopt()
        # Before anything is resumed, so that nothing starts after a stop was asked for.
        if self._handover["stop"]:
            engine.post(e.ShutdownAsked(msgspec.convert(self._handover["stop"], StopRequest)))
        for name in hello["signals"]:
            self._on_signal(name)
        if hello["kill_at"] and not engine.node.shutdown:
            grace = max(hello["kill_at"] - time.monotonic(), 0)
            engine.post(e.ShutdownAsked(StopRequest("an earlier request", grace=grace)))
        if self._is_new:
            engine.post(e.StartAsked(engine.state.launch.wanted))
        engine.save()
        engine.resume()
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signum, self._on_signal, signum.name)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    async def _catch_up(self) -> None:
        """Hear what happened while no daemon watched, before anything is said about health."""
        runners = self.engine.runners
        adopted = [(name, runner) for name, runner in runners.items() if runner.service.live]
        await self.engine.until(
            lambda: all(r.caught_up or runners.get(name) is not r for name, r in adopted), 0.5
        )

    def _on_signal(self, name: str) -> None:
        engine = self.engine
        if name == "SIGHUP":
            engine.spawn(self._operations.reload(name, dry_run=False, timeout=None))
            return
        self._interrupts += name == "SIGINT"
        force = name == "SIGQUIT" or (name == "SIGINT" and self._interrupts > 1)
        engine.post(e.ShutdownAsked(StopRequest(name, grace=0.0 if force else None)))
        engine.save()

    async def _conclude(self) -> int:
        """Record the end of a shutdown, and return the exit code of `run`."""
        engine = self.engine
        if not engine.runners:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(engine.keepers.clear_helpers(""), KILL_WAIT)
        await self._ray.finish()
        result = self._operations.shutdown_result()
        engine.record(
            "stopped", None, result["message"], code=result["code"], seconds=result["seconds"]
        )
        assert engine.node.shutdown
        return int(result["code"] or engine.node.shutdown.code)

    # Servers

    def _serve_http(self) -> http.Server:
        fds = self._handover["fds"]
        looks = health.routes(self._views)
        if "http" in fds:
            listener = socket.socket(fileno=fds["http"])
            self._views.endpoints["http"] = units.join_address(*listener.getsockname()[:2])
            self.engine.spawn(http.Server(_application(looks), listener).serve_listener())
        acts = control.Control(self._operations, lambda: self._ray.nodes(self.engine)).routes()
        server = http.Server(_application(looks + acts), socket.socket(fileno=fds["control"]))
        self.engine.spawn(server.serve_listener())
        return server

    async def _serve_grpc(self) -> bool:
        state = self.engine.state
        address = state.grpc or state.launch.spec.grpc
        if not (bound := await grpc_health.serve(self._views, address)):
            return False
        self._grpc, port = bound
        state.grpc = units.join_address(units.address(address)[0], port)
        self._views.endpoints["grpc"] = state.grpc
        return True

    async def _retry_grpc(self) -> None:
        self.engine.warn("the port for gRPC health is taken; trying on")
        while not await self._serve_grpc():
            await asyncio.sleep(1)
        self.engine.touch()

    # The launcher and systemd

    async def _beat(self) -> None:
        while True:
            self._launcher.send("alive")
            await asyncio.sleep(_HEARTBEAT)

    async def _keep_systemd_told(self) -> None:
        if "NOTIFY_SOCKET" not in os.environ:
            return
        views, told, ready = self._views, "", False
        seconds = self.engine.state.launch.strict_for
        self._launcher.send("notify", text=f"EXTEND_TIMEOUT_USEC={int((seconds + 10) * 1e6)}")
        while True:
            now = views.health()
            line = "; ".join(now.reasons or now.warnings)
            line = line if not now.ready else f"degraded: {line}" if line else "ready"
            if not (ready or self.engine.node.shutdown) and (
                now.ready or views.only_waits_outside()
            ):
                self._launcher.send("notify", text="READY=1")
                ready = True
            if line != told:
                self._launcher.send("notify", text=f"STATUS={text.shorten(line, 500)}")
                told = line
            revision = self.engine.revision
            await asyncio.sleep(0.05)
            if revision == self.engine.revision:
                await self.engine.changed()

    # Output of `run`

    def _start_mirror(self) -> None:
        engine = self.engine
        # With a COMMAND, standard output is the command's alone.
        fd = 2 if engine.state.launch.invocation.command else 1
        mirror = Mirror(fd, self._folder.logs, engine.state.mirrored)
        self._outlets.insert(0, mirror)
        self._views.unmirrored = mirror.dropped
        engine.keepers.followed = True

        def on_output(service: str) -> None:
            engine.state.mirrored.setdefault(service, 0)  # Here, not while the state is saved.
            mirror.stir(service)
            engine.save_within(1.0)

        engine.on_output = on_output

    def _echo(self) -> Callable[[history.Event], None]:
        sys.modules["rich"] = None  # type: ignore[assignment]  # structlog would load 6 MB of it.
        import structlog

        terminal = os.isatty(2)
        console = structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"))
        log = structlog.wrap_logger(
            structlog.WriteLogger(self._console),  # type: ignore[arg-type]
            processors=[
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", not terminal),
                console if terminal else structlog.processors.JSONRenderer(),
            ],
        )

        def echo(event: history.Event) -> None:
            failed = event["kind"] == "exit" and event["exit"]["kind"] not in (
                "stopped",
                "finished",
            )
            write = log.warning if failed or event["kind"] in _TROUBLE else log.info
            if terminal:
                write(": ".join(filter(None, [event["service"], event["message"]])))
            else:
                write(event["message"], kind=event["kind"], service=event["service"])

        return echo


_TROUBLE = ("warning", "refused", "unready", "failed", "survivor", "evidence")


def _application(routes: list[Route]) -> Starlette:
    async def refuse(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return control.reply({"error": error.detail}, error.status_code)

    application = Starlette(routes=routes, exception_handlers={HTTPException: refuse})
    application.router.redirect_slashes = False  # Many health checkers take a 307 for a pass.
    return application


def _check(folder: Folder) -> None:
    for module in _LAZY_MODULES:
        importlib.import_module(module)
    msgspec.convert(records.read(folder.node), State)
    print(__version__)


async def _serve(handover: Handover) -> NoReturn:
    launcher = await LauncherLink.open(handover["fds"]["launcher"])
    if launcher.hello["protocol"] > wire.PROTOCOL:
        sys.exit("nodectl: the running launcher is newer than the installed nodectl")
    # Not through the interpreter's shutdown, which waits for threads and for gRPC.
    os._exit(await Daemon(handover, launcher).run())


def main() -> None:
    if sys.argv[1] == "--check":
        _check(Folder(sys.argv[2]))
        return
    gc.freeze()  # The modules stay, so no collection need look at them.
    linux.set_name("nodectl-daemon")
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    uvloop.run(_serve(json.loads(os.environ.pop(HANDOVER))))


if __name__ == "__main__":
    main()
