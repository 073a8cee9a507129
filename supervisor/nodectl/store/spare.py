"""The spare control socket, which works when the state folder is gone or its disk hangs.

Its address is abstract, so no file permission guards it. Each end therefore checks the other.
"""

import os
import socket
import struct
import zlib

from nodectl.host.folder import Folder

_CREDENTIALS = struct.Struct("iII")


def address(folder: Folder) -> str:
    """Return the address. The PID namespace tells apart containers that share a network."""
    path = os.fsencode(folder.path)  # It may be longer than an address can be.
    digest = f"{zlib.crc32(path):08x}{zlib.adler32(path):08x}"
    return f"\0nodectl/control/{_namespace('self')}/{os.geteuid()}/{digest}"


def connect(folder: Folder, timeout: float) -> socket.socket | None:
    """Connect, or return None unless a node of our own user listens."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    if connection.connect_ex(address(folder)) == 0 and peer(connection)[1] == os.geteuid():
        return connection
    connection.close()
    return None


def peer(connection: socket.socket) -> tuple[int, int]:
    """Return the PID and the user of the other end."""
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(found)
    return pid, uid


def may_control(client: socket.socket) -> bool:
    """Return whether a client is our own user, and not in a container that shares our network."""
    pid, uid = peer(client)
    try:
        return uid == os.geteuid() and _namespace(pid) == _namespace("self")
    except OSError:
        return False


def _namespace(pid: int | str) -> int:
    return os.stat(f"/proc/{pid}/ns/pid").st_ino
