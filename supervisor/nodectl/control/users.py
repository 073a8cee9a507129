"""Finds which user owns a node, checks access to it, and lets root act as that user."""

import contextlib
import json
import os
import pwd
import socket
from collections.abc import Iterator
from typing import cast

from nodectl.control import errors
from nodectl.control.errors import NodectlError
from nodectl.core.answers import Status
from nodectl.host import folder as state_folder
from nodectl.host.folder import Folder
from nodectl.linux import fs


def groups_of(uid: int) -> list[int]:
    """The user's primary group, and then the others."""
    try:
        account = pwd.getpwuid(uid)
    except KeyError:
        return [uid]
    return [account.pw_gid, *os.getgrouplist(account.pw_name, account.pw_gid)]


def uid_of(folder: Folder) -> int | None:
    """The owner of the node's folder, or of the ancestor that we may not enter.

    None if the folder does not exist, or if its disk hangs.
    """
    if not errors.disk_answers(path := folder.path):
        return None
    while True:
        try:
            return os.stat(path).st_uid
        except PermissionError:
            path = os.path.dirname(path)
        except OSError:
            return None


def is_foreign(folder: Folder) -> bool:
    """Whether the node's folder is another user's, and we have no permission to read it."""
    theirs = uid_of(folder) not in (None, os.geteuid())
    return theirs and not os.access(folder.path, os.R_OK | os.X_OK, effective_ids=True)


def refusal(folder: Folder) -> NodectlError:
    """The error for a node that this user has no permission to use."""
    if (uid := uid_of(folder) or 0) == os.geteuid():
        return NodectlError(f"cannot use {folder.path}: permission denied (`chmod -R u+rwX` it)")
    allowed = f"{fs.user_name(uid)} and root" if uid else "root"
    return NodectlError(
        f"{folder.name} is another user's node: only {allowed} may use {folder.path}"
        " (use sudo, or --name for a node of your own)"
    )


def require_access(folder: Folder) -> Folder:
    """Return the folder, or raise if it is another user's and we may not read it."""
    if is_foreign(folder):
        raise refusal(folder)
    return folder


def require_owner_listens(folder: Folder, connection: socket.socket) -> None:
    """Raise if the control socket of another user's node leads to a third user's process.

    The owner could make the socket a symlink, and so trick root into stopping someone else's node.
    """
    owner = uid_of(folder)
    if owner not in (None, os.geteuid(), peer := state_folder.peer(connection)[1]):
        raise NodectlError(
            f"{folder.control} leads to a process of {fs.user_name(peer)}, but the node is"
            f" {fs.user_name(owner or 0)}'s (remove that file)"
        )


def public_status(folder: Folder, timeout: float) -> Status | None:
    """The status that a node in `SYSTEM_STATE` shows to every user, or None if none answers."""
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        connection.connect(state_folder.public_address(folder))
        # Anyone can bind an abstract address.
        if state_folder.peer(connection)[1] == uid_of(folder):
            with connection.makefile("rb") as answer:
                return cast(Status, json.load(answer))
    return None


@contextlib.contextmanager
def acting_as(account: pwd.struct_passwd) -> Iterator[None]:
    """As root, take this user's effective UID, GID and groups during the block."""
    groups, gid = os.getgroups(), os.getegid()
    os.initgroups(account.pw_name, account.pw_gid)
    os.setegid(account.pw_gid)
    os.seteuid(account.pw_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def become_owner(folder: Folder) -> None:
    """As root, drop to the node's owner for good, since that user wrote its commands and paths."""
    if os.geteuid() or not (uid := uid_of(folder)):
        return
    gid, *groups = groups_of(uid)
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)
