"""Finds out whether a TCP port is free, and who holds it."""

import errno
import ipaddress
import socket
import urllib.parse
from collections.abc import Iterable

from nodectl.core import text
from nodectl.core.spec import Probe
from nodectl.linux import Identity, fs, procfs

_LOCAL_NAMES = {"": ("0.0.0.0", "::"), "localhost": ("127.0.0.1", "::1")}


def bind_error(port: int, host: str) -> int | None:
    """Try to bind an IP address, and return the errno or None. A host name is not tried."""
    try:
        version = ipaddress.ip_address(host).version
    except ValueError:
        return None
    try:
        with socket.socket(socket.AF_INET6 if version == 6 else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host, port))
    except OSError as error:
        fs.check_error(error)
        return error.errno
    return None


def is_free(port: int, host: str = "") -> bool:
    """Return False if a socket of this machine has the port. "" stands for any address."""
    hosts = _LOCAL_NAMES.get("" if host == socket.gethostname() else host, [host])
    return all(bind_error(port, one) != errno.EADDRINUSE for one in hosts)


def holders(port: int) -> list[int | None]:
    """Return the PIDs that listen on a port, or else that use it. None is one we cannot see."""
    import psutil  # Imported late: most nodes never need it.

    using = [c for c in psutil.net_connections("tcp") if c.laddr and c.laddr.port == port]
    return [c.pid for c in using if c.status == psutil.CONN_LISTEN] or [
        c.pid for c in using if c.pid
    ]


def describe(pid: int | None) -> str:
    if not (pid and (process := procfs.read(pid))):
        return "a process that this user cannot see"
    return f"pid {pid} ({text.shorten(text.command_line(procfs.argv(process)), 120)})"


def of_probe(probe: Probe | None) -> tuple[int, str] | None:
    """Return the port and the host that a probe connects to, if it does."""
    if probe and probe.kind == "http":
        url = urllib.parse.urlsplit(probe.target[0])
        return url.port or (443 if url.scheme == "https" else 80), url.hostname or ""
    return (
        text.parse_address(probe.target[0])[::-1]
        if probe and probe.kind in ("tcp", "grpc")
        else None
    )


def foreign_holder(port: int, keepers: Iterable[Identity]) -> str | None:
    """Describe the process that holds a port. None if it is free, or held below these keepers."""
    found = holders(port)
    ours = {process.pid for keeper in keepers for process in procfs.descendants(keeper[0])}
    return describe(found[0]) if found and ours.isdisjoint(found) else None
