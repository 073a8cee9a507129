"""`stop`, whether or not a launcher is there to ask."""

import contextlib
import itertools
import os
import signal
import time
from typing import Any

import click

from nodectl.cli import options, progress, render, systemd
from nodectl.cli.options import json_option, node_options, services_argument
from nodectl.client import (
    Client,
    NodectlError,
    NotRunningError,
    Result,
    _caller,
    _UnansweredStopError,
)
from nodectl.host import procfs
from nodectl.host.folder import Folder

_SILENCE = 10.0


@click.command()
@services_argument
@options.stop_options
@click.option("--log-style", hidden=True, expose_value=False)
@click.option("--log-color", hidden=True, expose_value=False)
@json_option
@node_options
def stop(
    services: tuple[str, ...], no_drain: bool, verbose: bool, as_json: bool, **how: Any
) -> int:
    """Stop the node, or services in it: drain, SIGTERM, SIGKILL.

    Exits 0 only when no process is left, and 4 if one survived or that cannot be proved.

    \b
    Example:
      nodectl stop
      nodectl stop --grace-period 110s --reason spot
      nodectl stop api --force
    """
    client, folder = options.connect()
    how["drain"] = not no_drain
    with progress.shown(client, "stop", verbose):
        if services:
            result = _stop_services(client, folder, services, how)
        else:
            with systemd.stopping(folder, client):
                result = _stop(client, folder, how)
    if as_json:
        render.say_json({"services": [], **result})
    else:
        render.say(*render.stop_report(result.get("services", [])), result["message"])
    return result["code"]


def _stop_services(
    client: Client, folder: Folder, services: tuple[str, ...], how: dict[str, Any]
) -> Result:
    try:
        return client.stop(*services, **how)
    except NotRunningError as error:
        if folder.live_runs():
            raise NodectlError(
                f"the launcher of {folder.name} died (`nodectl start` first)"
            ) from None
        return {"code": 0, "message": str(error)}


def _stop(client: Client, folder: Folder, how: dict[str, Any]) -> Result:
    began, grace = time.monotonic(), how["grace_period"]
    for tries in itertools.count():
        client._stop_silence = _SILENCE * 2**tries  # The machine may only be slow.
        try:
            return client.stop(**how)
        except _UnansweredStopError:
            _depose(folder)
        except NotRunningError as error:
            if not folder.has_leftovers():
                return {"code": 0, "message": str(error)}
        from nodectl.cli import boot
        from nodectl.core.order import StopRequest

        if tries == boot.MOST_SWEEPS:
            break
        left = how["grace_period"] = grace and max(grace - (time.monotonic() - began), 0)
        if (lock := boot.try_lock(folder)) is None:
            continue
        booting = boot.Boot(folder, lock)
        if not folder.has_leftovers():  # They were from before a reboot.
            os.close(lock)
            continue
        request = StopRequest(_caller(), how["reason"], 0 if how["force"] else left, how["drain"])
        with contextlib.suppress(_UnansweredStopError):
            if result := booting.stop_leftovers(request, client):
                return result
    raise boot.unswept(folder)


def _depose(folder: Folder) -> None:
    """Make way for a launcher of our own. Keepers and services are not touched."""
    holders = folder.holders()
    # Under systemd, Slurm or a container runtime, its death would take everything along. After a
    # SIGTERM it keeps a deadline of its own.
    if holders and folder.is_foreground() and procfs.send_signal(holders[0], signal.SIGTERM):
        return
    render.complain("the daemon does not answer; ending it and its launcher, to stop without them")
    for holder in holders:
        procfs.send_signal(holder, signal.SIGKILL)
    deadline = time.monotonic() + 1
    while folder.is_locked() and time.monotonic() < deadline:
        time.sleep(0.01)
