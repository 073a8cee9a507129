"""Finds the keepers and the warden that have outlived a node's launcher."""

import contextlib
import os
from typing import NamedTuple

from nodectl.host import keeper, ledger, procfs, records, warden
from nodectl.host.folder import Folder, is_listening
from nodectl.host.ledger import Ledger
from nodectl.host.protocol import Identity


class Unsupervised(NamedTuple):
    runs: list[str]
    """The runs and helpers that have a keeper."""
    keepers: list[Identity]
    wardens: list[Identity]
    cgroups: list[str]


def find(folder: Folder) -> Unsupervised:
    """Look in /proc, since the state folder may have been full or read-only at a launch."""
    return _search(folder) if folder.has_leftovers() else Unsupervised([], [], [], [])


def restore(folder: Folder) -> bool:
    """Make a removed folder again, as if its runs had only just begun. Return whether any lives."""
    with contextlib.suppress(OSError):
        for path in (folder.path, folder.runs):
            os.makedirs(path, 0o700, exist_ok=True)
        if runs := _search(folder).runs:
            for path in (*map(folder.journal, runs), folder.lock):
                os.close(records.private(path, os.O_WRONLY | os.O_CREAT))
            return True
    return False


def _search(folder: Folder) -> Unsupervised:
    # A keeper of protocol 1 has no ledger. It has a socket.
    runs = [run for run in folder.known_runs() if is_listening(folder.keeper_socket(run))]
    found = Unsupervised(runs, [], [], [])
    for process in procfs.scan():
        if process.name not in (keeper.NAME, warden.NAME) or not _belongs(process, folder):
            continue
        if process.name == warden.NAME:
            found.wardens.append(process.identity)
        elif ledger.is_held_by(process.pid):
            with contextlib.suppress(OSError), contextlib.closing(Ledger.of(process.pid)) as files:
                order = files.first()
                found.runs.append(order["run"])
                found.cgroups.extend(filter(None, [order["cgroup"]]))
                found.keepers.append(process.identity)
    return found


def _belongs(process: procfs.Process, folder: Folder) -> bool:
    """Return whether the process is of this folder's owner, and was started for this folder."""
    path, proc = procfs.argv(process)[-1], f"/proc/{process.pid}"
    status = procfs.read_file(f"{proc}/status")
    uids = set(map(int, status.partition(b"\nUid:")[2].split()[:4]))
    with contextlib.suppress(OSError):
        return (
            os.path.basename(path) == folder.name
            and uids == {os.stat(folder.path).st_uid}
            # A container's node can have the same path.
            and os.path.samefile(f"{proc}/ns/pid", "/proc/self/ns/pid")
            and os.path.samefile(f"{proc}/root{path}", folder.path)
        )
    return False
