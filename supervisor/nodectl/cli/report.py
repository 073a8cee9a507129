"""`report`: one archive with all that a bug report needs.

Each command runs in its own process with a timeout, so one that hangs loses only its own part.
"""

import contextlib
import importlib.metadata
import io
import json
import os
import platform
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import click
import msgspec

from nodectl import __version__
from nodectl.cli import options, render
from nodectl.cli.options import node_options
from nodectl.config import files
from nodectl.control import locate, target, users
from nodectl.control.errors import NodectlError
from nodectl.control.target import Target
from nodectl.core import text
from nodectl.engine import processes
from nodectl.host.folder import private_opener
from nodectl.linux import procfs
from nodectl.ray.settings import Settings
from nodectl.store import fingerprints, logs, state, threads
from nodectl.store.fingerprints import Fingerprint

T = TypeVar("T")

_COMMANDS = {
    "status.txt": "status",
    "why.txt": "why",
    "ps.txt": "ps --all",
    "stack.txt": "stack",
    "doctor.txt": "doctor",
    "events.txt": "events --lines=2000",
    "logs/services.txt": "logs --lines=200 --timestamps",
}
_RAYS_LOGS = ("raylet", "gcs", "dashboard", "autoscaler", "agent")
_TIMEOUT = 20.0
_DISK_TIMEOUT = 3.0
_LARGEST_PART = 4 << 20
_LATE = f"did not end in {text.duration(_TIMEOUT)}"


@click.command()
@click.argument("file", required=False, type=click.Path(readable=False))
@node_options
def report(file: str | None) -> None:
    """Write one archive for a bug report. It works with the node down or hung.

    Secrets are masked, and the values of variables left out. Read it before you share it.

    \b
    Example:
      nodectl report
      nodectl report /tmp/head.tar.gz
    """
    node = options.any_target()
    users.require_access(node.folder)
    name = f"nodectl-report-{node.folder.name}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = f"{name}.tar.gz" if file is None else file
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise _cannot_write(path, error) from None
    try:
        with open(fd, "wb") as raw, tarfile.open(fileobj=raw, mode="w:gz") as archive:
            parts = _gather(node)
            listing = render.table(
                [part, text.size(len(data)), _LATE * data.endswith(f"{_LATE}\n".encode())]
                for part, data in parts.items()
            )
            parts["contents.txt"] = "".join(f"{line}\n" for line in listing).encode()
            for part, data in parts.items():
                entry = tarfile.TarInfo(f"{name}/{part}")
                entry.size, entry.mode, entry.mtime = len(data), 0o600, int(time.time())
                archive.addfile(entry, io.BytesIO(data))
    except BaseException as error:
        os.unlink(path)
        if isinstance(error, OSError):
            raise _cannot_write(path, error) from None
        raise
    render.say(text.printable(f"wrote {path}, which holds:"), *(f"  {line}" for line in listing))


def _cannot_write(path: str, error: OSError) -> NodectlError:
    why = f"cannot write {path or 'a file with no name'}: {error.strerror} (name another file)"
    return NodectlError(text.printable(why), 2)


def _gather(node: Target) -> dict[str, bytes]:
    stored = _attempt(lambda: state.read(node.folder), None)
    config = stored.launch.invocation.config if stored else _attempt(node.config, None)
    has_ray = _attempt(lambda: os.path.isdir(node.folder.sessions), False)
    commands = _COMMANDS | {
        f"logs/ray.{r}.txt": f"logs ray.{r} -n200" for r in _RAYS_LOGS if has_ray
    }
    parts = {
        "versions.txt": _versions(),
        "config.txt": _attempt(lambda: _config(config), "the config could not be read"),
        "processes.txt": _attempt(lambda: _processes(node), "/proc could not be read"),
        **dict(_outputs(node, commands)),
        "logs/nodectl.txt": _attempt(lambda: _own_log(node.folder.own_log), "it could not be read"),
    }
    known = [
        *fingerprints.of_variables(os.environ),
        *_attempt(lambda: _of_config(node), list[Fingerprint]()),
    ]
    if (of_node := _attempt(lambda: fingerprints.of_node(node.folder, stored), None)) is None:
        for name in ("why.txt", "logs/services.txt"):
            parts[name] = "left out, since the node's variables are unknown, and cannot be hidden"
    known += of_node or ()
    return {name: _masked(part, known).encode(errors="replace") for name, part in parts.items()}


