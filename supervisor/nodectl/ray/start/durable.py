"""Prepares a durable head's tables before `ray start`, and sets them aside if they are corrupt."""

import contextlib
import os
import time

from msgspec.structs import replace

from nodectl.config import ray_command
from nodectl.core import text
from nodectl.core.exits import Exit, Kind
from nodectl.engine import blocking
from nodectl.engine.backend import RefusedError
from nodectl.host.folder import Folder
from nodectl.ray.run import RayRun
from nodectl.ray.session.access import on_disk
from nodectl.ray.start import tables
from nodectl.ray.start.ports import Claims

CORRUPT = Exit(Kind.NOT_LAUNCHED, "found the cluster's tables corrupt", skipped=True)
"""The exit of a launch on corrupt tables. It counts as no failure: the next launch has new ones."""
_DISK_TIMEOUT = 5.0
_VERSION_TIMEOUT = 60.0


async def open_tables(run: RayRun, stored: tables.Tables, claims: Claims) -> None:
    release = await _release_with_tables(run)
    try:
        if not claims.take(await blocking.call(stored.path, stored.claim, _DISK_TIMEOUT)):
            raise tables.TablesError(stored.in_use)
        session, warning = await blocking.call(
            stored.path, lambda: stored.open(release), _DISK_TIMEOUT
        )
    except tables.TablesError as error:
        raise RefusedError(str(error)) from None
    if warning:
        run.context.record("warning", warning)
    if session:
        temp = ray_command.temp_dir(run.spec.args, run.settings.env)
        run.save(replace(run.state, resumed_session=f"{temp}/{session}"))
        run.context.record("notice", f"carrying on the cluster of {session}")


async def _release_with_tables(run: RayRun) -> str:
    """Return Ray's version. Raises `RefusedError` if it is unknown or has no embedded RocksDB."""
    command = await run.command((*run.context.service.spec.command, "--version"), {})
    result = await run.context.run_helper("version", command, time.monotonic() + _VERSION_TIMEOUT)
    if not (found := ray_command.VERSION.search(result.output)):
        why = text.printable(f"`ray --version` {result.fault or 'names no version'}")
        raise RefusedError(why, skipped=result.exit.skipped)
    if (int(found[2]), int(found[3])) < tables.FIRST_RELEASE:
        needed = "Ray {}.{} or later".format(*tables.FIRST_RELEASE)
        why = f"Ray {found[1]} has no embedded RocksDB, and `durable` needs {needed}"
        raise RefusedError(why, Kind.REJECTED)
    return found[1]


async def look_for_corruption(run: RayRun) -> bool:
    """Return whether the GCS died of corrupt tables, and store its error message."""
    if not run.state.corruption and (session := run.state.session or run.state.resumed_session):
        since = time.time() - (time.monotonic() - run.context.service.began)
        found = await on_disk(lambda: tables.corruption(session, since), None)
        run.save(replace(run.state, corruption=found))
    return bool(run.state.corruption)


async def set_aside_if_corrupt(run: RayRun, folder: Folder) -> None:
    """Rename corrupt tables, so that the next run has new ones. Call it once the run is empty."""
    if run.state.corruption and (stored := tables.of(run.context.service.spec, folder)):
        subject = f"the tables are corrupt ({run.state.corruption}), so they"
        try:
            said = await blocking.call(
                stored.path, lambda: stored.set_aside(subject), _DISK_TIMEOUT
            )
        except (tables.TablesError, TimeoutError) as error:
            said = f"the tables are corrupt, and could not be set aside: {error}"
        if said:
            run.context.record("warning", said)


async def set_aside_if_dropped(run: RayRun, folder: Folder) -> None:
    """Set aside the tables of a head that a reload has made no longer durable."""
    former = tables.Tables(folder.tables, (os.geteuid(), os.getegid()))
    with contextlib.suppress(tables.TablesError, TimeoutError):
        subject = "the head is no longer durable, so its tables"
        if said := await blocking.call(former.path, lambda: former.set_aside(subject), 1.0):
            run.context.record("warning", said)
