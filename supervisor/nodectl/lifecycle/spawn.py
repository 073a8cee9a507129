"""Starts the launcher's process: in the background, or in place of this one."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from nodectl.host import cgroups, notify, procfs, records, signals
from nodectl.host import handover as handovers
from nodectl.host.folder import Folder
from nodectl.host.protocol import Handover

_MODULE = "nodectl.host.launcher"
_LARGEST_OWN_LOG = 1 << 20


def in_foreground(handover: Handover) -> NoReturn:
    """Become the launcher, so that it has the PID that systemd or the container watches."""
    handover["foreground"] = True
    # A signal that comes meanwhile stays pending until the launcher reads it.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.TAKEN)
    handovers.execute(sys.executable, _MODULE, handover)


def in_background(handover: Handover) -> int:
    """Start a launcher in a session of its own, and return its PID."""
    try:
        with contextlib.ExitStack() as copies:
            # Above the standard streams, which the program around us may have closed.
            fds = {}
            for name, fd in handover["fds"].items():
                fds[name] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
                copies.callback(os.close, fds[name])
            value, inherited = handovers.pack({**handover, "fds": fds})
            for fd in set(inherited) - {*fds.values()}:
                copies.callback(os.close, fd)
            return _spawn(handover, value, inherited)
    except OSError:
        if handover["cgroup"]:
            cgroups.remove_node(handover["cgroup"])
        raise


def _spawn(handover: Handover, value: str, fds: list[int]) -> int:
    env = {key: value for key, value in os.environ.items() if key not in notify.VARIABLES}
    with open(_prepare_log(Folder(handover["folder"])), "ab") as log:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.TAKEN)
        try:
            # Not `os.posix_spawn`, which cannot start a session in conda's Pythons.
            child = subprocess.Popen(
                handovers.command(sys.executable, _MODULE, handover),
                env={**env, handovers.VARIABLE: value},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Made inheritable in the child alone. If that were done here, as by
                # `handovers.execute`, a child of another thread could get the lock and keep it.
                pass_fds=fds,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    child.returncode = 0  # It outlives this object, which would warn of that and reap it later.
    return child.pid


def _prepare_log(folder: Folder) -> str:
    """Rotate and create nodectl's own log. Return its path, or /dev/null if that fails."""
    with contextlib.suppress(OSError):
        if os.path.getsize(folder.own_log) > _LARGEST_OWN_LOG:
            os.replace(folder.own_log, f"{folder.own_log}.1")
    try:
        os.close(records.private(folder.own_log, os.O_WRONLY | os.O_CREAT))
    except OSError:
        return os.devnull
    return folder.own_log


@contextlib.contextmanager
def reaping(pid: int) -> Iterator[None]:
    """Reap this child, and no other, after the block. If it still runs, a thread waits for it."""
    child = procfs.identify(pid)

    def reap() -> None:
        # The program around us may have reaped it already, and have a new child with its PID.
        if procfs.identify(pid) == child:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)

    try:
        yield
    finally:
        if not procfs.find(child):
            reap()
        else:
            with contextlib.suppress(RuntimeError):  # An interpreter that is exiting starts none.
                threading.Thread(target=reap, name="nodectl-reaper", daemon=True).start()
