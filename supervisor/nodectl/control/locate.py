"""Finds the state folder for a node's name, the processes of a node, and all nodes of a user."""

import contextlib
import os
import socket
import stat
from typing import NamedTuple

from nodectl.control import errors, users
from nodectl.control.errors import NodectlError
from nodectl.core import text
from nodectl.host import folder as state_folder
from nodectl.host.folder import SYSTEM_STATE, Folder
from nodectl.linux import Identity, fs, procfs
from nodectl.linux.procfs import Process

LAUNCHER, WARDEN, KEEPER = "nodectl-launch", "nodectl-warden", "nodectl-keeper"

StateDir = str | os.PathLike[str] | None


def user_state() -> str:
    """The folder in which this user's nodes keep their state by default."""
    if os.geteuid() == 0:
        usual = SYSTEM_STATE
    else:
        base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        usual = f"{base}/nodectl/{socket.gethostname()}"  # A home may be shared by many machines.
    return (
        usual
        if not errors.disk_answers(usual) or _exists_or_can_be_made(usual)
        else _temporary_state()
    )


def _exists_or_can_be_made(path: str) -> bool:
    if not os.path.isabs(path):  # With no HOME and no passwd entry, "~" stays as it is.
        return False
    nearest = path
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    return nearest == path or os.access(nearest, os.W_OK | os.X_OK)


def _temporary_state() -> str:
    """The fallback under $TMPDIR for a home that is missing or read-only, as in many containers."""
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

    The user's own node wins if it runs. Otherwise the system's wins if it runs or they own it.
    """
    if name is None:
        name = os.environ.get("NODECTL_NAME") or "default"
    try:
        name = text.parse_name(name)
    except ValueError as error:
        raise NodectlError(str(error), 2) from None
    if given := _given(state_dir):
        return Folder(f"{given}/{name}")
    system, own = Folder(f"{SYSTEM_STATE}/{name}"), Folder(f"{user_state()}/{name}")
    if own.path == system.path:
        return own
    own = _under_earlier_host_name(own) or own
    if not errors.disk_answers(system.path):
        return own
    if not os.path.isdir(system.path) or is_running(own):
        return own
    return system if users.uid_of(system) == os.geteuid() or is_running(system) else own


def _under_earlier_host_name(own: Folder) -> Folder | None:
    """The folder of this node, if it still runs from before the machine was renamed."""
    hosts, host = os.path.split(os.path.dirname(own.path))
    if host != socket.gethostname() or is_running(own):
        return None
    for process, folder in _search(os.geteuid()).items():
        if folder.name == own.name and os.path.dirname(os.path.dirname(folder.path)) == hosts:
            with contextlib.suppress(OSError):  # A container may have its own host name.
                if not procfs.shares_namespace(process.pid, "uts"):
                    continue
            if errors.disk_answers(folder.path) and folder.is_of_this_boot():
                return folder
    return None


def is_running(folder: Folder) -> bool:
    """Whether the node has a launcher. This works for another user's node too."""
    try:
        if errors.disk_answers(folder.path) and folder.is_locked():
            return True
    except PermissionError:  # Another user's. With `hidepid`, only its public status shows it.
        return folder.path in _launched(users.uid_of(folder)) or bool(
            users.public_status(folder, 1.0)
        )
    if connection := state_folder.connect_spare(folder, 0):
        connection.close()
    return connection is not None


def every(state_dir: StateDir) -> list[Folder]:
    """The nodes in the given state folder. With none given, this user's and the system's."""
    given = _given(state_dir)
    running = {p for p in _launched(os.geteuid()) if not given or os.path.dirname(p) == given}
    paths = running.copy()
    for parent in filter(errors.disk_answers, [given] if given else [user_state(), SYSTEM_STATE]):
        paths |= {f"{parent}/{name}" for name in fs.listing(parent)}
    folders = [folder for folder in map(Folder, paths) if _is_node(folder, running)]
    return sorted(folders, key=lambda folder: (folder.name, folder.path))


