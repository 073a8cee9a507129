"""The launcher's care of the keepers and the warden: it forks them, and replaces the warden."""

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

from nodectl.host import keeper, ledger, linux, procfs, signals, warden
from nodectl.host.channel import Loop, Post
from nodectl.host.complaints import Complaints
from nodectl.host.folder import Folder
from nodectl.host.protocol import Handover, NewKeeper, WardenRequest
from nodectl.host.silence import Silence

_JOB_CONTROL = linux.signal_set(signals.JOB_CONTROL)
_PATIENCE = 2.5
"""How long the warden may be silent."""


class Keepers:
    def __init__(
        self,
        handover: Handover,
        loop: Loop,
        complaints: Complaints,
        on_new_warden: Callable[[str | None], None],
    ) -> None:
        self.pids = set(handover["keepers"])
        """The keepers that are our children."""
        self.warden: int | None = None
        self.door, self._wardens_door = Post.pair()
        self._handover = handover
        self._pipes = handover["fifos"]
        self._null = os.open(os.devnull, os.O_RDWR)
        self._loop = loop
        self._complaints = complaints
        self._on_new_warden = on_new_warden
        self._post: Post | None = None
        self.silence = Silence(0.0)
        self._forked_at = self._fork_at = 0.0
        self._replaced: str | None = None
        for earlier in handover.setdefault("wardens", []):
            procfs.send_signal(earlier, signal.SIGKILL)
        # A pipe keeps its content only while it is open somewhere: here, if all the rest dies.
        for run in set(handover["inherited"]) - self._pipes.keys():
            with contextlib.suppress(OSError):
                fifo = Folder(handover["folder"]).fifo(run)
                self._pipes[run] = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)

    # The warden

    def tend(self, now: float) -> float:
        """Replace a warden that is dead or stuck. Return when to be called again."""
        if self.warden and self.silence.lasted(self.warden, now) >= _PATIENCE:
            self._serve()
            if (lasted := self.silence.lasted(self.warden, now)) >= _PATIENCE:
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
        if self._post:
            self.dismiss_warden()
            self._complaints.say(f"the warden {how}")
            self._replaced = how
            self._fork_at = self._forked_at + 0.2

    def dismiss_warden(self) -> None:
        """Kill the warden. It is not waited for, since a hung disk may keep it from exiting."""
        if self.warden:
            os.kill(self.warden, signal.SIGKILL)  # An unreaped child's PID is not reused.
        # With none alive, the list still tells the next one that it is not the first.
        living = [earlier for earlier in self._handover["wardens"] if procfs.find(earlier)]
        self._handover["wardens"] = [*living, procfs.identify(self.warden or 0)]
        self.warden = None
        self.release_warden()

    def release_warden(self) -> None:
        """Hang up, so that the warden exits once no run is left."""
        if post := self._post:
            post.connection.shutdown(socket.SHUT_RDWR)
            while post.open:  # What it asked for is done first, so that the next finds every run.
                self._serve()
            post.connection.close()
            self._post = None

    def _fork_warden(self, now: float) -> None:
        self.silence, self._forked_at = Silence(now), now
        self._fork_at = now + 0.5
        self._handover["adopted"] = list(filter(procfs.find, self._handover.get("adopted", ())))
        with contextlib.suppress(OSError):
            ours, theirs = Post.pair()
            with theirs.connection, contextlib.ExitStack() as on_error:
                on_error.enter_context(ours.connection)
                with _job_control_blocked():
                    self.warden = os.fork() or self._become_warden(theirs)
                on_error.pop_all()
            self._post = ours
            self._loop.add(ours.fileno(), self._serve)
            self._on_new_warden(self._replaced)

    def _become_warden(self, post: Post) -> NoReturn:
        handover, door, log = self._handover, self._wardens_door, self._complaints.fds
        try:
            os.setpgid(0, 0)
            os.dup2(self._null, 0)
            os.dup2(self._null, 1)
            linux.close_all_but(post.fileno(), door.fileno(), *self._pipes.values(), *log)
            keepers = [*self.pids, *(pid for pid, _ in handover["adopted"])]
            new = warden.Warden(Folder(handover["folder"]), post, door, self._pipes)
            new.run(keepers, handover["wardens"])
            os._exit(0)
        finally:
            self._fail("the warden")

    def _serve(self) -> None:
        if not (post := self._post):
            return
        if not (received := post.receive()):
            if not post.open:
                self._loop.remove(post.fileno())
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
        """Fork them, or say in their ledgers why not. With no ledger, a closed bell says so."""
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
        # No reader of our output is to wait for a keeper, unless its run writes there.
        moves = [] if request["attached"] else [(self._null, 0), (self._null, 1)]
        for number, fd in enumerate(files, ledger.NOTES):
            source = fd
            if fd < ledger.FIRST_FREE:  # An earlier move could replace it.
                source = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, ledger.FIRST_FREE)
                opened.callback(os.close, source)
            moves.append((source, number))
        gaps = linux.gaps_between([*(number for _, number in moves), *self._complaints.fds])
        # A parent outside the group would make the kernel think that a shell tends the job.
        # Where none does, as in `docker run -it`, Ctrl-Z would then suspend it for good.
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
    """Let what is forked in this block go on while its job is suspended."""
    linux.mask_signals(signal.SIG_BLOCK, _JOB_CONTROL)
    try:
        yield
    finally:
        linux.mask_signals(signal.SIG_UNBLOCK, _JOB_CONTROL)
