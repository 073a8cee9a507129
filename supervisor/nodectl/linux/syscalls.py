"""System calls that Python does not wrap, or not in every build."""

import contextlib
import ctypes
import fcntl
import itertools
import os
import resource
import select
import signal
import struct
from collections.abc import Collection, Iterator

# A Python that was built for an old glibc lacks these, as do conda-forge's early 3.11s.
O_PATH: int = getattr(os, "O_PATH", 0o10000000)
F_SETPIPE_SZ = 1031
CLOCK_BOOTTIME = 7

_MFD_CLOEXEC = 1
_PUNCH_HOLE = 3  # With FALLOC_FL_KEEP_SIZE.
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
SYS_CLOSE_RANGE = 436
_SI_KERNEL = 0x80
_SI_QUEUE = -1
_SIGSET_SIZE = 128
_SIGNALFD_INFO = struct.Struct("=I4xi32xi80x")
IN_ATTRIB, IN_CREATE, _IN_Q_OVERFLOW = 0x4, 0x100, 0x4000
_INOTIFY_EVENT = struct.Struct("=4xI4xI")
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")
_ALL_DESCRIPTORS = (1 << 31) - 1

_libc = ctypes.CDLL(None, use_errno=True)
# Looked up once, here, and not in every keeper.
prctl, syscall, _signal = _libc.prctl, _libc.syscall, _libc.signal
_sigprocmask = _libc.sigprocmask


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def become_subreaper() -> None:
    """Have orphaned descendants reparented to this process."""
    _checked(prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0))


def set_name(name: str) -> None:
    prctl(PR_SET_NAME, name.encode(), 0, 0, 0)


def forbid_core_dump() -> None:
    prctl(PR_SET_DUMPABLE, ctypes.c_ulong(0), 0, 0, 0)


@contextlib.contextmanager
def files_as(uid: int, gid: int) -> Iterator[None]:
    """Access files as this user and group, in this thread alone. Switching needs root."""
    earlier = _libc.setfsgid(gid), _libc.setfsuid(uid)
    try:
        yield
    finally:
        _libc.setfsuid(earlier[1])
        _libc.setfsgid(earlier[0])


def pidfd_open(pid: int) -> int:
    return _checked(syscall(_SYS_PIDFD_OPEN, pid, 0))


def pidfd_send_signal(pidfd: int, signum: int) -> None:
    _checked(syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, int(signum), None, 0))


def pidfd_wait_status(pidfd: int) -> int | None:
    """Return a process's status once its parent has reaped it. Raises OSError before Linux 6.15."""
    info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    mask, status = _PIDFD_INFO.unpack(info)
    return status if mask & _PIDFD_INFO_EXIT else None


def inotify_open() -> int:
    return _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def inotify_watch(fd: int, folder: str, events: int) -> int:
    """Return the watch's positive number, which is the same for the same folder."""
    return _checked(_libc.inotify_add_watch(fd, os.fsencode(folder), events))


def read_inotify(fd: int) -> Iterator[str | None]:
    """Yield the name in each waiting event, or None where the kernel has dropped some."""
    with contextlib.suppress(BlockingIOError):
        data, offset = os.read(fd, 1 << 16), 0
        while offset < len(data):
            mask, size = _INOTIFY_EVENT.unpack_from(data, offset)
            offset += _INOTIFY_EVENT.size + size
            name = os.fsdecode(data[offset - size : offset].rstrip(b"\0"))
            yield None if mask & _IN_Q_OVERFLOW else name


def nameless_file(name: str, folder: str) -> int:
    """Open a memfd or, where that is refused, an unlinked file in `folder`."""
    if hasattr(_libc, "memfd_create"):  # Since glibc 2.27.
        with contextlib.suppress(OSError):
            return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))
    path = f"{folder}/{name}.{os.getpid()}.tmp"
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    os.unlink(path)
    return fd


def punch_hole(fd: int, length: int) -> None:
    """Free the start of a file. It then reads as zeros."""
    _checked(_libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_long(0), ctypes.c_long(length)))


