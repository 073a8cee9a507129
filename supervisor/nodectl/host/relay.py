"""Sends the stop signal down a process tree, past any wrappers, so that each process gets it once.

A process gets the signal when its parent is gone, or when its parent cannot act on it:

- The parent ignores the signal, or has blocked it and does not take it.
- The parent is a shell, whose trap will not run until its foreground command has ended.

A process is skipped if its parent has forwarded the signal to it. The kernel keeps no record of
that, except that a signal to a stopped process stays pending. So a wrapper's children are paused
with SIGSTOP while the wrapper reacts, and then their pending signals are read.
"""

import os
import re
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from nodectl.host import trees
from nodectl.linux import Identity, procfs, syscalls
from nodectl.linux.procfs import Process

_REACTION_TIME = 0.25
"""How many seconds a wrapper has to forward the signal."""
_LONGEST_WAIT = 1.0
"""The timeout of any one wait, as for a wrapper that is busy or has the signal still pending."""
_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1}
_FLAGS, _FAULTS_OF_CHILDREN = 9, 11
_FORKED_WITHOUT_EXEC = 0x40
_HARMLESS = 33
"""glibc's own SIGSETXID. Its handler does nothing if another process has sent it."""


class _Status(NamedTuple):
    """What /proc says about a process and signals. It is all empty for one that is gone."""

    pending: set[int]
    blocked: set[int]
    ignored: set[int]
    caught: set[int]
    sleeps_in: str
    is_fork: bool
    reaped: int
    """The page faults of its reaped children, a count that grows whenever it reaps one."""

    @property
    def is_waiting_shell(self) -> bool:
        """Whether it sleeps in wait(2) and also handles SIGCHLD. A server does only one of them."""
        return signal.SIGCHLD in self.caught and self.sleeps_in in ("do_wait", "kernel_wait4")


