"""Works out the systemd unit for a node, and installs it."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from nodectl.host import procfs
from nodectl.host.folder import Folder
from nodectl.lifecycle import Notify, launch, locate, unitfile
from nodectl.lifecycle.errors import NodectlError
from nodectl.lifecycle.systemd import Unit
from nodectl.lifecycle.target import Target, load_config


class UnitPlan(NamedTuple):
    """A unit and its file's content, with the state folder and the config that it names."""

    unit: Unit
    content: str
    folder: Folder
    config: str


def plan(target: Target, *, user: bool) -> UnitPlan:
    """The unit that runs this node from this installation. With `user`, for the user's systemd."""
    name = target.folder.name
    state = target.state_dir_option or os.environ.get("NODECTL_STATE_DIR")
    # The unit must use the folder where this user's commands look. Root's look in the system's.
    per_host = not state and user and os.geteuid() != 0
    folder = locate.locate(
        name, state or (locate.user_state() if per_host else locate.SYSTEM_STATE)
    )
    config = _config_for(target, user)
    for path in (sys.executable, config, folder.path):
        if re.search(r"[\udc80-\udcff]", path):  # The unit would run, but `systemctl` would fail.
            raise NodectlError(f"{path} is not UTF-8, which systemd needs (rename it)", 2)
    unit = "nodectl.service" if name == "default" else f"nodectl@{_escaped(name)}.service"
    text = unitfile.for_installation(sys.executable, config, folder, user=user, per_host=per_host)
    return UnitPlan(Unit(unit, user, os.geteuid()), text, folder, config)


def install(
    target: Target,
    planned: UnitPlan,
    *,
    force: bool,
    notify: Notify,
    on_written: Callable[[str], None],
) -> bool:
    """Write the unit, and a config if there is none. Return whether the node is running now."""
    unit, content, folder, config = planned
    units = f"{_config_home()}/systemd/user" if unit.user else "/etc/systemd/system"
    path = f"{units}/{unit.name}"
    if not shutil.which("systemctl"):
        raise NodectlError("there is no systemctl on this machine")
    if not unit.user and os.geteuid():
        raise NodectlError("only root can install a unit for the machine (use sudo, or --user)")
    if os.path.exists(path) and procfs.read_file(path) != os.fsencode(content) and not force:
        raise NodectlError(f"{path} exists and differs (replace it with --force)")
    if config != target.config() and not os.path.exists(config):
        _write(config, unitfile.CONFIG)
        on_written(config)
    else:
        load_config(replace(target.invocation(), config=config))
    with contextlib.ExitStack() as descriptors:
        running = launch.take_lock(folder, descriptors) is None
        _write(path, content)
        on_written(path)
        unit.record(folder)
    code, said = unit.systemctl("daemon-reload")
    if code:
        notify(f"systemd has not read it yet: {said}")
    return running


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
