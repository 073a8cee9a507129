"""The one source of the systemd units. `make generated` writes those in `systemd/` from it."""

import os
import re
import sys
from collections.abc import Sequence

from nodectl.host.folder import Folder

_UNIT = """\
[Unit]
Description=nodectl node {name}
{network}StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={command} run {options}
ExecReload={command} reload {options}
{environment}
# nodectl restarts services itself, so this is for its own death. Exit code 2 is a bad config,
# and 4 a process that outlasted SIGKILL: trying again would help with neither.
Restart=on-failure
RestartSec=5
RestartPreventExitStatus=2 4
WatchdogSec=60

# nodectl extends these for as long as a start or a drain may take.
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
_NETWORK = "Wants=network-online.target\nAfter=network-online.target\n"
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

CONFIG = """\
[node]
# Pinned, so that whatever polls /readyz and /metrics finds them after every start.
http = "127.0.0.1:8780"

[ray]
head = true
"""


def _render(command: str, name: str, config: str, state: str, path: str, user: bool) -> str:
    # Without User=, a system unit has no HOME, where Ray keeps its token.
    environment = ([] if user else ["User=root"]) + ([f"Environment={path}"] if path else [])
    return _UNIT.format(
        name=name,
        command=command,
        options=f"--name {name} --config {config} --state-dir {state}",
        environment="".join(f"{line}\n" for line in environment),
        network="" if user else _NETWORK,
        target="default.target" if user else "multi-user.target",
    )


def _quoted(word: str, *, expands: bool = True) -> str:
    """See "Command lines" in systemd.service(5)."""
    word = word.replace("%", "%%").replace("$", "$$" if expands else "$")
    if re.fullmatch(r"[\w@%$+=:,./-]+", word):
        return word
    word = word.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + re.sub(r"[\x00-\x1f]", lambda found: f"\\x{ord(found[0]):02x}", word) + '"'


def for_installation(
    program: Sequence[str], name: str, config: str, folder: Folder, user: bool
) -> str:
    # systemd refuses quotes and backslashes in a program's path, and expands no "$" there.
    plain = not re.search(r"""["'\\$\x00-\x1f]""", program[0])
    words = program if plain else ["/usr/bin/env", *program]
    path = _quoted(f"PATH={os.path.dirname(program[0])}:{_SYSTEM_PATH}", expands=False)
    state = _quoted(os.path.dirname(folder.path))
    return _render(" ".join(map(_quoted, words)), name, _quoted(config), state, path, user)


def shipped() -> dict[str, str]:
    """The files of `systemd/`, for a nodectl in /usr/local/bin or /usr/bin."""
    state = "/var/lib/nodectl"
    return {
        "nodectl.service": _render(
            "nodectl", "default", "/etc/nodectl/nodectl.toml", state, "", False
        ),
        "nodectl@.service": _render("nodectl", "%i", "/etc/nodectl/%i.toml", state, "", False),
        "nodectl.toml": CONFIG,
    }


if __name__ == "__main__":
    for file_name, content in shipped().items():
        with open(os.path.join(sys.argv[1], file_name), "w") as file:
            file.write(content)
