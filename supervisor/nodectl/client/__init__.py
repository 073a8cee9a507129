"""Controls a running node from Python. This is the only public module of nodectl.

    from nodectl.client import Client

    node = Client()
    if not node.status()["ready"]:
        node.restart("api", rolling=True)

Answers are the JSON of the control API, as typed dictionaries. Later releases may add keys.
"""

import contextlib
import os
import pwd
import signal
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, NotRequired, TypedDict, cast

from nodectl.client._locate import locate
from nodectl.client._transport import InterruptedExchangeError, exchange
from nodectl.host import folder as sockets
from nodectl.host import procfs

__all__ = [
    "Client",
    "Exit",
    "NodectlError",
    "NotRunningError",
    "Process",
    "Result",
    "Service",
    "Status",
]

_PATIENCE = 30.0
_STOP_PATIENCE = 2.0
_NODES_PATIENCE = 4.0
_EXIT_PATIENCE = 6.0


class NodectlError(Exception):
    """The request was refused, or got no answer. `code` is what the command would exit with."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


class NotRunningError(NodectlError):
    def __init__(self, message: str) -> None:
        super().__init__(message, 3)


class _UnansweredStopError(NodectlError):
    pass


class Exit(TypedDict):
    code: int | None
    signal: str | None
    cause: str
    kind: str


class Service(TypedDict):
    name: str
    state: str
    ready: bool
    required: bool
    pid: int | None
    restarts: int
    seconds: float
    seconds_left: float | None
    detail: str
    last_exit: Exit | None
    dropped_bytes: int


class Status(TypedDict):
    name: str
    running: bool
    ready: bool
    degraded: bool
    stopping: bool
    reasons: list[str]
    warnings: list[str]
    seconds: float
    version: str
    config: str | None
    state_dir: str
    containment: str
    containment_note: str
    pids: dict[str, int]
    endpoints: dict[str, str | None]
    ray: dict[str, Any] | None
    services: list[Service]


class Process(TypedDict):
    pid: int
    ppid: int
    pgid: int
    service: str | None
    role: str
    state: str
    threads: int
    cpu_seconds: float
    cpu_percent: float
    memory_bytes: int
    command: str


class Result(TypedDict):
    """How an operation went. `code` is what the command would exit with: check it."""

    code: int
    message: str
    services: NotRequired[list[dict[str, Any]]]
    failures: NotRequired[list[dict[str, Any]]]
    changes: NotRequired[dict[str, Any]]
    faults: NotRequired[list[str]]
    seconds: NotRequired[float]


class Client:
    """A node, found as the command finds it. Each call makes a connection of its own."""

    def __init__(
        self, name: str | None = None, state_dir: str | os.PathLike[str] | None = None
    ) -> None:
        try:
            self._folder = locate(name, state_dir)
        except ValueError as error:
            raise NodectlError(str(error), 2) from None
        self._on_message: Callable[[dict[str, Any]], None] = lambda message: None
        self._stop_silence = 3 * _PATIENCE

    def status(self) -> Status:
        return cast(Status, self._get("status"))

    def processes(self, *, own: bool = False) -> list[Process]:
        """The services' processes, parents first. With `own`, nodectl's too."""
        return cast(list[Process], self._get("processes?all=true" if own else "processes"))

    def nodes(self) -> dict[str, Any]:
        """The Ray cluster: `{"nodes": [...], "totals": {...}}`."""
        return cast(dict[str, Any], self._get("nodes", _NODES_PATIENCE))

    def start(self, *services: str, timeout: float = 120, wait: bool = True) -> Result:
        """Start services in a running node. With none named, wait for those under way."""
        deadline = time.monotonic() + timeout
        while True:
            with contextlib.suppress(InterruptedExchangeError):
                return self._operate("start", services=services, timeout=timeout, wait=wait)
            if (timeout := deadline - time.monotonic()) <= 0:
                raise self._silent()

    def stop(
        self,
        *services: str,
        grace_period: float | None = None,
        force: bool = False,
        drain: bool = True,
        reason: str = "",
    ) -> Result:
        """Stop services. With none named, the node, and nodectl's own processes too."""
        if grace_period is not None and grace_period < 0:
            raise NodectlError("grace_period is negative", 2)
        began = heard_at = time.monotonic()
        while time.monotonic() < heard_at + self._stop_silence:
            # A stop can be repeated. The deadline stays where it was.
            left = grace_period and max(grace_period - (time.monotonic() - began), 0)
            options = {"grace_period": left, "force": force, "drain": drain, "reason": reason}
            asked_at = time.monotonic()
            try:
                return self._operate("stop", _STOP_PATIENCE, services=services, **options)
            except InterruptedExchangeError:
                if time.monotonic() > asked_at + 2 * _STOP_PATIENCE:
                    heard_at = time.monotonic()
                for launcher in self._folder.holders()[:1]:
                    procfs.send_signal(launcher, signal.SIGCONT)
                    procfs.send_signal(launcher, signal.SIGUSR1)
        raise _UnansweredStopError(str(self._silent()), 4)

    def restart(
        self,
        *services: str,
        rolling: bool = False,
        grace_period: float | None = None,
        force: bool = False,
        drain: bool = True,
        reason: str = "",
        timeout: float = 120,
        wait: bool = True,
    ) -> Result:
        """Restart services. With none named, all that were not stopped by name."""
        stop = {"grace_period": grace_period, "force": force, "drain": drain, "reason": reason}
        return self._once(
            "restart", services=services, rolling=rolling, timeout=timeout, wait=wait, **stop
        )

    def reload(self, *, dry_run: bool = False, timeout: float = 120, wait: bool = True) -> Result:
        """Read the node's config again, and apply the difference."""
        return self._once("reload", dry_run=dry_run, timeout=timeout, wait=wait)

    def _get(self, path: str, patience: float = _PATIENCE) -> Any:
        deadline = time.monotonic() + patience
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(InterruptedExchangeError):
                return list(self._ask(path, None, left))[-1]
        raise self._silent()

    def _once(self, verb: str, **body: object) -> Result:
        try:
            return self._operate(verb, _PATIENCE, **body)
        except InterruptedExchangeError:
            message = (
                f"the daemon went away during the {verb}; see `nodectl status` for how far it got"
            )
            raise NodectlError(message) from None

    def _operate(self, verb: str, patience: float = _PATIENCE, /, **body: object) -> Result:
        launcher, result = None, None
        for message in self._ask(verb, {"by": _caller(), **body}, patience):
            kind = message.pop("type")
            if kind == "accepted":
                launcher = message["launcher"]
            if kind == "result":
                result = message
            else:
                self._on_message({"type": kind, **message})
        if result is None:
            raise InterruptedExchangeError
        if result.pop("ended", False) and launcher:
            _await_exit(launcher)
        return cast(Result, result)

    def _ask(self, path: str, body: object, patience: float) -> Iterator[Any]:
        with self._connect(patience) as connection:
            for status, answer in exchange(connection, f"/v1/{path}", body):
                if status != 200:
                    raise NodectlError(answer["error"], 2 if status < 500 else 1)
                yield answer

    def _connect(self, patience: float) -> socket.socket:
        folder, deadline = self._folder, time.monotonic() + patience
        try:
            while not (connection := sockets.connect(folder.control, patience)):
                # Locked but not listening: it is just beginning, or just ending.
                if not folder.is_locked():
                    raise NotRunningError(f"{folder.name} is not running")
                if time.monotonic() > deadline:
                    raise InterruptedExchangeError
                time.sleep(0.01)
        except PermissionError:
            raise NodectlError(
                f"{folder.path} is another user's, and only its owner and root may control it"
                " (use sudo, or --name for a node of your own)"
            ) from None
        except (BlockingIOError, TimeoutError):
            time.sleep(0.1)
            raise InterruptedExchangeError from None
        return connection

    def _silent(self) -> NodectlError:
        return NodectlError(f"the daemon does not answer (see {self._folder.own_log})")


def _caller() -> str:
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = f"uid {os.getuid()}"
    sudoer = os.environ.get("SUDO_USER")
    return f"{sudoer} as {user}" if sudoer else user


def _await_exit(launcher: procfs.Identity) -> None:
    """The services are gone and the daemon is leaving. The launcher is the last to go."""
    began = time.monotonic()
    while procfs.find(launcher) and (waited := time.monotonic() - began) < _EXIT_PATIENCE + 1:
        if waited > 0.5:
            procfs.send_signal(
                launcher, signal.SIGKILL if waited > _EXIT_PATIENCE else signal.SIGCONT
            )
        time.sleep(0.001 + waited / 20)
