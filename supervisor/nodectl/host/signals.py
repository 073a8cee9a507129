"""What each signal means to the launcher.

The launcher keeps them blocked and reads them from a descriptor, which also tells a Ctrl-C that
was typed from a SIGINT that was sent. Warden, keepers and daemon inherit the mask, so a signal to
every process of a batch job ends none of them.
"""

import enum
import os
import signal
from collections.abc import Iterator

from nodectl.host import linux

STOPS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGQUIT})
JOB_CONTROL = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
NUDGE = signal.SIGURG
"""From a command that gets no answer from the daemon."""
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
        self.fd = linux.signalfd(TAKEN)
        self._had_terminal = has_terminal()

    def read(self) -> Iterator[tuple[int, Meaning]]:
        """Yield each pending signal that calls for more than reaping, with its meaning."""
        for number, from_kernel in linux.read_signalfd(self.fd):
            if meaning := self._meaning(number, from_kernel):
                yield number, meaning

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


def is_ignored(number: int) -> bool:
    return signal.getsignal(number) is signal.SIG_IGN


def shields() -> list[int]:
    """Return the signals of a terminal that our caller has set to be ignored."""
    return list(filter(is_ignored, (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)))


def has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def die_of(number: int) -> None:
    """End this process by a signal. Returns if it is PID 1, for which the kernel drops that."""
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
