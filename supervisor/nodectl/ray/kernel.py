"""What the kernel can tell of processes that are not our children, and of new files."""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import struct
from collections.abc import Callable, Iterator

from nodectl.engine import shortage
from nodectl.host import cgroups, linux, procfs
from nodectl.host.protocol import Identity

_IN_CREATE, _IN_Q_OVERFLOW = 0x100, 0x4000
_INOTIFY_EVENT = struct.Struct("=4xI4xI")
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")
_POLL = 2.0

_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def new_files(folder: str, take: Callable[[str | None], None]) -> Iterator[bool]:
    """Pass the path of each new file to `take`, or None if some were missed.

    Yields False if that cannot be done, as when the user has no inotify instance left.
    """
    fd, loop = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), asyncio.get_running_loop()

    def read() -> None:
        with contextlib.suppress(BlockingIOError):
            data, offset = os.read(fd, 1 << 16), 0
            while offset < len(data):
                mask, size = _INOTIFY_EVENT.unpack_from(data, offset)
                offset += _INOTIFY_EVENT.size + size
                name = os.fsdecode(data[offset - size : offset].rstrip(b"\0"))
                take(None if mask & _IN_Q_OVERFLOW else f"{folder}/{name}")

    with contextlib.ExitStack() as stack:
        if fd >= 0:
            stack.callback(os.close, fd)
        if works := fd >= 0 and _libc.inotify_add_watch(fd, os.fsencode(folder), _IN_CREATE) >= 0:
            loop.add_reader(fd, read)
            stack.callback(loop.remove_reader, fd)
        yield works


async def exit_status(identity: Identity) -> int | None:
    """Wait for a process to end. Return its exit code or the negative of its signal, if known."""
    try:
        pidfd = linux.pidfd_open(identity[0])
    except OSError:  # It is gone, the kernel is older than 5.3, or a filter forbids the call.
        while _may_live(identity):
            await asyncio.sleep(_POLL)
        return None
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    try:
        if not _may_live(identity):
            return None
        loop.add_reader(pidfd, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(pidfd)
        for _ in range(20):  # The status is there once the parent has reaped the process.
            info = bytearray(_PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
            mask, status = _PIDFD_INFO.unpack(info)
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
            await asyncio.sleep(0.01)
    except OSError:  # Before Linux 6.15.
        pass
    finally:
        os.close(pidfd)
    return None


def _may_live(identity: Identity) -> bool:
    """With no descriptor free, every process seems to be gone."""
    return bool(procfs.find(identity) or shortage.current())


def oom_kills(cgroup: str | None) -> int:
    """Return the count of OOM kills in the cgroup if it keeps one, and else on the machine."""
    own = procfs.read_file(f"{cgroup}/memory.events") if cgroup else b""
    return cgroups.counter(own or procfs.read_file("/proc/vmstat"), "oom_kill")
