"""The part of the launcher that forks the keepers and the warden, and replaces the warden."""

import contextlib
import errno
import fcntl
import functools
import itertools
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from nodectl.host import keeper, ledger, signals, warden
from nodectl.host.disk import WarningLog
from nodectl.host.folder import Folder
from nodectl.host.loop import FdChannel, Loop
from nodectl.host.protocol import Handover, NewKeeper, WardenRequest
from nodectl.linux import procfs, syscalls
from nodectl.linux.procfs import Silence

_JOB_CONTROL = syscalls.signal_set(signals.JOB_CONTROL)
_WARDEN_TIMEOUT = 2.5
"""The warden's heartbeat timeout, in seconds."""


class Keepers:
    def __init__(
        self,
        handover: Handover,
        loop: Loop,
        complaints: WarningLog,
        on_new_warden: Callable[[str | None], None],
    ) -> None:
        self.pids = set(handover["keepers"])
        """The keepers that are our children."""
        self.warden: int | None = None
        self.to_warden, self._from_daemons = FdChannel.pair()
        self._handover = handover
        self._pipes = handover["fifos"]
        self._null = os.open(os.devnull, os.O_RDWR)
        self._loop = loop
        self._complaints = complaints
        self._on_new_warden = on_new_warden
        self._channel: FdChannel | None = None
        self.silence = Silence(0.0)
        self._forked_at = self._fork_at = 0.0
        self._replaced: str | None = None
        for earlier in handover.setdefault("wardens", []):
            procfs.send_signal(earlier, signal.SIGKILL)
        # A FIFO loses its content on the last close, so hold it in case run and warden both die.
        for run in set(handover["inherited"]) - self._pipes.keys():
            with contextlib.suppress(OSError):
                fifo = Folder(handover["folder"]).fifo(run)
                self._pipes[run] = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)

    # The warden

    def tend(self, now: float) -> float:
        """Replace a warden that is dead or stuck. Return when to be called again."""
        if self.warden and self.silence.lasted(self.warden, now) >= _WARDEN_TIMEOUT:
            self._serve()
            if (lasted := self.silence.lasted(self.warden, now)) >= _WARDEN_TIMEOUT:
                self._warden_ended(f"was silent for {lasted:.0f}s")
        if not self.warden:
            if now < self._fork_at:
                return self._fork_at
            self._fork_warden(now)
        return self.silence.next_look(now) if self.warden else self._fork_at

    def reaped(self, pid: int, how: str) -> None:
        self.pids.discard(pid)
        if pid == self.warden:
            self.warden = None
            self._warden_ended(how)

    def _warden_ended(self, how: str) -> None:
        if self._channel:
            self.dismiss_warden()
            self._complaints.say(f"the warden {how}")
            self._replaced = how
            self._fork_at = self._forked_at + 0.2

    def dismiss_warden(self) -> None:
        """Kill the warden. It is not waited for, since a hung disk may keep it from exiting."""
        if self.warden:
            os.kill(self.warden, signal.SIGKILL)  # An unreaped child's PID is not reused.
        # Keep the list non-empty: a new warden checks the disk only if it had a predecessor.
        living = [earlier for earlier in self._handover["wardens"] if procfs.find(earlier)]
        self._handover["wardens"] = [*living, procfs.identify(self.warden or 0)]
        self.warden = None
        self.release_warden()

    def release_warden(self) -> None:
        """Close the connection to the warden, so that it exits once no run is left."""
        if channel := self._channel:
            channel.connection.shutdown(socket.SHUT_RDWR)
            while channel.open:  # Finish its requests, so that the next warden finds every run.
                self._serve()
            channel.connection.close()
            self._channel = None

    def _fork_warden(self, now: float) -> None:
        self.silence, self._forked_at = Silence(now), now
        self._fork_at = now + 0.5
        self._handover["adopted"] = list(filter(procfs.find, self._handover.get("adopted", ())))
        with contextlib.suppress(OSError):
            ours, theirs = FdChannel.pair()
            with theirs.connection, contextlib.ExitStack() as on_error:
                on_error.enter_context(ours.connection)
                with _job_control_blocked():
                    self.warden = os.fork() or self._become_warden(theirs)
                on_error.pop_all()
            self._channel = ours
            self._loop.add(ours.fileno(), self._serve)
            self._on_new_warden(self._replaced)

    def _become_warden(self, channel: FdChannel) -> NoReturn:
        handover, daemons, log = self._handover, self._from_daemons, self._complaints.fds
        try:
            os.setpgid(0, 0)
            os.dup2(self._null, 0)
            os.dup2(self._null, 1)
            syscalls.close_all_but(channel.fileno(), daemons.fileno(), *self._pipes.values(), *log)
            keepers = [*self.pids, *(pid for pid, _ in handover["adopted"])]
            new = warden.Warden(Folder(handover["folder"]), channel, daemons, self._pipes)
            new.run(keepers, handover["wardens"])
            os._exit(0)
        finally:
            self._fail("the warden")

    def _serve(self) -> None:
        if not (channel := self._channel):
            return
        if not (received := channel.receive()):
            if not channel.open:
                self._loop.remove(channel.fileno())
            return
        self.silence = Silence(time.monotonic())
        request: WardenRequest = received[0]
        fds = received[1]
        if request["type"] == "forget":
            with contextlib.suppress(KeyError):
                os.close(self._pipes.pop(request["run"]))
        elif request["type"] == "hold":
            self._hold(request["run"], fds)
        elif request["type"] == "fork":
            self._fork_keepers(request["keepers"], fds)

    def _hold(self, run: str, pipes: list[int]) -> None:
        for pipe in pipes:
            if self._pipes.setdefault(run, pipe) != pipe:
                os.close(pipe)

    # Keepers

    def _fork_keepers(self, requests: list[NewKeeper], fds: list[int]) -> None:
        """Fork the keepers. The warden sees a failure as UNFORKED, and EOF on the wake-up pipe."""
        received, planned = iter(fds), []
        with contextlib.ExitStack() as opened:
            for request in requests:
                self._hold(request["run"], list(itertools.islice(received, 1)))
                files = list(itertools.islice(received, request["count"] - 1))
                for fd in files:
                    opened.callback(os.close, fd)
                try:
                    planned.append((request, files, self._plan(request, files, opened)))
                except OSError as error:
                    _tell_unforked(files, error)
            with _job_control_blocked():
                fail = functools.partial(self._fail, "a keeper")
                results = keeper.fork_all([plan for _, _, plan in planned], fail)
            for (request, files, _), result in zip(planned, results, strict=True):
                if isinstance(result, OSError):
                    _tell_unforked(files, result)
                    continue
                self.pids.add(result)
                if request["in_job"]:
                    self._handover["job_keeper"] = result

    def _plan(
        self, request: NewKeeper, files: list[int], opened: contextlib.ExitStack
    ) -> keeper.Plan:
        if len(files) < request["count"] - 1:
            raise OSError(errno.EMFILE, "no descriptor was free to receive them all")
        # Whoever reads our stdout must not wait on a keeper for EOF, unless its run writes there.
        moves = [] if request["attached"] else [(self._null, 0), (self._null, 1)]
        for number, fd in enumerate(files, ledger.NOTES):
            source = fd
            if fd < ledger.FIRST_FREE:  # An earlier dup2 of `moves` could overwrite it.
                source = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, ledger.FIRST_FREE)
                opened.callback(os.close, source)
            moves.append((source, number))
        gaps = syscalls.gaps_between([*(number for _, number in moves), *self._complaints.fds])
        # With a parent in another group, the job's group is not orphaned, so Ctrl-Z stops it.
        # With no shell to resume it, as in `docker run -it`, it would stay stopped for good.
        own_group = not request["in_job"]
        has_notices = ledger.NOTES + len(files) > ledger.NOTICES
        return keeper.Plan(moves, gaps, own_group, has_notices, request["order_end"])

    def _fail(self, who: str) -> NoReturn:
        try:
            self._complaints.say(f"{who} failed:\n{traceback.format_exc()}")
        finally:
            os._exit(1)


def _tell_unforked(files: list[int], error: OSError) -> None:
    for facts in files[1:2]:
        os.write(facts, ledger.FACT.pack(ledger.UNFORKED, 0, error.errno or 0, time.monotonic()))


@contextlib.contextmanager
def _job_control_blocked() -> Iterator[None]:
    """Block the job control signals, so that a child forked here keeps running after a Ctrl-Z."""
    syscalls.mask_signals(signal.SIG_BLOCK, _JOB_CONTROL)
    try:
        yield
    finally:
        syscalls.mask_signals(signal.SIG_UNBLOCK, _JOB_CONTROL)
