"""Writes the `ray` shim, which gives `start` and `stop` to nodectl, and answers calls of it.

The shim is a script that runs `nodectl --as-ray ARGUMENTS`. `app.py` passes them to `answer`.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import click

from nodectl.cli import render
from nodectl.cli.options import Preset
from nodectl.config import ray_command
from nodectl.control import locate, unit, users
from nodectl.control.errors import NodectlError
from nodectl.core.ids import RunId
from nodectl.host import folder as state_folder
from nodectl.host.folder import Folder
from nodectl.host.trees import MARKER

FLAG = "--as-ray"
_TRIED = "NODECTL_SHIM_TRIED"
_RAYS_OWN_OPTIONS = ("--logging-level", "--logging-format")
_FURTHER = re.compile(r"ray-([1-9][0-9]*)")


def write_shim(directory: str) -> str:
    """Write or renew the shim in this folder, and return its path."""
    if not directory:
        raise NodectlError('DIR is empty (write "." for the current folder)', 2)
    path = os.path.join(os.path.abspath(directory), "ray")
    if os.path.lexists(path) and (os.path.islink(path) or not ray_command.is_shim(path)):
        raise NodectlError(
            f"{path} exists, and `nodectl shim` did not write it (choose another folder)"
        )
    script = (
        ": `ray start` and `ray stop` go to nodectl, all else to Ray.\n"
        f'exec {shlex.join(unit.program(sys.executable))} {FLAG} "$@"\n'
    )
    os.makedirs(os.path.dirname(path), exist_ok=True)
    fd, temporary = tempfile.mkstemp(prefix=".ray.", dir=os.path.dirname(path))
    try:
        with open(fd, "wb") as file:
            file.write(ray_command.SHIM_HEADER + os.fsencode(script))
            os.fchmod(fd, 0o755)
        os.replace(temporary, path)
    finally:
        state_folder.remove_file(temporary)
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
    found = ray_command.real_rays([*os.get_exec_path(), *ray_command.beside_nodectl()])
    return list(dict.fromkeys(found))


def real_ray() -> str | None:
    return next(iter(_candidates()), None)


def become_ray(words: Sequence[str]) -> NoReturn:
    """Replace this process with the real Ray.

    What we take for Ray may be a wrapper, such as pyenv's, that finds the shim on PATH again.
    So `_TRIED` counts the passes with these arguments, and each pass tries the next candidate.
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

    Each `ray start` adds a node. During the block, a lock keeps other calls from taking the name.
    """
    for name in itertools.chain(["default"], (f"ray-{n}" for n in itertools.count(2))):
        folder = locate.locate(name, None)
        if users.uid_of(folder) not in (None, os.geteuid()) and os.path.exists(folder.path):
            continue
        os.makedirs(folder.path, 0o700, exist_ok=True)
        with open(f"{folder.path}/claim", "wb", opener=state_folder.private_opener) as claim:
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
        or bool(locate.leftovers(folder).runs)
        or os.path.exists(folder.unit)
    )


def nodes_to_stop() -> list[str]:
    """The names that `vacant_node` may have given, the latest first, so that a head goes last."""
    further = {
        int(number[1]): folder.name
        for folder in locate.every(None)
        if (number := _FURTHER.fullmatch(folder.name))
        and not users.is_foreign(folder)
        and (locate.is_running(folder) or folder.has_leftovers())
    }
    names = [further[number] for number in sorted(further, reverse=True)]
    return names if users.is_foreign(locate.locate("default", None)) else [*names, "default"]


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, readable=False))
def shim(directory: str) -> None:
    """Write DIR/ray, which gives `ray start` and `ray stop` to nodectl.

    With DIR first on PATH, tools that call those two need no change. All else goes to the real Ray.

    \b
    Example:
      nodectl shim ~/.local/share/nodectl/bin
    """
    path = write_shim(directory)
    render.say(f"wrote {path}")
    first = shutil.which("ray")
    if not (first and os.path.samefile(first, path)):
        render.say(f'Put it first: export PATH={shlex.quote(os.path.dirname(path))}:"$PATH"')
    if not real_ray():
        render.complain("there is no real `ray` on PATH or beside nodectl yet")


Invoke = Callable[[list[str], Preset], int]


def answer(words: list[str], invoke: Invoke) -> int:
    """Run `ray WORDS`, and return its exit code. `invoke` runs a command of nodectl."""
    if (ours := for_nodectl(words)) is None:
        become_ray(words)
    ray = real_ray()
    if os.environ.get("NODECTL_NAME") or any(w.partition("=")[0] == "--name" for w in ours):
        return invoke(ours, Preset(ray=ray, as_ray=True))
    if ours[0] == "stop":
        return max(
            [invoke(ours, Preset(name, finds_config=False)) for name in nodes_to_stop()], default=0
        )
    with vacant_node() as folder:
        name = folder.name
        # The config is the first node's. A second would clash with its ports and services.
        code = invoke(ours, Preset(name, ray, finds_config=name == "default", as_ray=True))
        if code == 1 and folder.is_locked():
            # The start timed out. Stop the node, or a caller that retries would get two nodes.
            invoke(["stop", "--reason=`ray start` failed"], Preset(name, finds_config=False))
        return code
