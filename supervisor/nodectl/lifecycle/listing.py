"""The nodes on this machine, for `list` and for a command that was given the wrong one."""

import os
import shlex
from typing import TypedDict

from nodectl.core import text
from nodectl.host.folder import Folder
from nodectl.lifecycle import describe, locate, owners, status
from nodectl.lifecycle.answers import Status
from nodectl.lifecycle.errors import NodectlError, NotRunningError

_TIMEOUT = 3.0


class Listed(TypedDict):
    """One node. `status` is None unless its daemon answered."""

    name: str
    state: str
    owner: str
    state_dir: str
    status: Status | None


def nodes(state_dir: str | None) -> list[Listed]:
    return [_listed(folder) for folder in locate.every(state_dir)]


def _listed(folder: Folder) -> Listed:
    found = None
    try:
        state = describe.state(found := status.ask(folder, _TIMEOUT))
    except NotRunningError:
        state = {1: "unsupervised", 3: "not running", 4: "not stopped"}[
            status.without_daemon(folder)[0]
        ]
    except NodectlError:
        state = "no answer"
    owner = owners.user_name(os.geteuid() if (uid := owners.uid_of(folder)) is None else uid)
    return Listed(name=folder.name, state=state, owner=owner, state_dir=folder.path, status=found)


def others_running(asked: Folder, state_dir: str | None) -> str | None:
    """A line that names the nodes that run, for when the one that was asked for does not."""
    others = [f for f in locate.every(state_dir) if f.path != asked.path and locate.is_running(f)]
    if not others:
        return None
    choices = [_options_for(folder, state_dir) for folder in others]
    count = "1 other node is" if len(others) == 1 else f"{len(others)} other nodes are"
    return text.printable(f"{count} running: {text.listing(choices)} (see `nodectl list`)")


def _options_for(folder: Folder, state_dir: str | None) -> str:
    options = f"--name {folder.name}"
    if locate.locate(folder.name, state_dir).path != folder.path:
        options += f" --state-dir {shlex.quote(os.path.dirname(folder.path))}"
    return options
