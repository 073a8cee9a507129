"""The launcher's care of the keepers and the warden: it forks them, and replaces the warden."""

import contextlib
import errno
import fcntl
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from nodectl.host import keeper, ledger, linux, procfs, signals, warden
from nodectl.host.channel import Loop, Post
from nodectl.host.complaints import Complaints
from nodectl.host.folder import Folder
from nodectl.host.protocol import Fork, Handover, WardenRequest

_PATIENCE = 2.5
"""How long the warden may be silent while it sleeps or is stopped."""
_PATIENCE_IF_RUNNABLE = 20.0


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
        self._loop = loop
        self._complaints = complaints
        self._on_new_warden = on_new_warden
        self._post: Post | None = None
        self._heard_at = self._forked_at = self._fork_at = 0.0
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
        if self.warden and now >= self._heard_at + _PATIENCE:
            process = procfs.read(self.warden)
            only_lacks_a_core = process and process.state == "R"
            if only_lacks_a_core and now < self._heard_at + _PATIENCE_IF_RUNNABLE:
                return now + warden.HEARTBEAT
            self._serve()
            if now >= self._heard_at + _PATIENCE:
                self._warden_ended(f"was silent for {now - self._heard_at:.0f}s")
        if not self.warden:
            if now < self._fork_at:
                return self._fork_at
            self._fork_warden(now)
        return max(self._heard_at + _PATIENCE, now) if self.warden else self._fork_at

    def excuse(self, seconds: float) -> None:
        """Do not count this time as the warden's silence."""
        self._heard_at += seconds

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
        self._heard_at = self._forked_at = now
        self._fork_at = now + 0.5
        self._handover["adopted"] = list(filter(procfs.find, self._handover.get("adopted", ())))
        with contextlib.suppress(OSError):
            ours, theirs = Post.pair()
            with theirs.connection, contextlib.ExitStack() as on_error:
                on_error.enter_context(ours.connection)
                self.warden = self._fork("the warden", self._become_warden, theirs)
                on_error.pop_all()
            self._post = ours
            self._loop.add(ours.fileno(), self._serve)
            self._on_new_warden(self._replaced)

    def _become_warden(self, post: Post) -> None:
        handover, door, log = self._handover, self._wardens_door, self._complaints.fds
        os.setpgid(0, 0)
        _close_streams()
        linux.close_all_but(post.fileno(), door.fileno(), *self._pipes.values(), *log)
        keepers = [*self.pids, *(pid for pid, _ in handover["adopted"])]
        new = warden.Warden(Folder(handover["folder"]), post, door, self._pipes)
        new.run(keepers, handover["wardens"])

    def _serve(self) -> None:
        if not (post := self._post):
            return
        if not (received := post.receive()):
            if not post.open:
                self._loop.remove(post.fileno())
            return
        self._heard_at = time.monotonic()
        request: WardenRequest = received[0]
        fds = received[1]
        if request["type"] == "forget":
            with contextlib.suppress(KeyError):
                os.close(self._pipes.pop(request["run"]))
        elif request["type"] != "alive" and fds:
            pipe = fds.pop(0)
            if self._pipes.setdefault(request["run"], pipe) != pipe:
                os.close(pipe)
            if request["type"] == "fork":
                self._fork_keeper(request, fds)
        for fd in fds:
            os.close(fd)

    # Keepers

    def _fork_keeper(self, request: Fork, fds: list[int]) -> None:
        try:
            if len(fds) < request["count"]:
                raise OSError(errno.EMFILE, "no descriptor was free to receive the others")
            pid = self._fork("a keeper", self._become_keeper, request, fds)
        except OSError as error:
            fact = ledger.FACT.pack(ledger.UNFORKED, 0, error.errno or 0, time.monotonic())
            for facts in fds[1:2]:
                os.write(facts, fact)
            return
        self.pids.add(pid)
        if request["in_job"]:
            self._handover["job_keeper"] = pid

    def _become_keeper(self, request: Fork, fds: list[int]) -> None:
        # A parent outside the group would make the kernel think that a shell tends the job.
        # Where none does, as in `docker run -it`, Ctrl-Z would then suspend it for good.
        if not request["in_job"]:
            os.setpgid(0, 0)
        if not request["attached"]:
            _close_streams()
        copies = [fcntl.fcntl(fd, fcntl.F_DUPFD, ledger.FIRST_FREE) for fd in fds]
        for number, fd in enumerate(copies, ledger.NOTES):
            os.dup2(fd, number)
        linux.close_all_but(*range(ledger.NOTES, ledger.NOTES + len(fds)), *self._complaints.fds)
        keeper.keep(has_notices=ledger.NOTES + len(fds) > ledger.NOTICES)

    def _fork(self, who: str, work: Callable[..., None], *arguments: object) -> int:
        linux.mask_signals(signal.SIG_BLOCK, _JOB_CONTROL)  # It goes on while its job is suspended.
        try:
            if (pid := os.fork()) == 0:
                self._live_as(who, work, arguments)
        finally:
            linux.mask_signals(signal.SIG_UNBLOCK, _JOB_CONTROL)
        return pid

    def _live_as(
        self, who: str, work: Callable[..., None], arguments: tuple[object, ...]
    ) -> NoReturn:
        code = 1
        try:
            work(*arguments)
            code = 0
        except BaseException:
            self._complaints.say(f"{who} failed:\n{traceback.format_exc()}")
        finally:
            os._exit(code)


_JOB_CONTROL = linux.signal_set(signals.JOB_CONTROL)


def _close_streams() -> None:
    """Give up standard input and output, so that no reader of ours waits for this process."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
