"""Stops a node, whatever has become of its launcher and its daemon.

Normally the daemon does the stop. If it does not answer, it is killed with its launcher. If there
is no launcher but services or state are left, a new launcher is started only to stop them.
"""

import contextlib
import itertools
import math
import signal
import time
from collections.abc import Sequence

from nodectl.host import procfs
from nodectl.host.folder import Folder
from nodectl.lifecycle import Notify, disk, owners, strays, systemd
from nodectl.lifecycle.answers import Result
from nodectl.lifecycle.connection import Connection, StopOptions, UnansweredStopError
from nodectl.lifecycle.errors import NodectlError, NotRunningError

_FIRST_SILENCE = 10.0


def stop(
    daemon: Connection, services: Sequence[str], options: StopOptions, notify: Notify
) -> Result:
    """Stop these services, or with none the whole node and its systemd unit.

    Raises `NotRunningError` only if nothing of the node was running.
    """
    if (grace := options.grace_period) is not None and not 0 <= grace < math.inf:
        raise NodectlError(f"grace_period is {'negative' if grace < 0 else 'not finite'}", 2)
    owners.require_access(daemon.folder)
    if services:
        return _stop_services(daemon, services, options)
    with systemd.stopping_unit(daemon, notify) as through_systemd:
        return _stop_node(through_systemd, options, notify)


def _stop_services(daemon: Connection, services: Sequence[str], options: StopOptions) -> Result:
    try:
        return daemon.stop(services, options)
    except NotRunningError:
        from nodectl.lifecycle import unsupervised

        if unsupervised.find(daemon.folder).runs:
            message = f"the launcher of {daemon.folder.name} died (`nodectl start` first)"
            raise NodectlError(message) from None
        raise


def _stop_node(daemon: Connection, options: StopOptions, notify: Notify) -> Result:
    folder, began, was_running = daemon.folder, time.monotonic(), False
    for attempt in itertools.count():
        silence = _FIRST_SILENCE * 2**attempt  # Longer each time: the machine may only be slow.
        try:
            stopped = daemon.stop((), options.after(time.monotonic() - began), silence)
            if attempt or not _needs_new_launcher(stopped, folder):
                return stopped
            notify("nodectl's own processes were stuck; sweeping with new ones")
            was_running = True
        except strays.UnsupervisedStrayError:
            from nodectl.lifecycle import unsupervised

            if not unsupervised.restore(folder):
                return strays.stop(folder, options.force, notify)
        except (strays.StrayError, disk.HungDiskError):
            return strays.stop(folder, options.force, notify)
        except UnansweredStopError:
            if strays.has_lost_folder(folder):  # No other launcher could take over.
                return strays.stop(folder, options.force, notify)
            was_running = True
            kill_unresponsive(folder, notify)
        except NotRunningError:
            if not folder.has_leftovers():
                if was_running:  # It ended before it could send us its report.
                    return {"code": 0, "message": f"{folder.name} has stopped"}
                raise
        from nodectl.lifecycle import launch

        if attempt == launch.MOST_SWEEPS:
            break
        with launch.lock(folder, notify) as node:
            # Taking the lock discards what is from before a reboot, which may have been all.
            if node and folder.has_leftovers():
                was_running = True
                left = options.after(time.monotonic() - began)
                with contextlib.suppress(UnansweredStopError):
                    if result := node.sweep(launch.stop_request(left), daemon, silence):
                        return result
    raise launch.not_swept(folder)


def _needs_new_launcher(stopped: Result, folder: Folder) -> bool:
    """Whether the end of a run went unconfirmed, as when a stuck launcher owes it a keeper."""
    unconfirmed = any(r["survived"] and not r["survivors"] for r in stopped.get("services", ()))
    return unconfirmed and disk.answers(folder.path) and folder.has_leftovers()


def kill_unresponsive(folder: Folder, notify: Notify) -> None:
    """Kill a node's launcher and daemon to free its lock. Keepers and services are not touched.

    The launcher of a `run` gets SIGTERM instead, after which it keeps the stop's deadline itself.
    If it died, systemd, Slurm or the container runtime would kill every service at once.
    """
    holders = folder.holders()
    if holders and folder.is_foreground() and procfs.send_signal(holders[0], signal.SIGTERM):
        return
    notify("the daemon does not answer; ending it and its launcher, to stop without them")
    for holder in holders:
        procfs.send_signal(holder, signal.SIGKILL)
    deadline = time.monotonic() + 1
    while folder.is_locked() and time.monotonic() < deadline:
        time.sleep(0.01)
