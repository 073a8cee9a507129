"""Takes a node's lock, and hands it to a new launcher with all that the launcher needs.

A launcher is started for one of three purposes: to run a new node, to adopt the services of a
launcher that died, or only to sweep what an earlier node left.
"""

import contextlib
import errno
import fcntl
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from nodectl.config import limits
from nodectl.control import locate, target
from nodectl.control.connection import Connection, StopOptions
from nodectl.control.errors import NodectlError, Notify, NotRunningError
from nodectl.control.target import config_faults, load_config
from nodectl.core import order, text
from nodectl.core.answers import Result
from nodectl.core.ids import RunId
from nodectl.core.order import StopRequest
from nodectl.core.records import to_json
from nodectl.core.spec import Invocation, NodeSpec
from nodectl.host import folder as state_folder
from nodectl.host import signals
from nodectl.host.folder import (
    HANDOVER,
    Folder,
    UnsupportedFileSystemError,
    exec_with_handover,
    handover_argv,
    pack_handover,
)
from nodectl.host.protocol import Handover
from nodectl.linux import cgroups, fs, procfs, syscalls, systemd
from nodectl.store import history, journals, state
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
            owner = fs.user_name(uid)
            raise NodectlError(f"{folder.path} is another user's: run this as {owner}")
        if (fd := folder.try_lock()) is None:
            return None
        descriptors.callback(os.close, fd)
        if os.stat(folder.path).st_mode & 0o777 != 0o700:
            os.chmod(folder.path, 0o700)
        os.makedirs(folder.runs, 0o700, exist_ok=True)
    except UnsupportedFileSystemError as error:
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


class LockedNode:
    """A node whose lock this process holds, so that no other process changes its state.

    `descriptors` closes the lock and the other files opened for the launcher, which by then has
    its own copies. The constructor discards any state from before a reboot.
    """

    def __init__(
        self, folder: Folder, lock: int, descriptors: contextlib.ExitStack, notify: Notify
    ) -> None:
        self._folder = folder
        self._lock = lock
        self._descriptors = descriptors
        self._notify = notify
        self._state = state.load(folder, self._warn)
        self._leftovers = locate.leftovers(folder)
        self._live = self._leftovers.runs
        if self._state and not procfs.is_this_boot(self._state.launch.boot) and not self._live:
            # Its PIDs and cgroups are from another boot or container, and mean nothing here.
            self._warn("the node was not stopped before the machine or its container went down")
            for run in folder.known_runs():
                folder.forget(run)
            state_folder.remove_file(folder.node)
            self._state = None

    def _warn(self, message: str) -> None:
        self._notify(message)
        with contextlib.closing(history.Writer(self._folder.events)) as writer:
            writer.add(history.Event("warning", None, message))

    @property
    def can_adopt(self) -> bool:
        """Whether an earlier launcher's keepers still run, and their node was not being stopped."""
        return bool(self._live) and not (self._state and self._state.node.shutdown)

    @property
    def needs_sweep(self) -> bool:
        """Whether what an earlier node left must be stopped before a new node can start.

        A helper that belongs to no service, such as one stuck in a GPU driver, does not count.
        It blocks no service, and the next daemon keeps track of it.
        """
        runs = map(RunId.parse, {*self._folder.known_runs(), *self._live})
        only_helpers = self._live and not any(run and run.service for run in runs)
        return self._folder.has_leftovers() and not (self.can_adopt or only_helpers)

    def sweep(
        self, by: str, options: StopOptions, daemon: Connection, silence: float
    ) -> Result | None:
        """Start a launcher that only stops what is left, and follow its stop to the end.

        Gives up the lock to that launcher. Returns None if it exited without answering.
        """
        blank = Invocation(self._folder.name, None, "/", {})
        # With no state, nothing is left to run, so any umask will do.
        launch = self._old_launch() or _new_launch(
            blank, NodeSpec(()), self._old_cgroup(), note="", umask=0o077
        )
        handover = self._handover(launch, None)
        handover["stop"] = msgspec.to_builtins(StopRequest.from_options(by, **options._asdict()))
        with reaping(in_background(handover)):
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
        spec, sources, warnings, _ = load_config(invocation)
        for warning in warnings + limits.unsettable(spec.services):
            self._notify(f"warning: {warning}")
        _refuse_to_leave_cluster(self._folder, invocation, spec)
        _refuse_to_drop_tables(self._folder, spec)
        self._folder.try_special_files()
        named = target.choose_services(services, [service.name for service in spec.services])
        every = spec.services
        wanted = order.with_needs(every, named) if services else order.at_start(every)
        http = self._descriptors.enter_context(_listen(spec.http, "http"))
        _listen(spec.grpc, "grpc").close()
        cgroup = note = self._old_cgroup()
        if not note:
            with config_faults():
                name = f"nodectl-{self._folder.name}-{os.urandom(4).hex()}"
                cgroup, note = limits.establish_containment(spec, name)
        os.umask(umask := os.umask(0))
        launch = replace(
            _new_launch(invocation, spec, cgroup, note, umask),
            wanted=tuple(wanted),
            strict_for=strict_for,
            sources=sources,
            http=text.join_address(*http.getsockname()[:2]),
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
        """The earlier node's cgroup, from journals or keepers, since `node.json` may be lost."""
        for run in self._folder.known_runs():
            if (began := journals.began(self._folder, run)) and began["cgroup"]:
                return os.path.dirname(began["cgroup"])
        return next(map(os.path.dirname, self._leftovers.cgroups), None)

    def _handover(self, launch: Launch, http: socket.socket | None) -> Handover:
        launch_fd = syscalls.nameless_file("launch", self._folder.path)
        self._descriptors.callback(os.close, launch_fd)
        with open(launch_fd, "wb", closefd=False) as file:
            file.write(to_json(launch))
        fds = {"lock": self._lock, "launch": launch_fd}
        with contextlib.suppress(OSError):  # The address is abstract, so any user can take it.
            listener = self._descriptors.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(state_folder.spare_address(self._folder))
            listener.listen(1024)
            fds["spare"] = listener.fileno()
        try:
            control = self._descriptors.enter_context(state_folder.listen(self._folder.control))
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
            "adopted": self._leftovers.keepers,
            "wardens": self._leftovers.wardens,
            "fifos": {},
            "asked": [],
            "upgraded": False,
            "fallback": None,
            "stop": None,
        }


