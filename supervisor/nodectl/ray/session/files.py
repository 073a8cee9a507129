"""What Ray leaves on disk: sockets, session folders, spilled objects and dead workers' logs."""

import contextlib
import glob
import json
import os
import re
import shutil
import stat
import struct
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nodectl.config import ray_command
from nodectl.core.records import Component
from nodectl.core.spec import RaySpec
from nodectl.host import folder as state_folder
from nodectl.host.folder import Folder
from nodectl.linux import procfs
from nodectl.ray import roles
from nodectl.store import files
from nodectl.store.state import State


class Session(Struct):
    path: str
    used: float
    """When this node last began or ended a run in it, in seconds since the epoch."""
    sockets: dict[str, int] = {}
    """The mtime of each socket file in it that was this node's, by path."""
    logs: dict[str, list[str]] = {}
    pids: dict[str, int] = {}
    """Like `logs`, these are of this node's components, by role."""


class Pruned(Struct, frozen=True):
    """The result of pruning one session folder, or the logs of its dead workers."""

    path: str | None
    bytes: int
    removed: bool
    why: str | None
    """Why it was kept."""
    workers: int = 0
    """How many dead workers the logs are of. 0 means that this is about a whole session."""


def bound_by(pids: Iterable[int] | None, session: str) -> set[str]:
    """Return the paths of the session's sockets that these PIDs hold, or with None any process.

    The folder may be shared with other machines, whose sockets look dead from here. So a file is
    known to be ours only while we hold it, and another node may reuse its name later.
    """
    held = {target for pid in pids or () for target in procfs.open_paths(pid)}
    bound = procfs.unix_sockets()
    ours = bound.values() if pids is None else (bound[target] for target in held & bound.keys())
    return {path for path in ours if path.startswith(session)}


def mtimes(paths: Iterable[str]) -> dict[str, int]:
    """Return each existing path's mtime, which tells a socket from a later one of that name."""
    return {path: born for path in paths if (born := _mtime(path))}