def close_all_but(*keep: int) -> None:
    """Close every descriptor above standard error, except those in `keep`."""
    for low, high in gaps_between(keep):
        close_range(low, high)


def gaps_between(keep: Collection[int]) -> list[tuple[int, int]]:
    """Return the inclusive ranges of descriptors above standard error that are not in `keep`."""
    bounds = sorted({2, *keep, _ALL_DESCRIPTORS})
    return [(a + 1, b - 1) for a, b in itertools.pairwise(bounds) if 2 <= a < b - 1]


def close_range(low: int, high: int) -> None:
    if syscall(SYS_CLOSE_RANGE, low, high, 0) == 0:
        return
    # Before Linux 5.9. Of a long range, close only the open ones: Docker's limit is a billion.
    few = high - low < 256
    for fd in range(low, high + 1) if few else map(int, os.listdir("/proc/self/fd")):
        if low <= fd <= high:
            os.closerange(fd, fd + 1)


def is_readable(fd: int, seconds: float = 0.0) -> bool:
    poll = select.poll()  # `select` fails on descriptors from 1024 on.
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def shrink_pipe(fd: int) -> None:
    """Give a pipe the smallest buffer: the kernel limits the total of a user's pipe buffers."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, F_SETPIPE_SZ, 1)


def get_limit(number: int) -> tuple[int, int]:
    """Return an rlimit, with -1 for no limit. Python's own value for that changed in 3.15."""
    soft, hard = (-1 if v == resource.RLIM_INFINITY else v for v in resource.getrlimit(number))
    return soft, hard


def set_limit(number: int, soft: int, hard: int) -> None:
    """Set an rlimit. -1 stands for no limit."""
    soft, hard = (resource.RLIM_INFINITY if value == -1 else value for value in (soft, hard))
    resource.setrlimit(number, (soft, hard))


def raise_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def reset_signals(keep: Collection[int]) -> None:
    """Unblock all signals, and reset those not in `keep`: exec keeps the mask and SIG_IGN."""
    for signum in _CATCHABLE:
        if signum not in keep:
            _signal(signum, None)  # SIG_DFL. The signal module takes ten times as long.
    mask_signals(signal.SIG_SETMASK, bytes(_SIGSET_SIZE))


_CATCHABLE = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))


def signal_set(signums: Collection[int]) -> bytes:
    mask = ctypes.create_string_buffer(_SIGSET_SIZE)
    for signum in signums:
        _checked(_libc.sigaddset(mask, int(signum)))
    return mask.raw


def mask_signals(how: int, signums: bytes) -> None:
    """Set the mask. `signal.pthread_sigmask` lists the old one, which takes longer than a fork."""
    _sigprocmask(how, signums, None)


def signalfd(signums: Collection[int]) -> int:
    """Block these signals, and return a signalfd. It also delivers those set to SIG_IGN."""
    mask_signals(signal.SIG_BLOCK, mask := signal_set(signums))
    return _checked(_libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC))


def signal_main_thread(pid: int, signum: int) -> None:
    """Send a signal that no other thread of the process can take. It needs glibc 2.30."""
    if tgkill := getattr(_libc, "tgkill", None):
        tgkill(pid, pid, signum)


def sigqueue(pid: int, signum: int, value: int) -> None:
    _checked(_libc.sigqueue(pid, int(signum), ctypes.c_void_p(value)))


def read_signalfd(fd: int) -> list[tuple[int, bool, int]]:
    """Return the pending signals, each as its number, whether the kernel sent it (as for a typed
    Ctrl-C), and its value from `sigqueue` or 0."""
    try:
        data = os.read(fd, 64 * _SIGNALFD_INFO.size)
    except BlockingIOError:
        return []
    return [
        (number, code == _SI_KERNEL, value if code == _SI_QUEUE else 0)
        for number, code, value in _SIGNALFD_INFO.iter_unpack(data)
    ]
