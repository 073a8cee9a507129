"""Brings a launcher into being: for a new node, to adopt an orphaned one, or only to stop it."""

import contextlib
import itertools
import json
import os
import resource
import signal
import socket
import sys
import time
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from nodectl.cli import options, render
from nodectl.client import Client, NodectlError, NotRunningError, Result
from nodectl.config import containment
from nodectl.core import order, units
from nodectl.core.order import StopRequest
from nodectl.core.spec import Invocation, NodeSpec
from nodectl.host import cgroups, launcher, notify, procfs, records
from nodectl.host import folder as sockets
from nodectl.host.folder import Folder
from nodectl.host.launcher import Handover
from nodectl.store import history
from nodectl.store import state as stored
from nodectl.store.state import Launch, State

MOST_SWEEPS = 4
_LARGEST_OWN_LOG = 1 << 20
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})


def try_lock(folder: Folder) -> int | None:
    """Make the folder if need be, and take its lock unless a node has it."""
    try:
        os.makedirs(folder.path, 0o700, exist_ok=True)
        if (lock := folder.try_lock()) is None:
            return None
        if os.stat(folder.path).st_uid != os.geteuid():  # Its files would run as us.
            raise NodectlError(f"{folder.path} is another user's: run this as that user")
        os.chmod(folder.path, 0o700)
        os.makedirs(folder.runs, 0o700, exist_ok=True)
    except OSError as error:
        raise NodectlError(
            f"cannot use the state folder {folder.path}: {error.strerror}"
            " (choose another with --state-dir)"
        ) from None
    return lock


def claim(folder: Folder, client: Client, typed: Invocation) -> "Boot | None":
    """Take the lock, once all that cannot be adopted is swept. None: a node has the lock."""
    for sweeps in itertools.count():
        if (lock := try_lock(folder)) is None:
            return None
        booting = Boot(folder, lock)
        if booting.can_adopt or not folder.has_leftovers():
            return booting
        if sweeps == MOST_SWEEPS:
            break
        options.load(typed)  # Bad input changes nothing.
        render.complain(f"{folder.name} was not stopped cleanly; sweeping what it left")
        result = booting.stop_leftovers(StopRequest("nodectl", "left by an earlier node"), client)
        reports = result["services"] if result else []
        for line in render.stop_report(reports):
            render.complain(line)
        if any(report["survived"] for report in reports):
            raise NodectlError("not starting while a process of the last run lives", 4)
    raise unswept(folder)


def unswept(folder: Folder) -> NodectlError:
    return NodectlError(f"what {folder.name} left could not be swept (see {folder.own_log})", 4)


