"""Finds the real `ray` command, which is never one that `nodectl shim` wrote."""

import contextlib
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator

SHIM_HEADER = b"#!/bin/sh\n# Written by `nodectl shim`"


def is_shim(path: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(len(SHIM_HEADER)) == SHIM_HEADER
    return False


def beside_nodectl() -> list[str]:
    return [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]


def real_rays(folders: Iterable[str]) -> Iterator[str]:
    """Yield the full path of the `ray` in each folder that has one. "" is the current folder."""
    for folder in folders:
        if (found := shutil.which("ray", path=folder or ".")) and not is_shim(found):
            yield os.path.abspath(found)