class Relay:
    def __init__(
        self, leaders: Iterable[Identity], signum: int, send: Callable[[list[Process]], None]
    ) -> None:
        """`send` is the callback that signals processes. It skips any that it signalled before."""
        self._leaders = {tuple(leader) for leader in leaders}
        self._family = set(self._leaders)
        self._signal = signum
        self._send = send
        self._line: set[tuple[int, int]] | None = None
        """The leaders and their descendants when the stop began."""
        self._passed_on: set[tuple[int, int]] = set()
        """The processes that get the signal although their parent is alive."""
        self._told: set[tuple[int, int]] = set()
        self._deaf: set[tuple[int, int]] = set()
        self._paused: set[tuple[int, int]] = set()
        self._children: dict[int, list[Process]] = {}
        self._watches: list[Iterator[None]] = []

    def family(self, members: list[Process]) -> list[Process]:
        """Return the leaders and all members ever seen below one, without resource trackers."""
        children = procfs.by_parent(members)
        for process in [p for p in members if p.identity in self._family]:
            self._family.update(p.identity for p in procfs.below(process.pid, children))
        return _without_trackers([p for p in members if p.identity in self._family])

    def advance(self, members: list[Process]) -> bool:
        """Signal the processes that are due. Return whether to be called again at once."""
        self._children = procfs.by_parent(members)
        if self._line is None:
            leaders = [p for p in members if p.identity in self._leaders]
            below = [p for leader in leaders for p in procfs.below(leader.pid, self._children)]
            self._line = {p.identity for p in _without_trackers([*leaders, *below])}
            self._passed_on = {p.identity for p in leaders}
        pids = {p.pid for p in members}
        line = self._line - self._deaf
        # A process that daemonized may serve the main program, so it waits until that is gone.
        line_lives = any(p.identity in line for p in members)
        ready = [
            p
            for p in members
            if p.identity in self._passed_on
            or (p.ppid not in pids and (p.identity in self._line or not line_lives))
        ]
        spared = self._told | self._paused
        due = [p for p in self._without_readers(ready) if p.identity not in spared]
        self._told.update(p.identity for p in due)
        self._send([p for p in due if p.pid not in self._children])
        self._watches += [self._tell(p) for p in due if p.pid in self._children]
        was_watching = bool(self._watches)
        # A watch may add more as the list is walked.
        self._watches = [watch for watch in self._watches if next(watch, True) is None]
        return was_watching

    def _without_readers(self, processes: list[Process]) -> list[Process]:
        """Leave out each process that reads another's stdout, like `tee` in `server | tee log`."""
        written = {_pipe(p, 1) for p in processes if p.identity not in self._deaf} - {None}
        return [p for p in processes if not written or _pipe(p, 0) not in written]

    def _tell(self, process: Process, forwarded: _Status | None = None) -> Iterator[None]:
        """Signal a process, and work out which of its children are due. Yields while it waits.

        `forwarded` is its status from before we paused it, if its parent has sent the signal.
        """
        before, children = forwarded or _status(process), self._children_of(process)
        ignores = self._signal in before.ignored
        paused = {p: _status(p) for p in self._to_pause(before, children)}
        if paused:
            self._paused.update(p.identity for p in paused)
            _signal_all(list(paused), signal.SIGSTOP)
            yield from _until(lambda _: all(_state(p) not in ("R", "S") for p in paused))
            yield from _until(lambda waited: waited and _state(process) != "R")
            if not forwarded and _state(process) == "T":
                # It stops when its child does, as `su` does, and would miss the signal. So resume.
                _signal_all([*paused, process], signal.SIGCONT)
                yield from _until(lambda _: _state(process) not in ("R", "T"))
        if forwarded:
            self._resume(process, before)
        else:
            self._send([process])

        def has_reacted(waited: float) -> bool:
            if (state := _state(process)) != "S" or self._signal in _status(process).pending:
                return state is None
            return waited > _REACTION_TIME or any(map(self._has_heard, paused))

        if children and not ignores:
            yield from _until(has_reacted)
        after, heard = _status(process), list(filter(self._has_heard, paused))
        self._told.update(p.identity for p in heard)
        self._paused.difference_update(p.identity for p in paused)
        if ignores or self._signal in after.pending & after.blocked:
            self._deaf.add(process.identity)
            self._passed_on.update(p.identity for p in children)
        elif not heard and self._defers(process, before, after, children):
            # The shell's foreground command is its youngest child. Of the children that we could
            # not pause, skip any that ignores SIGQUIT: that is the only sign of a start with `&`.
            seen = [p for p in children if p in paused or signal.SIGQUIT not in _status(p).ignored]
            last = sorted(self._without_readers(seen), key=lambda p: (p.started, p.pid))[-1:]
            self._passed_on.update(p.identity for p in last)
        waking = []
        for child, status in paused.items():
            # An ignored signal is never pending, so assume that it was forwarded to such a shell.
            is_deaf_shell = status.is_waiting_shell and self._signal in status.ignored
            if self._signal in _status(child).pending or is_deaf_shell:
                self._watches.append(self._tell(child, status))
            else:
                self._resume(child, status)  # `timeout` forwards the signal, and resumes it too.
                waking += [child] if child.threads > 1 else []
        # Until a continued main thread has run, the kernel gives a signal to another thread. Python
        # runs its handler only in the main one, which would sleep on.
        self._paused.update(p.identity for p in waking)
        yield from _until(lambda waited: waited > _REACTION_TIME or "R" not in map(_state, waking))
        self._paused.difference_update(p.identity for p in waking)

    def _resume(self, paused: Process, status: _Status) -> None:
        _signal_all([paused], signal.SIGCONT)
        if _is_threaded_python(paused) and _HARMLESS in status.caught:
            self._watches.append(_wake_main_thread(paused))

    def _children_of(self, process: Process) -> list[Process]:
        return _without_trackers(self._children.get(process.pid, []))

    def _to_pause(self, parent: _Status, children: list[Process]) -> list[Process]:
        """Return the children to pause, if the parent looks like a wrapper handling the signal."""
        takes = self._signal in parent.caught | parent.blocked or "sigtimedwait" in parent.sleeps_in
        if not takes:
            return []
        if not parent.is_waiting_shell:
            wraps = len(children) == 1 or "sigsuspend" in parent.sleeps_in  # As dash's `wait` does.
            children = [child for child in children if wraps and not _status(child).is_fork]
            # A shell often exits before its child, and most other wrappers never do. `timeout`
            # sleeps as dash does, but has a handler for SIGALRM.
            if "sigsuspend" not in parent.sleeps_in or signal.SIGALRM in parent.caught:
                children = [child for child in children if not _may_sleep_through(child)]
        # An orphaned group with a stopped member gets SIGHUP. These two groups are safe from that.
        launcher = procfs.read(os.getppid())
        return [p for p in children if p.pgid in (p.session, launcher and launcher.pgid)]

    def _has_heard(self, paused: Process) -> bool:
        return bool(_status(paused).pending & {self._signal, *_ENDING})

    def _defers(
        self, shell: Process, before: _Status, after: _Status, children: list[Process]
    ) -> bool:
        """Return whether a shell has put off its trap: it still waits, for the same children."""
        same = {p.pid for p in children} == {p.pid for p in self._children_of(shell)}
        waits = before.is_waiting_shell and after.is_waiting_shell
        return waits and same and before.reaped == after.reaped


