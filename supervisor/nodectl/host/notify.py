"""sd_notify in both directions: to systemd above us, and from services below us."""

import contextlib
import os
import socket
import struct

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_CREDENTIALS = struct.Struct("iII")


def tell_systemd(text: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        if text.startswith("STATUS="):  # A quoted line of a service must not become a command.
            text = " ".join(text.replace("\0", " ").split())
        data = text.encode(errors="replace")
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as sender:
            sender.sendto(data, "\0" + address[1:] if address[0] == "@" else address)


def watchdog_period() -> float | None:
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 1e6 if ours and microseconds.isdigit() else None


class Listener:
    """A service's NOTIFY_SOCKET. It is abstract, since the service may not see our folder."""

    def __init__(self, uid: int) -> None:
        self._uids = {uid, os.geteuid()}
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.socket.bind("")
        self.address = "@" + self.socket.getsockname()[1:].decode()

    def receive(self) -> list[bytes]:
        """Return the lines of the next message, unless another user sent it."""
        # There is room for the credentials alone, so the kernel closes any descriptor sent along.
        data, extras, _, _ = self.socket.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
        _, uid, _ = _CREDENTIALS.unpack(extras[0][2])
        return data.split(b"\n") if uid in self._uids else []
