"""A keeper: the parent of one run's processes. It forks and reaps them, and records both.

There is one for each run, so it does only what no other process can do for it, and leaves the
rest to the warden: see `ledger`.

A keeper's memory cost is the shared pages that it writes to, and Python's reference counting writes
to every object that it uses. So the usual path touches few objects: it is flat, calls C functions
imported by name, and parses nothing. One more Python function on that path costs about 40 kB.
"""

import contextlib
import errno
import json
import os
import resource
import signal
import warnings  # noqa: F401  (os.execvpe would import it lazily)
from _signal import sigwait  # type: ignore[import-not-found]  # `signal` wraps it in Python.
from collections.abc import Callable, Sequence
from os import WNOHANG, close, dup2, fork, getpid, pipe, read, setpgid, waitpid, write
from time import monotonic
from typing import NamedTuple, NoReturn

from nodectl.host import ledger, signals
from nodectl.host.ledger import BEGAN, EXITED, FACTS, FORKED, LAUNCHED, NOTES, NOTICES, WAKEUP
from nodectl.host.protocol import Order
from nodectl.linux import cgroups, procfs, syscalls, systemd
from nodectl.linux.syscalls import (
    PR_SET_CHILD_SUBREAPER,
    PR_SET_NAME,
    SYS_CLOSE_RANGE,
    prctl,
    syscall,
)

NAME = "nodectl-keeper"
_NAME = NAME.encode()
_NEW_ORDER, _NEW_NOTICE = int(ledger.NEW_ORDER), int(signal.SIGIO)
_WAKES = (int(signal.SIGCHLD), _NEW_ORDER, _NEW_NOTICE)
_WAKE_EVERY = 256
_pack, _parse = ledger.FACT.pack, json.JSONDecoder().raw_decode


class Plan(NamedTuple):
    """A new keeper's first steps, computed before the fork."""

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
    """Set up the keeper, fork the leader, and reap until the warden kills this process."""
    if own_group:
        setpgid(0, 0)
    for fd, number in moves:
        dup2(fd, number)
    for first, last in gaps:
        if syscall(SYS_CLOSE_RANGE, first, last, 0):
            syscalls.close_range(first, last)
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # The launcher's own call has shown that it cannot fail.
    if has_notices:
        systemd.signal_arrivals(NOTICES)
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
            _wake_warden()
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
            if not (reaped := (reaped + 1) % _WAKE_EVERY):  # Even in a storm of exits.
                _wake_warden()
            continue
        _wake_warden()
        if (wake := sigwait(_WAKES)) == _NEW_ORDER:
            order_end = _launch_others(order_end)
        elif wake == _NEW_NOTICE and has_notices:
            _take_notices()
    write(FACTS, _pack(ledger.EMPTY, 0, 0, monotonic()))
    _wake_warden()
    while True:  # The ledger dies with us. The warden kills us once it has read it.
        signal.pause()


def _wake_warden() -> None:
    try:  # noqa: SIM105
        write(WAKEUP, b"\0")
    except OSError:  # No warden is listening. The next one reads the facts anyway.
        pass


def _become(start: int, end: int, failures: int | None) -> NoReturn:
    try:
        # Parse in the child, so that the exec frees the pages which parsing copies.
        order, _ = _parse(os.pread(NOTES, end - start, start).decode())
        become(order, failures)
    finally:
        os._exit(127)


def _launch_others(position: int) -> int:
    """Fork a process for each order from this position on. Return the position reached."""
    for kind, start, end in ledger.frames(NOTES, position):
        if kind == ledger.ORDER:
            try:
                if (pid := fork()) == 0:
                    _become(start, end, None)
            except OSError:  # The warden will signal us again, and we retry.
                break
            write(FACTS, _pack(FORKED, pid, end, monotonic()))
        position = end
    return position


def _take_notices() -> None:
    owner = os.fstat(NOTICES).st_uid
    for lines in systemd.receive(NOTICES, {owner, os.geteuid()}):
        for line, kind in ((b"READY=1", ledger.READY), (b"WATCHDOG=1", ledger.WATCHDOG)):
            if line in lines:
                write(FACTS, _pack(kind, 0, 0, monotonic()))


def become(order: Order, failures: int | None) -> None:
    """Exec the order's program. On failure, write why to `failures` or else stderr, and return."""
    step = _Step()
    try:
        _enter(order, step, [] if failures is None else [failures])
        step.doing = f"run {order['argv'][0]}"
        _execute(order["argv"], order["env"])
    except Exception as error:
        why = f"cannot {step.doing}: {getattr(error, 'strerror', None) or error}"
        line = f"nodectl: {why}\n" if failures is None else why
        os.write(failures or 2, line.encode(errors="replace"))


class _Step:
    doing = "start a process"


def _enter(order: Order, step: _Step, keep_open: list[int]) -> None:
    """Take on the session, cgroup, streams, limits, user and folder of the run."""
    if not order.get("in_job"):
        os.setsid()
    if not order["attached"]:  # The keeper's own input and output are /dev/null.
        if not order["discard_stdout"]:
            os.dup2(ledger.OUTPUT, 1)
        os.dup2(ledger.OUTPUT, 2)
    syscalls.close_all_but(*keep_open)
    if cgroup := order["cgroup"]:
        # The child moves itself. If the parent did it later, a grandchild could be outside by then.
        step.doing = f"enter the cgroup {cgroup}"
        cgroups.create_run(cgroup, order["cgroup_limits"])
        cgroups.enter(cgroup)
    if not order.get("keep_oom_score"):
        procfs.drop_oom_protection()
    for number, soft, hard in order["inherited_limits"]:
        with contextlib.suppress(OSError, ValueError):  # Our own hard limit may be lower.
            syscalls.set_limit(number, soft, hard)
    for name, value in order["limits"].items():
        step.doing = f"set the limit {name} to {'max' if value is None else value}"
        _set_limit(getattr(resource, f"RLIMIT_{name.upper()}"), value)
    os.umask(order["umask"])
    if (user := order["user"]) and user["uid"] != os.geteuid():
        step.doing = f"become the user {user['name']}"
        os.setgroups(user["groups"])
        os.setgid(user["gid"])
        os.setuid(user["uid"])
    step.doing = f"enter the folder {order['directory']}"
    os.chdir(order["directory"])
    for fd, path in enumerate(order.get("streams", ()), start=1):
        with contextlib.suppress(OSError):
            if path:
                os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), fd)
    syscalls.reset_signals(keep=signals.shields() if order["attached"] else ())


def _set_limit(number: int, value: int | None) -> None:
    _, hard = resource.getrlimit(number)
    value = hard if value is None else value
    resource.setrlimit(number, (value, value))


def _execute(argv: Sequence[str], env: dict[str, str]) -> None:
    try:
        os.execvpe(argv[0], list(argv), env)
    except FileNotFoundError:
        there = "/" in argv[0] and os.path.exists(argv[0])
        why = "its #! line names no program (CRLF line ends?)" if there else "no such program"
        raise OSError(errno.ENOENT, why) from None
