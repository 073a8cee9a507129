"""Where the system's nodes are, and the address at which one shows its status to every user."""

import os

from nodectl.host.folder import Folder

SYSTEM_STATE = "/var/lib/nodectl"


def is_systems(folder: Folder) -> bool:
    return os.path.dirname(folder.path) == SYSTEM_STATE


def address(folder: Folder) -> str:
    """Return the address. It is abstract, since other users cannot enter the state folder.

    The inode tells apart nodes of one name in containers that share a network.
    """
    found = os.stat(folder.path)
    return f"\0nodectl/status/{found.st_dev}:{found.st_ino}"