def _attempt(work: Callable[[], T], default: T) -> T:
    """Return the result of `work`, or `default` if it fails or times out, as on a hung disk."""
    with contextlib.suppress(OSError, NodectlError):  # TimeoutError is an OSError.
        return threads.call(repr(work), work, _DISK_TIMEOUT)
    return default


def _versions() -> str:
    lines = [f"nodectl {__version__}", f"Python {sys.version}", platform.platform()]
    for package in ("ray", "grpcio", "protobuf", "psutil", "uvloop", "py-spy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            lines.append(f"{package} {importlib.metadata.version(package)}")
    return "\n".join(
        [*lines, "These are beside nodectl. doctor.txt has the Ray that the node runs."]
    )


def _config(path: str | None) -> str:
    """Return the config as JSON, without its comments and without the values in `env`."""

    def cleaned(value: object, in_env: bool = False) -> object:
        if isinstance(value, dict):
            return {key: cleaned(inner, in_env or key == "env") for key, inner in value.items()}
        if isinstance(value, list) and not in_env:
            return text.command_line(["", *map(str, value)]).strip()
        return "***" if in_env else text.mask(value) if isinstance(value, str) else value

    try:
        content = cleaned(tomllib.loads(files.read_text(path))) if path else None
    except (ValueError, RecursionError) as error:
        content = f"it cannot be read: {error}"
    return json.dumps({"path": path, "content": content}, indent=2, default=str, ensure_ascii=False)


def _own_log(path: str) -> str:
    with open(path, "rb", opener=private_opener) as file:
        return logs.tail(file, 1 << 16)


def _outputs(node: Target, commands: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Run the commands side by side, and yield all that each has printed."""
    which = ["--name", node.folder.name, "--state-dir", os.path.dirname(node.folder.path)]
    which += ["--config", node.config_option] if node.config_option else []
    deadline, children = time.monotonic() + _TIMEOUT, {}
    with contextlib.ExitStack() as stack:
        for part, words in commands.items():
            output = stack.enter_context(tempfile.TemporaryFile())
            argv = [sys.executable, "-P", "-m", "nodectl", *which, *words.split()]
            child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            stack.callback(child.kill)
            children[part] = child, output
        for part, (child, output) in children.items():
            note = ""
            try:
                child.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                child.kill()
                note = f"\n`nodectl {commands[part]}` {_LATE}"
            yield part, logs.tail(output, _LARGEST_PART) + note


def _processes(node: Target) -> str:
    """Return where each process of the node waits. This needs no daemon."""
    own = locate.processes_of(node.folder, users.uid_of(node.folder))
    every = {p.pid: p for root in own for p in (root, *procfs.descendants(root.pid))}
    found = msgspec.to_builtins([*map(processes.evidence, every.values())])
    return "\n".join(render.stacks(found)) or "none is running"


def _of_config(node: Target) -> list[Fingerprint]:
    """Return the fingerprints of the variables and the token of a node started from here."""
    specs = target.load_config(node.invocation()).spec.services
    found = fingerprints.of_services(specs)
    for spec in specs:
        if spec.ray and users.uid_of(node.folder) in (None, os.geteuid()):
            token = Settings({**os.environ, **spec.env}, spec.directory).read_token()
            found += fingerprints.of_variables({"RAY_AUTH_TOKEN": token})
    return found


def _masked(content: str, known: Sequence[Fingerprint]) -> str:
    def announces_secret(value: str) -> bool:
        """Whether `text.mask` needs this value, such as "Bearer", to find the secret after it."""
        samples = (f"{value}=x {value} x {value}: x", f'{value}": x')
        return any(text.mask(sample) != sample for sample in samples) and text.mask(value) == value

    content = fingerprints.hide(content, known, spare=announces_secret)
    lines = (text.mask(text.printable(line)) for line in content.rstrip("\n").split("\n"))
    content = fingerprints.hide("\n".join(lines), known, spare=lambda _: False)
    return re.sub(r"(?<!\S)\S{6,}…", "…", content) + "\n"  # A truncated secret matches nothing.
