"""Which state folder a name means."""

import os
import socket

from nodectl.core import units
from nodectl.host import procfs
from nodectl.host.folder import Folder

SYSTEM_STATE = "/var/lib/nodectl"


def user_state() -> str:
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return f"{base}/nodectl/{socket.gethostname()}"  # A home may be shared by many machines.


def locate(name: str | None, state_dir: str | os.PathLike[str] | None) -> Folder:
    """Raises ValueError for a name that is not one."""
    name = units.name(name if name is not None else os.environ.get("NODECTL_NAME") or "default")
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
    except PermissionError:  # We may not enter it, and must not call it stopped on that account.
        return any(
            procfs.argv(process)[-1] == folder.path
            for process in procfs.scan()
            if process.name == "nodectl-launch"
        )
