"""The launcher: the one process of a node that has to stay alive.

It forks keepers when the warden asks, holds the listening sockets, and replaces a daemon or a
warden that dies or falls silent. It never waits for the disk. It is the main process under
systemd and PID 1 in a container.

It is started with a handover in its environment: see `protocol.Handover`.
"""

import enum
import gc
import math
import os
import signal
import socket
import sys
import time
from typing import NoReturn

from nodectl.host import cgroups, linux, notify, parked, procfs, records, signals, trackers, warden
from nodectl.host import handover as handovers
from nodectl.host.channel import Channel, Loop
from nodectl.host.complaints import Complaints
from nodectl.host.folder import Folder, sign_lock
from nodectl.host.keepers import Keepers
from nodectl.host.protocol import (
    PROTOCOL,
    Exit,
    FromLauncher,
    Handover,
    ToLauncher,
    Upgrade,
)
from nodectl.host.signals import Meaning
from nodectl.host.silence import Silence

_BOOT_ATTEMPTS = 3
_PROVEN_AFTER = 3.0
"""A daemon that crashes within this time counts as a failed boot, even after a heartbeat."""
_DEFAULT_BUDGET = 60.0
"""The longest stop, until a daemon has said what the config allows."""
_KILL_AFTER = 1.0
_GIVE_UP_AFTER = 9.0
_REAP_BATCH = 256
_DISK_PATIENCE = 0.5
_NOT_STARTED = 127


class _Phase(enum.Enum):
    """What is expected of the daemon. The value is how many seconds it may be silent."""

    BOOTING = 60.0
    """It has not sent its first heartbeat."""
    SERVING = 10.0
    SUSPECTED = 2.5
    """A `stop` has got no answer from it."""


class Launcher:
    def __init__(self, handover: Handover) -> None:
        self._handover = handover
        self._folder = Folder(handover["folder"])
        self._loop = Loop()
        self._complaints = Complaints(to_file=not handover["foreground"])
        # Others find the lock among our descriptors, if its folder is removed.
        self._lock_place = os.open(f"/proc/self/fd/{handover['fds']['lock']}", linux.O_PATH)
        self._lock = parked.Parked(handover["fds"].pop("lock"))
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
        """Whether a Ctrl-C went to the COMMAND alone."""

    def run(self) -> NoReturn:
        linux.set_name(warden.LAUNCHER)
        linux.become_subreaper()
        if self._handover["sole_reaper"] is None:
            # PID 1 inherits the orphans of `kubectl exec`, and `exec nodectl` a shell's children.
            self._handover["sole_reaper"] = os.getpid() != 1 and not self._reap()
        self._loop.add(self._signals.fd, self._take_signals)
        gc.freeze()  # A collection in a keeper would copy the pages that it shares with us.
        watchdog = notify.watchdog_period()
        fed_at = -math.inf
        while True:
            self._reap()
            now = time.monotonic()
            wake_at = min(self._tend_daemon(now), self._keepers.tend(now), self._back_up_stop(now))
            if watchdog:
                if now >= fed_at + watchdog / 4:
                    notify.tell_systemd("WATCHDOG=1")
                    fed_at = now
                wake_at = min(wake_at, fed_at + watchdog / 4)
            # Wait in short turns. A turn that took longer means that we were frozen too, and
            # that time does not count as the silence of others.
            self._loop.turn(min(wake_at - now, 1.0))
            frozen = max(time.monotonic() - now - 1.2, 0)
            self._silence.excuse(frozen)
            self._keepers.silence.excuse(frozen)

    # The daemon

    def _tend_daemon(self, now: float) -> float:
        if self._daemon is None:
            if self._after_daemon:
                self._exit_or_upgrade(self._after_daemon)
            if now < self._boot_at:
                return self._boot_at
            self._start_daemon(now)
        elif (lasted := self._silence.lasted(self._daemon, now)) >= self._phase.value:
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
            os.setpgid(0, 0)  # That keeps a terminal's Ctrl-C for us alone.
            self._complaints.restore()
            handover = self._handover.copy()
            own = {"launcher": connection.fileno(), "warden": self._keepers.door.fileno()}
            handover["fds"] = {**handover["fds"], **own, "lock": self._lock.copy()}
            handover.update({"fifos": {}, "keepers": [], "adopted": []})
            sign_lock(handover["fds"]["lock"], [os.getppid(), os.getpid()], handover["foreground"])
            handovers.execute(sys.executable, "nodectl.daemon", handover)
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

        return os.fsdecode(parked.attempt(take, _DISK_PATIENCE))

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
                notify.tell_systemd(message["text"])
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
        for number, meaning in self._signals.read():
            match meaning:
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
                    self._ask_to_stop("SIGINT")  # The one that ended the COMMAND counts as first.
                    self._ask_to_stop(signal.Signals(number).name)
                case Meaning.TYPED | Meaning.STOP:
                    self._ask_to_stop(signal.Signals(number).name)

    def _command_has_keys(self) -> bool:
        """Return whether it is for the COMMAND to decide what a Ctrl-C means."""
        return self._handover.get("job_keeper") in self._keepers.pids and self._kill_at == math.inf

    def _ask_to_stop(self, name: str) -> None:
        self._handover["asked"] = [*self._handover["asked"], name][-8:]
        if self._kill_at == math.inf:
            self._kill_at = time.monotonic() + self._budget + _Phase.SERVING.value
        self._tell_signal(name)

    def _tell_signal(self, name: str) -> None:
        if self._channel:
            self._channel.send({"type": "signal", "name": name})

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

    def _back_up_stop(self, now: float) -> float:
        """Keep a stop's deadline even if warden and daemon are stuck, as on a hung disk."""
        if now < self._kill_at + _KILL_AFTER:
            return self._kill_at + _KILL_AFTER
        self._kill_services(spare_trackers=now < self._kill_at + _KILL_AFTER + trackers.GRACE)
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
                spared = spare_trackers and trackers.is_tracker(procfs.argv(process))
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
            handover["fds"] = {**handover["fds"], "lock": self._lock.copy()}
            self._complaints.restore()
            handovers.execute(action["python"], "nodectl.host.launcher", handover)
        except OSError as error:
            self._complaints.say(f"cannot upgrade: {error}")

    def _exit(self, code: int) -> NoReturn:
        self._keepers.release_warden()
        parked.attempt(lambda: records.remove(self._folder.control), _DISK_PATIENCE)
        deadline = time.monotonic() + 0.5
        while self._reap() and self._has_own_children() and time.monotonic() < deadline:
            if linux.is_readable(self._signals.fd, deadline - time.monotonic()):
                linux.read_signalfd(self._signals.fd)
        for adopted in self._handover.get("adopted", ()):  # No signal tells of their end.
            procfs.await_end(adopted, deadline, pause=0.001)
        if self._handover["cgroup"]:
            cgroups.remove_node(self._handover["cgroup"])
        if self._interrupted and code == 128 + signal.SIGINT:
            signals.die_of(signal.SIGINT)  # Or the script that called us would carry on.
        os._exit(code)

    def _has_own_children(self) -> bool:
        return bool(self._keepers.pids or self._keepers.warden or self._complaints.writers)


def main() -> NoReturn:
    handover = handovers.unpack()
    kept = [*handover["fds"].values(), *handover["fifos"].values()]
    linux.close_all_but(*kept)
    for fd in kept:
        os.set_inheritable(fd, False)
    linux.raise_file_limit()
    sign_lock(handover["fds"]["lock"], [os.getpid()], handover["foreground"])
    os.chdir("/")
    Launcher(handover).run()


if __name__ == "__main__":
    main()
