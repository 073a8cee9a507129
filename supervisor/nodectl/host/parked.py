"""Holds open files without a descriptor of them, and does work on the disk in a child.

When a FUSE disk hangs, closing a descriptor of one of its files hangs too, beyond SIGKILL. Each
process that the launcher forks would have to close such descriptors, so the launcher has none.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import time
from collections.abc import Callable

from nodectl.host import ledger, linux


class Parked:
    """An open file that waits in a socket's queue. A lock on it holds while the socket is open."""

    def __init__(self, fd: int) -> None:
        """Take over this descriptor, and close it."""
        receiver, sender = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with receiver, sender:
            socket.send_fds(sender, [b"\0"], [fd])
            number = fcntl.fcntl(receiver, fcntl.F_DUPFD_CLOEXEC, ledger.FIRST_FREE)
        self._socket = socket.socket(fileno=number)
        os.close(fd)

    def fileno(self) -> int:
        return self._socket.fileno()

    def copy(self) -> int:
        """Return a new descriptor of the file, which exec does not close."""
        extras = self._socket.recvmsg(1, socket.CMSG_SPACE(4), socket.MSG_PEEK)[1]
        if not extras:
            raise OSError("no free descriptor")
        return memoryview(extras[0][2]).cast("i")[0]


def in_child(work: Callable[[], bytes | None], *keep: int) -> tuple[int, int]:
    """Fork a child to do the work, with only the descriptors `keep`.

    Return its PID, and a pipe that gets the result and then ends.
    """
    result, to_parent = os.pipe()
    try:
        if (pid := os.fork()) == 0:
            try:
                linux.close_all_but(to_parent, *keep)
                os.write(to_parent, work() or b"")
            finally:
                os._exit(0)
    except OSError:
        os.close(result)
        raise
    finally:
        os.close(to_parent)
    return pid, result


def attempt(work: Callable[[], bytes | None], seconds: float) -> bytes:
    """Return the result of work that may hang, or nothing if that takes longer than this."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError):
        pid, result = in_child(work)
        with open(result, "rb", buffering=0) as pipe:
            found = pipe.read(select.PIPE_BUF) if linux.is_readable(result, seconds) else b""
        os.kill(pid, signal.SIGKILL)
        # Its pipe closes before it is gone, and it must not outlive a launcher that exits next.
        while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(0.001)
        return found
    return b""
