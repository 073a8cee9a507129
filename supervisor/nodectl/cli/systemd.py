"""`systemd print` and `systemd install`: make a unit for the node."""

import contextlib
import os
import pwd
import re
import shutil
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple

import click
from msgspec.structs import replace

from nodectl.cli import options, render
from nodectl.cli.options import node_options
from nodectl.control import launch, locate, users
from nodectl.control import unit as unitfile
from nodectl.control.errors import NodectlError, Notify
from nodectl.control.systemd import Unit
from nodectl.control.target import Target, load_config
from nodectl.host.folder import SYSTEM_STATE, Folder
from nodectl.linux import fs


class UnitPlan(NamedTuple):
    """A unit and its file's content, with the state folder and the config that it names."""

    unit: Unit
    content: str
    folder: Folder
    config: str
    account: pwd.struct_passwd | None
    """The user of `--run-as`."""


def plan(target: Target, *, user: bool, run_as: str | None = None) -> UnitPlan:
    """The unit that runs this node from this installation. With `user`, for the user's systemd."""
    if user and run_as is not None:
        raise NodectlError("--run-as is for the machine's units, so it cannot go with --user", 2)
    name, account = target.folder.name, None if run_as is None else _account(run_as)
    state = target.state_dir_option or os.environ.get("NODECTL_STATE_DIR")
    # The unit must use the folder where this user's commands look. Root's look in the system's.
    per_host = not state and user and os.geteuid() != 0
    folder = locate.locate(name, state or (locate.user_state() if per_host else SYSTEM_STATE))
    per_host = per_host and folder.path.endswith(f"/{socket.gethostname()}/{name}")
    config = _config_for(target, user)
    for path in (sys.executable, config, folder.path):
        if re.search(r"[\udc80-\udcff]", path):  # The unit would run, but `systemctl` would fail.
            raise NodectlError(f"{path} is not UTF-8, which systemd needs (rename it)", 2)
    unit = "nodectl.service" if name == "default" else f"nodectl@{_escaped(name)}.service"
    owner = None if user else account.pw_name if account else "root"
    text = unitfile.for_installation(
        sys.executable, config, folder, run_as=owner, per_host=per_host
    )
    return UnitPlan(Unit(unit, user, os.geteuid()), text, folder, config, account)


def _account(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, ValueError, OverflowError):
        raise NodectlError(f"there is no user {user!r} (add one with useradd)", 2) from None


def install_unit(
    target: Target,
    planned: UnitPlan,
    *,
    force: bool,
    notify: Notify,
    on_written: Callable[[str], None],
) -> bool:
    """Write the unit, and a config if there is none. Return whether the node is running now."""
    unit, content, folder, config, account = planned
    units = f"{_config_home()}/systemd/user" if unit.user else "/etc/systemd/system"
    path = f"{units}/{unit.name}"
    if not shutil.which("systemctl"):
        raise NodectlError("there is no systemctl on this machine")
    if not unit.user and os.geteuid():
        raise NodectlError("only root can install a unit for the machine (use sudo, or --user)")
    if not force and os.path.exists(path) and fs.read(path) != os.fsencode(content):
        raise NodectlError(f"{path} exists and differs (replace it with --force)")
    if config != target.config() and not os.path.exists(config):
        _write(config, unitfile.CONFIG)
        on_written(config)
    else:
        invocation = target.invocation()
        load_config(replace(invocation, config=config, link=None))
        if invocation.link and config == target.config():
            notify(f"the unit will not follow {invocation.link} (for that, -c {invocation.config})")
    if account:
        _check_rights(account, config)
    _make_folder(folder, account)
    with contextlib.ExitStack() as descriptors:
        with _acting_as(account):
            running = launch.take_lock(folder, descriptors) is None
        _write(path, content)
        on_written(path)
        with _acting_as(account):
            unit.record(folder)
    code, said = unit.systemctl("daemon-reload")
    if code:
        notify(f"systemd has not read it yet: {said}")
    return running


