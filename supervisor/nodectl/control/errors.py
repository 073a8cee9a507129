"""The exceptions that `nodectl.client` exports, and the check for a hung disk that raises one."""

import contextlib
import os
from collections.abc import Callable

from nodectl.host.folder import Folder
from nodectl.linux.fs import OutOfResourcesError
from nodectl.store import threads


class NodectlError(Exception):
    """The request was refused, or got no answer. `code` is what the command would exit with."""

    __module__ = "nodectl.client"

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


class NotRunningError(NodectlError):
    """The node is not running."""

    __module__ = "nodectl.client"

    def __init__(self, message: str) -> None:
        super().__init__(message, 3)


Notify = Callable[[str], None]
"""A callback that shows the user a notice or a warning, apart from the result."""

_TIMEOUT = 2.0
_LAST_TIMEOUT = 8.0
"""The longer timeout, for a command that needs the disk: it may just be slow to mount."""

_unanswered: set[str] = set()


class HungDiskError(NodectlError):
    def __init__(self, path: str) -> None:
        super().__init__(f"the disk of {path} does not answer")


def disk_answers(path: str, timeout: float = _TIMEOUT) -> bool:
    """Return whether the path's file system answers in time. ENOENT or EACCES is an answer."""
    above = (other for other in _unanswered.copy() if f"{path}/".startswith(f"{other}/"))
    disk = next(above, path)  # Below a folder that timed out, do not wait a second time.
    try:
        threads.call(disk, lambda: _ask(path), timeout)
    except TimeoutError:
        _unanswered.add(disk)
        return False
    except OutOfResourcesError:  # No thread can start: at the process limit, or at Python's exit.
        pass
    _unanswered.discard(disk)
    return True


def require_disk(path: str) -> None:
    if not disk_answers(path, _LAST_TIMEOUT):
        raise HungDiskError(path)


def refuse_too_old(folder: Folder) -> None:
    """Raise if the node is run by a release that is too old for this one to take over."""
    if disk_answers(folder.path) and (why := folder.why_too_old()):
        raise NodectlError(why)


def _ask(path: str) -> None:
    with contextlib.suppress(OSError):
        os.statvfs(path)  # Unlike `stat`, this is never answered from a cache.