def _mtime(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_mtime_ns
    return None


def remove_sockets(ours: Mapping[str, int]) -> None:
    for path, born in ours.items():
        if _mtime(path) == born:
            state_folder.remove_file(path)


_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20


def restrict(session: str, owner: int, users: Collection[int]) -> None:
    """Restrict a session folder to `owner` and `users`. Raises OSError.

    Ray gives the folder and its subfolders mode 0777 whenever a node or a worker starts. Default
    ACLs survive that chmod, and keep each new log and runtime environment private.
    """
    guests = {*users} - {owner, 0}
    acl = _acl({*guests, owner} if guests else ())
    with contextlib.ExitStack() as stack:

        def enter(name: str, parent: int | None = None) -> int:
            # Anybody can put a link or a folder of their own into a shared temp folder.
            fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            stack.callback(os.close, fd)
            if os.fstat(fd).st_uid != owner:
                raise PermissionError(None, "it is another user's")
            return fd

        top = enter(session)
        with contextlib.suppress(OSError):  # An ACL that names nobody is stored as a mode alone.
            if os.getxattr(top, _ACL) == acl if guests else not os.fstat(top).st_mode & 0o077:
                return
        try:
            os.setxattr(top, _ACL, acl)
        except OSError:  # The file system has no ACLs.
            if os.fstat(top).st_mode & 0o077:  # Any chmod would trigger our inotify watch.
                os.fchmod(top, 0o700)
            if guests:
                raise
        for name in ("logs", "sockets", "runtime_resources"):  # Others may have one open already.
            with contextlib.suppress(OSError):
                os.setxattr(inner := enter(name, top), _ACL, acl)
                if name != "sockets":
                    os.setxattr(inner, _DEFAULT_ACL, acl)


def _acl(users: Collection[int]) -> bytes:
    """Return the xattr value of an ACL that gives rwx to the owner and `users` alone."""
    named = [(_USER, 7, uid) for uid in sorted(users)]
    mask = [(_MASK, 7, -1)] if users else []
    entries = [(_OWNER, 7, -1), *named, (_GROUP, 0, -1), *mask, (_OTHERS, 0, -1)]
    return struct.pack("<I", 2) + b"".join(
        struct.pack("<HHI", tag, rights, uid % 2**32) for tag, rights, uid in entries
    )


def _foreign_socket(session: Session) -> str | None:
    with contextlib.suppress(OSError):
        for entry in os.scandir(f"{session.path}/sockets"):
            if not entry.is_dir() and _mtime(entry.path) != session.sockets.get(entry.path):
                return entry.name
    return None


def record_session(
    folder: Folder,
    session: str,
    sockets: dict[str, int],
    components: Mapping[str, Component] = {},
) -> None:
    logs = {role: list(component.logs) for role, component in components.items()}
    pids = {role: component.identity[0] for role, component in components.items()}
    with contextlib.suppress(OSError):
        os.makedirs(folder.sessions, 0o700, exist_ok=True)
    files.save(
        f"{folder.sessions}/{os.path.basename(session)}.json",
        Session(session, time.time(), sockets, logs, pids),
    )


def recorded(folder: Folder) -> list[Session]:
    """Return the sessions that this node has run in and that still exist, the latest first."""
    found = []
    for path in glob.glob(f"{glob.escape(folder.sessions)}/*.json"):
        with contextlib.suppress(state_folder.UnreadableError):
            if (session := files.read(path, Session)) and os.path.isdir(session.path):
                found.append(session)
    return sorted(found, key=lambda session: -session.used)


def prune(folder: Folder, *, dry_run: bool, older_than: float = 0) -> list[Pruned]:
    """Remove the sessions that this node recorded and that no process uses.

    From those that stay, remove the logs of dead workers.
    """
    results: list[Pruned] = []

    def complain(fault: str) -> None:
        results.append(Pruned(None, 0, False, fault))

    names = os.listdir(folder.sessions) if os.path.isdir(folder.sessions) else []
    for record in [f"{folder.sessions}/{name}" for name in sorted(names) if name.endswith(".json")]:
        if not (session := files.load(record, Session, complain)):
            continue
        why = "it is too new" if time.time() - session.used < older_than else None
        if not why and os.path.lexists(session.path):
            size, why = _size(session.path), _why_keep(session)
            why = why or (None if dry_run else _remove(session.path))
            removed = not (why or dry_run)
            results.append(Pruned(session.path, size, removed, why))
        if why and _is_session(session.path):
            results += _prune_logs(session, dry_run, older_than)
        if not (dry_run or os.path.lexists(session.path)):
            state_folder.remove_file(record)
    return results


def _prune_logs(session: Session, dry_run: bool, older_than: float) -> list[Pruned]:
    if not (logs := find_dead_logs(session.path, older_than)):
        return []
    # We cannot check the PID of a worker on another machine or in another container. Each node has
    # sockets in the session, so all workers are visible if every socket is ours or is bound here.
    bound = mtimes(bound_by(None, session.path))
    foreign = _foreign_socket(replace(session, sockets=session.sockets | bound))
    why = foreign and f"the socket {foreign} is another node's, whose workers may be alive"
    for log in () if dry_run or foreign else logs:
        try:
            remove_dead_logs(log)
        except OSError as error:
            why = f"cannot remove {log.path}: {error.strerror}"
    size, workers = sum(log.bytes for log in logs), len({log.pid for log in logs})
    return [Pruned(f"{session.path}/logs", size, not (why or dry_run), why, workers)]


def _is_session(path: str) -> bool:
    return not os.path.islink(path) and os.path.basename(path).startswith("session_")


def _why_keep(session: Session) -> str | None:
    if not _is_session(session.path):
        return "it is not a session folder"
    for process in procfs.scan():
        if process.pid != os.getpid() and _uses(process, session.path):
            return f"in use by pid {process.pid}"
    if name := _foreign_socket(session):
        return f"its socket {name} is another node's, perhaps on another machine"
    return None


def _uses(process: procfs.Process, session: str) -> bool:
    if any(session in word for word in procfs.argv(process)):
        return True
    real, paths = os.path.realpath(session), procfs.open_paths(process.pid)
    paths.add(procfs.cwd(process.pid) or "")
    return any(f"{path}/".startswith(f"{real}/") for path in paths)


def _remove(session: str) -> str | None:
    try:
        shutil.rmtree(session)
    except OSError as error:
        return f"cannot remove {error.filename}: {error.strerror}"
    latest = f"{os.path.dirname(session)}/session_latest"
    if os.path.islink(latest) and os.readlink(latest) == session:
        state_folder.remove_file(latest)
    return None


def _size(session: str) -> int:
    total = 0
    for parent, _, names in os.walk(session):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total


_NAME = re.compile(
    r"(?:(?:io_)?worker-[0-9a-f]+-(?:[0-9a-f]+-)?|\w+-core-worker-[0-9a-f]+_|event_CORE_WORKER_)"
    r"([0-9]{1,9})\.(?:out|err|log)(?:\.[0-9]+)?"
)
_FOLDERS = ("logs", "logs/old", "logs/events")
"""Ray's log monitor moves some logs of dead workers to `logs/old`."""


class DeadLog(NamedTuple):
    path: str
    pid: int
    bytes: int


def find_dead_logs(session: str, older_than: float) -> list[DeadLog]:
    """Return the logs of dead workers that are unchanged for `older_than` seconds, and not open."""
    found, session = [], os.path.realpath(session)
    for folder in (f"{session}/{name}" for name in _FOLDERS):
        with contextlib.suppress(OSError):
            for name in os.listdir(folder) if os.path.realpath(folder) == folder else ():
                if (match := _NAME.fullmatch(name)) and not procfs.exists(int(match[1])):
                    found += _if_old(f"{folder}/{name}", int(match[1]), older_than)
    in_use = _open_files() if found else set()  # A dead worker's child may still write to its log.
    return [log for log in found if log.path not in in_use]


def _if_old(path: str, pid: int, older_than: float) -> list[DeadLog]:
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        alone = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        if alone and time.time() - status.st_mtime >= older_than:
            return [DeadLog(path, pid, status.st_size)]
    return []


def _open_files() -> set[str]:
    """Return every process's open files, except the log monitor's: it reads and never closes."""
    found = set()
    for process in procfs.scan():
        if roles.component(procfs.argv(process)) != "log-monitor":
            found.update(procfs.open_paths(process.pid))
    return found


def remove_dead_logs(log: DeadLog) -> None:
    """Truncate and unlink a log. Unlinking alone frees nothing while the log monitor holds it."""
    with contextlib.suppress(FileNotFoundError):
        fd = os.open(log.path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK)
        os.close(fd)
        os.unlink(log.path)


def tables_path(ray: RaySpec, folder: Folder) -> str | None:
    """Return a durable head's tables folder. It holds nothing else, so that it can be renamed."""
    if ray.durable is True:
        return folder.tables
    return f"{ray.durable}/ray-tables" if ray.durable else None


def folders_in_use(state: State, folder: Folder) -> dict[str, str]:
    """Return the folders that Ray writes to, by their names in metrics."""
    if not ((service := state.node.services.get("ray")) and service.spec.ray):
        return {}
    args, env = service.spec.ray.args, state.launch.invocation.env | service.spec.env
    ray = run.ray if (run := state.runs.get(str(service.run))) else None
    argv = ray.components["raylet"].argv if ray and "raylet" in ray.components else ()
    found = {"temp": ray_command.value(argv, "--temp_dir") or ray_command.temp_dir(args, env)}
    found |= {
        f"spill.{n}" if n else "spill": path for n, path in enumerate(spills(argv, args, env))
    }
    if (plasma := ray_command.value(argv, "--plasma_directory")) and plasma != "/dev/shm":
        found["plasma"] = plasma
    if tables := tables_path(service.spec.ray, folder) or env.get("RAY_gcs_storage_path"):
        found["tables"] = tables
    return {name: os.path.join(service.spec.directory, path) for name, path in found.items()}


def spills(raylet: Sequence[str], args: Sequence[str], env: Mapping[str, str]) -> list[str]:
    # The raylet's flag has the first spill folder, even if the head chose it for a worker.
    first = ray_command.value(raylet, "--fallback_directory")
    return [*dict.fromkeys(filter(None, [first, *configured_spills(args, env)]))]


def configured_spills(args: Sequence[str], env: Mapping[str, str]) -> list[str]:
    if one := ray_command.value(args, "--object-spilling-directory"):
        return [one]
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        system = json.loads(ray_command.value(args, "--system-config") or "{}")
        config = system.get("object_spilling_config") or env["RAY_object_spilling_config"]
        paths = json.loads(config)["params"]["directory_path"]
        return [path for path in ([paths] if isinstance(paths, str) else paths) if os.fspath(path)]
    return []
