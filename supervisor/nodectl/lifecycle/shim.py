"""Writes the `ray` shim, and decides what a call of it means.

The shim is a script that runs `nodectl --as-ray ARGUMENTS`. `cli/as_ray.py` takes it from there.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import NoReturn

from nodectl.config import executable
from nodectl.core.ids import RunId
from nodectl.host import records
from nodectl.host.folder import Folder
from nodectl.host.trees import MARKER
from nodectl.lifecycle import locate, owners, unitfile, unsupervised
from nodectl.lifecycle.errors import NodectlError

FLAG = "--as-ray"
_TRIED = "NODECTL_SHIM_TRIED"
_RAYS_OWN_OPTIONS = ("--logging-level", "--logging-format")
_FURTHER = re.compile(r"ray-([1-9][0-9]*)")


def write(directory: str) -> str:
    """Write or renew the shim in this folder, and return its path."""
    if not directory:
        raise NodectlError('DIR is empty (write "." for the current folder)', 2)
    path = os.path.join(os.path.abspath(directory), "ray")
    if os.path.lexists(path) and (os.path.islink(path) or not executable.is_shim(path)):
        raise NodectlError(
            f"{path} exists, and `nodectl shim` did not write it (choose another folder)"
        )
    script = (
        ": `ray start` and `ray stop` go to nodectl, all else to Ray.\n"
        f'exec {shlex.join(unitfile.program(sys.executable))} {FLAG} "$@"\n'
    )
    os.makedirs(os.path.dirname(path), exist_ok=True)
    fd, temporary = tempfile.mkstemp(prefix=".ray.", dir=os.path.dirname(path))
    try:
        with open(fd, "wb") as file:
            file.write(executable.SHIM_HEADER + os.fsencode(script))
            os.fchmod(fd, 0o755)
        os.replace(temporary, path)
    finally:
        records.remove(temporary)
    return path


def for_nodectl(words: Sequence[str]) -> list[str] | None:
    """The arguments for nodectl, or None if the real Ray is to answer this call."""
    rest = list(words)
    while rest and rest[0].partition("=")[0] in _RAYS_OWN_OPTIONS:
        del rest[: 1 if "=" in rest[0] else 2]
    if "--help" in rest:
        return None
    # nodectl's own `ray start` comes here if `executable` is the shim, or looks for `ray` on PATH.
    run = RunId.parse(os.environ.get(MARKER, "").partition(":")[2])
    launching = run is not None and run.service == "ray"
    return rest if rest[:1] == ["stop"] or (rest[:1] == ["start"] and not launching) else None


def _candidates() -> list[str]:
    """Every real `ray`: first the one that would run if there were no shim."""
    found = executable.real_rays([*os.get_exec_path(), *executable.beside_nodectl()])
    return list(dict.fromkeys(found))


def real_ray() -> str | None:
    return next(iter(_candidates()), None)


def become_ray(words: Sequence[str]) -> NoReturn:
    """Replace this process with the real Ray.

    What we take for Ray may be a wrapper, such as pyenv's, that finds the shim on PATH again.
    So a variable counts how often these arguments have passed here, and each pass takes the next.
    """
    call = hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16]
    earlier, _, count = os.environ.get(_TRIED, "").partition(":")
    tried = int(count) if earlier == call and count.isdecimal() else 0
    if not (left := _candidates()[tried:]):
        raise NodectlError("Ray is not installed: PATH has no `ray` but nodectl's shim", 127)
    os.execve(left[0], [left[0], *words], {**os.environ, _TRIED: f"{call}:{tried + 1}"})


@contextlib.contextmanager
def vacant_node() -> Iterator[Folder]:
    """Yield a folder for a new node: `default`, or if that is taken `ray-2`, `ray-3` and so on.

    Each `ray start` adds a node to the machine. It is held against others during the block.
    """
    for name in itertools.chain(["default"], (f"ray-{n}" for n in itertools.count(2))):
        folder = locate.locate(name, None)
        if owners.uid_of(folder) not in (None, os.geteuid()) and os.path.exists(folder.path):
            continue
        os.makedirs(folder.path, 0o700, exist_ok=True)
        with open(f"{folder.path}/claim", "wb", opener=records.private) as claim:
            try:
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            if not _is_taken(folder):
                yield folder
                return


def _is_taken(folder: Folder) -> bool:
    return (
        locate.is_running(folder)
        or bool(unsupervised.find(folder).runs)
        or os.path.exists(folder.unit)
    )


def nodes_to_stop() -> list[str]:
    """The names that `vacant_node` may have given, the latest first, so that a head goes last."""
    further = {
        int(number[1]): folder.name
        for folder in locate.every(None)
        if (number := _FURTHER.fullmatch(folder.name))
        and not owners.is_foreign(folder)
        and (locate.is_running(folder) or folder.has_leftovers())
    }
    names = [further[number] for number in sorted(further, reverse=True)]
    return names if owners.is_foreign(locate.locate("default", None)) else [*names, "default"]
