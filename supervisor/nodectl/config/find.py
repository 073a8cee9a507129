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
