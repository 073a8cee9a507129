"""A keeper: the parent of one run's processes. It forks them, reaps them, and says so.

There is one for each run, so it does only what no other process can do for it, and leaves the
rest to the warden: see `ledger`.

A keeper costs the pages that it writes to, and Python writes to every object that it uses, to
count references. So the usual path here touches few objects: it is flat, calls C functions by
names of this module, and parses nothing. One more Python function on it costs about 40 kB.
"""

import json
import os
import signal
from _signal import sigwait  # type: ignore[import-not-found]  # `signal` wraps it in Python.
from collections.abc import Callable, Sequence
from os import WNOHANG, close, dup2, fork, getpid, pipe, read, setpgid, waitpid, write
from time import monotonic
from typing import NamedTuple, NoReturn

from nodectl.host import ledger, linux, notify, spawn
from nodectl.host.ledger import BEGAN, BELL, EXITED, FACTS, FORKED, LAUNCHED, NOTES, NOTICES
from nodectl.host.linux import PR_SET_CHILD_SUBREAPER, PR_SET_NAME, SYS_CLOSE_RANGE, prctl, syscall

NAME = "nodectl-keeper"
_NAME = NAME.encode()
_NEW_ORDER, _NEW_NOTICE = int(ledger.NEW_ORDER), int(signal.SIGIO)
_WAKES = (int(signal.SIGCHLD), _NEW_ORDER, _NEW_NOTICE)
_RING_EVERY = 256
_pack, _parse = ledger.FACT.pack, json.JSONDecoder().raw_decode


class Plan(NamedTuple):
    """What a new keeper has to do first, worked out before the fork."""

    moves: Sequence[tuple[int, int]]
    """Descriptors, each with the number that it is to have."""
    gaps: Sequence[tuple[int, int]]
    """The first and the last of each range of descriptors to close after that."""
    own_group: bool
    has_notices: bool
    order_end: int
    """Where the leader's order ends in NOTES, or 0 if there is to be no leader."""


def fork_all(plans: Sequence[Plan], fail: Callable[[], NoReturn]) -> list[int | OSError]:
    """Fork a keeper for each plan, and return their PIDs. The signals of `_WAKES` must be blocked.

    A page that we write to after a fork is no longer shared with that keeper. So nothing else is
    done between two forks.
    """
    results: list[int | OSError] = []
    for plan in plans:
        try:
            pid = fork()
        except OSError as error:
            results.append(error)
            continue
        if pid == 0:
            try:
                _keep(*plan)
            finally:
                fail()
        results.append(pid)
    return results


def _keep(
    moves: Sequence[tuple[int, int]],
    gaps: Sequence[tuple[int, int]],
    own_group: bool,
    has_notices: bool,
    order_end: int,
) -> NoReturn:
    """Keep a run until the warden ends this process."""
    if own_group:
        setpgid(0, 0)
    for fd, number in moves:
        dup2(fd, number)
    for first, last in gaps:
        if syscall(SYS_CLOSE_RANGE, first, last, 0):
            linux.close_range(first, last)
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # The launcher has shown that this works.
    if has_notices:
        notify.signal_arrivals(NOTICES)
    write(FACTS, _pack(BEGAN, getpid(), 0, monotonic()))
    prctl(PR_SET_NAME, _NAME)

    if order_end:
        try:
            failures, to_keeper = pipe()
            if (pid := fork()) == 0:
                _become(ledger.FRAMES_AT + ledger.FRAME.size, order_end, to_keeper)
        except OSError as error:
            write(FACTS, _pack(ledger.UNFORKED, 0, error.errno or 0, monotonic()))
        else:
            write(FACTS, _pack(FORKED, pid, order_end, monotonic()))
            _ring()
            close(to_keeper)
            if failure := read(failures, ledger.LONGEST_ERROR):  # Exec closes the pipe.
                os.pwrite(NOTES, ledger.field(failure), ledger.ERROR_AT)
            close(failures)
            write(FACTS, _pack(LAUNCHED, 0, 1 if failure else 0, monotonic()))

    # Every orphan of the run becomes our child, so having none proves that the run is over.
    reaped = 0
    while True:
        try:
            pid, status = waitpid(-1, WNOHANG)
        except ChildProcessError:
            break
        if pid:
            write(FACTS, _pack(EXITED, pid, status, monotonic()))
            if not (reaped := (reaped + 1) % _RING_EVERY):  # A storm of exits may never pause.
                _ring()
            continue
        _ring()
        if (wake := sigwait(_WAKES)) == _NEW_ORDER:
            order_end = _launch_others(order_end)
        elif wake == _NEW_NOTICE and has_notices:
            _take_notices()
    write(FACTS, _pack(ledger.EMPTY, 0, 0, monotonic()))
    _ring()
    while True:  # The ledger goes with us, so stay until it has been read.
        signal.pause()


def _ring() -> None:
    try:  # noqa: SIM105
        write(BELL, b"\0")
    except OSError:  # No warden is listening. The next one reads the facts anyway.
        pass


def _become(start: int, end: int, failures: int | None) -> NoReturn:
    try:
        # Parsed here, so that the pages which that takes go with the exec.
        order, _ = _parse(os.pread(NOTES, end - start, start).decode())
        spawn.become(order, failures)
    finally:
        os._exit(127)


def _launch_others(position: int) -> int:
    """Carry out the orders from this position on, and return how far that got."""
    for kind, start, end in ledger.frames(NOTES, position):
        if kind == ledger.ORDER:
            try:
                if (pid := fork()) == 0:
                    _become(start, end, None)
            except OSError:  # We are told again.
                break
            write(FACTS, _pack(FORKED, pid, end, monotonic()))
        position = end
    return position


def _take_notices() -> None:
    owner = os.fstat(NOTICES).st_uid
    for lines in notify.receive(NOTICES, {owner, os.geteuid()}):
        for line, kind in ((b"READY=1", ledger.READY), (b"WATCHDOG=1", ledger.WATCHDOG)):
            if line in lines:
                write(FACTS, _pack(kind, 0, 0, monotonic()))
