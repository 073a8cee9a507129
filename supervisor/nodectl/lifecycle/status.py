"""The status of a node: from its daemon, or from its folder if there is none to ask."""

import time

from nodectl.core import text
from nodectl.host.folder import Folder
from nodectl.lifecycle import locate, owners
from nodectl.lifecycle.answers import Status
from nodectl.lifecycle.connection import Connection
from nodectl.lifecycle.errors import NotRunningError
from nodectl.store import public

_PUBLIC_TIMEOUT = 5.0


def ask(folder: Folder, timeout: float = 30.0) -> Status:
    """The status of a running node. Of another user's, only a system's node gives its own."""
    if not owners.is_foreign(folder):
        return Connection(folder).status(timeout)
    timeout = min(timeout, _PUBLIC_TIMEOUT)
    deadline = time.monotonic() + timeout
    while public.is_systems(folder) and time.monotonic() < deadline:
        if found := owners.public_status(folder, timeout):
            return found
        if not locate.is_running(folder):
            raise NotRunningError(f"{folder.name} is not running")
        time.sleep(0.1)  # Its daemon may be starting.
    raise owners.refusal(folder)


def without_daemon(folder: Folder) -> tuple[int, str]:
    """The exit code of `status`, and the reason for it, from what is in the state folder."""
    if owners.is_foreign(folder) or not folder.has_leftovers():
        return 3, "not running"
    from nodectl.core.ids import RunId
    from nodectl.lifecycle import unsupervised
    from nodectl.store import state

    stored = state.read(folder)
    was_stopped = bool(stored and stored.node.shutdown)
    runs = unsupervised.find(folder).runs
    live = text.listing(sorted({run.service for run in map(RunId.parse, runs) if run}))
    if live and was_stopped:
        return 4, f"NOT STOPPED: processes of {live} are left (`nodectl stop` names them)"
    if live:
        return (
            1,
            f"UNSUPERVISED: the launcher died, and {live} ran on (`nodectl start` adopts them)",
        )
    if not was_stopped:
        return 3, "not running, but not stopped cleanly (`nodectl stop` sweeps what is left)"
    return 3, "not running"
