"""Finds out whether a disk answers, before a command makes a call that might never return."""

import contextlib
import os
import threading
import time

from nodectl.lifecycle.errors import NodectlError

_PATIENCE = 2.0
_LAST_PATIENCE = 8.0
"""For a command that cannot do without the disk, which may only be slow to mount."""

_unanswered: dict[str, tuple[threading.Thread, float]] = {}
"""By path: the thread that is stuck there, and since when."""


class HungDiskError(NodectlError):
    def __init__(self, path: str) -> None:
        super().__init__(f"the disk of {path} does not answer")


def answers(path: str, patience: float = _PATIENCE) -> bool:
    """Return whether the disk answers in time. A path that is missing or closed is an answer."""
    stuck = [v for key, v in _unanswered.copy().items() if f"{path}/".startswith(f"{key}/")]
    if not (stuck := [question for question in stuck if question[0].is_alive()]):
        stuck = [(threading.Thread(target=_ask, args=[path], daemon=True), time.monotonic())]
        try:
            stuck[0][0].start()
        except RuntimeError:  # No process is free, or the interpreter is exiting.
            return True
    thread, since = stuck[0]
    thread.join(max(since + patience - time.monotonic(), 0))
    if thread.is_alive():
        _unanswered[path] = stuck[0]
    return not thread.is_alive()


def require(path: str) -> None:
    if not answers(path, _LAST_PATIENCE):
        raise HungDiskError(path)


def _ask(path: str) -> None:
    with contextlib.suppress(OSError):
        os.statvfs(path)  # Unlike `stat`, this is never answered from a cache.
