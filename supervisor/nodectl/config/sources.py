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
    config: str | None, then: Sources | None, now: Sources | None, kept: Iterable[ServiceSpec]
) -> list[str]:
    """Return a warning if a link has moved the config, and `kept` has runs in its old folder."""
    if not (config and then and now) or then.folder == now.folder:
        return []
    link = os.path.dirname(config)
    names = [*dict.fromkeys(spec.group for spec in kept if find.is_within(spec.directory, link))]
    message = (
        f"{link} now leads to {now.folder}; still running in the old folder:"
        f" {text.listing(names)} (`nodectl restart {' '.join(names[:5])}`)"
    )
    return [text.printable(message)] if names else []
