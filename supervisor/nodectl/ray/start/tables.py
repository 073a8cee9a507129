"""The folder in which a durable head's GCS keeps its tables, in Ray's embedded RocksDB.

Tables that cannot be used are renamed, and never deleted. Every call here may wait for a disk.
"""

import contextlib
import fcntl
import glob
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from nodectl.core import text
from nodectl.core.spec import ServiceSpec
from nodectl.host.folder import Folder
from nodectl.linux import fs, syscalls
from nodectl.ray import exits
from nodectl.ray.session import files, logs

FIRST_RELEASE = (2, 57)
"""The first Ray whose GCS has RocksDB."""
_RELEASE = "ray_release"
"""The file in which nodectl records which release wrote the tables. Ray does not check that."""


class TablesError(Exception):
    pass


class Tables(NamedTuple):
    path: str
    owner: tuple[int, int]
    """The user and the group that Ray runs as."""

    @property
    def environment(self) -> dict[str, str]:
        return {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": self.path}

    @contextlib.contextmanager
    def _access(self) -> Iterator[None]:
        """Access files as Ray's user, so that root cannot be misled by that user's symlinks."""
        try:
            with syscalls.files_as(*self.owner):
                yield
        except OSError as error:
            fs.check_error(error)
            why = f"cannot use {error.filename or self.path} for the tables: {error.strerror}"
            raise TablesError(text.printable(why)) from None

    def claim(self) -> str:
        """Create the parent folder, and return a claim name that is the same for any path to it."""
        with self._access():
            os.makedirs(above := os.path.dirname(self.path), 0o700, exist_ok=True)
            found = os.stat(above)
        return f"tables/{found.st_dev}:{found.st_ino}"

    def open(self, release: str) -> tuple[str | None, str | None]:
        """Create the folder, first setting aside tables that this release of Ray cannot use.

        Return the name of the session that the tables belong to, if there are any, and a warning if
        some were set aside.
        """
        with self._access():
            self._require_unused()
            session, written_by = self._read("session_name"), self._read(_RELEASE)
            has_tables, warning = bool(glob.glob(f"{glob.escape(self.path)}/*/*")), None
        if has_tables and written_by != release:
            by = f"Ray {written_by}" if written_by else "an unknown release of Ray"
            warning = self.set_aside(f"the tables of {by}, which Ray {release} cannot carry on,")
        elif (has_tables or session) and not re.fullmatch(r"session_[\w-]+", session):
            warning = self.set_aside("the tables, whose file session_name is corrupt,")
        with self._access():
            os.makedirs(self.path, 0o700, exist_ok=True)
            os.chmod(self.path, 0o700)
            if self._read(_RELEASE) != release:
                with open(f"{self.path}/{_RELEASE}", "w") as file:
                    print(release, file=file, flush=True)
                    os.fsync(file.fileno())
        return None if warning else session or None, warning

    def set_aside(self, subject: str) -> str | None:
        """Rename the tables, if there are any. Return a warning that begins with `subject`."""
        with self._access():
            if not os.path.lexists(self.path):
                return None
            self._require_unused()
            aside = f"{self.path}.{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
            os.rename(self.path, aside)
        return text.printable(f"{subject} are set aside as {aside}, and a new cluster begins")

    def _read(self, name: str) -> str:
        try:
            return fs.read(f"{self.path}/{name}", 100).decode(errors="replace").strip()
        except FileNotFoundError:
            return ""

    def _require_unused(self) -> None:
        """Raise `TablesError` if RocksDB is locked, even from another container or machine."""
        for path in glob.glob(f"{glob.escape(self.path)}/*/LOCK"):
            with open(path, "r+b", buffering=0) as lock:
                try:
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    raise TablesError(self.in_use) from None

    @property
    def in_use(self) -> str:
        advice = "stop that one, or give `durable` another folder"
        return text.printable(f"another head is using the tables in {self.path} ({advice})")


def of(
    spec: ServiceSpec, folder: Folder, node_user: tuple[int, int] | None = None
) -> Tables | None:
    """Return the tables of a durable head, or None. `node_user` defaults to the current user."""
    if not (spec.ray and (path := files.tables_path(spec.ray, folder))):
        return None
    owner = (spec.user.uid, spec.user.gid) if spec.user else node_user
    return Tables(path, owner or (os.geteuid(), os.getegid()))


def corruption(session: str, since: float) -> str | None:
    """Return the corruption error in a GCS log written since the wall-clock time `since`."""
    for path in glob.glob(f"{glob.escape(session)}/logs/gcs_server*"):
        with contextlib.suppress(OSError):
            if os.path.getmtime(path) >= since and (
                found := exits.corruption(logs.tail(path, exits.LOG_TAIL))
            ):
                return found
    return None
