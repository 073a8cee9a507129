"""Upgrades a running node to the installation that this command runs from."""

import contextlib
import os
import subprocess
import sys
import time

from nodectl import __version__
from nodectl.control import errors
from nodectl.control.connection import Connection, UnansweredError
from nodectl.control.errors import NodectlError
from nodectl.core import text
from nodectl.core.answers import Result
from nodectl.host import folder as state_folder
from nodectl.linux import procfs

_CHECK_TIME = 60.0
_FIRST_SILENCE = 2.0
_LAST_SILENCE = 15.0
"""Time for the launcher to replace a daemon that only hangs."""


def upgrade(daemon: Connection) -> Result:
    """Upgrade the node, and warn if the new release would not start it again from its config."""
    result = _move(daemon)
    if not result["code"]:
        with contextlib.suppress(NodectlError):  # The node may have ended since.
            if faults := daemon.reload(dry_run=True, timeout=0, wait=False).get("faults"):
                result["warnings"] = [f"the next reload or start will fail: {f}" for f in faults]
    return result


def _move(daemon: Connection) -> Result:
    """Upgrade the node through its daemon, or through its launcher if no daemon answers."""
    errors.refuse_too_old(daemon.folder)
    try:
        daemon.status(_FIRST_SILENCE)
    except UnansweredError:
        if _take_over(daemon):
            message = f"moved to {__version__}, since the node's own daemon did not come up"
            return {"code": 0, "message": message, "version": __version__}
    return _ask(daemon)


def _take_over(daemon: Connection) -> bool:
    """Offer our interpreter to the launcher. Return False if its own daemon came up after all."""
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
    finally:
        state_folder.remove_file(folder.successor)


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
    if procfs.exact_argv(new)[:1] == [sys.executable]:
        return result
    why = f"the installed one did not come up (see {daemon.folder.own_log})"
    return {"code": 1, "message": f"the running version stays, since {why}"}
