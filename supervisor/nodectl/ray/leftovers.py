"""What Ray leaves on disk: sockets, the address file, and session folders."""

import asyncio
import contextlib
import glob
import os
import shutil
import time
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from nodectl.core import units
from nodectl.core.ray_state import Component
from nodectl.host import descriptors, procfs, records
from nodectl.host.folder import Folder
from nodectl.ray import dead_logs
from nodectl.store import files


class Session(Struct):
    path: str
    used: float
    """When this node last began or ended a run in it, in seconds since the epoch."""
    sockets: dict[str, int] = {}
    """The socket files in it that were this node's."""
    logs: dict[str, list[str]] = {}
    pids: dict[str, int] = {}
    """These two are of this node's components, by role."""


class Pruned(Struct, frozen=True):
    """What became of one session folder, or of the logs of its dead workers."""

    path: str | None
    bytes: int
    removed: bool
    why: str | None
    """Why it was kept."""
    workers: int = 0
    """How many dead workers' logs this is about. With none, it is about a whole session."""


def sockets_bound_by(pids: Iterable[int], session: str) -> dict[str, int]:
    """Return the session's socket files that these processes hold, each with its time of birth.

    The folder may be shared with other machines, whose sockets look dead from here. So a file is
    known to be ours only by this evidence, and its name may pass to another node later.
    """
    held = {target for pid in pids for target in descriptors.targets(pid)}
    rows = (
        line.split(None, 7) for line in os.fsdecode(procfs.read_file("/proc/net/unix")).split("\n")
    )
    paths = {row[7] for row in rows if len(row) == 8 and f"socket:[{row[6]}]" in held}
    return {path: born for path in paths if path.startswith(session) and (born := _born(path))}


def _born(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_mtime_ns
    return None


def remove_sockets(ours: Mapping[str, int]) -> None:
    for path, born in ours.items():
        if _born(path) == born:
            records.remove(path)


def _foreign_socket(session: Session) -> str | None:
    with contextlib.suppress(OSError):
        for entry in os.scandir(f"{session.path}/sockets"):
            if not entry.is_dir() and _born(entry.path) != session.sockets.get(entry.path):
                return entry.name
    return None


def _address_file(session: str) -> str:
    return f"{os.path.dirname(session)}/ray_current_cluster"


async def withdraw_address(session: str, address: str) -> None:
    """Keep `ray.init()` from looking for a dead head. Another head's address is left alone."""
    path = _address_file(session)
    content = procfs.read_file(path)
    written = content.decode(errors="replace").strip()
    ours = written == address or await _is_alias(written, address)
    if ours and procfs.read_file(path) == content:
        records.remove(path)


async def _is_alias(written: str, address: str) -> bool:
    """Return whether both name one head. A worker on its machine writes the name that it used."""
    with contextlib.suppress(ValueError, OSError):
        (name, port), ours = units.address(written), units.address(address)
        if port == ours[1]:
            async with asyncio.timeout(0.5):
                found = await asyncio.get_running_loop().getaddrinfo(name, port)
            return any(entry[4][0] in (ours[0], "127.0.0.1") for entry in found)
    return False


def offer_address(session: str, address: str) -> None:
    """Put our address back after a later head has overwritten and then withdrawn it."""
    with contextlib.suppress(OSError), open(_address_file(session), "x") as file:
        file.write(address)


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
        with contextlib.suppress(records.UnreadableError):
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
            records.remove(record)
    return results


def _prune_logs(session: Session, dry_run: bool, older_than: float) -> list[Pruned]:
    if not (logs := dead_logs.find(session.path, older_than)):
        return []
    # A PID says nothing of a worker on another machine or in another container. Each node of the
    # session has sockets in it, so none is out of sight if all are ours or are bound here.
    bound = sockets_bound_by([process.pid for process in procfs.scan()], session.path)
    foreign = _foreign_socket(replace(session, sockets=session.sockets | bound))
    why = foreign and f"the socket {foreign} is another node's, whose workers may be alive"
    for log in () if dry_run or foreign else logs:
        try:
            dead_logs.remove(log)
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
    real, paths = os.path.realpath(session), descriptors.targets(process.pid)
    with contextlib.suppress(OSError):
        paths.add(os.readlink(f"/proc/{process.pid}/cwd"))
    return any(f"{path}/".startswith(f"{real}/") for path in paths)


def _remove(session: str) -> str | None:
    try:
        shutil.rmtree(session)
    except OSError as error:
        return f"cannot remove {error.filename}: {error.strerror}"
    latest = f"{os.path.dirname(session)}/session_latest"
    if os.path.islink(latest) and os.readlink(latest) == session:
        records.remove(latest)
    return None


def _size(session: str) -> int:
    total = 0
    for parent, _, names in os.walk(session):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total