class Boot:
    """Holds a node's lock from before its state is read until a launcher has it."""

    def __init__(self, folder: Folder, lock: int) -> None:
        self._folder = folder
        self._lock = lock
        self._state = stored.load(folder.node, State, self._warn)
        self._live = folder.live_runs()
        if self._state and not procfs.is_this_boot(self._state.launch.boot) and not self._live:
            # Its PIDs and cgroups are from another boot or container, and mean nothing here.
            self._warn("the node was not stopped before the machine or its container went down")
            for run in folder.known_runs():
                folder.forget(run)
            records.remove(folder.node)
            self._state = None

    def _warn(self, message: str) -> None:
        render.complain(message)
        history.Writer(self._folder.events).add("warning", None, message)

    @property
    def can_adopt(self) -> bool:
        return bool(self._live) and not (self._state and self._state.node.shutdown)

    def stop_leftovers(self, request: StopRequest, client: Client) -> Result | None:
        """Hand the lock to a launcher that only stops, and follow it. None: it died."""
        blank = Invocation(self._folder.name, None, "/", {})
        launch = self._old_launch() or self._new_launch(blank, NodeSpec(()), self._old_cgroup(), "")
        pid = self._spawn(self._handover(launch, None, stop=msgspec.to_builtins(request)))
        try:
            return client.stop()
        except NotRunningError:
            return None
        finally:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)

    def prepare(self, typed: Invocation, services: tuple[str, ...], strict_for: float) -> Handover:
        """All that can go wrong with the input goes wrong here, while nothing runs yet."""
        if self.can_adopt and (launch := self._old_launch()):
            render.complain(f"adopting the services of {self._folder.name}, whose launcher died")
            try:
                http = _listen(launch.http or launch.spec.http, "http")
            except NodectlError:
                http = _listen(launch.spec.http, "http")
            return self._handover(launch, http)
        spec = options.load(typed)
        wanted = _wanted(spec, services)
        http = _listen(spec.http, "http")
        _listen(spec.grpc, "grpc").close()
        cgroup = note = self._old_cgroup()
        if not note:
            with options.config_faults():
                name = f"nodectl-{self._folder.name}-{os.urandom(4).hex()}"
                cgroup, note = containment.establish(spec, name)
        launch = self._new_launch(typed, spec, cgroup, note)
        bound = units.join_address(*http.getsockname()[:2])
        return self._handover(
            replace(launch, wanted=wanted, strict_for=strict_for, http=bound), http
        )

    def _old_launch(self) -> Launch | None:
        if not self._state:
            return None
        launch, services = self._state.launch, self._state.node.services.values()
        specs = tuple(service.successor or service.spec for service in services)
        return replace(launch, spec=replace(launch.spec, services=specs))

    def _old_cgroup(self) -> str | None:
        """Without the state, the keepers' journals still tell."""
        for run in self._folder.known_runs():
            with contextlib.suppress(records.UnreadableError, LookupError, TypeError):
                began = (records.read(self._folder.journal(run)) or {})["entries"][0]
                if procfs.is_this_boot(began["boot"]):
                    return str(os.path.dirname(began["cgroup"]))
        return None

    def _new_launch(
        self, typed: Invocation, spec: NodeSpec, cgroup: str | None, note: str
    ) -> Launch:
        os.umask(umask := os.umask(0))
        return Launch(
            token=os.urandom(8).hex(),
            boot=procfs.boot(),
            began=time.monotonic(),
            invocation=typed,
            spec=spec,
            umask=umask,
            limits=tuple((number, *resource.getrlimit(number)) for number in _LIMITS),
            cgroup=cgroup,
            containment_note=note,
            http=None,
            wanted=(),
            strict_for=0.0,
        )

    def _handover(
        self, launch: Launch, http: socket.socket | None, stop: dict[str, Any] | None = None
    ) -> Handover:
        # In memory, so that a daemon has something to go on whatever befalls the disk.
        with open(os.memfd_create("launch"), "wb", closefd=False) as file:
            file.write(json.dumps(msgspec.to_builtins(launch)).encode())
            fds = {"lock": self._lock, "launch": file.fileno()}
        fds["control"] = sockets.listen(self._folder.control).detach()
        if http:
            fds["http"] = http.detach()
        return {
            "folder": self._folder.path,
            "fds": fds,
            "cgroup": launch.cgroup,
            "foreground": False,
            "sole_reaper": None,
            "inherited": self._folder.known_runs(),
            "keepers": [],
            "fifos": {},
            "asked": [],
            "upgraded": False,
            "fallback": None,
            "stop": stop,
        }

    def _spawn(self, handover: Handover) -> int:
        argv, env = launcher.command(sys.executable, "nodectl.host.launcher", handover)
        env = {key: value for key, value in env.items() if key not in notify.VARIABLES}
        log = self._folder.own_log
        with contextlib.suppress(OSError):
            if os.path.getsize(log) > _LARGEST_OWN_LOG:
                os.replace(log, f"{log}.1")
        try:
            os.close(records.private(log, os.O_WRONLY | os.O_CREAT))
        except OSError:
            log = os.devnull
        streams = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_APPEND, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        try:
            return os.posix_spawn(
                argv[0], argv, env, file_actions=streams, setsid=True, setsigmask=launcher.SIGNALS
            )
        except OSError:
            if handover["cgroup"]:
                cgroups.remove_node(handover["cgroup"])
            raise
        finally:
            for fd in handover["fds"].values():
                os.close(fd)

    def in_background(self, handover: Handover) -> None:
        self._spawn(handover)

    def in_foreground(self, handover: Handover) -> NoReturn:
        """Become the launcher, so that it has the PID that systemd or the container watches."""
        handover["foreground"] = True
        argv, env = launcher.command(sys.executable, "nodectl.host.launcher", handover)
        signal.pthread_sigmask(signal.SIG_BLOCK, launcher.SIGNALS)  # They wait for its handlers.
        os.execve(argv[0], argv, env)


def _wanted(spec: NodeSpec, words: tuple[str, ...]) -> tuple[str, ...]:
    named = options.choose(words, [service.name for service in spec.services])
    return tuple(order.with_needs(spec.services, named))


def _listen(address: str, key: str) -> socket.socket:
    host, port = units.address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        from nodectl.ray import ports

        why = str(getattr(error, "strerror", error)).partition(" (while")[0]
        by = f" by {ports.holder(port)}" if "in use" in why else ""
        raise NodectlError(
            f"cannot serve health on {address}: {why}{by} (choose another with --{key})"
        ) from None
