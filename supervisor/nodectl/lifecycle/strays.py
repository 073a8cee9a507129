"""Finds a node by its processes, when its state folder is gone or its disk hangs."""

import os
import signal
import time

from nodectl.core import text
from nodectl.host import descriptors, procfs
from nodectl.host.folder import Folder
from nodectl.host.procfs import Process
from nodectl.lifecycle import Notify, disk, locate
from nodectl.lifecycle.answers import Result
from nodectl.lifecycle.errors import NodectlError

_STOP_WITHIN = 90.0


class StrayError(NodectlError):
    """The node runs, but can be reached neither through its folder nor through a spare socket."""


class UnsupervisedStrayError(StrayError):
    """Only keepers are left of such a node."""


def has_lost_folder(folder: Folder) -> bool:
    return not (disk.answers(folder.path) and os.path.exists(folder.lock))


def refuse_if_running(folder: Folder) -> None:
    """Raise `StrayError` if something runs of a node whose folder was removed."""
    launcher, kept = _find(folder)
    removed = f"the state folder {folder.path} was removed"
    if launcher:
        raise StrayError(
            f"{folder.name} runs as pid {launcher.pid}, but {removed} (`nodectl stop`)"
        )
    if kept:
        raise UnsupervisedStrayError(
            f"{removed}, the launcher died, and pid {_listed(kept)} ran on (`nodectl stop`)"
        )


def stop(folder: Folder, force: bool, notify: Notify) -> Result:
    """Stop the node with a signal to its launcher, which keeps the deadline if no daemon does."""
    launcher, _ = _find(folder)
    if launcher:
        notify(f"neither the daemon nor {folder.path} can be reached; signalling the launcher")
        procfs.send_signal(launcher.identity, signal.SIGQUIT if force else signal.SIGTERM)
        procfs.send_signal(launcher.identity, signal.SIGCONT)
        procfs.await_end(launcher.identity, time.monotonic() + _STOP_WITHIN, pause=0.02)
    still_running, kept = _find(folder)
    if left := [*kept, *filter(None, [still_running])]:
        why = f"pid {_listed(left)} ran on, and {folder.path} cannot be reached"
        return {"code": 4, "message": f"not stopped: {why}"}
    if not launcher:
        why = f"without {folder.path} it cannot be proved that nothing is left"
        return {"code": 4, "message": f"no launcher or keeper of {folder.name} runs, but {why}"}
    return {"code": 0, "message": f"{folder.name} has stopped"}


def _find(folder: Folder) -> tuple[Process | None, list[Process]]:
    """Return the node's launcher, and the live processes under its keepers."""
    processes = procfs.scan()
    ours = [p for p in processes if p.alive and locate.is_of(p, folder)]
    launcher = next((p for p in ours if p.name == "nodectl-launch" and _has_lock(p, folder)), None)
    children = procfs.by_parent(processes)
    keepers = [p for p in ours if p.name == "nodectl-keeper"]
    return launcher, [
        p for keeper in keepers for p in procfs.below(keeper.pid, children) if p.alive
    ]


def _has_lock(process: Process, folder: Folder) -> bool:
    """Return whether it has the node's lock open. A name alone must not earn it a signal."""
    paths = (path.removesuffix(descriptors.DELETED) for path in descriptors.targets(process.pid))
    return any(path.endswith(f"/{folder.name}/lock") for path in paths)


def _listed(processes: list[Process]) -> str:
    return text.listing([str(process.pid) for process in processes])