def _acting_as(account: pwd.struct_passwd | None) -> contextlib.AbstractContextManager[None]:
    return users.acting_as(account) if account else contextlib.nullcontext()


def _check_rights(account: pwd.struct_passwd, config: str) -> None:
    """Raise if the unit would fail because its user cannot read this installation or the config."""
    with users.acting_as(account):
        for path in (sys.executable, __file__, config):
            if not os.access(path, os.R_OK, effective_ids=True):
                raise NodectlError(
                    f"{account.pw_name} cannot read {path}"
                    " (change its mode or that of a folder above it, or move it)",
                    2,
                )


def _make_folder(folder: Folder, account: pwd.struct_passwd | None) -> None:
    """Make sure that the state folder, if there is one, belongs to the node's user."""
    uid = account.pw_uid if account else os.geteuid()
    if (owner := users.uid_of(folder)) not in (None, uid):
        # No chown: the folder holds one user's secrets, and commands that the other would run.
        raise NodectlError(
            f"{folder.path} is {fs.user_name(owner or 0)}'s, and the node is to run as"
            f" {fs.user_name(uid)} (stop the node, and move that folder away)"
        )
    if account and owner is None:
        if not os.path.isdir(parent := os.path.dirname(folder.path)):
            os.makedirs(parent)
            os.chmod(parent, 0o755)  # Whatever root's umask is.
        os.mkdir(folder.path, 0o700)
        os.chown(folder.path, uid, account.pw_gid, follow_symlinks=False)


def _config_for(target: Target, user: bool) -> str:
    """The config that the unit is to name. It may not exist yet."""
    name, found = target.folder.name, target.config()
    if found and target.named_config():
        return found
    home = f"{_config_home() if user else '/etc'}/nodectl"
    own = f"{home}/{'nodectl' if name == 'default' else name}.toml"
    # A named node does not fall back on the default node's config, whose port would clash.
    standard = (f"{_config_home()}/nodectl/nodectl.toml", "/etc/nodectl/nodectl.toml")
    return own if not found or (name != "default" and found in standard) else found


def _escaped(name: str) -> str:
    return "".join(c if c.isascii() else "".join(f"\\x{b:02x}" for b in c.encode()) for c in name)


def _config_home() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


def _write(path: str, content: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(f"{path}.tmp", "wb") as file:
        file.write(os.fsencode(content))
    os.replace(f"{path}.tmp", path)


@click.group()
@node_options
def systemd() -> None:
    """Make a systemd unit for this installation and config.

    \b
    Example:
      sudo nodectl systemd install -c /etc/nodectl/nodectl.toml
    """


_user = click.option("--user", is_flag=True, help="For your own systemd, not the machine's.")
_run_as = click.option("--run-as", metavar="USER", help="Run the machine's node as this user.")


@systemd.command("print")
@_user
@_run_as
@node_options
def print_unit(user: bool, run_as: str | None) -> None:
    """Print the unit.

    \b
    Example:
      nodectl systemd print --name gpu -c gpu.toml
    """
    click.echo(plan(options.any_target(), user=user, run_as=run_as).content, nl=False)


@systemd.command()
@_user
@_run_as
@click.option("--force", is_flag=True, help="Replace a unit that differs.")
@node_options
def install(user: bool, run_as: str | None, force: bool) -> None:
    """Write the unit, and a config if there is none. It is not started.

    From then on, `nodectl start` and `nodectl stop` go through systemd.

    \b
    Example:
      nodectl systemd install --user
      sudo nodectl systemd install --run-as ray
    """
    target = options.any_target()
    planned = plan(target, user=user, run_as=run_as)
    running = install_unit(
        target,
        planned,
        force=force,
        notify=render.complain,
        on_written=lambda path: render.say(f"wrote {path}"),
    )
    first = "If systemd does not run the node yet, `nodectl stop` it first. " if running else ""
    render.say(f"{first}Start it now and at boot with `{planned.unit.hint('enable --now')}`.")
