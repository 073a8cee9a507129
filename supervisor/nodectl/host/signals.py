"""What each signal means to the launcher.

The launcher keeps them blocked and reads them from a signalfd, which also tells a typed Ctrl-C from
a SIGINT sent by `kill`. Warden, keepers and daemon inherit the mask, so they survive a signal that
is sent to every process of a batch job.
"""

import contextlib
import enum
import os
import signal
from collections.abc import Iterator

from nodectl.linux import Identity, procfs, syscalls

STOPS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGQUIT})
JOB_CONTROL = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
NUDGE = signal.SIGURG
"""Sent by a command that gets no answer from the daemon, to have the daemon replaced sooner."""
_FAULTS = ("ABRT", "BUS", "FPE", "ILL", "SEGV", "SYS", "TRAP")  # systemd's watchdog sends ABRT.
_LEFT_ALONE = (*_FAULTS, "KILL", "STOP", "CONT", "WINCH", "PIPE", "XFSZ")
TAKEN = frozenset(
    signal.valid_signals() - JOB_CONTROL - {signal.Signals[f"SIG{name}"] for name in _LEFT_ALONE}
)


class Meaning(enum.Enum):
    STOP = enum.auto()
    TYPED = enum.auto()
    """Ctrl-C or Ctrl-\\, which the terminal has sent to the whole job."""
    CLOSED_TERMINAL = enum.auto()
    RELOAD = enum.auto()
    NUDGE = enum.auto()
    FOR_COMMAND = enum.auto()


class Receiver:
    def __init__(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, no exit can be reaped.
        self.fd = syscalls.signalfd(TAKEN)
        self._had_terminal = has_terminal()

    def read(self) -> Iterator[tuple[int, Meaning, float | None]]:
        """Yield the number, meaning and `ask_to_stop` grace period of each signal to act on."""
        for number, from_kernel, value in syscalls.read_signalfd(self.fd):
            if meaning := self._meaning(number, from_kernel):
                yield number, meaning, (value - 1) / 10 if value > 0 else None

    def _meaning(self, number: int, from_kernel: bool) -> Meaning | None:
        # `nohup`, and `&` in a script, ignore a signal to shield a job from its terminal.
        shielded = self._had_terminal and is_ignored(number)
        if number == signal.SIGHUP:
            if shielded:
                return None
            closed = self._had_terminal and not has_terminal()
            return Meaning.CLOSED_TERMINAL if closed else Meaning.RELOAD
        if number in STOPS and from_kernel:
            return None if shielded else Meaning.TYPED
        if number in STOPS:
            return Meaning.STOP
        if number == signal.SIGCHLD:
            return None
        return Meaning.NUDGE if number == NUDGE else Meaning.FOR_COMMAND


def ask_to_stop(launcher: Identity, grace: float | None) -> bool:
    """Send a launcher the signal for a stop, with the grace period as its value."""
    signum = signal.SIGQUIT if grace == 0 else signal.SIGTERM
    if grace is not None and procfs.find(launcher):
        with contextlib.suppress(OSError):
            syscalls.sigqueue(launcher[0], signum, min(round(grace * 10) + 1, (1 << 31) - 1))
            return True
    return procfs.send_signal(launcher, signum)


def is_ignored(number: int) -> bool:
    return signal.getsignal(number) is signal.SIG_IGN


def shields() -> list[int]:
    """Return the terminal signals that our caller has set to be ignored, as `nohup` does."""
    return list(filter(is_ignored, (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)))


def has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def die_of(number: int) -> None:
    """Kill this process with a signal. Returns in PID 1, for which the kernel drops the signal."""
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
