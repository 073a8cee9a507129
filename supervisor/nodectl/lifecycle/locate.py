"""Finds the state folder of a node by its name."""

import os
import socket

from nodectl.core import units
from nodectl.host import procfs
from nodectl.host.folder import Folder
from nodectl.lifecycle.errors import NodectlError

SYSTEM_STATE = "/var/lib/nodectl"


def user_state() -> str:
    """The folder in which this user's nodes keep their state by default."""
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return f"{base}/nodectl/{socket.gethostname()}"  # A home may be shared by many machines.


def locate(name: str | None, state_dir: str | os.PathLike[str] | None) -> Folder:
    """The node's folder. An argument that is None comes from the environment or the defaults.

    A user gets the system's node if that one is running and their own is not.
    """
    if name is None:
        name = os.environ.get("NODECTL_NAME") or "default"
    try:
        name = units.name(name)
    except ValueError as error:
        raise NodectlError(str(error), 2) from None
    if given := state_dir or os.environ.get("NODECTL_STATE_DIR"):
        return Folder(f"{os.path.abspath(os.path.expanduser(given))}/{name}")
    system, own = Folder(f"{SYSTEM_STATE}/{name}"), Folder(f"{user_state()}/{name}")
    if os.geteuid() == 0:
        return system
    if os.path.isdir(system.path) and not _is_running(own) and _is_running(system):
        return system
    return own


def _is_running(folder: Folder) -> bool:
    try:
        return folder.is_locked()
    except PermissionError:  # The lock cannot be read, so look for the folder's launcher.
        return any(
            procfs.argv(process)[-1] == folder.path
            for process in procfs.scan()
            if process.name == "nodectl-launch"
        )
