"""Moves a running node to this installation."""

import os
import subprocess
import sys
import time

from nodectl import __version__
from nodectl.core import text
from nodectl.host import procfs, records
from nodectl.lifecycle import Notify, launch, spawn
from nodectl.lifecycle.answers import Result
from nodectl.lifecycle.connection import Connection, UnansweredError
from nodectl.lifecycle.errors import NodectlError
from nodectl.lifecycle.stop import kill_unresponsive
from nodectl.lifecycle.target import Target

_CHECK_TIME = 60.0
_FIRST_SILENCE = 2.0
_LAST_SILENCE = 15.0
"""Time for the launcher to replace a daemon that only hangs."""


def upgrade(daemon: Connection, notify: Notify) -> Result:
    """Move the node here: through its daemon, or without one if none comes up."""
    try:
        daemon.status(_FIRST_SILENCE)
    except UnansweredError:
        if _take_over(daemon, notify):
            message = f"moved to {__version__}, since the node's own daemon did not come up"
            return {"code": 0, "message": message, "version": __version__}
    return _ask(daemon)


def _take_over(daemon: Connection, notify: Notify) -> bool:
    """Give a daemon to a node that has none. Return False if its own came up after all."""
    folder = daemon.folder
    if os.stat(folder.path).st_uid != os.geteuid():
        raise NodectlError(f"the daemon does not answer: run this as the owner of {folder.path}")
    argv = [sys.executable, "-P", "-m", "nodectl.daemon", "--check", folder.path]
    try:
        check = subprocess.run(argv, capture_output=True, check=False, timeout=_CHECK_TIME)
    except subprocess.TimeoutExpired:
        raise NodectlError("neither the daemon nor the installed version answers") from None
    if check.returncode:
        why = "".join(text.last_lines(check.stderr.decode(errors="replace"), 1))
        raise NodectlError(f"the daemon does not answer, and the installed version fails: {why}")
    try:
        folder.offer_successor(sys.executable)
        folder.nudge()
        daemon.status(_LAST_SILENCE)
        return not os.path.exists(folder.successor)
    except UnansweredError:
        if folder.is_foreground():  # With this launcher, systemd or the container would end all.
            raise
    finally:
        records.remove(folder.successor)
    # The launcher of nodectl 0.1 takes no such offer, so it is replaced and its keepers adopted.
    kill_unresponsive(folder, lambda _: notify("the launcher does not answer; replacing it"))
    with launch.lock(folder, notify) as node:
        if node and node.can_adopt:
            spawn.in_background(node.prepare(Target(folder).invocation(), (), 0))
    daemon.status()
    return True


def _ask(daemon: Connection) -> Result:
    """Ask for the upgrade, wait for the next daemon, and check that it is of this installation."""
    old = procfs.identify(daemon.status()["pids"]["daemon"])
    result = daemon.upgrade(sys.executable)
    if result["code"]:
        return result
    deadline = time.monotonic() + _CHECK_TIME
    while procfs.identify(new := daemon.status()["pids"]["daemon"]) == old:
        if time.monotonic() > deadline:
            raise NodectlError("the daemon agreed to the upgrade, but has not made way")
        time.sleep(0.02)
    # If the new daemon does not come up, the launcher goes back to the earlier interpreter.
    if procfs.read_file(f"/proc/{new}/cmdline").startswith(os.fsencode(sys.executable) + b"\0"):
        return result
    why = f"the installed one did not come up (see {daemon.folder.own_log})"
    return {"code": 1, "message": f"the running version stays, since {why}"}
