"""Finds the real `ray` command, and splits and merges the arguments of `ray start`."""

import contextlib
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence

VERSION = re.compile(r"ray, version ((\d+)\.(\d+)\S*)")
"""Finds the whole version, and its first two numbers, in the output of `ray --version`."""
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


Flag = tuple[str, ...]
"""A flag with its values, as they were typed."""


def split(words: Iterable[str]) -> list[Flag]:
    """Group the words, so that each flag has the values that follow it."""
    flags: list[Flag] = []
    for word in words:
        if flags and not (word.startswith("--") or word == "-v"):
            flags[-1] += (word,)
        else:
            flags.append((word,))
    return flags


def name(flag: Flag) -> str:
    return flag[0].partition("=")[0]


def value(words: Sequence[str], wanted: str) -> str | None:
    """The last value of a flag: "" if it has none, and None if it is not there."""
    for flag in reversed(split(words)):
        if name(flag) == wanted:
            return flag[0].partition("=")[2] or "".join(flag[1:2])
    return None


def without(words: Sequence[str], *names: str) -> tuple[str, ...]:
    """The words, less the named flags and their values."""
    return tuple(word for flag in split(words) if name(flag) not in names for word in flag)


def merge(base: Sequence[str], overrides: Sequence[str]) -> tuple[str, ...]:
    """The words of both. A flag in `overrides` replaces the one of its name in `base`."""
    return *without(base, *map(name, split(overrides))), *overrides


def for_drivers(address: str) -> str:
    """Return a head's address in the form that a driver must pass to `ray.init()`.

    Ray turns 127.0.0.1 into the machine's outside address, where a private head does not listen.
    It leaves 0.0.0.0 alone, and to Linux that is loopback too.
    """
    return re.sub(r"^127\.0\.0\.1:", "0.0.0.0:", address)


def temp_dir(words: Sequence[str], env: Mapping[str, str]) -> str:
    """Return the folder in which a head makes its session folder."""
    base = env.get("RAY_TMPDIR") or env.get("TMPDIR") or "/tmp"
    return value(words, "--temp-dir") or f"{base.rstrip('/')}/ray"