def _refuse_to_leave_cluster(folder: Folder, invocation: Invocation, spec: NodeSpec) -> None:
    """Raise if a former worker node would become a private head because no role was given."""
    if invocation.command or not any(s.ray and s.ray.private for s in spec.services):
        return
    with contextlib.suppress(state_folder.UnreadableError):
        joined = state_folder.read_json(folder.joined)
        # Removing `address` from the config is deliberate. Leaving out a flag may be a slip.
        if joined and (joined.get("by_flag") or not invocation.config):
            start = "nodectl start" + f" --name={folder.name}" * (folder.name != "default")
            raise NodectlError(
                f"{folder.name} was a worker node of {joined.get('head')}, and would now be a"
                f" private head (if you mean that, remove {folder.joined})"
                f"\nto rejoin: {start} {joined.get('options')}\nto start a head: {start} --head",
                2,
            )


def _refuse_to_drop_tables(folder: Folder, spec: NodeSpec) -> None:
    """Raise if a former durable head would begin a new cluster because `durable` was left out."""
    heads = (s.ray for s in spec.services if s.ray and not s.ray.address)
    if any(not ray.durable for ray in heads) and os.path.isdir(folder.tables):
        raise NodectlError(
            f"{folder.name} was a durable head, and would now begin a new cluster"
            "\nto carry its cluster on: start it with the same flags as before, and --durable"
            "\nto begin a new one: add --fresh",
            2,
        )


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
        limits=tuple((number, *syscalls.get_limit(number)) for number in _LIMITS),
        cgroup=cgroup,
        containment_note=note,
        http=None,
        wanted=(),
        strict_for=0.0,
    )


def _listen(address: str, key: str) -> socket.socket:
    host, port = text.parse_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        from nodectl.ray.start import ports

        why = str(getattr(error, "strerror", error)).partition(" (while")[0]
        by = f" by {ports.holder(port)}" if getattr(error, "errno", 0) == errno.EADDRINUSE else ""
        raise NodectlError(
            f"cannot serve health on {address}: {why}{by} (choose another with --{key})"
        ) from None


_MODULE = "nodectl.host.launcher"
_LARGEST_OWN_LOG = 1 << 20


def in_foreground(handover: Handover) -> NoReturn:
    """Become the launcher, so that it has the PID that systemd or the container watches."""
    handover["foreground"] = True
    # The mask survives exec, so a signal stays pending until the launcher reads it.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.TAKEN)
    exec_with_handover(sys.executable, _MODULE, handover)


def in_background(handover: Handover) -> int:
    """Start a launcher in a session of its own, and return its PID."""
    try:
        with contextlib.ExitStack() as copies:
            # Copy them to 3 and up: if the calling program closed stdio, they may be 0, 1 or 2.
            fds = {}
            for name, fd in handover["fds"].items():
                fds[name] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
                copies.callback(os.close, fds[name])
            value, inherited = pack_handover({**handover, "fds": fds})
            for fd in set(inherited) - {*fds.values()}:
                copies.callback(os.close, fd)
            return _spawn(handover, value, inherited)
    except OSError:
        if handover["cgroup"]:
            cgroups.remove_node(handover["cgroup"])
        raise


def _spawn(handover: Handover, value: str, fds: list[int]) -> int:
    env = {key: value for key, value in os.environ.items() if key not in systemd.VARIABLES}
    with open(_prepare_log(Folder(handover["folder"])), "ab") as log:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.TAKEN)
        try:
            # Not `os.posix_spawn`, which cannot start a session in conda's Pythons.
            child = subprocess.Popen(
                handover_argv(sys.executable, _MODULE, handover),
                env={**env, HANDOVER: value},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # This clears close-on-exec only in the child. If it were cleared here, as in
                # `exec_with_handover`, another thread's child could inherit the lock and keep it.
                pass_fds=fds,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    child.returncode = 0  # Or `Popen` would warn that the child still runs, and reap it later.
    return child.pid


def _prepare_log(folder: Folder) -> str:
    """Rotate and create nodectl's own log. Return its path, or /dev/null if that fails."""
    with contextlib.suppress(OSError):
        if os.path.getsize(folder.own_log) > _LARGEST_OWN_LOG:
            os.replace(folder.own_log, f"{folder.own_log}.1")
    try:
        os.close(state_folder.private_opener(folder.own_log, os.O_WRONLY | os.O_CREAT))
    except OSError:
        return os.devnull
    return folder.own_log


@contextlib.contextmanager
def reaping(pid: int) -> Iterator[None]:
    """Reap this child, and no other, after the block. If it still runs, a thread waits for it."""
    child = procfs.identify(pid)

    def reap() -> None:
        # A program that uses `Client` may have reaped it, and have a new child with the same PID.
        if procfs.identify(pid) == child:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)

    try:
        yield
    finally:
        if not procfs.find(child):
            reap()
        else:
            with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
                threading.Thread(target=reap, name="nodectl-reaper", daemon=True).start()
