"""Starts a node: in the background, through its systemd unit, or in the foreground."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, NoReturn, cast

from nodectl.config import files
from nodectl.control import errors, systemd
from nodectl.control.connection import (
    STOP_SILENCE,
    Connection,
    StopOptions,
    UnansweredError,
    answer_timeout,
)
from nodectl.control.errors import NodectlError, Notify, NotRunningError
from nodectl.control.target import Flags, Target, load_config
from nodectl.core import text
from nodectl.core.answers import Report, Result, Status
from nodectl.host.folder import private_opener

if TYPE_CHECKING:
    from nodectl.control.launch import LockedNode
    from nodectl.core.spec import Invocation


_MOST_QUOTED = 1 << 14
_NO_UNDOING = (
    "Ray cannot undo a drain, so this node takes work again only once the drain is over and Ray"
    " has been started anew (`nodectl restart ray --no-drain` interrupts the work that holds it)"
)


class StartOptions(NamedTuple):
    """What `start` or `run` was asked to do. With no `services`, all are started."""

    services: tuple[str, ...]
    flags: Flags
    timeout: float
    wait: bool
    fresh: bool = False
    """Whether to set a durable head's tables aside first."""

    @property
    def strict_for(self) -> float:
        """The seconds during which the node stops if a required service fails its first start."""
        return self.timeout if self.wait else 0


