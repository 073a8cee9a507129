"""Nodes that systemd runs: their units, and starting and stopping them through systemd."""

import contextlib
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from nodectl.cli import options, render, unitfile
from nodectl.cli.options import node_options
from nodectl.client import Client, NodectlError, NotRunningError, _locate
from nodectl.host import procfs, records
from nodectl.host.folder import Folder
from nodectl.host.trees import MARKER

_PATIENCE = 150.0
_READY_PATIENCE = 10.0


class Unit(NamedTuple):
    name: str
    user: bool
    uid: int = os.geteuid()
    """Whose systemd, for a user's unit."""

    def systemctl(self, *words: str) -> tuple[int, str]:
        import subprocess

        argv = ["systemctl", *(["--user"] if self.user else []), "--no-ask-password", *words]
        env, become = dict(os.environ), None
        if self.user and self.uid != os.geteuid():
            env, become = {"PATH": env.get("PATH", os.defpath)}, self.uid
        if self.user:  # cron and su do not set it.
            env.setdefault("XDG_RUNTIME_DIR", f"/run/user/{self.uid}")
        try:
            done = subprocess.run(argv, capture_output=True, env=env, user=become, check=False)
        except OSError as error:
            return 1, str(error)
        return done.returncode, os.fsdecode(done.stderr if done.returncode else done.stdout).strip()

    def show(self, *properties: str) -> dict[str, str]:
        """All are empty if systemd cannot be asked."""
        code, said = self.systemctl("show", f"--property={','.join(properties)}", self.name)
        lines = [] if code else said.split("\n")
        return dict.fromkeys(properties, "") | dict(line.partition("=")[::2] for line in lines)

    def hint(self, verb: str, program: str = "systemctl") -> str:
        return f"{program} {'--user ' if self.user else ''}{verb} {shlex.quote(self.name)}"

    def record(self, folder: Folder) -> None:
        records.write(folder.unit, {"name": self.name, "user": self.user})


def _own_unit() -> str | None:
    """The innermost unit that this process is in."""
    cgroups = os.fsdecode(procfs.read_file("/proc/self/cgroup"))
    names = re.findall(r"(?m)^(?:0:|\d+:name=systemd):.*/([^/\n]+\.service)(?:/|$)", cgroups)
    return names[-1] if names else None


def record_owner(folder: Folder) -> None:
    """If this process is the main one of a unit, note that the node is that unit's."""
    if started := os.environ.get("SYSTEMD_EXEC_PID"):
        is_main = started == str(os.getpid())
    else:  # Before systemd 248.
        is_main = "INVOCATION_ID" in os.environ and "NOTIFY_SOCKET" in os.environ
    if is_main and (name := _own_unit()):
        Unit(name, os.environ.get("MANAGERPID", "1") != "1").record(folder)


def owner(folder: Folder) -> Unit | None:
    """The unit that runs this node, if systemd still has it."""
    try:
        record = records.read(folder.unit) or {}
        unit = Unit(str(record["name"]), bool(record["user"]), os.stat(folder.path).st_uid)
    except records.UnreadableError as error:
        from nodectl.store.state import set_aside

        render.complain(
            f"{folder.unit} {error}; it is set aside as {set_aside(folder.unit)}. If systemd"
            " runs this node, use `systemctl start`, which writes it again"
        )
        return None
    except (KeyError, OSError):
        return None
    if unit.name == _own_unit() and MARKER not in os.environ:
        return None  # We are its ExecStop= or the like, and systemd is waiting for us.
    shown = unit.show("LoadState", "ExecStart")
    if shown["LoadState"] in ("", "not-found"):
        return None
    paths = unitfile.paths_in(shown["ExecStart"])
    return None if paths and not _same(paths.folder, folder.path) else unit


def _same(path: str, other: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)


def start(unit: Unit, typed: dict[str, Any], no_wait: bool) -> None:
    """Return once the node answers or has ended. The caller follows it from there."""
    _refuse_other_settings(unit, typed)
    client = options.connect()[0]
    render.complain(f"starting {unit.name}")
    code, said = unit.systemctl("start", "--no-block", unit.name)
    if code:
        raise NodectlError(f"`{unit.hint('start')}` failed: {said}")
    status = _await_answer(unit, client)
    click.get_current_context().call_on_close(lambda: _conclude_start(unit, client, no_wait))
    # With 1, a service failed to start, and the node's history says more than we could.
    if status is not None and not (status == "1" and os.path.exists(client._folder.events)):
        why = "its config or flags were refused" if status == "2" else f"status {status}"
        raise NodectlError(
            f"{unit.name} ended at once: {why} (see `{unit.hint('-eu', 'journalctl')}`)",
            2 if status == "2" else 1,
        )


