"""Nodes that systemd runs: their units, and starting and stopping them through systemd."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from nodectl.cli import options, render, unitfile
from nodectl.cli.options import node_options
from nodectl.client import Client, NodectlError, _locate
from nodectl.host import procfs, records
from nodectl.host.folder import Folder


class Unit(NamedTuple):
    name: str
    user: bool

    def systemctl(self, *words: str) -> tuple[int, str]:
        import subprocess

        argv = ["systemctl", *(["--user"] if self.user else []), "--no-ask-password", *words]
        try:
            done = subprocess.run(argv, capture_output=True, text=True, check=False)
        except OSError as error:
            return 1, str(error)
        return done.returncode, (done.stderr if done.returncode else done.stdout).strip()

    def hint(self, verb: str) -> str:
        return f"systemctl {'--user ' if self.user else ''}{verb} {self.name}"


def record_owner(folder: Folder) -> None:
    """If this process is the main one of a unit, note that the node is that unit's."""
    started_by_systemd = os.environ.get("SYSTEMD_EXEC_PID", str(os.getpid())) == str(os.getpid())
    if (
        "INVOCATION_ID" not in os.environ
        or "NOTIFY_SOCKET" not in os.environ
        or not started_by_systemd
    ):
        return
    cgroups = procfs.read_file("/proc/self/cgroup").decode(errors="replace")
    if names := re.findall(r"(?m)^(?:0:|\d+:name=systemd):.*/([^/]+\.service)(?:/|$)", cgroups):
        records.write(folder.unit, Unit(names[-1], "MANAGERPID" in os.environ)._asdict())


def owner(folder: Folder) -> Unit | None:
    """The unit that runs this node, if systemd still has it."""
    with contextlib.suppress(records.UnreadableError, KeyError):
        if record := records.read(folder.unit):
            unit = Unit(record["name"], record["user"])
            code, state = unit.systemctl("show", "--value", "--property=LoadState", unit.name)
            return unit if not code and state != "not-found" else None
    return None


def start(unit: Unit, typed: dict[str, Any], no_wait: bool) -> None:
    if any(typed.values()):
        raise NodectlError(
            f"this node is run by {unit.name}, which takes no flags"
            " (put them in its config, or use --name for a second node)",
            2,
        )
    render.complain(f"starting {unit.name}")
    code, said = unit.systemctl("start", *(["--no-block"] if no_wait else []), unit.name)
    if code:
        unit.systemctl(
            "stop", unit.name
        )  # A failed start leaves nothing, a pending retry included.
        raise NodectlError(f"`{unit.hint('start')}` failed (see `nodectl why`): {said}")


@contextlib.contextmanager
def stopping(folder: Folder, client: Client) -> Iterator[None]:
    """Around a stop: have systemd take it as its own, so that no restart policy undoes it."""
    if not (unit := owner(folder)):
        yield
        return
    show, told = client._on_message, False

    def tell_systemd(message: dict[str, Any]) -> None:
        # Only once ours is under way: systemd's SIGTERM then joins it and changes no deadline.
        nonlocal told
        if not told:
            told = True
            unit.systemctl("stop", "--no-block", unit.name)
        show(message)

    client._on_message = tell_systemd
    yield
    code, said = unit.systemctl("stop", unit.name)
    if code:
        render.complain(
            f"`{unit.hint('stop')}` failed, so systemd may start the node again: {said}"
        )


@click.group()
@node_options
def systemd() -> None:
    """Make a systemd unit for this installation, config and state folder.

    \b
    Example:
      sudo nodectl systemd install -c /etc/nodectl/nodectl.toml
    """


_user = click.option("--user", is_flag=True, help="For your own systemd, not the machine's.")


def _unit_for(user: bool) -> tuple[Unit, Folder, str, str]:
    """The unit, its node's folder, its config, and its text."""
    name = options.connect()[1].name
    state = options.given("state_dir") or os.environ.get("NODECTL_STATE_DIR")
    state = state or (_locate.user_state() if user else _locate.SYSTEM_STATE)
    folder = _locate.locate(name, state)
    file = "nodectl.toml" if name == "default" else f"{name}.toml"
    config = options.config() or f"{_config_home() if user else '/etc'}/nodectl/{file}"
    unit = Unit(
        "nodectl.service" if name == "default" else f"nodectl@{_escaped(name)}.service", user
    )
    script = os.path.join(os.path.dirname(sys.executable), "nodectl")
    program = [script] if os.path.exists(script) else [sys.executable, "-m", "nodectl"]
    return unit, folder, config, unitfile.for_installation(program, name, config, folder, user)


def _escaped(name: str) -> str:
    return "".join(c if c.isascii() else "".join(f"\\x{b:02x}" for b in c.encode()) for c in name)


def _config_home() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


@systemd.command("print")
@_user
@node_options
def print_unit(user: bool) -> None:
    """Print the unit.

    \b
    Example:
      nodectl systemd print --name gpu -c gpu.toml
    """
    click.echo(_unit_for(user)[3], nl=False)


@systemd.command()
@_user
@click.option("--force", is_flag=True, help="Replace a unit that differs.")
@node_options
def install(user: bool, force: bool) -> None:
    """Write the unit, and a config if there is none. It is not started.

    From then on, `nodectl start` and `nodectl stop` go through systemd.

    \b
    Example:
      nodectl systemd install --user
    """
    from nodectl.cli import boot

    unit, folder, config, content = _unit_for(user)
    path = f"{_config_home()}/systemd/user" if user else "/etc/systemd/system"
    path += f"/{unit.name}"
    if not shutil.which("systemctl"):
        raise NodectlError("there is no systemctl on this machine")
    if not user and os.geteuid():
        raise NodectlError("only root can install a unit for the machine (use sudo, or --user)")
    if os.path.exists(path) and procfs.read_file(path) != os.fsencode(content) and not force:
        raise NodectlError(f"{path} exists and differs (replace it with --force)")
    if options.config():
        options.load(options.invocation(folder.name))
    elif not os.path.exists(config):
        _write(config, unitfile.CONFIG)
    running = boot.try_lock(folder) is None
    _write(path, content)
    records.write(folder.unit, unit._asdict())
    code, said = unit.systemctl("daemon-reload")
    if code:
        render.complain(f"systemd has not read it yet: {said}")
    first = "If systemd does not run the node yet, `nodectl stop` it first. " if running else ""
    render.say(f"{first}Start it now and at boot with `{unit.hint('enable --now')}`.")


def _write(path: str, content: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(f"{path}.tmp", "wb") as file:
        file.write(os.fsencode(content))
    os.replace(f"{path}.tmp", path)
    render.say(f"wrote {path}")
