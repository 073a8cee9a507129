"""Requests to a node's daemon, and what to do when the daemon dies in the middle of one."""

import contextlib
import json
import os
import signal
import socket
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, cast

import h11

from nodectl.control import errors, locate, users
from nodectl.control.errors import NodectlError, NotRunningError
from nodectl.core import text
from nodectl.core.answers import Cluster, Message, Process, Result, Status
from nodectl.host import folder as state_folder
from nodectl.host.folder import Folder, UnsupportedFileSystemError
from nodectl.linux import fs, procfs
from nodectl.linux.procfs import Silence

_TIMEOUT = 30.0
_LEAST_TIMEOUT = 5.0
_STOP_TIMEOUT = 2.0
STOP_SILENCE = 90.0
_NODES_TIMEOUT = 4.0
_PUBLIC_TIMEOUT = 5.0
_EXIT_TIMEOUT = 6.0


class UnansweredError(NodectlError):
    """No daemon answered in time."""


class UnansweredStopError(UnansweredError):
    """No daemon answered a stop in time."""


class LostFolderError(NodectlError):
    """The node's processes run, but its folder was removed and no spare socket answers."""


class StopOptions(NamedTuple):
    """How to stop services. The names are those of the control API."""

    grace_period: float | None = None
    force: bool = False
    drain: bool = True
    reason: str = ""

    def after(self, seconds: float) -> "StopOptions":
        """Return the options with `seconds` taken off the grace period, to keep the deadline."""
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
        """Start services. The request is retried if the daemon is replaced meanwhile."""
        deadline = time.monotonic() + timeout
        while True:
            with contextlib.suppress(InterruptedExchangeError):
                body = {"services": services, "timeout": timeout, "wait": wait}
                return self._post("start", answer_timeout(timeout), **body)
            if (timeout := deadline - time.monotonic()) <= 0:
                raise UnansweredError(self._no_answer())

    def stop(
        self,
        services: Sequence[str],
        options: StopOptions,
        silence: float = STOP_SILENCE,
        wait: bool = True,
    ) -> Result:
        """Stop services, or the node if none is named. Retries until a daemon answers.

        Raises `UnansweredStopError` if no daemon has sent anything for `silence` seconds.
        """
        began = time.monotonic()
        path, quiet, daemon = "stop", Silence(began), 0
        if errors.disk_answers(self.folder.path):
            for launcher in self.folder.holders()[:1]:  # After Ctrl-Z, it cannot fork a drain.
                procfs.send_signal(launcher, signal.SIGCONT)
        while quiet.lasted(daemon, time.monotonic()) < silence:
            asked_at = time.monotonic()
            body = options.after(asked_at - began)._asdict()
            try:
                return self._post(path, _STOP_TIMEOUT, services=services, wait=wait, **body)
            except InterruptedExchangeError:
                # With `first_asked`, the result includes runs that ended before the retry.
                path = f"stop?first_asked={began}"
                # The request outlasted the socket's timeout, so the daemon was sending progress.
                if time.monotonic() > asked_at + 2 * _STOP_TIMEOUT:
                    quiet = Silence(time.monotonic())
                if errors.disk_answers(self.folder.path):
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
        """Run an operation that is not safe to retry."""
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
        if errors.disk_answers(self.folder.path):
            return self.folder.may_be_ours(pid)
        return any(process.pid == pid for process in locate.processes_of(self.folder))

    def _ask(self, path: str, body: object, silence: float) -> Generator[Any, None, None]:
        with self._connect(silence) as connection:
            users.require_owner_listens(self.folder, connection)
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
                        _refuse_if_running(folder)
                    raise NotRunningError(f"{folder.name} is not running")
                if time.monotonic() > deadline:
                    raise InterruptedExchangeError
                time.sleep(0.01)
        except PermissionError:
            raise users.refusal(folder) from None
        except UnsupportedFileSystemError as error:
            raise NodectlError(str(error)) from None
        except (BlockingIOError, TimeoutError):  # The listen backlog is full.
            time.sleep(0.1)
            raise InterruptedExchangeError from None
        return connection

    def _try_sockets(self, timeout: float) -> socket.socket | None:
        folder = self.folder
        if errors.disk_answers(folder.path):
            try:
                return state_folder.connect(folder.control, timeout) or state_folder.connect_spare(
                    folder, timeout
                )
            except PermissionError:  # As after `chmod -R a-w`.
                if not (connection := state_folder.connect_spare(folder, timeout)):
                    raise
                return connection
        if not (connection := state_folder.connect_spare(folder, timeout)):
            errors.require_disk(folder.path)
        return connection or state_folder.connect(folder.control, timeout)

    def _no_answer(self) -> str:
        if not errors.disk_answers(self.folder.path):
            return f"neither the daemon nor the disk of {self.folder.path} answers"
        return f"the daemon does not answer (see {self.folder.own_log})"


def _refuse_if_running(folder: Folder) -> None:
    """Raise `LostFolderError` if a node whose folder was removed still has processes."""
    launcher, kept = locate.without_folder(folder)
    removed = f"the state folder {folder.path} was removed"
    if launcher:
        message = f"{folder.name} runs as pid {launcher.pid}, but {removed}"
    elif kept:
        pids = text.listing([str(process.pid) for process in kept])
        message = f"{removed}, the launcher died, and pid {pids} ran on"
    else:
        return
    raise LostFolderError(f"{message} (`nodectl stop`)")


def status_of(folder: Folder, timeout: float = _TIMEOUT) -> Status:
    """Return a running node's status. Another user's node must be in `SYSTEM_STATE` to answer."""
    if not users.is_foreign(folder):
        return Connection(folder).status(timeout)
    timeout = min(timeout, _PUBLIC_TIMEOUT)
    deadline = time.monotonic() + timeout
    while state_folder.is_systems(folder) and time.monotonic() < deadline:
        if found := users.public_status(folder, timeout):
            return found
        if not locate.is_running(folder):
            raise NotRunningError(f"{folder.name} is not running")
        time.sleep(0.1)  # Its daemon may be starting.
    raise users.refusal(folder)


def answer_timeout(seconds_left: float) -> float:
    """Return the timeout for a request. Even past the deadline, a daemon gets time to start."""
    return min(max(seconds_left, _LEAST_TIMEOUT), _TIMEOUT)


def caller() -> str:
    """The user to name in the history as the one who asked."""
    user = fs.user_name(os.getuid())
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


class InterruptedExchangeError(Exception):
    """The daemon died or timed out before its answer was complete."""


def exchange(connection: socket.socket, path: str, body: object) -> Iterator[tuple[int, Any]]:
    """POST `body`, or GET without one. Yield the status with each line of JSON in the answer."""
    peer = h11.Connection(h11.CLIENT)
    data = b"" if body is None else json.dumps(body).encode()
    headers = [("Host", "nodectl"), ("Connection", "close"), ("Content-Length", str(len(data)))]
    head = h11.Request(method="GET" if body is None else "POST", target=path, headers=headers)
    status, pending = 0, b""
    try:
        connection.sendall(peer.send(head) + data, socket.MSG_NOSIGNAL)
        while not isinstance(event := peer.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                peer.receive_data(connection.recv(1 << 18))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                *lines, pending = (pending + event.data).split(b"\n")
                yield from ((status, json.loads(line)) for line in lines)
            else:
                raise InterruptedExchangeError
        if pending:
            yield status, json.loads(pending)
    except (OSError, ValueError, h11.ProtocolError) as error:
        raise InterruptedExchangeError from error
