"""The status of a node that has no daemon to ask."""

from nodectl.core import text
from nodectl.host.folder import Folder


def without_daemon(folder: Folder) -> tuple[int, str]:
    """The exit code of `status`, and the reason for it, from what is in the state folder."""
    if not folder.has_leftovers():
        return 3, "not running"
    from nodectl.core.ids import RunId
    from nodectl.store import state

    stored = state.read(folder)
    was_stopped = bool(stored and stored.node.shutdown)
    runs = folder.live_runs()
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
