"""`logs ray.ROLE`, `--pid` and `--job`: what Ray's components, workers and jobs wrote.

The state folder records Ray's session folders, so this works with the node down.
"""

import contextlib
import functools
import glob
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import click

from nodectl.control.connection import Connection
from nodectl.control.errors import NodectlError, NotRunningError
from nodectl.core import text
from nodectl.core.answers import Process
from nodectl.host.folder import Folder
from nodectl.linux import fs, procfs
from nodectl.ray.session import files, logs
from nodectl.ray.session import rules as session_rules
from nodectl.ray.session.files import Session
from nodectl.store import logs as stored_logs

_POLL = 0.1
_FIND_EVERY = 1.0


def show(
    folder: Folder,
    words: Sequence[str],
    pid: int | None,
    job: str | None,
    follow: bool,
    lines: int | None,
    timed: bool,
) -> str | None:
    """Print Ray's logs. If `pid` writes to a service's log, return the service's name instead."""
    kinds = {word.startswith("ray.") for word in words}
    if len(kinds) + (pid is not None) + (job is not None) > 1:
        raise NodectlError(
            "give one of these: services, roles such as ray.raylet, --pid or --job", 2
        )
    process = running(folder, pid) if pid else None
    if process and (process["service"] != "ray" or process["role"] == "ray-start"):
        return process["service"]
    if timed:
        raise NodectlError("--since and --timestamps are for services: Ray keeps its own logs", 2)
    if pid:
        paths = dict.fromkeys(of_pid(folder, pid, process), "")
        _print(lambda: paths, follow, lines)
    elif job is not None:
        _print(lambda: dict.fromkeys(of_job(folder, job), ""), follow, lines)
    else:
        _print(lambda: _of_roles(folder, words), follow, lines)
    return None


def _of_roles(folder: Folder, words: Sequence[str]) -> dict[str, str]:
    """Return each file with the prefix for its lines."""
    return {
        path: f"{word} | " if len(words) > 1 else ""
        for word in words
        for path in of_role(folder, word)
    }


def _print(find: Callable[[], dict[str, str]], follow: bool, lines: int | None) -> None:
    prefixes, found_at, current = find(), time.monotonic(), None
    tails = {path: Tail(path, lines) for path in prefixes}
    while True:
        for path, tail in tails.items():
            for line in tail.lines(finish=not follow):
                if path != current:
                    sys.stdout.flush()
                    click.echo(f"==> {text.printable(current := path)} <==", err=True)
                sys.stdout.write(f"{prefixes[path]}{line}\n")
        sys.stdout.flush()
        if not follow:
            return
        time.sleep(_POLL)
        if time.monotonic() > found_at + _FIND_EVERY:  # A restart of Ray brings new files.
            found_at = time.monotonic()
            with contextlib.suppress(NodectlError, FileNotFoundError):
                prefixes |= find()
                for path in prefixes.keys() - tails.keys():
                    tails[path] = Tail(path, None)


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
"""Each role's usual log names, for when none were recorded: it may have died while starting."""
ROLES = [f"ray.{role}" for role in _STEMS]
_MANY = ("worker", "driver", "subprocess", "orphan")
_LONGEST_LINE = 1 << 20


def _sessions(folder: Folder) -> list[Session]:
    if not (found := files.recorded(folder)):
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


def of_job(folder: Folder, job: str) -> list[str]:
    """Return the output of a submitted job, or else that of the workers of the job with this id."""
    known = []
    for age, session in enumerate(_sessions(folder)):
        places = f"{session.path}/logs/old", f"{session.path}/logs"
        paths = [f"{place}/{name}" for place in places for name in sorted(fs.listing(place))]
        submitted = {
            name: p for p in paths if p.endswith(".log") and (name := session_rules.submission(p))
        }
        known += [*submitted]
        if found := [p for name, p in submitted.items() if job in (name, session_rules.name(name))]:
            return found
        is_id = not age and session_rules.job_id(job)  # Each cluster counts its jobs from 1.
        if is_id and (found := [p for p in paths if _works_for(p, job)]):
            return found
    hint = (
        text.suggest(job, known) or " (`nodectl ps` shows ids; a job's log is on its driver's node)"
    )
    raise NodectlError(text.printable(f'no job "{job}" has a log on this node{hint}'), 2)


def _works_for(path: str, job_id: str) -> bool:
    files = session_rules.output(path)
    return bool(
        files and session_rules.owner(files, logs.head(f"{files.stem}.err")).job_id == job_id
    )


def running(folder: Folder, pid: int) -> Process | None:
    """Return the `ps` row of a service's live process, or None. Raises for nodectl's own."""
    try:
        rows = Connection(folder).processes(own=True)
    except NotRunningError:
        return None
    found = next((row for row in rows if row["pid"] == pid), None)
    if found and (found["role"] == "keeper" or not found["service"]):
        raise NodectlError(f"pid {pid} is nodectl's {found['role']}: see {folder.own_log}", 2)
    return found


def of_pid(folder: Folder, pid: int, process: Process | None) -> list[str]:
    """Return the log files of a Ray process, dead or alive. `process` is its `ps` row, if any."""
    for session in files.recorded(folder):
        if role := next((role for role, its in session.pids.items() if its == pid), None):
            found = session.logs.get(role, [])
        else:
            # A live process that is no worker may have the PID of a dead one.
            worker = not process or process["role"] == "worker"
            found = (worker and _named_after(pid, session)) or (_streams(pid) if process else [])
        # A live process that we do not list belongs to another node in the same session folder.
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
    """Return the possible log paths of the latest worker that had this PID."""
    logs, written = f"{session.path}/logs", dict[str, float]()
    places = (logs, f"{logs}/old")  # Ray's log monitor moves the files of some dead workers there.
    for place in places:
        for path in glob.glob(f"{glob.escape(place)}/*-{pid}.out"):
            with contextlib.suppress(OSError):
                if files := session_rules.output(path):
                    written[os.path.basename(files.stem)] = os.path.getmtime(path)
    stems = sorted(written, key=written.__getitem__)[-1:]
    return [f"{place}/{stem}.{end}" for stem in stems for end in ("out", "err") for place in places]


def _streams(pid: int) -> list[str]:
    paths = (procfs.fd_target(pid, fd) or "" for fd in (1, 2))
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
        # A secret is recognised by the text before it, so only whole lines are shown.
        while piece := self._file.readline(_LONGEST_LINE):
            self._held += piece
            if piece.endswith(b"\n") or len(self._held) >= _LONGEST_LINE:
                yield from self._flush()
        if finish and self._held:
            yield from self._flush()

    def _flush(self) -> Iterator[str]:
        line, self._held = self._held.decode(errors="replace").rstrip("\r\n"), b""
        if not session_rules.is_note(line):
            yield text.mask(text.printable(line))


def _start_of_last(file: BinaryIO, lines: int) -> int:
    """Return the offset of the last lines. Ray's hidden markers, as `:job_id:`, do not count."""
    end = file.seek(0, os.SEEK_END)
    blocks = stored_logs.blocks_backwards(functools.partial(os.pread, file.fileno()), 0, end)

    def counts(beginning: bytes) -> bool:
        return not session_rules.is_note(beginning.decode(errors="replace"))

    return stored_logs.start_of_last(lines, end, blocks, counts, _LONGEST_LINE)
