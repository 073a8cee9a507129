"""Requests to a node's daemon, and what to do when the daemon dies in the middle of one."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, cast

from nodectl.host import folder as sockets
from nodectl.host import procfs
from nodectl.host.folder import Folder, UnfitError
from nodectl.host.silence import Silence
from nodectl.lifecycle import disk, locate, owners, strays
from nodectl.lifecycle.answers import Cluster, Message, Process, Result, Status
from nodectl.lifecycle.errors import NodectlError, NotRunningError
from nodectl.lifecycle.transport import InterruptedExchangeError, exchange
from nodectl.store import spare

_TIMEOUT = 30.0
_LEAST_PATIENCE = 5.0
_STOP_TIMEOUT = 2.0
STOP_SILENCE = 90.0
_NODES_TIMEOUT = 4.0
_EXIT_TIMEOUT = 6.0


class UnansweredError(NodectlError):
    """No daemon answered in time."""


class UnansweredStopError(UnansweredError):
    """No daemon answered a stop in time."""


class StopOptions(NamedTuple):
    """How to stop services. The names are those of the control API."""

    grace_period: float | None = None
    force: bool = False
    drain: bool = True
    reason: str = ""

    def after(self, seconds: float) -> "StopOptions":
        """The options that keep the same deadline when they are sent `seconds` later."""
        return self._replace(grace_period=self.grace_period and max(self.grace_period - seconds, 0))


class Connection:
    """The control API of one node. Each request opens a socket of its own.

    `on_message` gets the events and the progress of an operation as they arrive. Every method
    raises `NotRunningError` if no launcher holds the node's lock, even if services live on.
    """

    def __init__(
        self, folder: Folder, on_message: Callable[[Message], None] = lambda message: None
    ) -> None:
        self.folder = folder
        self.on_message = on_message

    def status(self, timeout: float = _TIMEOUT) -> Status:
        return cast(Status, self._get("status", timeout))

    def processes(self, *, own: bool) -> list[Process]:
        """The services' processes, parents first. With `own`, nodectl's too."""
        return cast(list[Process], self._get("processes?all=true" if own else "processes"))

    def nodes(self) -> Cluster:
        return cast(Cluster, self._get("nodes", _NODES_TIMEOUT))

    def start(self, services: Sequence[str], timeout: float, wait: bool) -> Result:
        """Start services. The request is repeated if the daemon is replaced meanwhile."""
        deadline = time.monotonic() + timeout
        while True:
            with contextlib.suppress(InterruptedExchangeError):
                body = {"services": services, "timeout": timeout, "wait": wait}
                return self._post("start", patience(timeout), **body)
            if (timeout := deadline - time.monotonic()) <= 0:
                raise UnansweredError(self._no_answer())

    def stop(
        self, services: Sequence[str], options: StopOptions, silence: float = STOP_SILENCE
    ) -> Result:
        """Stop services, or with none the node. The request is repeated until a daemon answers.

        Raises `UnansweredStopError` after `silence` seconds without a word from any daemon.
        """
        began = time.monotonic()
        path, quiet, daemon = "stop", Silence(began), 0
        if disk.answers(self.folder.path):
            for launcher in self.folder.holders()[:1]:  # After a Ctrl-Z, it starts no drain.
                procfs.send_signal(launcher, signal.SIGCONT)
        while quiet.lasted(daemon, time.monotonic()) < silence:
            asked_at = time.monotonic()
            body = options.after(asked_at - began)._asdict()
            try:
                return self._post(path, _STOP_TIMEOUT, services=services, **body)
            except InterruptedExchangeError:
                # So that the report has the runs that end before a daemon hears us again. It is
                # not in the body, where the daemon of nodectl 0.1 would refuse it.
                path = f"stop?first_asked={began}"
                # Only a daemon that sent progress can have kept the exchange open for so long.
                if time.monotonic() > asked_at + 2 * _STOP_TIMEOUT:
                    quiet = Silence(time.monotonic())
                if disk.answers(self.folder.path):
                    self.folder.nudge()
                    daemon = next((pid for pid, _ in self.folder.holders()[1:]), 0)
        raise UnansweredStopError(self._no_answer(), 4)

    def restart(
        self,
        services: Sequence[str],
        options: StopOptions,
        *,
        rolling: bool,
        timeout: float,
        wait: bool,
    ) -> Result:
        stop = options._asdict()
        return self._post_once(
            "restart", services=services, rolling=rolling, timeout=timeout, wait=wait, **stop
        )

    def reload(self, *, dry_run: bool, timeout: float, wait: bool) -> Result:
        return self._post_once("reload", dry_run=dry_run, timeout=timeout, wait=wait)

    def signal(self, which: str | int, services: Sequence[str], whole_tree: bool) -> Result:
        return self._post_once("signal", signal=which, services=services, all=whole_tree)

    def sweep(self, services: Sequence[str], dry_run: bool, grace_period: float | None) -> Result:
        return self._post_once(
            "sweep", services=services, dry_run=dry_run, grace_period=grace_period
        )

    def upgrade(self, python: str) -> Result:
        """Ask for an upgrade. The old daemon answers, before the new one has started."""
        return self._post_once("upgrade", python=python)

    def _get(self, path: str, timeout: float = _TIMEOUT) -> object:
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(InterruptedExchangeError):
                return list(self._ask(path, None, left))[-1]
        raise UnansweredError(self._no_answer())

    def _post_once(self, verb: str, **body: object) -> Result:
        """Run an operation that is not safe to repeat."""
        try:
            return self._post(verb, _TIMEOUT, **body)
        except InterruptedExchangeError:
            message = (
                f"the daemon went away during the {verb}; see `nodectl status` for how far it got"
            )
            raise NodectlError(message) from None

    def _post(self, verb: str, silence: float = _TIMEOUT, /, **body: object) -> Result:
        """Run an operation. If it ends the node, also wait for the launcher to exit."""
        launcher, result = None, None
        with contextlib.closing(self._ask(verb, {"by": caller(), **body}, silence)) as lines:
            for line in lines:
                if line["type"] == "accepted":
                    launcher = line["launcher"]
                if line["type"] == "result":
                    result = line
                else:
                    self.on_message(line)
        if result is None:
            raise InterruptedExchangeError
        del result["type"]
        if result.pop("ended", False) and launcher and self._may_signal(launcher[0]):
            _await_exit(launcher)
        return cast(Result, result)

    def _may_signal(self, pid: int) -> bool:
        if disk.answers(self.folder.path):
            return self.folder.may_be_ours(pid)
        process = procfs.read(pid)
        return process is not None and locate.is_of(process, self.folder)

    def _ask(self, path: str, body: object, silence: float) -> Generator[Any, None, None]:
        with self._connect(silence) as connection:
            owners.require_owner_listens(self.folder, connection)
            for status, answer in exchange(connection, f"/v1/{path}", body):
                if status == 404 and answer["error"] == "Not Found":  # The route is unknown.
                    message = f"{self.folder.name} runs an older nodectl, which lacks `{path}`"
                    raise NodectlError(f"{message} (`nodectl upgrade` first)")
                if status != 200:
                    raise NodectlError(answer["error"], 2 if status < 500 else 1)
                yield answer

    def _connect(self, timeout: float) -> socket.socket:
        folder, deadline = self.folder, time.monotonic() + timeout
        try:
            while not (connection := self._try_sockets(timeout)):
                # A node that is locked but does not listen is just starting, or just ending.
                if not folder.is_locked():
                    if not os.path.exists(folder.lock):
                        strays.refuse_if_running(folder)
                    raise NotRunningError(f"{folder.name} is not running")
                if time.monotonic() > deadline:
                    raise InterruptedExchangeError
                time.sleep(0.01)
        except PermissionError:
            raise owners.refusal(folder) from None
        except UnfitError as error:
            raise NodectlError(str(error)) from None
        except (BlockingIOError, TimeoutError):  # The socket's queue is full.
            time.sleep(0.1)
            raise InterruptedExchangeError from None
        return connection

    def _try_sockets(self, timeout: float) -> socket.socket | None:
        folder = self.folder
        if disk.answers(folder.path):
            try:
                return sockets.connect(folder.control, timeout) or spare.connect(folder, timeout)
            except PermissionError:  # As after `chmod -R a-w`.
                if not (connection := spare.connect(folder, timeout)):
                    raise
                return connection
        if not (connection := spare.connect(folder, timeout)):
            disk.require(folder.path)
        return connection or sockets.connect(folder.control, timeout)

    def _no_answer(self) -> str:
        if not disk.answers(self.folder.path):
            return f"neither the daemon nor the disk of {self.folder.path} answers"
        return f"the daemon does not answer (see {self.folder.own_log})"


def patience(seconds_left: float) -> float:
    """How long to wait for a daemon's answer. Even past the deadline, it gets time to boot."""
    return min(max(seconds_left, _LEAST_PATIENCE), _TIMEOUT)


def caller() -> str:
    """The user to name in the history as the one who asked."""
    user = owners.user_name(os.getuid())
    sudoer = os.environ.get("SUDO_USER")
    return f"{sudoer} as {user}" if sudoer else user


def _await_exit(launcher: Sequence[int]) -> None:
    """Wait for the launcher, the last process of a node to exit. Kill it if it hangs."""
    began = time.monotonic()
    while procfs.find(launcher) and (waited := time.monotonic() - began) < _EXIT_TIMEOUT + 1:
        if waited > 0.5:
            procfs.send_signal(
                launcher, signal.SIGKILL if waited > _EXIT_TIMEOUT else signal.SIGCONT
            )
        time.sleep(0.001 + waited / 20)
