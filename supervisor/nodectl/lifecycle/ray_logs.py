"""Finds and reads the logs that Ray's components and workers write to the session folder.

The folders are known from the state folder, so this works with the node down.
"""

import contextlib
import glob
import os
from collections.abc import Iterator
from typing import BinaryIO

from nodectl.core import text
from nodectl.core.ray import worker_logs
from nodectl.host.folder import Folder
from nodectl.lifecycle.answers import Process
from nodectl.lifecycle.connection import Connection
from nodectl.lifecycle.errors import NodectlError, NotRunningError
from nodectl.ray import leftovers
from nodectl.ray.leftovers import Session

_STEMS = {
    "raylet": ["raylet"],
    "gcs": ["gcs_server"],
    "dashboard": ["dashboard"],
    "autoscaler": ["monitor"],
    "log-monitor": ["log_monitor"],
    "client-server": ["ray_client_server"],
    "dashboard-agent": ["dashboard_agent"],
    "runtime-env-agent": ["runtime_env_agent"],
    "agent": ["dashboard_agent", "runtime_env_agent"],
}
"""The usual names, for a role whose files were not seen: it may have died as it started."""
ROLES = [f"ray.{role}" for role in _STEMS]
_MANY = ("worker", "driver", "subprocess", "orphan")
_BLOCK = 1 << 16
_LONGEST_LINE = 1 << 20


def _sessions(folder: Folder) -> list[Session]:
    if not (found := leftovers.recorded(folder)):
        raise NodectlError(
            f"{folder.name} has no session of Ray: its folder was removed, or Ray has not started"
            " (if it failed to, see `nodectl logs ray`)"
        )
    return found


def of_role(folder: Folder, word: str) -> list[str]:
    """Return the files of a role such as `ray.raylet` in the latest session."""
    role = word.removeprefix("ray.")
    if role in _MANY:
        raise NodectlError(
            f"each {role} has its own log: use `logs --pid`, with a PID from `ps`", 2
        )
    if role not in _STEMS:
        hint = text.suggest(role, _STEMS) or f" (there are {', '.join(_STEMS)})"
        raise NodectlError(text.printable(f'Ray has no role "{role}"{hint}'), 2)
    session = _sessions(folder)[0]
    usual = [
        f"{session.path}/logs/{s}.{end}" for s in _STEMS[role] for end in ("out", "log", "err")
    ]
    # In a folder that is shared with a head, the usual names are the head's.
    ours = "agent" in role or "gcs" in session.logs or "raylet" not in session.logs
    paths = session.logs.get(role) or (usual if ours else [])
    if not (found := [*filter(os.path.isfile, paths)]):
        raise NodectlError(text.printable(f"{word} has no log on this node in {session.path}"))
    return found


def running(folder: Folder, pid: int) -> Process | None:
    """Return the row of a live process of one of the node's services."""
    try:
        rows = Connection(folder).processes(own=True)
    except NotRunningError:
        return None
    found = next((row for row in rows if row["pid"] == pid), None)
    if found and (found["role"] == "keeper" or not found["service"]):
        raise NodectlError(f"pid {pid} is nodectl's {found['role']}: see {folder.own_log}", 2)
    return found


def of_pid(folder: Folder, pid: int, process: Process | None) -> list[str]:
    """Return the files of a process of Ray, dead or alive. `process` is its row, if it has one."""
    for session in leftovers.recorded(folder):
        if role := next((role for role, its in session.pids.items() if its == pid), None):
            found = session.logs.get(role, [])
        else:
            # A live process that is no worker may have the PID of a dead one.
            worker = not process or process["role"] == "worker"
            found = (worker and _named_after(pid, session)) or (_streams(pid) if process else [])
        # A node that shares the folder has workers of its own.
        foreign = not process and set(found) & set(_streams(pid)) and folder.is_locked()
        if (found := [*filter(os.path.isfile, found)]) and not foreign:
            return found
        if process:
            role = process["role"]
            if role == "agent":
                return of_role(folder, "ray.agent")
            raise NodectlError(f"pid {pid} ({role}) writes to no log of Ray's")
    raise NodectlError(
        f"pid {pid} is no process of {folder.name}, and no worker with that PID has left a log", 2
    )


def _named_after(pid: int, session: Session) -> list[str]:
    """Return the output of the latest worker that had this PID."""
    logs, written = f"{session.path}/logs", dict[str, float]()
    places = (logs, f"{logs}/old")  # Ray's log monitor moves the files of some dead workers there.
    for place in places:
        for path in glob.glob(f"{glob.escape(place)}/*-{pid}.out"):
            with contextlib.suppress(OSError):
                if files := worker_logs.output(path):
                    written[os.path.basename(files.stem)] = os.path.getmtime(path)
    stems = sorted(written, key=written.__getitem__)[-1:]
    return [f"{place}/{stem}.{end}" for stem in stems for end in ("out", "err") for place in places]


def _streams(pid: int) -> list[str]:
    paths = (os.path.realpath(f"/proc/{pid}/fd/{fd}") for fd in (1, 2))
    return [*dict.fromkeys(filter(os.path.isfile, paths))]


class Tail:
    """One of Ray's files, and how far it has been read. It follows the name across rotations."""

    def __init__(self, path: str, lines: int | None) -> None:
        self.path = path
        self._file = open(path, "rb")  # noqa: SIM115
        self._held = b""
        if lines is not None:
            self._file.seek(_start_of_last(self._file, lines))

    def close(self) -> None:
        self._file.close()

    def lines(self, finish: bool) -> Iterator[str]:
        """Yield the new lines, safe to show. An unfinished one waits, unless `finish` is set."""
        try:
            replaced = not os.path.samestat(os.stat(self.path), os.fstat(self._file.fileno()))
        except FileNotFoundError:
            replaced = False
        if os.fstat(self._file.fileno()).st_size < self._file.tell():
            self._file.seek(0)
        yield from self._read(finish or replaced)
        if replaced:
            with contextlib.suppress(FileNotFoundError):
                earlier, self._file = self._file, open(self.path, "rb")  # noqa: SIM115
                earlier.close()
            yield from self._read(finish)

    def _read(self, finish: bool) -> Iterator[str]:
        # A secret is masked by what stands before it, so only whole lines are shown.
        while piece := self._file.readline(_LONGEST_LINE):
            self._held += piece
            if piece.endswith(b"\n") or len(self._held) >= _LONGEST_LINE:
                yield from self._flush()
        if finish and self._held:
            yield from self._flush()

    def _flush(self) -> Iterator[str]:
        line, self._held = self._held.decode(errors="replace").rstrip("\r\n"), b""
        if not worker_logs.is_note(line):
            yield text.mask(text.printable(line))


def _start_of_last(file: BinaryIO, lines: int) -> int:
    """Return where the last lines begin. Ray's notes do not count, since they are not shown."""
    position, rest = file.seek(0, os.SEEK_END), b""
    start = position
    while position and lines:
        position -= (size := min(_BLOCK, position))
        file.seek(position)
        whole = (file.read(size) + rest).split(b"\n")
        whole = [line + b"\n" for line in whole[:-1]] + [*filter(None, whole[-1:])]
        # An endless line, such as a progress bar's, counts as several, as it does when shown.
        rest = whole.pop(0) if position and len(whole[0]) < _LONGEST_LINE else b""
        for line in reversed(whole):
            if not lines:
                break
            start -= len(line)
            lines -= not worker_logs.is_note(line[:100].decode(errors="replace"))
    return start
