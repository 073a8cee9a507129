"""Finds out which of a config's files have changed since they were read."""

import os
import zlib
from collections.abc import Iterable

from nodectl.config import find, table
from nodectl.core import text
from nodectl.core.spec import ServiceSpec, Sources


def checksum(content: str) -> int:
    return zlib.crc32(content.encode())


def real_folder(config: str) -> str:
    return os.path.realpath(os.path.dirname(config))


def changed(config: str, then: Sources) -> list[str]:
    """Return the files that would now read differently. This waits for their disks.

    A config has also changed if a link has moved it to another folder.
    """
    moved = [config] if real_folder(config) != then.folder else []
    edited = [path for path, before in then.files.items() if _checksum_now(path) != before]
    return list(dict.fromkeys(moved + edited))


def _checksum_now(path: str) -> int | None:
    try:
        return checksum(table.read_text(path))
    except table.MissingFileError:
        return None
    except ValueError:
        return -1


def left_behind(
    config: str | None,
    then: Sources | None,
    now: Sources | None,
    kept: Iterable[tuple[ServiceSpec, int | None]],
) -> list[str]:
    """Return a warning if a link has moved the config, and runs are still in its old folder.

    `kept` has the spec and the leader of each run that goes on.
    """
    if not (config and then and now) or then.folder == now.folder:
        return []
    link = os.path.dirname(config)
    linked = [(spec.group, pid) for spec, pid in kept if find.is_within(spec.directory, link)]
    names = [*dict.fromkeys(group for group, pid in linked if not _works_in(pid, now.folder))]
    message = (
        f"{link} now leads to {now.folder}; still running in the old folder:"
        f" {text.listing(names)} (`nodectl restart {' '.join(names[:5])}`)"
    )
    return [text.printable(message)] if names else []


def _works_in(pid: int | None, folder: str) -> bool:
    """Return whether a process is known to be in the folder, as one launched since the move is."""
    try:
        return find.is_within(os.readlink(f"/proc/{pid}/cwd"), folder)
    except OSError:
        return False
