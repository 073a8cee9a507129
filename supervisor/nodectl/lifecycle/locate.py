"""Finds the state folder of a node by its name, and all the nodes of this user."""

import contextlib
import os
import socket
import stat

from nodectl.core import units
from nodectl.host import procfs
from nodectl.host.folder import Folder
from nodectl.lifecycle import disk, owners
from nodectl.lifecycle.errors import NodectlError
from nodectl.store import spare
from nodectl.store.public import SYSTEM_STATE

StateDir = str | os.PathLike[str] | None


def user_state() -> str:
    """The folder in which this user's nodes keep their state by default."""
    if os.geteuid() == 0:
        usual = SYSTEM_STATE
    else:
        base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        usual = f"{base}/nodectl/{socket.gethostname()}"  # A home may be shared by many machines.
    return usual if not disk.answers(usual) or _exists_or_can_be_made(usual) else _temporary_state()


def _exists_or_can_be_made(path: str) -> bool:
    if not os.path.isabs(path):  # With no HOME and no passwd entry, "~" stays as it is.
        return False
    nearest = path
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    return nearest == path or os.access(nearest, os.W_OK | os.X_OK)


def _temporary_state() -> str:
    """The state folder where there is no home, or it is read-only, as in many containers."""
    path = os.path.abspath(f"{os.environ.get('TMPDIR') or '/tmp'}/nodectl-{os.geteuid()}")
    with contextlib.suppress(OSError):  # If it cannot be made, `start` says why.
        os.mkdir(path, 0o700)
    with contextlib.suppress(OSError):
        found = os.lstat(path)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise NodectlError(
                f"there is no home to keep state in, and {path} is not a folder of yours"
                " (choose another with --state-dir)"
            )
    return path


def _given(state_dir: StateDir) -> str | None:
    given = state_dir or os.environ.get("NODECTL_STATE_DIR")
    return os.path.abspath(os.path.expanduser(given)) if given else None


def locate(name: str | None, state_dir: StateDir) -> Folder:
    """The node's folder. An argument that is None comes from the environment or the defaults.

    Unless their own node runs, a user gets the system's if that one runs, or runs as them.
    """
    if name is None:
        name = os.environ.get("NODECTL_NAME") or "default"
    try:
        name = units.name(name)
    except ValueError as error:
        raise NodectlError(str(error), 2) from None
    if given := _given(state_dir):
        return Folder(f"{given}/{name}")
    system, own = Folder(f"{SYSTEM_STATE}/{name}"), Folder(f"{user_state()}/{name}")
    if own.path == system.path or not disk.answers(system.path):
        return own
    if not os.path.isdir(system.path) or is_running(own):
        return own
    return system if owners.uid_of(system) == os.geteuid() or is_running(system) else own


def is_running(folder: Folder) -> bool:
    """Whether the node has a launcher. This works for another user's node too."""
    try:
        return (disk.answers(folder.path) and folder.is_locked()) or _is_spare_held(folder)
    except PermissionError:  # Under `hidepid`, only the public status gives it away.
        launchers = _launchers(owners.uid_of(folder))
        return folder.path in launchers or bool(owners.public_status(folder, 1.0))


def _is_spare_held(folder: Folder) -> bool:
    if connection := spare.connect(folder, 0):
        connection.close()
    return connection is not None


def is_of(process: procfs.Process, folder: Folder) -> bool:
    """Whether this is our own user's launcher, warden or keeper for the node."""
    if not (found := folder_of(process)) or found.path != folder.path:
        return False
    try:  # A container may have a node at the same path.
        theirs, ours = (os.stat(f"/proc/{pid}/ns/pid").st_ino for pid in (process.pid, "self"))
        return theirs == ours and os.stat(f"/proc/{process.pid}").st_uid == os.geteuid()
    except OSError:
        return False


def folder_of(process: procfs.Process) -> Folder | None:
    """The node of which this process is the launcher, the warden or a keeper."""
    ours = process.name in ("nodectl-launch", "nodectl-warden", "nodectl-keeper")
    return Folder(path) if ours and (path := procfs.argv(process)[-1]).startswith("/") else None


def _launchers(uid: int | None) -> set[str]:
    """The state folders of this user's running launchers."""
    found = set()
    for process in procfs.scan():
        if process.name == "nodectl-launch" and (folder := folder_of(process)):
            with contextlib.suppress(OSError):
                if os.stat(f"/proc/{process.pid}").st_uid == uid:
                    found.add(folder.path)
    return found


def every(state_dir: StateDir) -> list[Folder]:
    """The nodes in the given state folder. With none given, this user's and the system's."""
    given = _given(state_dir)
    running = {p for p in _launchers(os.geteuid()) if not given or os.path.dirname(p) == given}
    paths = running.copy()
    for parent in filter(disk.answers, [given] if given else [user_state(), SYSTEM_STATE]):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            paths |= {f"{parent}/{name}" for name in os.listdir(parent)}
    folders = [folder for folder in map(Folder, paths) if _is_node(folder, running)]
    return sorted(folders, key=lambda folder: (folder.name, folder.path))


def _is_node(folder: Folder, running: set[str]) -> bool:
    if not disk.answers(folder.path):
        return folder.path in running
    if os.path.exists(folder.lock) or _is_closed_node(folder):
        return True
    return folder.path in running and any(is_of(process, folder) for process in procfs.scan())


def _is_closed_node(folder: Folder) -> bool:
    with contextlib.suppress(ValueError):
        units.name(folder.name)
        return os.path.isdir(folder.path) and owners.is_foreign(folder)
    return False
