"""systemd's protocols: sd_notify in both directions, and priorities for the journal."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Collection, Iterator

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_CREDENTIALS = struct.Struct("iII")
_MOST_AT_ONCE = 1024


def tell_systemd(text: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        if text.startswith("STATUS="):  # A newline in quoted output would start a new command.
            text = " ".join(text.replace("\0", " ").split())
        data = text.encode(errors="replace")
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as sender:
            sender.sendto(data, "\0" + address[1:] if address[0] == "@" else address)


def watchdog_period() -> float | None:
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 1e6 if ours and microseconds.isdigit() else None


def listen(uid: int) -> tuple[socket.socket, str]:
    """Return a service's NOTIFY_SOCKET, which this user owns, and its address.

    It is abstract, since the service may not see our folder.
    """
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    listener.bind("")
    with contextlib.suppress(PermissionError):
        os.fchown(listener.fileno(), uid, -1)
    return listener, "@" + listener.getsockname()[1:].decode()


def signal_arrivals(fd: int) -> None:
    """Have each message to this socket send us SIGIO."""
    fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def receive(fd: int, uids: Collection[int]) -> Iterator[list[bytes]]:
    """Yield the lines of each waiting message that one of these users has sent."""
    listener = socket.socket(fileno=fd)  # Not a copy, for which no descriptor may be free.
    try:
        for _ in range(_MOST_AT_ONCE):
            try:
                # With room for the credentials alone, the kernel closes any descriptor sent along.
                data, extras, _, _ = listener.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
            except BlockingIOError:
                return
            if _CREDENTIALS.unpack(extras[0][2])[1] in uids:
                yield data.split(b"\n")
    finally:
        listener.detach()


ERROR, WARNING, INFO = 3, 4, 6


def stderr_is_journal() -> bool:
    """Return whether stderr is systemd's journal. JOURNAL_STREAM alone may just be inherited."""
    found = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"


def priority_prefix(priority: int) -> str:
    """Return the sd-daemon(3) prefix for a line on stderr, or "" if that is not the journal."""
    return f"<{priority}>" if stderr_is_journal() else ""
