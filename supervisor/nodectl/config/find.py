"""Finds the config file."""

import os
from collections.abc import Mapping

FILE_NAME = "nodectl.toml"


def config_path(given: str | None, env: Mapping[str, str]) -> str | None:
    """The full path of `given`, or else of the first config in the standard folders, or None."""
    if given:
        return os.path.abspath(os.path.expanduser(given))
    user = env.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    for folder in (".", f"{user}/nodectl", "/etc/nodectl"):
        if os.path.lexists(f"{folder}/{FILE_NAME}"):
            return os.path.abspath(f"{folder}/{FILE_NAME}")
    return None


def as_reached(config: str, cwd: str, env: Mapping[str, str]) -> tuple[str, str | None]:
    """Respell a config that was found from `cwd`, with the symlinks that the shell came through.

    The kernel forgets those, and only $PWD has them. Also returns the part that was respelt.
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
    """Return the path with the folder `new` in place of `old`, if it is in that."""
    if not is_within(path, old):
        return path
    return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))


def is_same(one: str | None, other: str | None) -> bool:
    """Return whether two configs are one file in one folder, or both are None."""

    def place(path: str) -> tuple[str, str]:
        return os.path.realpath(os.path.dirname(path)), os.path.basename(path)

    return one == other or bool(one and other and place(one) == place(other))
