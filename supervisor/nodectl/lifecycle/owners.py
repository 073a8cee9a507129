"""Whose a node is, and what other users may see of it."""

import contextlib
import json
import os
import pwd
import socket
from collections.abc import Iterator
from typing import cast

from nodectl.host.folder import Folder
from nodectl.lifecycle import disk
from nodectl.lifecycle.answers import Status
from nodectl.lifecycle.errors import NodectlError
from nodectl.store import public, spare


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def uid_of(folder: Folder) -> int | None:
    """The owner of the node's folder, or else of the closed folder above it.

    None if it is new, or if its disk hangs.
    """
    if not disk.answers(path := folder.path):
        return None
    while True:
        try:
            return os.stat(path).st_uid
        except PermissionError:
            path = os.path.dirname(path)
        except OSError:
            return None


def is_foreign(folder: Folder) -> bool:
    """Whether the node is another user's, and so closed to this one."""
    theirs = uid_of(folder) not in (None, os.geteuid())
    return theirs and not os.access(folder.path, os.R_OK | os.X_OK, effective_ids=True)


def refusal(folder: Folder) -> NodectlError:
    """The error for a node that is closed to this user."""
    if (uid := uid_of(folder) or 0) == os.geteuid():
        return NodectlError(f"cannot use {folder.path}: permission denied (`chmod -R u+rwX` it)")
    allowed = f"{user_name(uid)} and root" if uid else "root"
    return NodectlError(
        f"{folder.name} is another user's node: only {allowed} may use {folder.path}"
        " (use sudo, or --name for a node of your own)"
    )


def require_access(folder: Folder) -> Folder:
    """Return the folder, or raise if it is another user's."""
    if is_foreign(folder):
        raise refusal(folder)
    return folder


def require_owner_listens(folder: Folder, connection: socket.socket) -> None:
    """Raise if the control socket of another user's node leads to a third user's process.

    The owner could make it a link, and so have root stop a node that is not theirs.
    """
    owner = uid_of(folder)
    if owner not in (None, os.geteuid(), peer := spare.peer(connection)[1]):
        raise NodectlError(
            f"{folder.control} leads to a process of {user_name(peer)}, but the node is"
            f" {user_name(owner or 0)}'s (remove that file)"
        )


def public_status(folder: Folder, timeout: float) -> Status | None:
    """The status that a system's node shows to every user, or None if it gives none now."""
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        connection.connect(public.address(folder))
        if spare.peer(connection)[1] == uid_of(folder):  # Anyone can bind such an address.
            with connection.makefile("rb") as answer:
                return cast(Status, json.load(answer))
    return None


@contextlib.contextmanager
def acting_as(account: pwd.struct_passwd) -> Iterator[None]:
    """As root, use files with this user's rights during the block."""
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
    """As root, become the node's owner for good, who wrote the commands and paths it stores."""
    if os.geteuid() or not (uid := uid_of(folder)):
        return
    try:
        account = pwd.getpwuid(uid)
        groups = os.getgrouplist(account.pw_name, gid := account.pw_gid)
    except KeyError:
        groups, gid = [], uid
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)