def _is_node(folder: Folder, running: set[str]) -> bool:
    if not errors.disk_answers(folder.path):
        return folder.path in running
    if os.path.exists(folder.lock) or (folder.path in running and processes_of(folder)):
        return True
    with contextlib.suppress(ValueError):  # We cannot see the lock in another user's folder.
        text.parse_name(folder.name)
        return os.path.isdir(folder.path) and users.is_foreign(folder)
    return False


def folder_of(process: Process) -> Folder | None:
    """The state folder in the argv of a launcher, warden or keeper. Any process can fake this."""
    ours = process.name in (LAUNCHER, WARDEN, KEEPER)
    return Folder(path) if ours and (path := procfs.argv(process)[-1]).startswith("/") else None


def _search(uid: int | None) -> dict[Process, Folder]:
    """This user's launchers, wardens and keepers, each with its node."""
    return {
        process: folder
        for process in procfs.scan()
        if (folder := folder_of(process))
        and set(procfs.status(process.pid).get("Uid", "").split()) == {str(uid)}
    }


def _launched(uid: int | None) -> set[str]:
    """The state folders of this user's launchers."""
    return {folder.path for process, folder in _search(uid).items() if process.name == LAUNCHER}


def processes_of(folder: Folder, uid: int | None = None) -> list[Process]:
    """The node's launcher, warden and keepers, if they run as `uid`, by default as this user."""
    has_folder = errors.disk_answers(folder.path) and os.path.exists(folder.path)

    def belongs(process: Process, path: str) -> bool:
        with contextlib.suppress(OSError):
            if not procfs.shares_namespace(process.pid, "pid"):
                return False  # A container's node can have the same path.
            if has_folder:  # A link may give the folder another path.
                return os.path.samefile(procfs.path_as_seen_by(process.pid, path), folder.path)
            return path == folder.path
        return False

    found = _search(os.geteuid() if uid is None else uid).items()
    return [
        process for process, its in found if its.name == folder.name and belongs(process, its.path)
    ]


class Leftovers(NamedTuple):
    """What has outlived a node's launcher."""

    runs: list[str]
    """The runs and helpers that have a keeper."""
    keepers: list[Identity]
    wardens: list[Identity]
    cgroups: list[str]


def leftovers(folder: Folder, *, even_unrecorded: bool = False) -> Leftovers:
    """Find keepers and wardens in /proc, since a full or read-only folder may not record a run."""
    found = Leftovers([], [], [], [])
    if not (even_unrecorded or folder.has_leftovers()):
        return found
    from nodectl.host.ledger import Ledger, is_held_by

    for process in processes_of(folder, users.uid_of(folder)):
        if process.name == WARDEN:
            found.wardens.append(process.identity)
        elif process.name == KEEPER and is_held_by(process.pid):
            with contextlib.suppress(OSError), contextlib.closing(Ledger.of(process.pid)) as its:
                spawn = its.first()
                found.runs.append(spawn["run"])
                found.cgroups.extend(filter(None, [spawn["cgroup"]]))
                found.keepers.append(process.identity)
    return found


def without_folder(folder: Folder) -> tuple[Process | None, list[Process]]:
    """The launcher and the services' processes of a node whose folder is removed or hangs."""

    def has_lock(process: Process) -> bool:  # It will be signalled, and names can be faked.
        paths = (path.removesuffix(procfs.DELETED) for path in procfs.open_paths(process.pid))
        return any(path.endswith(f"/{folder.name}/lock") for path in paths)

    ours = processes_of(folder)
    launcher = next((p for p in ours if p.name == LAUNCHER and has_lock(p)), None)
    children = procfs.by_parent(procfs.scan() if ours else ())
    kept = (p for one in ours if one.name == KEEPER for p in procfs.below(one.pid, children))
    return launcher, [process for process in kept if process.alive]
