"""Gives a line its priority when standard error goes to systemd's journal."""

import os

ERROR, WARNING, INFO = 3, 4, 6


def has_stderr() -> bool:
    """Return whether standard error is the journal. A child may inherit only the variable."""
    found = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"


def prefix(priority: int) -> str:
    """Return what goes before a line on standard error: see sd-daemon(3). Elsewhere, nothing."""
    return f"<{priority}>" if has_stderr() else ""
