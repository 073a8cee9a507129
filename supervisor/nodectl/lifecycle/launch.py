"""Takes a node's lock, and hands it to a new launcher with all that the launcher needs.

A launcher is started for one of three purposes: to run a new node, to adopt the services of a
launcher that died, or only to sweep what an earlier node left.
"""

import contextlib
import json
import os
import resource
import socket
import time
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from nodectl.config import containment, limits
from nodectl.core import order, text, units
from nodectl.core.ids import RunId
from nodectl.core.order import StopRequest
from nodectl.core.spec import Invocation, NodeSpec
from nodectl.host import folder as sockets
from nodectl.host import linux, procfs, records
from nodectl.host.folder import Folder, UnfitError
from nodectl.host.protocol import Handover
from nodectl.lifecycle import Notify, names, owners, spawn, unsupervised
from nodectl.lifecycle.answers import Result
from nodectl.lifecycle.connection import Connection, StopOptions, caller
from nodectl.lifecycle.errors import NodectlError, NotRunningError
from nodectl.lifecycle.target import config_faults, load_config
from nodectl.store import history, journals, spare, state
from nodectl.store.state import Launch

MOST_SWEEPS = 4
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})


@contextlib.contextmanager
def lock(folder: Folder, notify: Notify) -> Iterator["LockedNode | None"]:
    """Hold the node's lock during the block. Yields None if a running node has it."""
    with contextlib.ExitStack() as descriptors:
        fd = take_lock(folder, descriptors)
        yield None if fd is None else LockedNode(folder, fd, descriptors, notify)


def take_lock(folder: Folder, descriptors: contextlib.ExitStack) -> int | None:
    """Create the folder and take its lock until `descriptors` closes. None if a node has it."""
    try:
        os.makedirs(folder.path, 0o700, exist_ok=True)
        # The stored state holds commands, which another user must not get to run as this one.
        if (uid := os.stat(folder.path).st_uid) != os.geteuid():
            if folder.is_locked():
                return None
            owner = owners.user_name(uid)
            raise NodectlError(f"{folder.path} is another user's: run this as {owner}")
        if (fd := folder.try_lock()) is None:
            return None
        descriptors.callback(os.close, fd)
        if os.stat(folder.path).st_mode & 0o777 != 0o700:
            os.chmod(folder.path, 0o700)
        os.makedirs(folder.runs, 0o700, exist_ok=True)
    except UnfitError as error:
        raise NodectlError(str(error)) from None
    except OSError as error:
        raise NodectlError(
            f"cannot use the state folder {folder.path}: {error.strerror}"
            " (choose another with --state-dir)"
        ) from None
    return fd


def not_swept(folder: Folder) -> NodectlError:
    """The error for when `MOST_SWEEPS` launchers have failed to sweep a node's leftovers."""
    return NodectlError(f"what {folder.name} left could not be swept (see {folder.own_log})", 4)


def stop_request(options: StopOptions) -> StopRequest:
    """The request that the control API would make of these options."""
    grace = 0 if options.force else options.grace_period
    by, reason = text.printable(caller()), text.shorten(text.printable(options.reason), 1000)
    return StopRequest(by, reason, grace, options.drain)


