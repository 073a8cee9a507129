"""A keeper: the parent of one run's processes. It forks them, reaps them, and says so.

There is one for each run, and what it costs is the pages that its code writes to. So it does only
what no other process can do for it, and leaves the rest to the warden: see `ledger`.
"""

import json
import os
import signal
import time

from nodectl.host import ledger, linux, notify, spawn
from nodectl.host.ledger import BELL, FACTS, NOTES, NOTICES

NAME = "nodectl-keeper"
_WAKES = (int(signal.SIGCHLD), int(signal.SIGIO), int(ledger.NEW_ORDER))
_REAP_BATCH = 256


def keep(has_notices: bool) -> None:
    """Keep a run until the warden ends this process. The signals of `_WAKES` must be blocked."""
    linux.become_subreaper()
    if has_notices:
        notify.signal_arrivals(NOTICES)
    _tell(ledger.BEGAN, os.getpid())
    linux.set_name(NAME)
    position = _launch_leader()
    while _reap():
        wake = signal.sigwaitinfo(_WAKES).si_signo
        if wake == ledger.NEW_ORDER:
            position = _launch_others(position)
        elif wake == signal.SIGIO and has_notices:
            _take_notices()
    _tell(ledger.EMPTY)
    _ring()
    while True:  # The ledger goes with us, so stay until it has been read.
        signal.pause()


def _tell(kind: int, pid: int = 0, value: int = 0) -> None:
    os.write(FACTS, ledger.FACT.pack(kind, pid, value, time.monotonic()))


def _ring() -> None:
    try:  # noqa: SIM105  (`contextlib` would cost each keeper more pages)
        os.write(BELL, b"\0")
    except OSError:  # No warden is listening. The next one reads the facts anyway.
        pass


def _launch_leader() -> int:
    """Carry out the first frame, if it is an order. Return where it ends."""
    kind, start, end = next(ledger.frames(NOTES, ledger.FRAMES_AT))
    if kind != ledger.ORDER:
        return end
    try:
        failures, to_keeper = os.pipe()
        _fork(start, end, to_keeper)
    except OSError as error:
        _tell(ledger.UNFORKED, 0, error.errno or 0)
        return end
    os.close(to_keeper)
    if failure := os.read(failures, ledger.LONGEST_ERROR):  # Exec closes the pipe.
        os.pwrite(NOTES, ledger.field(failure), ledger.ERROR_AT)
    os.close(failures)
    _tell(ledger.LAUNCHED, 0, len(failure))
    return end


def _launch_others(position: int) -> int:
    for kind, start, end in ledger.frames(NOTES, position):
        try:
            if kind == ledger.ORDER:
                _fork(start, end, None)
        except OSError:  # We are told again.
            break
        position = end
    return position


def _fork(start: int, end: int, failures: int | None) -> None:
    if (pid := os.fork()) == 0:
        try:
            # Parsed here, so that the pages which that takes go with the exec.
            spawn.become(json.loads(os.pread(NOTES, end - start, start)), failures)
        finally:
            os._exit(127)
    _tell(ledger.FORKED, pid, end)
    _ring()


def _reap() -> bool:
    """Reap all that have exited, and return whether any child is left.

    Every orphan of the run becomes our child, so having none proves that the run is over.
    """
    while True:
        for _ in range(_REAP_BATCH):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                _ring()
                return True
            _tell(ledger.EXITED, pid, status)
        _ring()


def _take_notices() -> None:
    owner = os.fstat(NOTICES).st_uid
    for lines in notify.receive(NOTICES, {owner, os.geteuid()}):
        if b"READY=1" in lines:
            _tell(ledger.READY)
        if b"WATCHDOG=1" in lines:
            _tell(ledger.WATCHDOG)