def _await_answer(unit: Unit, client: Client) -> str | None:
    """Return the unit's exit status if it ends before its node answers."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        shown = unit.show("Job", "SubState", "ExecMainStatus")
        with contextlib.suppress(NotRunningError):
            client.status()
            return None
        if not shown["Job"] and shown["SubState"] != "running":
            return shown["ExecMainStatus"]
        time.sleep(0.05)
    raise NodectlError(f"{unit.name} has not brought this node up (see `{unit.hint('status')}`)")


def _refuse_other_settings(unit: Unit, typed: dict[str, Any]) -> None:
    if any(typed.values()):
        raise NodectlError(
            f"this node is run by {unit.name}, which takes no flags"
            " (put them in its config, or use --name for a second node)",
            2,
        )
    config = options.given("config") and options.config()
    paths = config and unitfile.paths_in(unit.show("ExecStart")["ExecStart"])
    if config and paths and not _same(paths.config, config):
        raise NodectlError(
            f"this node is run by {unit.name}, whose config is {paths.config} (change that"
            " with `nodectl systemd install --force`, or use --name for a second node)",
            2,
        )


def _conclude_start(unit: Unit, client: Client, no_wait: bool) -> None:
    """Leave systemd's view of the node the same as the one that `start` reports."""
    with contextlib.suppress(NodectlError):
        try:
            status = client.status()
        except NotRunningError:
            status = None
        if not status or status["stopping"]:
            unit.systemctl("stop", unit.name)  # A failed start leaves nothing, not even a retry.
        elif status["ready"] and not no_wait:
            deadline = time.monotonic() + _READY_PATIENCE
            while unit.show("SubState")["SubState"] == "start" and time.monotonic() < deadline:
                time.sleep(0.02)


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
    if code and unit.show("LoadState")["LoadState"] != "not-found":  # A transient unit is gone.
        render.complain(
            f"`{unit.hint('stop')}` failed, so systemd may start the node again: {said}"
        )


@click.group()
@node_options
def systemd() -> None:
    """Make a systemd unit for this installation and config.

    \b
    Example:
      sudo nodectl systemd install -c /etc/nodectl/nodectl.toml
    """


_user = click.option("--user", is_flag=True, help="For your own systemd, not the machine's.")


def _unit_for(user: bool) -> tuple[Unit, Folder, str, str]:
    """The unit, its node's folder, its config, and its text."""
    name = options.connect()[1].name
    state = options.given("state_dir") or os.environ.get("NODECTL_STATE_DIR")
    # Where this user's commands will look. For root, that is the system's folder in any case.
    per_host = not state and user and os.geteuid() != 0
    folder = _locate.locate(
        name, state or (_locate.user_state() if per_host else _locate.SYSTEM_STATE)
    )
    config = _config_for(name, user)
    unit = Unit(
        "nodectl.service" if name == "default" else f"nodectl@{_escaped(name)}.service", user
    )
    for path in (sys.executable, config, folder.path):
        if re.search(r"[\udc80-\udcff]", path):  # The unit would run, but `systemctl` would fail.
            raise NodectlError(f"{path} is not UTF-8, which systemd needs (rename it)", 2)
    text = unitfile.for_installation(sys.executable, config, folder, user=user, per_host=per_host)
    return unit, folder, config, text


def _config_for(name: str, user: bool) -> str:
    home = f"{_config_home() if user else '/etc'}/nodectl"
    own = f"{home}/{'nodectl' if name == 'default' else name}.toml"
    found = options.config()
    if found and (options.given("config") or os.environ.get("NODECTL_CONFIG")):
        return found
    # A named node does not fall back on the default node's config, with its pinned port.
    standard = (f"{_config_home()}/nodectl/nodectl.toml", "/etc/nodectl/nodectl.toml")
    return own if not found or (name != "default" and found in standard) else found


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
    import shutil

    from msgspec.structs import replace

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
    if config != options.config() and not os.path.exists(config):
        _write(config, unitfile.CONFIG)
    else:
        options.load(replace(options.invocation(folder.name), config=config))
    running = boot.try_lock(folder) is None
    _write(path, content)
    unit.record(folder)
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
