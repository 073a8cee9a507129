"""JSON files that carry a format version and are replaced whole or not at all."""

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

from nodectl.host.procfs import SHORTAGES

FORMAT = 1


class UnreadableError(Exception):
    """A record is torn, corrupt, or from a newer release."""


def write(path: str, record: Mapping[str, object]) -> bool:
    """Write a record, and return whether that worked. A full disk must not stop the caller."""
    temporary = f"{path}.{os.getpid()}.tmp"
    try:
        with open(temporary, "wb", opener=private) as file:
            file.write(json.dumps({"format": FORMAT, **record}).encode())
        os.replace(temporary, path)
    except OSError:
        remove(temporary)
        return False
    return True


def read(path: str) -> dict[str, Any] | None:
    try:
        with open(path, "rb") as file:
            record = json.loads(file.read())
    except FileNotFoundError:
        return None
    except PermissionError as error:
        raise UnreadableError(f"cannot be read ({error.strerror})") from None
    except (OSError, ValueError, RecursionError) as error:
        if getattr(error, "errno", None) in SHORTAGES:  # That says nothing of the file.
            raise
        raise UnreadableError(f"is torn or corrupt ({error})") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UnreadableError("has no format version")
    if record["format"] > FORMAT:
        raise UnreadableError(f"has format {record['format']}, from a newer nodectl")
    return record


def private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
