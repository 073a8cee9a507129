"""Moves a running node to this installation."""

import os
import sys
import time

from nodectl.host import procfs
from nodectl.lifecycle.answers import Result
from nodectl.lifecycle.connection import Connection


def upgrade(daemon: Connection) -> Result:
    """Ask for the upgrade, wait for the next daemon, and check that it is of this installation."""
    old = daemon.status()["pids"]["daemon"]
    result = daemon.upgrade(sys.executable)
    if result["code"]:
        return result
    while (new := daemon.status()["pids"]["daemon"]) == old:
        time.sleep(0.02)
    # If the new daemon does not come up, the launcher goes back to the earlier interpreter.
    if procfs.read_file(f"/proc/{new}/cmdline").startswith(os.fsencode(sys.executable) + b"\0"):
        return result
    why = f"the installed one did not come up (see {daemon.folder.own_log})"
    return {"code": 1, "message": f"the running version stays, since {why}"}