class Starter:
    """One `start` or `run`. `on_swept` gets the reports if an earlier node had to be swept."""

    def __init__(
        self,
        target: Target,
        options: StartOptions,
        notify: Notify,
        on_swept: Callable[[list[Report]], None],
    ) -> None:
        errors.refuse_too_old(target.folder)
        self._target = target
        self._folder = target.folder
        self._options = options
        self._notify = notify
        self._on_swept = on_swept
        self._daemon = Connection(target.folder)
        self._began = time.time()
        self._deadline = time.monotonic() + options.timeout
        self._logged = 0
        with contextlib.suppress(OSError):
            self._logged = os.path.getsize(self._folder.own_log)
        self.launched = False
        """Whether this launched a new node. False if it adopted one, or systemd started it."""

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """Make sure that the node has a launcher. Call `await_ready` inside the block."""
        while not self._is_running():
            if unit := systemd.owner(self._folder, self._notify):
                flags, wait = self._options.flags, self._options.wait
                if self._options.fresh and not any(flags):
                    its = self._target._replace(
                        config_option=unit.config() or self._target.config()
                    )
                    self._begin_afresh(its.invocation())
                with systemd.starting_unit(unit, self._target, flags, wait, self._notify):
                    yield
                return
            if self._launch():
                break
        yield

    def await_ready(self, daemon: Connection) -> tuple[Result, Status | None]:
        """Start the named services and wait for them. The status is None if the daemon failed."""
        services, _, timeout, wait, _ = self._options
        try:
            # A node that we launched already knows which services to start.
            result = daemon.start(() if self.launched else services, timeout, wait)
            status = None if result["code"] else daemon.status(self._answer_timeout())
        except NotRunningError:
            return self._how_it_ended(), None
        except UnansweredError as error:
            return {"code": 1, "message": f"{error}{self._own_log_tail()}"}, None
        if status and wait and not (services or status["ready"]):
            required = [service for service in status["services"] if service["required"]]
            off = [service["name"] for service in required if service["state"] == "stopped"]
            hint = f" (`nodectl start {' '.join(off[:5])}`)" if off else ""
            result = {"code": 1, "message": f"not ready: {status['reasons'][0]}{hint}"}
        return result, status

    def in_foreground(self) -> NoReturn:
        """Replace this process with the node's launcher."""
        from nodectl.control import launch

        name, options = self._folder.name, self._options
        invocation = self._target.invocation(options.flags)
        while True:
            with contextlib.suppress(NotRunningError):  # Ask first: its lock file may be gone.
                if not self._daemon.status()["stopping"]:
                    message = f"{name} is already running (stop it, or use --name for another)"
                    raise NodectlError(message, 2)
                self._daemon.stop((), StopOptions())
            with self._lock_and_sweep(invocation) as node:
                if node:
                    if invocation.command and node.can_adopt:
                        message = f"services of {name} are still running (`nodectl stop` first)"
                        raise NodectlError(message, 2)
                    # A job's unit is not recorded: a later `start` would run the job again.
                    if not invocation.command:
                        systemd.record_own_unit(self._folder)
                    launch.in_foreground(
                        node.prepare(invocation, options.services, options.strict_for)
                    )

    def _is_running(self) -> bool:
        """Whether the node runs. If it is being stopped, wait for that, and return False."""
        with contextlib.suppress(NotRunningError):
            try:
                status = self._daemon.status(self._answer_timeout())
            except UnansweredError as error:
                raise NodectlError(f"{error}{self._own_log_tail()}") from None
            ray = next((s for s in status["services"] if s["name"] == "ray"), None)
            if ray and ray["state"] == "draining" and "ray" in (self._options.services or ["ray"]):
                self._notify(_NO_UNDOING)
            if not status["stopping"]:
                self._refuse_fresh_if(self._options.fresh)
                self._say_already_running()
                return True
            self._notify(f"waiting for {self._folder.name} to stop first")
            self._daemon.stop((), StopOptions())
        return False

    def _launch(self) -> bool:
        """Start a launcher in the background. Return False if another command was faster."""
        from nodectl.control import launch

        options = self._options
        invocation = self._target.invocation(options.flags)
        with self._lock_and_sweep(invocation) as node:
            if not node:
                return False
            if node.can_adopt:
                self._say_already_running()
            launch.in_background(node.prepare(invocation, options.services, options.strict_for))
            self.launched = not node.can_adopt
        return True

    @contextlib.contextmanager
    def _lock_and_sweep(self, invocation: "Invocation") -> Iterator["LockedNode | None"]:
        """Sweep what cannot be adopted, then hold the lock. Yields None if a node has the lock."""
        from nodectl.control import launch

        folder = self._folder
        for sweeps in itertools.count():
            with launch.lock(folder, self._notify) as node:
                if not (node and node.needs_sweep):
                    if node and self._options.fresh:
                        self._refuse_fresh_if(node.can_adopt)
                        self._begin_afresh(invocation)
                    yield node
                    return
                if sweeps == launch.MOST_SWEEPS:
                    raise launch.not_swept(folder)
                load_config(invocation)  # With a bad config, fail before anything is swept.
                self._notify(f"{folder.name} was not stopped cleanly; sweeping what it left")
                options = StopOptions(reason="left by an earlier node")
                result = node.sweep("nodectl", options, self._daemon, STOP_SILENCE)
            reports = result["services"] if result else []
            self._on_swept(reports)
            if any(report["survived"] for report in reports):
                raise NodectlError("not starting while a process of the last run lives", 4)

    def _refuse_fresh_if(self, is_running: bool) -> None:
        if is_running:
            message = f"{self._folder.name} is running (`nodectl stop` first, and then --fresh)"
            raise NodectlError(message, 2)

    def _begin_afresh(self, invocation: "Invocation") -> None:
        """Set a durable head's tables aside, so that it begins a new cluster."""
        from nodectl.ray.start import tables

        specs = load_config(invocation).spec.services
        above = os.stat(self._folder.path)  # Root may be starting another user's unit.
        every = (tables.of(spec, self._folder, (above.st_uid, above.st_gid)) for spec in specs)
        former = tables.Tables(self._folder.tables, (above.st_uid, above.st_gid))
        found = next(filter(None, every), former)
        if found is former and not os.path.isdir(former.path):
            raise NodectlError("--fresh is for a durable head, and this node is none", 2)
        try:
            self._notify(found.set_aside("the cluster's tables") or "there were no tables yet")
        except tables.TablesError as error:
            raise NodectlError(str(error)) from None

    def _say_already_running(self) -> None:
        """Tell the user that the node runs, and how it was started if that differs."""
        if self._options.services and not self._target.config_option:
            return
        from nodectl.store import state

        if not (stored := state.read(self._folder)):
            return
        name, flags, running = self._folder.name, self._options.flags, stored.launch.invocation
        asked = flags.http, flags.grpc, flags.ray_words, flags.durable
        same_config = files.is_same(running.config, self._target.config())
        if same_config and asked == (
            running.http,
            running.grpc,
            running.ray_words,
            running.durable,
        ):
            self._notify(f"{name} is already running")
            return
        how = text.command_line(["nodectl start", *running.typed])
        self._notify(
            f"{name} is already running, and its flags differ from these: it was started"
            f" with `{how}`. Nothing changed; stop it first, or use --name for a second node"
        )

    def _answer_timeout(self) -> float:
        return answer_timeout(self._deadline - time.monotonic())

    def _own_log_tail(self) -> str:
        """The last lines of `nodectl.log` since this start began, to append to an error message."""
        from nodectl.store import logs

        if not errors.disk_answers(self._folder.path):
            return ""
        try:
            with open(self._folder.own_log, "rb", opener=private_opener) as log:
                lines = text.last_lines(logs.tail(log, _MOST_QUOTED, self._logged), 8)
        except OSError:
            return ""
        return "".join(f"\n  | {line}" for line in lines)

    def _how_it_ended(self) -> Result:
        """The result for a node that ended before it could be asked, from its history."""
        from nodectl.core.exits import Kind
        from nodectl.store import history

        events = history.read(self._folder.events)
        ends = [event for event in events if event.kind == "exit" and event.time >= self._began]
        unasked = [end for end in ends if end.report and end.report.exit.kind is not Kind.ASKED]
        failures = [cast(Report, end.to_json()) for end in unasked[:1]]
        hint = "" if ends else f" (see {self._folder.own_log}){self._own_log_tail()}"
        return {"code": 1, "message": f"the node ended at once{hint}", "failures": failures}
