"""Passes a `Handover` to a launcher or a daemon that is being started."""

import json
import os
from typing import NoReturn

from nodectl.host import linux
from nodectl.host.protocol import Handover

VARIABLE = "NODECTL_HANDOVER"
_LONGEST = 64 << 10


def pack(handover: Handover) -> tuple[str, list[int]]:
    """Return the value of `VARIABLE`, and the descriptors that must be inherited with it.

    A variable holds 128 KiB at most, so a long handover is put in a file, and the value is the
    number of its descriptor. A short one is not, so that nodectl 0.1 can be gone back to.
    """
    text, fds = json.dumps(handover), [*handover["fds"].values(), *handover["fifos"].values()]
    if len(text) <= _LONGEST:
        return text, fds
    fd = linux.nameless_file("handover", handover["folder"])
    with open(fd, "w", closefd=False) as file:
        file.write(text)
    return str(fd), [*fds, fd]


def unpack() -> Handover:
    value = os.environ.pop(VARIABLE)
    if value.isdigit():
        with open(int(value)) as file:
            file.seek(0)
            value = file.read()
    handover: Handover = json.loads(value)
    return handover


def command(python: str, module: str, handover: Handover) -> list[str]:
    return [python, "-P", "-m", module, handover["folder"]]


def execute(python: str, module: str, handover: Handover) -> NoReturn:
    """Replace this process by a launcher or a daemon. Blocked signals wait for it."""
    value, fds = pack(handover)
    for fd in fds:
        os.set_inheritable(fd, True)
    os.execve(python, command(python, module, handover), {**os.environ, VARIABLE: value})
