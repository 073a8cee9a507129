"""The launcher: the one process of a node that has to stay alive.

It forks keepers when the warden asks, holds the listening sockets, and replaces a daemon or a
warden that dies or stops sending heartbeats. It never waits for the disk. It is the main process
under systemd and PID 1 in a container. It is started with a `protocol.Handover` in its environment.
"""

import contextlib
import enum
import gc
import math
import os
import signal
import socket
import sys
import time
from typing import NoReturn

from nodectl.host import disk, folder, signals, trees, warden
from nodectl.host.children import Keepers
from nodectl.host.disk import WarningLog
from nodectl.host.folder import Folder, sign_lock
from nodectl.host.loop import Channel, Loop
from nodectl.host.protocol import (
    PROTOCOL,
    Exit,
    FromLauncher,
    Handover,
    ToLauncher,
    Upgrade,
)
from nodectl.host.signals import Meaning
from nodectl.linux import cgroups, fs, procfs, syscalls, systemd
from nodectl.linux.procfs import Silence

_BOOT_ATTEMPTS = 3
_PROVEN_AFTER = 3.0
"""A daemon that crashes within this time counts as a failed boot, even after a heartbeat."""
_DEFAULT_BUDGET = 60.0
"""The most seconds that a stop may take, until a daemon has sent the config's `Budget`."""
_EXIT_TIMEOUT = 1.0
_KILL_AFTER = 1.0
_GIVE_UP_AFTER = 9.0
_REAP_BATCH = 256
_DISK_TIMEOUT = 0.5
_NOT_STARTED = 127
_NICE = -12


class _Phase(enum.Enum):
    """The daemon's state. Each value is the heartbeat timeout in that state, in seconds."""

    BOOTING = 60.0
    """It has not sent its first heartbeat."""
    SERVING = 10.0
    SUSPECTED = 2.5
    """A command such as `stop` got no answer from it, and has sent us `signals.NUDGE`."""


