"""The text of the systemd units. `make generated` writes the files in `systemd/` from it."""

import os
import re
import sys
from typing import NamedTuple

from nodectl.host.folder import Folder

_UNIT = """\
[Unit]
Description=nodectl node {name}
{network}StartLimitIntervalSec=0

[Service]
Type=notify
SyslogIdentifier=nodectl
ExecStart={command} run {options}
ExecReload={command} reload {options}
{environment}
# nodectl restarts services itself, so this is for its own death. Exit code 2 is a bad config,
# and 4 a process that outlasted SIGKILL: trying again would help with neither.
Restart=on-failure
RestartSec=5
RestartPreventExitStatus=2 4
WatchdogSec=60

# nodectl extends these: a start to its --timeout, a stop to the end of its drain and SIGKILL.
TimeoutStartSec=150
TimeoutStopSec=60

# SIGTERM goes to nodectl alone, which stops the rest in order.
KillMode=mixed
Delegate=yes
OOMPolicy=continue
LimitNOFILE=65536
TasksMax=infinity

[Install]
WantedBy={target}
"""
_NETWORK = """\
# When the machine shuts down, the network and its mounts stay until the node has stopped.
Wants=network-online.target
After=network-online.target remote-fs.target
"""
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CONTROL = r"[\x00-\x1f\x7f]"

CONFIG = """\
[node]
# Pinned, so that whatever polls /readyz and /metrics finds them after every start.
http = "127.0.0.1:8780"

[ray]
head = true
"""


def _render(command: str, name: str, config: str, state: str, path: str, run_as: str | None) -> str:
    """Fill in the unit's template. `run_as` is None for a unit of `systemd --user`."""
    user = run_as is None
    # Without User=, a system unit has no HOME, where Ray keeps its token.
    environment = [] if run_as is None else [f"User={run_as.replace('%', '%%')}"]
    environment += [f"Environment={path}"] if path else []
    return _UNIT.format(
        name=name,
        command=command,
        options=f"--name {name} --config {config} --state-dir {state}",
        environment="".join(f"{line}\n" for line in environment),
        network="" if user else _NETWORK,
        target="default.target" if user else "multi-user.target",
    )


def _quoted(word: str, *, expands: bool = True) -> str:
    """Quote a word for a unit file. See "Command lines" in systemd.service(5)."""
    word = word.replace("%", "%%").replace("$", "$$" if expands else "$")
    if re.fullmatch(r"[\w@%$+=:,./-]+", word):
        return word
    word = word.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + re.sub(_CONTROL, lambda found: f"\\x{ord(found[0]):02x}", word) + '"'


def program(python: str) -> list[str]:
    """Return the argv that runs the nodectl installed for this interpreter."""
    script = f"{os.path.dirname(python)}/nodectl"
    # The script's #! line may not work if its path has spaces or other special characters.
    if re.fullmatch(r"[\w@+./-]+", script) and os.path.exists(script):
        return [script]
    # systemd refuses quotes and backslashes in a program's path, and expands no "$" there.
    refused = re.search(rf"""["'\\$]|{_CONTROL}""", python)
    return [
        *(["/bin/sh", "-c", 'exec "$0" "$@"'] if refused else []),
        python,
        "-P",
        "-m",
        "nodectl",
    ]


def for_installation(
    python: str, config: str, folder: Folder, *, run_as: str | None, per_host: bool = False
) -> str:
    """The unit that runs the node in `folder` with this interpreter and config.

    With `per_host`, the state directory ends in the host's name. That is written as %H, so that
    machines which share a home can share the unit.
    """
    state = os.path.dirname(folder.path)
    # On a host without a name, Python sees "(none)" but systemd gives %H a fallback name.
    if per_host and os.path.basename(state) != "(none)":
        state = "%H".join(_quoted(f"{os.path.dirname(state)}/%H").rsplit("%%H", 1))
    else:
        state = _quoted(state)
    path = _quoted(f"PATH={os.path.dirname(python)}:{_SYSTEM_PATH}", expands=False)
    command = " ".join(map(_quoted, program(python)))
    return _render(command, folder.name, _quoted(config), state, path, run_as)


class Paths(NamedTuple):
    """The config and the state folder that a unit names."""

    config: str
    folder: str


def paths_in(exec_start: str) -> Paths | None:
    """The paths in an ExecStart from `systemctl show`, or None unless nodectl wrote that line."""
    found = re.search(
        r" run --name (\S+) --config (/.*) --state-dir (/.*?) ; ignore_errors=", exec_start
    )
    if (
        not found
        or " --" in found[2] + found[3]
        or "$" in "".join(found.groups()).replace("$$", "")
    ):
        return None
    name, config, state = (word.replace("$$", "$") for word in found.groups())
    return Paths(config, f"{state}/{name}")


def shipped() -> dict[str, str]:
    """The files of `systemd/`, for a nodectl in /usr/local/bin or /usr/bin."""
    state = "/var/lib/nodectl"
    return {
        "nodectl.service": _render(
            "nodectl", "default", "/etc/nodectl/nodectl.toml", state, "", "root"
        ),
        "nodectl@.service": _render("nodectl", "%i", "/etc/nodectl/%i.toml", state, "", "root"),
        "nodectl.toml": CONFIG,
    }


if __name__ == "__main__":
    for file_name, content in shipped().items():
        with open(os.path.join(sys.argv[1], file_name), "w") as file:
            file.write(content)
