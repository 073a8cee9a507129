"""System calls that Python does not wrap, or not in every build."""

import ctypes
import errno
import os
import resource
import signal
import struct
from collections.abc import Collection

_MFD_CLOEXEC = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_SYS_CLOSE_RANGE = 436
_SI_KERNEL = 0x80
_SIGSET_SIZE = 128
_SIGNALFD_INFO = struct.Struct("=I4xi116x")
_ALL_DESCRIPTORS = (1 << 31) - 1

_libc = ctypes.CDLL(None, use_errno=True)
# Looked up once, here, and not in every keeper.
_prctl, _syscall, _signal = _libc.prctl, _libc.syscall, _libc.signal


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def become_subreaper() -> None:
    """Make every orphan below this process its child."""
    _checked(_prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0))


def set_name(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def pidfd_open(pid: int) -> int:
    return _checked(_syscall(_SYS_PIDFD_OPEN, pid, 0))


def pidfd_send_signal(pidfd: int, signum: int) -> None:
    _checked(_syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, int(signum), None, 0))


def memfd_create(name: str) -> int:
    if not hasattr(_libc, "memfd_create"):  # Before glibc 2.27.
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def close_all_but(*keep: int) -> None:
    """Close every descriptor above standard error, except those in `keep`."""
    low = 3
    for fd in [*sorted(keep), None]:
        high = _ALL_DESCRIPTORS if fd is None else fd - 1
        if low <= high and _syscall(_SYS_CLOSE_RANGE, low, high, 0) < 0:
            # Before Linux 5.9. Close only the open ones: in Docker, the limit is a billion.
            for each in map(int, os.listdir("/proc/self/fd")):
                if low <= each <= high:
                    os.closerange(each, each + 1)
        low = max(low, high + 2)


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
    """Undo what exec would keep: the mask, and ignored signals other than those in `keep`."""
    signal.set_wakeup_fd(-1)
    for signum in _CATCHABLE:
        if signum not in keep:
            _signal(signum, None)  # SIG_DFL. The signal module takes ten times as long.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


_CATCHABLE = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))


def signal_pipe(*signums: int) -> int:
    """Return a descriptor from which each of these signals is read as one byte."""
    read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    for signum in signums:
        signal.signal(signum, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signums)
    return read_end


def signalfd(signums: Collection[int]) -> int:
    """Block these signals, and return a descriptor for `read_signalfd`. Ignored ones come too."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signums)
    mask = ctypes.create_string_buffer(_SIGSET_SIZE)
    for signum in signums:
        _checked(_libc.sigaddset(mask, int(signum)))
    return _checked(_libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC))


def read_signalfd(fd: int) -> list[tuple[int, bool]]:
    """Return pending signals, each with whether the kernel sent it, as it does for a typed key."""
    try:
        data = os.read(fd, 64 * _SIGNALFD_INFO.size)
    except BlockingIOError:
        return []
    return [(number, code == _SI_KERNEL) for number, code in _SIGNALFD_INFO.iter_unpack(data)]
