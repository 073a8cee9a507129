"""Finds the config file, reads a config's files, and tells which have changed since."""

import codecs
import contextlib
import grp
import os
import pwd
import stat
import zlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from nodectl.core import text
from nodectl.linux import fs, procfs

if TYPE_CHECKING:  # Every command imports this module, and `status` does without msgspec.
    from nodectl.core.spec import ServiceSpec, Sources

FILE_NAME = "nodectl.toml"
_LARGEST_FILE = 1 << 20


class MissingFileError(ValueError):
    pass


def config_path(given: str | None, env: Mapping[str, str]) -> str | None:
    """The full path of `given`, or else of the first config in the standard folders, or None."""
    if given:
        return os.path.abspath(os.path.expanduser(given))
    user = env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    for folder in (".", f"{user}/nodectl", "/etc/nodectl"):
        if os.path.lexists(f"{folder}/{FILE_NAME}"):
            return os.path.abspath(f"{folder}/{FILE_NAME}")
    return None


def why_untrusted(config: str) -> str | None:
    """Return why a config that was found, and not named, may hold another user's commands."""
    try:
        link, file = os.lstat(config), os.stat(config)
    except OSError:  # Reading it will say why.
        return None
    if others := {link.st_uid, file.st_uid} - {0, os.geteuid()}:
        why = f"is {fs.user_name(others.pop())}'s"
    elif file.st_mode & stat.S_IWOTH or (file.st_mode & stat.S_IWGRP and _is_shared(config, file)):
        why = "may be written by other users"
    else:
        return None
    return f"{config} {why}, so it is not used unless it is named, with -c or in NODECTL_CONFIG"


def _is_shared(path: str, file: os.stat_result) -> bool:
    """Return whether the file has an ACL, or a group other than root's or its owner's own."""
    with contextlib.suppress(OSError):
        if os.getxattr(path, "system.posix_acl_access"):
            return True
    try:
        owner, group = pwd.getpwuid(file.st_uid).pw_name, grp.getgrgid(file.st_gid)
    except KeyError:
        return file.st_gid not in (0, file.st_uid)
    return group.gr_name not in (owner, "root") or bool({*group.gr_mem} - {owner, "root"})


def as_reached(config: str, cwd: str, env: Mapping[str, str]) -> tuple[str, str | None]:
    """Return the config's path through the symlinks in $PWD, and the prefix that this changed.

    `cwd` comes from getcwd(), which resolves symlinks. The prefix is None if nothing changed.
    """
    shared = os.path.commonpath([cwd, os.path.dirname(config)])
    named = env.get("PWD", "")
    if not os.path.isabs(named) or named.startswith("/proc/") or os.path.realpath(named) != cwd:
        return config, None
    link = os.path.normpath(os.path.join(named, os.path.relpath(shared, cwd)))
    if link != shared and os.path.realpath(link) == shared:
        return rebased(config, shared, link), link
    return config, None


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def rebased(path: str, old: str, new: str) -> str:
    """Return the path with its leading folder `old` replaced by `new`, or else unchanged."""
    if not is_within(path, old):
        return path
    return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))


def is_same(one: str | None, other: str | None) -> bool:
    """Return whether two configs are one file in one folder, or both are None."""

    def place(path: str) -> tuple[str, str]:
        return real_folder(path), os.path.realpath(path)

    return one == other or bool(one and other and place(one) == place(other))


def read_text(path: str) -> str:
    """Read a UTF-8 or UTF-16 file with any line ends. Raises ValueError if that fails."""
    try:
        # Without O_NONBLOCK, opening a FIFO would hang.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError("is not a regular file, so it could not be read again on reload")
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        kind = MissingFileError if missing else ValueError
        raise kind(f"cannot be read: {error.strerror}") from None
    if len(data) > _LARGEST_FILE:
        raise ValueError("is larger than 1 MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        decoded = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 in line {line}; save it as UTF-8") from None
    return decoded.replace("\r\n", "\n").replace("\r", "\n")


def checksum(content: str) -> int:
    return zlib.crc32(content.encode())


def real_folder(config: str) -> str:
    return os.path.realpath(os.path.dirname(config))


def changed(config: str, then: "Sources") -> list[str]:
    """Return the files that have changed since `then`. This blocks if a disk hangs.

    The config also counts as changed if a symlink in its path now leads to another folder.
    """
    moved = [config] if real_folder(config) != then.folder else []
    edited = [path for path, before in then.files.items() if _checksum_now(path) != before]
    return list(dict.fromkeys(moved + edited))


def _checksum_now(path: str) -> int | None:
    try:
        return checksum(read_text(path))
    except MissingFileError:
        return None
    except ValueError:
        return -1


def left_behind(
    config: str | None,
    then: "Sources | None",
    now: "Sources | None",
    kept: Iterable[tuple["ServiceSpec", int | None]],
) -> list[str]:
    """Return a warning if a symlink to the config's folder has changed, and runs use the old one.

    `kept` has the spec and the leader's PID of each run that the reload does not restart.
    """
    if not (config and then and now) or then.folder == now.folder:
        return []
    link = os.path.dirname(config)
    linked = [(spec.group, pid) for spec, pid in kept if is_within(spec.directory, link)]
    names = [*dict.fromkeys(group for group, pid in linked if not _works_in(pid, now.folder))]
    message = (
        f"{link} now leads to {now.folder}; still running in the old folder:"
        f" {text.listing(names)} (`nodectl restart {' '.join(names[:5])}`)"
    )
    return [text.printable(message)] if names else []


def _works_in(pid: int | None, folder: str) -> bool:
    """Return whether the process's working directory is known to be within the folder."""
    return bool(pid and (cwd := procfs.cwd(pid)) and is_within(cwd, folder))