class Launcher:
    def __init__(self, handover: Handover) -> None:
        self._handover = handover
        self._folder = Folder(handover["folder"])
        self._loop = Loop()
        self._complaints = WarningLog(to_file=not handover["foreground"])
        # If the state folder is removed, commands find the node by this link in /proc/PID/fd.
        self._lock_place = procfs.reopen("self", handover["fds"]["lock"], syscalls.O_PATH)
        self._lock = disk.Parked(handover["fds"].pop("lock"))
        self._keepers = Keepers(handover, self._loop, self._complaints, self._announce_warden)
        self._daemon: int | None = None
        self._channel: Channel[ToLauncher, FromLauncher] | None = None
        self._started_at = 0.0
        self._silence = Silence(0.0)
        self._phase = _Phase.BOOTING
        self._served = handover["upgraded"]
        self._failed_boots = 0
        self._boot_at = 0.0
        self._killed_for: str | None = None
        self._replaced: str | None = None
        self._budget = _DEFAULT_BUDGET
        self._kill_at = math.inf
        self._after_daemon: Exit | Upgrade | None = None
        self._signals = signals.Receiver()
        self._for_command: list[int] = []
        self._interrupted = False
        """Whether we have left a Ctrl-C to the COMMAND of `run`, without stopping the node."""

    def run(self) -> NoReturn:
        syscalls.set_name(warden.LAUNCHER)
        syscalls.become_subreaper()
        if self._handover["sole_reaper"] is None:
            # PID 1 inherits the orphans of `kubectl exec`, and `exec nodectl` a shell's children.
            self._handover["sole_reaper"] = os.getpid() != 1 and not self._reap()
        self._loop.add(self._signals.fd, self._take_signals)
        gc.freeze()  # A garbage collection in a keeper would copy the pages shared with us.
        gc.set_threshold(5000)  # The warden inherits this. `daemon.main` gives the reason.
        watchdog = systemd.watchdog_period()
        fed_at, now = -math.inf, time.monotonic()
        while True:
            self._reap()
            # A turn waits 1.1 s at most. If it took longer, we were frozen too, so the excess does
            # not count against the heartbeat timeouts of the daemon and the warden.
            before, now = now, time.monotonic()
            frozen = max(now - before - 1.2, 0)
            self._silence.excuse(frozen)
            self._keepers.silence.excuse(frozen)
            wake_at = min(
                self._tend_daemon(now), self._keepers.tend(now), self._enforce_stop_deadline(now)
            )
            if watchdog:
                if now >= fed_at + watchdog / 4:
                    systemd.tell_systemd("WATCHDOG=1")
                    fed_at = now
                wake_at = min(wake_at, fed_at + watchdog / 4)
            self._loop.turn(min(wake_at - now, 1.1))

    # The daemon

    def _tend_daemon(self, now: float) -> float:
        if self._daemon is None:
            if self._after_daemon:
                self._exit_or_upgrade(self._after_daemon)
            if now < self._boot_at:
                return self._boot_at
            self._start_daemon(now)
        elif (lasted := self._silence.lasted(self._daemon, now)) >= _EXIT_TIMEOUT and (
            (daemon := procfs.read(self._daemon)) and daemon.state == "Z"
        ):  # It has ended, but cannot be reaped while one of its threads waits for a disk.
            status = procfs.wait_status(daemon) or signal.SIGKILL
            self._take_exit(daemon.pid, os.waitstatus_to_exitcode(status))
            return now
        elif lasted >= self._phase.value:
            self._killed_for = f"was silent for {lasted:.0f}s"
            os.kill(self._daemon, signal.SIGKILL)  # An unreaped child's PID is not reused.
            self._silence = Silence(now)
        return self._silence.next_look(now)

    def _start_daemon(self, now: float) -> None:
        self._started_at, self._silence, self._phase = now, Silence(now), _Phase.BOOTING
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                if (pid := os.fork()) == 0:
                    self._become_daemon(theirs)
        except OSError as error:
            self._daemon_ended(f"could not be started: {error}")
            return
        self._daemon, self._channel = pid, Channel(ours)
        self._loop.add_channel(self._channel, self._obey)
        self._channel.send(
            {
                "type": "hello",
                "protocol": PROTOCOL,
                "signals": self._handover["asked"],
                "hangups": self._handover.get("hangups", 0),
                "kill_at": self._kill_at if self._kill_at < math.inf else None,
                "replaced": self._replaced,
            }
        )
        self._replaced = None
        self._pass_on()

    def _become_daemon(self, connection: socket.socket) -> NoReturn:
        try:
            os.setpgid(0, 0)  # So that a terminal's Ctrl-C reaches only the launcher.
            self._complaints.restore()
            handover = self._handover.copy()
            own = {"launcher": connection.fileno(), "warden": self._keepers.to_warden.fileno()}
            handover["fds"] = {**handover["fds"], **own, "lock": self._lock.copy()}
            handover.update({"fifos": {}, "keepers": [], "adopted": []})
            sign_lock(handover["fds"]["lock"], [os.getppid(), os.getpid()], handover["foreground"])
            folder.exec_with_handover(sys.executable, "nodectl.daemon", handover)
        except OSError as error:
            os.write(2, f"nodectl: cannot run {sys.executable}: {error.strerror}\n".encode())
        finally:
            os._exit(_NOT_STARTED)

    def _daemon_ended(self, how: str, killed: bool = False) -> None:
        if self._channel:
            for message in self._channel.receive_all():
                self._obey(message)
            self._loop.remove_channel(self._channel)
            self._channel.connection.close()
        self._daemon = self._channel = None
        if self._after_daemon:
            return
        self._replaced, self._killed_for = self._killed_for or how, None
        self._complaints.say(f"the daemon {self._replaced}")
        lasted = time.monotonic() > self._started_at + _PROVEN_AFTER
        booted = self._phase is not _Phase.BOOTING and (lasted or killed)
        self._failed_boots = 0 if booted else self._failed_boots + 1
        self._boot_at = time.monotonic() + min(0.2 * self._failed_boots, 5.0)
        if self._failed_boots < _BOOT_ATTEMPTS:
            return
        if python := self._take_successor():
            self._complaints.say(f"moving to {python}")
            self._after_daemon = {"type": "upgrade", "python": python, "back": True}
        elif earlier := self._handover["fallback"]:
            self._complaints.say(f"the upgrade failed; going back to {earlier}")
            self._after_daemon = {"type": "upgrade", "python": earlier, "back": True}
        elif not (self._served or self._keepers.pids):
            self._after_daemon = {"type": "exit", "code": 1}

    def _take_successor(self) -> str:
        def take() -> bytes:
            return os.fsencode(self._folder.take_successor() or "")

        return os.fsdecode(disk.attempt(take, _DISK_TIMEOUT))

    def _announce_warden(self, replaced: str | None) -> None:
        if self._channel and replaced:
            self._channel.send({"type": "warden", "replaced": replaced})

    def _obey(self, message: ToLauncher) -> None:
        self._silence = Silence(now := time.monotonic())
        match message["type"]:
            case "alive":
                self._phase, self._served = _Phase.SERVING, True
                if now > self._started_at + _PROVEN_AFTER:
                    self._handover["fallback"] = None
            case "notify":
                systemd.tell_systemd(message["text"])
            case "budget":
                self._budget = message["seconds"]
            case "stopping":
                self._kill_at = message["kill_at"]
            case "reloaded":
                self._count_hangups(-message["hangups"])
            case "exit" | "upgrade":
                self._after_daemon = message

    # Signals

    def _take_signals(self) -> None:
        for number, meaning, grace in self._signals.read():
            match meaning:
                case Meaning.STOP if grace is not None:
                    # Not added to "asked": a new daemon learns of this stop from `kill_at`.
                    self._kill_at = min(self._kill_at, time.monotonic() + grace)
                    self._tell_signal(signal.Signals(number).name, grace)
                case Meaning.NUDGE:
                    self._boot_at = 0.0
                    if self._phase is _Phase.SERVING:
                        self._phase = _Phase.SUSPECTED
                case Meaning.FOR_COMMAND:
                    self._for_command.append(number)
                    self._pass_on()
                case Meaning.RELOAD:
                    self._count_hangups(1)
                    self._tell_signal("SIGHUP")
                case Meaning.CLOSED_TERMINAL:
                    self._ask_to_stop("a closed terminal")
                case Meaning.TYPED if self._command_has_keys():
                    self._interrupted |= number == signal.SIGINT
                case Meaning.TYPED if self._interrupted:
                    self._ask_to_stop("SIGINT")  # Count the Ctrl-C that went to the COMMAND too.
                    self._ask_to_stop(signal.Signals(number).name)
                case Meaning.TYPED | Meaning.STOP:
                    self._ask_to_stop(signal.Signals(number).name)

    def _command_has_keys(self) -> bool:
        """Return whether to leave Ctrl-C to the COMMAND of `run`: it runs, and no stop began."""
        return self._handover.get("job_keeper") in self._keepers.pids and self._kill_at == math.inf

    def _ask_to_stop(self, name: str) -> None:
        self._handover["asked"] = [*self._handover["asked"], name][-8:]
        if self._kill_at == math.inf:
            self._kill_at = time.monotonic() + self._budget + _Phase.SERVING.value
        self._tell_signal(name)

    def _tell_signal(self, name: str, grace: float | None = None) -> None:
        if self._channel:
            self._channel.send({"type": "signal", "name": name, "grace": grace})

    def _pass_on(self) -> None:
        while self._channel and self._for_command:
            self._channel.send({"type": "pass_on", "signal": self._for_command.pop(0)})

    def _count_hangups(self, change: int) -> None:
        self._handover["hangups"] = self._handover.get("hangups", 0) + change

    # Children

    def _reap(self) -> bool:
        """Reap a bounded batch, and return whether any child is left."""
        for _ in range(_REAP_BATCH):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if not os.WIFSTOPPED(status):
                self._take_exit(pid, os.waitstatus_to_exitcode(status))
            elif pid in self._keepers.pids or pid == self._keepers.warden:
                os.kill(pid, signal.SIGCONT)
        os.kill(os.getpid(), signal.SIGCHLD)  # Come back for the rest.
        return True

    def _take_exit(self, pid: int, code: int) -> None:
        how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"
        self._complaints.writers.discard(pid)
        self._keepers.reaped(pid, how)
        if pid == self._daemon:
            if code == _NOT_STARTED:
                remedy = "`nodectl upgrade` moves the node to another installation"
                how = f"could not be started ({remedy})"
            self._daemon_ended(how, killed=code == -signal.SIGKILL)

    # The end

    def _enforce_stop_deadline(self, now: float) -> float:
        """Enforce a stop's deadline if warden and daemon hang. Return when to be called again."""
        if now < self._kill_at + _KILL_AFTER:
            return self._kill_at + _KILL_AFTER
        self._kill_services(spare_trackers=now < self._kill_at + _KILL_AFTER + trees.TRACKER_GRACE)
        if now >= self._kill_at + _GIVE_UP_AFTER and self._phase is not _Phase.BOOTING:
            self._give_up()
        if now >= self._kill_at + _Phase.BOOTING.value or self._failed_boots >= _BOOT_ATTEMPTS:
            self._give_up()
        return now + 0.2

    def _give_up(self) -> NoReturn:
        self._complaints.say("the daemon did not finish the stop in time")
        if self._daemon:
            os.kill(self._daemon, signal.SIGKILL)
        self._exit(4)

    def _kill_services(self, spare_trackers: bool = False) -> None:
        children = procfs.by_parent(procfs.scan())
        keepers = self._keepers.pids
        ours = {*keepers, self._daemon, self._keepers.warden, *self._complaints.writers}
        for root in [os.getpid()] if self._handover["sole_reaper"] else keepers:
            for process in procfs.below(root, children):
                spared = spare_trackers and trees.is_tracker_process(process)
                if process.pid not in ours and not spared:
                    procfs.send_signal(process.identity, signal.SIGKILL)

    def _exit_or_upgrade(self, action: Exit | Upgrade) -> None:
        if action["type"] == "exit":
            self._exit(action["code"])
        self._after_daemon = None
        self._keepers.dismiss_warden()
        handover = self._handover.copy()
        handover["keepers"], handover["upgraded"] = list(self._keepers.pids), True
        handover["fallback"] = None if action.get("back") else sys.executable
        try:
            with contextlib.ExitStack() as on_error:
                on_error.callback(self._complaints.release)
                on_error.callback(os.close, lock := self._lock.copy())
                handover["fds"] = {**handover["fds"], "lock": lock}
                self._complaints.restore()
                folder.exec_with_handover(action["python"], "nodectl.host.launcher", handover)
        except OSError as error:
            self._complaints.say(f"cannot upgrade: {error}")

    def _exit(self, code: int) -> NoReturn:
        self._keepers.release_warden()
        disk.attempt(lambda: folder.remove_file(self._folder.control), _DISK_TIMEOUT)
        deadline = time.monotonic() + 0.5
        while self._reap() and self._has_own_children() and time.monotonic() < deadline:
            if syscalls.is_readable(self._signals.fd, deadline - time.monotonic()):
                syscalls.read_signalfd(self._signals.fd)
        for adopted in self._handover.get("adopted", ()):  # Not our children, so no SIGCHLD.
            procfs.await_end(adopted, deadline, pause=0.001)
        if self._handover["cgroup"]:
            cgroups.remove_node(self._handover["cgroup"])
        if self._interrupted and code == 128 + signal.SIGINT:
            signals.die_of(signal.SIGINT)  # Otherwise a calling shell script would carry on.
        os._exit(code)

    def _has_own_children(self) -> bool:
        return bool(self._keepers.pids or self._keepers.warden or self._complaints.writers)


def main() -> NoReturn:
    handover = folder.take_handover()
    kept = [*handover["fds"].values(), *handover["fifos"].values()]
    syscalls.close_all_but(*kept)
    for fd in kept:
        os.set_inheritable(fd, False)
    syscalls.raise_file_limit()
    fs.retry_in_shortage()
    sign_lock(handover["fds"]["lock"], [os.getpid()], handover["foreground"])
    os.chdir("/")
    if os.getsid(0) == os.getpid() and not signals.has_terminal():
        # With autogroups, the kernel shares the CPU equally among sessions. Each run has one and
        # all of nodectl only this one, so a large, busy node would send its stop signals late.
        procfs.renice_session(_NICE)
    Launcher(handover).run()


if __name__ == "__main__":
    main()
