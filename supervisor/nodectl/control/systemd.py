"""Finds the systemd unit that runs a node, and starts and stops the node through it."""

import contextlib
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from nodectl.control import errors, users
from nodectl.control.connection import Connection
from nodectl.control.errors import NodectlError, Notify, NotRunningError
from nodectl.control.target import Flags, Target
from nodectl.core.answers import Message
from nodectl.host import folder as state_folder
from nodectl.host.folder import Folder
from nodectl.linux import fs, procfs

_START_TIMEOUT = 150.0
_READY_TIMEOUT = 10.0
_SYSTEMCTL_TIMEOUT = 150.0
_UNIT_NAME = re.compile(r"(?!-)[\w:@.\\-]+\.service")
_AS_USER = """
import os, sys
uid, gid, *groups = map(int, sys.argv[1].split())
os.setgroups(groups); os.setgid(gid); os.setuid(uid)
os.execvp(sys.argv[2], sys.argv[2:])
"""


class Unit(NamedTuple):
    """A service unit, of the machine's systemd or of a user's."""

    name: str
    user: bool
    uid: int
    """The user whose systemd has the unit, if `user` is set."""

    def systemctl(self, *words: str) -> tuple[int, str]:
        """Run systemctl. Return its exit code, and its output or else its error message."""
        import subprocess

        argv = ["systemctl", *(["--user"] if self.user else []), "--no-ask-password", *words]
        env = dict(os.environ)
        if self.user and self.uid != os.geteuid():
            # `subprocess.run(user=...)` would fork, and beside gRPC's threads such a child may
            # crash. So the user is changed after an exec.
            ids = " ".join(map(str, [self.uid, *users.groups_of(self.uid)]))
            argv = [sys.executable, "-I", "-S", "-c", _AS_USER, ids, *argv]
            env = {"PATH": env.get("PATH", os.defpath)}
        if self.user:  # cron and su do not set it.
            env.setdefault("XDG_RUNTIME_DIR", f"/run/user/{self.uid}")
        try:
            done = subprocess.run(
                argv,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=env,
                check=False,
                timeout=_SYSTEMCTL_TIMEOUT,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return 1, str(error)
        return done.returncode, os.fsdecode(done.stderr if done.returncode else done.stdout).strip()

    def show(self, *properties: str) -> dict[str, str]:
        """The values of the unit's properties. All are empty if systemd cannot be asked."""
        code, said = self.systemctl("show", f"--property={','.join(properties)}", self.name)
        lines = [] if code else said.split("\n")
        return dict.fromkeys(properties, "") | dict(line.partition("=")[::2] for line in lines)

    def config(self) -> str | None:
        """Return the config that the unit runs the node with, if nodectl wrote the unit."""
        from nodectl.control import unit as unitfile

        paths = unitfile.paths_in(self.show("ExecStart")["ExecStart"])
        return paths.config if paths else None

    def hint(self, verb: str, program: str = "systemctl") -> str:
        """A command about this unit, for the user to type."""
        return f"{program} {'--user ' if self.user else ''}{verb} {shlex.quote(self.name)}"

    def record(self, folder: Folder) -> None:
        """Record in the state folder that this unit runs the node, for `owner` to find."""
        state_folder.write_json(folder.unit, {"name": self.name, "user": self.user})


def _own_unit() -> str | None:
    """The innermost unit that this process is in."""
    paths = [path for _, kind, path in procfs.own_cgroups() if kind in ("", "name=systemd")]
    names = [name for path in paths for name in path.split("/") if name.endswith(".service")]
    return names[-1] if names else None


def record_own_unit(folder: Folder) -> None:
    """If this process is the main one of a unit, record that the unit runs the node."""
    if started := os.environ.get("SYSTEMD_EXEC_PID"):
        is_main = started == str(os.getpid())
    else:  # Before systemd 248.
        is_main = "INVOCATION_ID" in os.environ and "NOTIFY_SOCKET" in os.environ
    if is_main and (name := _own_unit()):
        Unit(name, os.environ.get("MANAGERPID", "1") != "1", os.geteuid()).record(folder)


def owner(folder: Folder, notify: Notify) -> Unit | None:
    """The unit that runs this node, if systemd still has it."""
    if not errors.disk_answers(folder.path):
        return None
    try:
        record = state_folder.read_json(folder.unit) or {}
        unit = Unit(str(record["name"]), bool(record["user"]), os.stat(folder.path).st_uid)
    except state_folder.UnreadableError as error:
        from nodectl.store.files import set_aside

        notify(
            f"{folder.unit} {error}; it is set aside as {set_aside(folder.unit)}. If systemd"
            " runs this node, use `systemctl start`, which writes it again"
        )
        return None
    except (KeyError, OSError):
        return None
    if not _UNIT_NAME.fullmatch(unit.name):
        return None
    from nodectl.control import unit as unitfile
    from nodectl.host.trees import MARKER

    if unit.name == _own_unit() and MARKER not in os.environ:
        # This is the unit's ExecStop= or the like. systemd waits for it, so asking would deadlock.
        return None
    shown = unit.show("LoadState", "ExecStart", "User")
    if shown["LoadState"] in ("", "not-found"):
        return None
    # The node's owner wrote the record, and must not get root to stop a unit of someone else.
    theirs = (str(unit.uid), fs.user_name(unit.uid))
    if not unit.user and unit.uid and shown["User"] not in theirs:
        return None
    paths = unitfile.paths_in(shown["ExecStart"])
    return None if paths and not _same(paths.folder, folder.path) else unit


def _same(path: str, other: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)


@contextlib.contextmanager
def starting_unit(
    unit: Unit, target: Target, flags: Flags, wait: bool, notify: Notify
) -> Iterator[None]:
    """Start the unit, and enter the block once its node answers or has ended.

    The block waits for the node. After it, the unit's state is made to match the outcome.
    """
    _refuse_other_settings(unit, target, flags)
    daemon = Connection(target.folder)
    notify(f"starting {unit.name}")
    code, said = unit.systemctl("start", "--no-block", unit.name)
    if code:
        remedy = " (use sudo)" if os.geteuid() and not unit.user else ""
        raise NodectlError(f"`{unit.hint('start')}` failed: {said}{remedy}")
    status = _await_answer(unit, daemon)
    try:
        # Status 1 means that a service failed to start, which the node's history explains better.
        if status is not None and not (status == "1" and os.path.exists(target.folder.events)):
            why = "its config or flags were refused" if status == "2" else f"status {status}"
            raise NodectlError(
                f"{unit.name} ended at once: {why} (see `{unit.hint('-eu', 'journalctl')}`)",
                2 if status == "2" else 1,
            )
        yield
    finally:
        _conclude_start(unit, daemon, wait)


def _await_answer(unit: Unit, daemon: Connection) -> str | None:
    """Wait until the node answers. If the unit ends first, return its exit status."""
    deadline = time.monotonic() + _START_TIMEOUT
    while time.monotonic() < deadline:
        shown = unit.show("Job", "SubState", "ExecMainStatus")
        with contextlib.suppress(NotRunningError):
            daemon.status()
            return None
        if not shown["Job"] and shown["SubState"] != "running":
            return shown["ExecMainStatus"]
        time.sleep(0.05)
    raise NodectlError(f"{unit.name} has not brought this node up (see `{unit.hint('status')}`)")


def _refuse_other_settings(unit: Unit, target: Target, flags: Flags) -> None:
    if any(flags):
        raise NodectlError(
            f"this node is run by {unit.name}, which takes no flags"
            " (put them in its config, or use --name for a second node)",
            2,
        )
    config = target.config_option and target.config()
    if config and (own := unit.config()) and not _same(own, config):
        raise NodectlError(
            f"this node is run by {unit.name}, whose config is {own} (change that"
            " with `nodectl systemd install --force`, or use --name for a second node)",
            2,
        )


def _conclude_start(unit: Unit, daemon: Connection, wait: bool) -> None:
    """Stop the unit if its node failed to start. If the node is ready, wait until the unit is."""
    with contextlib.suppress(NodectlError):
        try:
            status = daemon.status()
        except NotRunningError:
            status = None
        if not status or status["stopping"]:
            unit.systemctl("stop", unit.name)  # This also cancels a pending restart.
        elif status["ready"] and wait:
            deadline = time.monotonic() + _READY_TIMEOUT
            while unit.show("SubState")["SubState"] == "start" and time.monotonic() < deadline:
                time.sleep(0.02)


@contextlib.contextmanager
def stopping_unit(daemon: Connection, notify: Notify) -> Iterator[Connection]:
    """Stop the node's unit too, if it has one, so that no restart policy undoes a stop.

    The block must stop the node through the connection that it is given.
    """
    if not (unit := owner(daemon.folder, notify)):
        yield daemon
        return
    told = False

    def tell_systemd(message: Message) -> None:
        # The first message shows that the daemon has accepted our stop. Any earlier, systemd's
        # SIGTERM would begin a stop of its own, with the configured deadlines and not ours.
        nonlocal told
        if not told:
            told = True
            unit.systemctl("stop", "--no-block", unit.name)
        daemon.on_message(message)

    try:
        yield Connection(daemon.folder, tell_systemd)
    except NodectlError:
        _stop_unit(unit, notify)  # The unit may be waiting to restart the node.
        raise
    _stop_unit(unit, notify)


def _stop_unit(unit: Unit, notify: Notify) -> None:
    code, said = unit.systemctl("stop", unit.name)
    # systemctl also fails if a transient unit is gone, or if this user may not stop the unit.
    # Both are harmless if the unit has ended with its node.
    if code and not _comes_to_rest(unit):
        notify(f"`{unit.hint('stop')}` failed, so systemd may start the node again: {said}")


def _comes_to_rest(unit: Unit) -> bool:
    deadline = time.monotonic() + _READY_TIMEOUT
    while (state := unit.show("ActiveState")["ActiveState"]) in ("active", "deactivating"):
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    return state in ("inactive", "failed")