def _status(process: Process) -> _Status:
    status = procfs.status(pid := process.pid)
    return _Status(
        pending=procfs.signals_in(status, "ShdPnd"),
        blocked=procfs.signals_in(status, "SigBlk"),
        ignored=procfs.signals_in(status, "SigIgn"),
        caught=procfs.signals_in(status, "SigCgt"),
        sleeps_in=procfs.wait_channel(pid),
        is_fork=bool((procfs.stat_field(pid, _FLAGS) or 0) & _FORKED_WITHOUT_EXEC),
        reaped=procfs.stat_field(pid, _FAULTS_OF_CHILDREN) or 0,
    )


def _without_trackers(processes: list[Process]) -> list[Process]:
    return [process for process in processes if not trees.is_tracker_process(process)]


def _state(process: Process) -> str | None:
    found = procfs.find(process.identity)
    return found.state if found else None


def _is_threaded_python(process: Process) -> bool:
    program = os.path.basename(procfs.program(process.pid) or "")
    return process.threads > 1 and program.startswith("python")


def _may_sleep_through(process: Process) -> bool:
    """Return whether a pause could cost it a signal.

    A pending signal goes to whichever thread wakes first, but Python runs its handlers only in the
    main thread. `_HARMLESS` interrupts a sleep or a poll there. The kernel restarts other waits,
    such as one for a lock.
    """
    status = _status(process)
    can_be_woken = _HARMLESS in status.caught and re.search("sleep|poll|select", status.sleeps_in)
    return _is_threaded_python(process) and _state(process) != "R" and not can_be_woken


def _wake_main_thread(process: Process) -> Iterator[None]:
    """Once another thread has had time to take the signal, interrupt the main thread's sleep."""
    yield from _until(lambda waited: waited > _REACTION_TIME)
    if procfs.find(process.identity):
        syscalls.signal_main_thread(process.pid, _HARMLESS)


def _pipe(process: Process, fd: int) -> str | None:
    target = procfs.fd_target(process.pid, fd)
    return target if target and target.startswith("pipe:") else None


def _signal_all(processes: list[Process], signum: int) -> None:
    for process in processes:
        procfs.send_signal(process.identity, signum)


def _until(condition: Callable[[float], object]) -> Iterator[None]:
    """Yield until `condition(seconds waited)` is true, for `_LONGEST_WAIT` at most."""
    began, waited = time.monotonic(), 0.0
    while not condition(waited) and waited < _LONGEST_WAIT:
        yield
        waited = time.monotonic() - began