class LockedNode:
    """A node whose lock this process holds, so that its state cannot change under us.

    `descriptors` closes the lock and all else that is opened for the launcher, which by then has
    its own copies. State from before a reboot is discarded here.
    """

    def __init__(
        self, folder: Folder, lock: int, descriptors: contextlib.ExitStack, notify: Notify
    ) -> None:
        self._folder = folder
        self._lock = lock
        self._descriptors = descriptors
        self._notify = notify
        self._state = state.load(folder, self._warn)
        self._unsupervised = unsupervised.find(folder)
        self._live = self._unsupervised.runs
        if self._state and not procfs.is_this_boot(self._state.launch.boot) and not self._live:
            # Its PIDs and cgroups are from another boot or container, and mean nothing here.
            self._warn("the node was not stopped before the machine or its container went down")
            for run in folder.known_runs():
                folder.forget(run)
            records.remove(folder.node)
            self._state = None

    def _warn(self, message: str) -> None:
        self._notify(message)
        with contextlib.closing(history.Writer(self._folder.events)) as writer:
            writer.add(history.Event("warning", None, message))

    @property
    def can_adopt(self) -> bool:
        """Whether keepers of an earlier launcher live, and their node was not being stopped."""
        return bool(self._live) and not (self._state and self._state.node.shutdown)

    @property
    def needs_sweep(self) -> bool:
        """Whether a stop must come before a start.

        A helper of the node itself that is stuck, as in a GPU's driver, is in no service's way.
        The next daemon keeps track of it.
        """
        runs = map(RunId.parse, {*self._folder.known_runs(), *self._live})
        only_helpers = self._live and not any(run and run.service for run in runs)
        return self._folder.has_leftovers() and not (self.can_adopt or only_helpers)

    def sweep(self, request: StopRequest, daemon: Connection, silence: float) -> Result | None:
        """Start a launcher that only stops what is left, and follow its stop to the end.

        Returns None if that launcher ended without answering. The lock is no longer ours then.
        """
        blank = Invocation(self._folder.name, None, "/", {})
        # With no state, nothing is left to run, so any umask will do.
        launch = self._old_launch() or _new_launch(
            blank, NodeSpec(()), self._old_cgroup(), note="", umask=0o077
        )
        handover = self._handover(launch, None)
        handover["stop"] = msgspec.to_builtins(request)
        with spawn.reaping(spawn.in_background(handover)):
            self._descriptors.close()
            try:
                return daemon.stop((), StopOptions(), silence)
            except NotRunningError:
                return None

    def prepare(
        self, invocation: Invocation, services: tuple[str, ...], strict_for: float
    ) -> Handover:
        """Return the handover for a launcher that adopts the old node, or starts a new one.

        A bad config, a port in use or a missing cgroup raises here, before anything runs.
        """
        if self.can_adopt and (launch := self._old_launch()):
            self._notify(f"adopting the services of {self._folder.name}, whose launcher died")
            try:
                http = _listen(launch.http or launch.spec.http, "http")
            except NodectlError:
                http = _listen(launch.spec.http, "http")
            return self._handover(launch, self._descriptors.enter_context(http))
        spec, sources, warnings = load_config(invocation)
        for warning in warnings + limits.unsettable(spec.services):
            self._notify(f"warning: {warning}")
        self._folder.try_special_files()
        named = names.choose(services, [service.name for service in spec.services])
        every = spec.services
        wanted = order.with_needs(every, named) if services else order.at_start(every)
        http = self._descriptors.enter_context(_listen(spec.http, "http"))
        _listen(spec.grpc, "grpc").close()
        cgroup = note = self._old_cgroup()
        if not note:
            with config_faults():
                name = f"nodectl-{self._folder.name}-{os.urandom(4).hex()}"
                cgroup, note = containment.establish(spec, name)
        os.umask(umask := os.umask(0))
        launch = replace(
            _new_launch(invocation, spec, cgroup, note, umask),
            wanted=tuple(wanted),
            strict_for=strict_for,
            sources=sources,
            http=units.join_address(*http.getsockname()[:2]),
        )
        return self._handover(launch, http)

    def _old_launch(self) -> Launch | None:
        """The stored launch, with the services as the latest reload left them."""
        if not self._state:
            return None
        launch, services = self._state.launch, self._state.node.services.values()
        specs = tuple(service.successor or service.spec for service in services)
        spec = replace(launch.spec, services=specs)
        return replace(launch, spec=spec, sources=self._state.sources)

    def _old_cgroup(self) -> str | None:
        """The earlier node's cgroup, from its runs' journals, since its state may be lost."""
        for run in self._folder.known_runs():
            if (began := journals.began(self._folder, run)) and began["cgroup"]:
                return os.path.dirname(began["cgroup"])
        return next(map(os.path.dirname, self._unsupervised.cgroups), None)

    def _handover(self, launch: Launch, http: socket.socket | None) -> Handover:
        launch_fd = linux.nameless_file("launch", self._folder.path)
        self._descriptors.callback(os.close, launch_fd)
        with open(launch_fd, "wb", closefd=False) as file:
            file.write(json.dumps(msgspec.to_builtins(launch)).encode())
        fds = {"lock": self._lock, "launch": launch_fd}
        with contextlib.suppress(OSError):  # Any user could hold the address.
            listener = self._descriptors.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(spare.address(self._folder))
            listener.listen(1024)
            fds["spare"] = listener.fileno()
        try:
            control = self._descriptors.enter_context(sockets.listen(self._folder.control))
            fds["control"] = control.fileno()
        except OSError as error:  # The folder is read-only, or has no free inode.
            if "spare" not in fds:
                raise NodectlError(f"cannot make {self._folder.control}: {error}") from None
        if http:
            fds["http"] = http.fileno()
        return {
            "folder": self._folder.path,
            "fds": fds,
            "cgroup": launch.cgroup,
            "foreground": False,
            "sole_reaper": None,
            "inherited": [*{*self._folder.known_runs(), *self._live}],
            "keepers": [],
            "adopted": self._unsupervised.keepers,
            "wardens": self._unsupervised.wardens,
            "fifos": {},
            "asked": [],
            "upgraded": False,
            "fallback": None,
            "stop": None,
        }


def _new_launch(
    invocation: Invocation, spec: NodeSpec, cgroup: str | None, note: str, umask: int
) -> Launch:
    return Launch(
        token=os.urandom(8).hex(),
        boot=procfs.boot(),
        began=time.monotonic(),
        invocation=invocation,
        spec=spec,
        umask=umask,
        limits=tuple((number, *linux.get_limit(number)) for number in _LIMITS),
        cgroup=cgroup,
        containment_note=note,
        http=None,
        wanted=(),
        strict_for=0.0,
    )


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
