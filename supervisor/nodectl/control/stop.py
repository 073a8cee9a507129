"""Stops a node, whatever has become of its launcher and its daemon.

Normally the daemon does the stop. If it does not answer, it is killed with its launcher. If there
is no launcher but services or state are left, a new launcher is started only to stop them.
If the state folder is removed or hangs and no daemon answers, the launcher gets a signal.
"""

import contextlib
import itertools
import math
import os
import signal
import time
from collections.abc import Sequence

from nodectl.control import errors, locate, systemd, users
from nodectl.control.connection import (
    Connection,
    LostFolderError,
    StopOptions,
    UnansweredStopError,
    caller,
)
from nodectl.control.errors import NodectlError, Notify, NotRunningError
from nodectl.core import text
from nodectl.core.answers import Result
from nodectl.host import signals
from nodectl.host.folder import Folder, private_opener
from nodectl.linux import procfs

_FIRST_SILENCE = 10.0
_STUCK_AFTER = 30.0


def stop(
    daemon: Connection,
    services: Sequence[str],
    options: StopOptions,
    notify: Notify,
    wait: bool = True,
) -> Result:
    """Stop these services, or if none is named, the whole node and its systemd unit.

    If no daemon answers, this waits for the stop to end even if `wait` is False.
    Raises `NotRunningError` only if nothing of the node was running.
    """
    if (grace := options.grace_period) is not None and not 0 <= grace < math.inf:
        raise NodectlError(f"grace_period is {'negative' if grace < 0 else 'not finite'}", 2)
    errors.refuse_too_old(users.require_access(daemon.folder))
    if not wait:
        began = time.monotonic()
        with contextlib.suppress(NotRunningError, LostFolderError, UnansweredStopError):
            result = daemon.stop(services, options, _FIRST_SILENCE, wait=False)
            if not services and (unit := systemd.owner(daemon.folder, notify)):
                unit.systemctl("stop", "--no-block", unit.name)  # Or it might restart the node.
            if not result["code"] and "seconds" not in result:  # The stop is not yet over.
                what = text.listing(services) or daemon.folder.name
                result["message"] = f"stopping {what} (see `nodectl status`)"
            return result
        options = options.after(time.monotonic() - began)
    if services:
        return _stop_services(daemon, services, options)
    with systemd.stopping_unit(daemon, notify) as through_systemd:
        return _stop_node(through_systemd, options, notify)


def _stop_services(daemon: Connection, services: Sequence[str], options: StopOptions) -> Result:
    try:
        return daemon.stop(services, options)
    except NotRunningError:
        if locate.leftovers(daemon.folder).runs:
            message = f"the launcher of {daemon.folder.name} died (`nodectl start` first)"
            raise NodectlError(message) from None
        raise


def _stop_node(daemon: Connection, options: StopOptions, notify: Notify) -> Result:
    folder, began, was_running = daemon.folder, time.monotonic(), False

    def grace_left() -> float | None:
        return 0 if options.force else options.after(time.monotonic() - began).grace_period

    for attempt in itertools.count():
        silence = _FIRST_SILENCE * 2**attempt  # Longer each time: the machine may only be slow.
        try:
            stopped = daemon.stop((), options.after(time.monotonic() - began), silence)
            if attempt or not _needs_new_launcher(stopped, folder):
                return stopped
            notify("nodectl's own processes were stuck; sweeping with new ones")
            was_running = True
        except LostFolderError:
            if not _restore_folder(folder):
                return stop_by_signal(folder, grace_left(), notify)
        except errors.HungDiskError:
            return stop_by_signal(folder, grace_left(), notify)
        except UnansweredStopError:
            if not (errors.disk_answers(folder.path) and os.path.exists(folder.lock)):
                # No other launcher could take over.
                return stop_by_signal(folder, grace_left(), notify)
            was_running = True
            _kill_unresponsive(folder, notify, grace_left())
        except NotRunningError:
            if not folder.has_leftovers():
                if was_running:  # It ended before it could send us its report.
                    return {"code": 0, "message": f"{folder.name} has stopped"}
                raise
        from nodectl.control import launch

        if attempt == launch.MOST_SWEEPS:
            break
        with launch.lock(folder, notify) as node:
            # Check again: taking the lock discards state from before a reboot.
            if node and folder.has_leftovers():
                was_running = True
                left = options.after(time.monotonic() - began)
                with contextlib.suppress(UnansweredStopError):
                    if result := node.sweep(caller(), left, daemon, silence):
                        return result
    raise launch.not_swept(folder)


def _needs_new_launcher(stopped: Result, folder: Folder) -> bool:
    """Whether a run's end is unconfirmed, as when a hung launcher has yet to fork its keeper."""
    unconfirmed = any(r["survived"] and not r["survivors"] for r in stopped.get("services", ()))
    return unconfirmed and errors.disk_answers(folder.path) and folder.has_leftovers()


def _kill_unresponsive(folder: Folder, notify: Notify, grace: float | None) -> None:
    """Kill a node's launcher and daemon to free its lock. Keepers and services are not touched.

    The launcher of `nodectl run` gets a stop signal instead, and enforces the deadline itself.
    If it died, systemd, Slurm or the container runtime would kill every service at once.
    """
    holders = folder.holders()
    if holders and folder.is_foreground() and signals.ask_to_stop(holders[0], grace):
        return
    notify("the daemon does not answer; ending it and its launcher, to stop without them")
    for holder in holders:
        procfs.send_signal(holder, signal.SIGKILL)
    deadline = time.monotonic() + 1
    while folder.is_locked() and time.monotonic() < deadline:
        time.sleep(0.01)


def _restore_folder(folder: Folder) -> bool:
    """Recreate a removed folder, with empty journals, if only keepers are left. True if it did."""
    if locate.without_folder(folder)[0]:
        return False
    with contextlib.suppress(OSError):
        for path in (folder.path, folder.runs):
            os.makedirs(path, 0o700, exist_ok=True)
        if runs := locate.leftovers(folder, even_unrecorded=True).runs:
            for path in (*map(folder.journal, runs), folder.lock):
                os.close(private_opener(path, os.O_WRONLY | os.O_CREAT))
            return True
    return False


def stop_by_signal(folder: Folder, grace: float | None, notify: Notify) -> Result:
    """Stop the node by signalling its launcher, which enforces the deadline if no daemon does."""
    launcher, _ = locate.without_folder(folder)
    if launcher:
        notify(f"neither the daemon nor {folder.path} can be reached; signalling the launcher")
        signals.ask_to_stop(launcher.identity, grace)
        procfs.send_signal(launcher.identity, signal.SIGCONT)
        # Only the launcher knows the stop's timeout, so wait as long as it is not stuck. It wakes
        # every second, which changes the count of context switches in /proc/PID/status.
        seen = None
        while seen != (seen := procfs.status(launcher.pid)):
            procfs.await_end(launcher.identity, time.monotonic() + _STUCK_AFTER, pause=0.02)
    still_running, kept = locate.without_folder(folder)
    if left := [str(process.pid) for process in (*kept, still_running) if process]:
        why = f"pid {text.listing(left)} ran on, and {folder.path} cannot be reached"
        return {"code": 4, "message": f"not stopped: {why}"}
    if not launcher:
        why = f"without {folder.path} it cannot be proved that nothing is left"
        return {"code": 4, "message": f"no launcher or keeper of {folder.name} runs, but {why}"}
    return {"code": 0, "message": f"{folder.name} has stopped"}
