"""Reads files and folders so that a lack of descriptors is never taken for a missing file.

A call that lacks a descriptor or memory raises `OutOfResourcesError`. The launcher and the warden
have nobody to report that to, so they call `retry_in_shortage` and wait instead.
"""

import contextlib
import errno
import os
import pwd
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from nodectl.linux import syscalls

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_retries = False

T = TypeVar("T")


class OutOfResourcesError(Exception):
    """nodectl lacked a descriptor, memory, a thread or time, and so has no answer.

    It is not an OSError, since most handlers take an OSError to mean "it is gone".
    """


def check_error(error: BaseException) -> None:
    """Raise `OutOfResourcesError` if the error means a lack of descriptors or memory."""
    if isinstance(error, OSError) and error.errno in SHORTAGES:
        what = "file descriptor" if error.errno in (errno.EMFILE, errno.ENFILE) else "memory"
        raise OutOfResourcesError(f"no free {what} ({error.strerror})") from None


def retry_in_shortage(retry: bool = True) -> None:
    """From now on, in this process and its forks, retry and do not raise `OutOfResourcesError`."""
    global _retries  # noqa: PLW0603
    _retries = retry


@contextlib.contextmanager
def retrying_in_shortage() -> Iterator[None]:
    retry_in_shortage()
    try:
        yield
    finally:
        retry_in_shortage(False)


def call(opener: Callable[..., T], *arguments: object) -> T:
    """Call a function that opens files. In a shortage, retry or raise `OutOfResourcesError`."""
    while True:
        try:
            return opener(*arguments)
        except OSError as error:
            if not (_retries and error.errno in SHORTAGES):
                check_error(error)
                raise
        syscalls.raise_file_limit()
        time.sleep(0.02)


def read(path: str, most: int | None = None) -> bytes:
    """Return the content of a file. With `most`, it is read by a single call, which is faster."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, most) if most else b"".join(iter(lambda: os.read(fd, 1 << 16), b""))
    finally:
        os.close(fd)


def read_or_empty(path: str, most: int | None = None) -> bytes:
    """Return the content of a file, or b"" if it is missing or unreadable."""
    try:
        return call(read, path, most)
    except OSError:
        return b""


def listing(path: str) -> list[str]:
    """Return the names in a folder, or [] if it is missing or unreadable."""
    try:
        return call(os.listdir, path)
    except OSError:
        return []


def folders(path: str) -> list[str]:
    """Return the paths of the folders in a folder, or nothing if it cannot be read."""
    try:
        return [entry.path for entry in call(os.scandir, path) if entry.is_dir()]
    except OSError:
        return []


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
