"""Starts the launcher's process: in the background, or in place of this one."""

import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from nodectl.host import cgroups, launcher, notify, procfs, records
from nodectl.host.folder import Folder
from nodectl.host.protocol import HANDOVER, Handover

_MODULE = "nodectl.host.launcher"
_LARGEST_OWN_LOG = 1 << 20


def in_foreground(handover: Handover) -> NoReturn:
    """Become the launcher, so that it has the PID that systemd or the container watches."""
    handover["foreground"] = True
    argv, env = launcher.command(sys.executable, _MODULE, handover)
    # A signal that comes meanwhile stays pending until the launcher has its handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, launcher.SIGNALS)
    os.execve(argv[0], argv, env)


def in_background(handover: Handover) -> int:
    """Start a launcher in a session of its own, and return its PID."""
    # The descriptors are copied in the child, to numbers above them all. If they were made
    # inheritable here, as `launcher.command` does, a child of another thread could get the
    # node's lock and keep it.
    ours = handover["fds"]
    theirs = {name: fd for fd, name in enumerate(ours, max(2, *ours.values()) + 1)}
    argv = [sys.executable, "-P", "-m", _MODULE, handover["folder"]]
    env = {key: value for key, value in os.environ.items() if key not in notify.VARIABLES}
    env[HANDOVER] = json.dumps({**handover, "fds": theirs})
    log = _prepare_log(Folder(handover["folder"]))
    actions = [
        *((os.POSIX_SPAWN_DUP2, ours[name], theirs[name]) for name in ours),
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_APPEND, 0),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    try:
        return os.posix_spawn(
            argv[0], argv, env, file_actions=actions, setsid=True, setsigmask=launcher.SIGNALS
        )
    except OSError:
        if handover["cgroup"]:
            cgroups.remove_node(handover["cgroup"])
        raise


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
