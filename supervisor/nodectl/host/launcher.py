"""The launcher: the one process of a node that has to stay alive.

It forks keepers when the daemon asks, holds the listening sockets, and replaces a daemon that
dies or falls silent. It is the main process under systemd and PID 1 in a container.

It is started with a handover in its environment: see `protocol.Handover`.
"""

import contextlib
import enum
import gc
import json
import math
import os
import select
import signal
import socket
import sys
import time
import traceback
from typing import NoReturn

from nodectl.host import cgroups, journald, linux, notify, procfs, records, signals
from nodectl.host.channel import Channel, Poller
from nodectl.host.folder import Folder, listen, sign_lock
from nodectl.host.keeper import Keeper
from nodectl.host.protocol import (
    HANDOVER,
    PROTOCOL,
    Exit,
    FromLauncher,
    Handover,
    Spawn,
    ToLauncher,
    Upgrade,
)
from nodectl.host.signals import Meaning

_BOOT_ATTEMPTS = 3
_PROVEN_AFTER = 3.0
"""A daemon that crashes within this time counts as a failed boot, even after a heartbeat."""
_DEFAULT_BUDGET = 60.0
"""The longest stop, until a daemon has said what the config allows."""
_KILL_AFTER = 1.0
_GIVE_UP_AFTER = 9.0
_REAP_BATCH = 256


class _Phase(enum.Enum):
    """What is expected of the daemon. The value is how many seconds it may be silent."""

    BOOTING = 60.0
    """It has not sent its first heartbeat."""
    SERVING = 10.0
    SUSPECTED = 2.5
    """A `stop` has got no answer from it."""


def command(python: str, module: str, handover: Handover) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and environment that start a launcher or a daemon."""
    for fd in handover["fds"].values():
        os.set_inheritable(fd, True)
    argv = [python, "-P", "-m", module, handover["folder"]]
    return argv, {**os.environ, HANDOVER: json.dumps(handover)}


class Launcher:
    def __init__(self, handover: Handover) -> None:
        self._handover = handover
        self._folder = Folder(handover["folder"])
        self._keepers = set(handover["keepers"])
        self._daemon: int | None = None
        self._channel: Channel[ToLauncher, FromLauncher] | None = None
        self._started_at = self._heard_at = 0.0
        self._phase = _Phase.BOOTING
        self._served = handover["upgraded"]
        self._failed_boots = 0
        self._boot_at = 0.0
        self._silence: str | None = None
        self._replaced: str | None = None
        self._budget = _DEFAULT_BUDGET
        self._kill_at = math.inf
        self._after_daemon: Exit | Upgrade | None = None
        self._signals = signals.Receiver()
        self._for_command: list[int] = []
        self._interrupted = False
        """Whether a Ctrl-C went to the COMMAND alone."""

    def run(self) -> NoReturn:
        linux.set_name("nodectl-launch")
        linux.become_subreaper()
        linux.raise_file_limit()
        if self._handover["sole_reaper"] is None:
            # PID 1 inherits the orphans of `kubectl exec`, and `exec nodectl` a shell's children.
            self._handover["sole_reaper"] = os.getpid() != 1 and not self._reap()
        for run in self._handover["inherited"]:
            if os.path.exists(self._folder.fifo(run)):
                with contextlib.suppress(OSError):
                    self._hold_fifo(run)
        gc.freeze()  # A collection in a keeper would copy the pages that it shares with us.
        watchdog = notify.watchdog_period()
        fed_at = -math.inf
        while True:
            self._reap()
            now = time.monotonic()
            wake_at = min(self._tend_daemon(now), self._back_up_stop(now))
            if watchdog:
                if now >= fed_at + watchdog / 4:
                    notify.tell_systemd("WATCHDOG=1")
                    fed_at = now
                wake_at = min(wake_at, fed_at + watchdog / 4)
            poller = Poller()
            poller.on(self._signals.fd, self._take_signals)
            if self._channel and self._channel.open:
                poller.on_channel(self._channel, self._obey)
            # Wait in short turns. A turn that took longer means that we were frozen too, and
            # that time does not count as the daemon's silence.
            poller.wait(min(wake_at - now, 2.0))
            self._heard_at += max(time.monotonic() - now - 2.5, 0)

    # The daemon

    def _tend_daemon(self, now: float) -> float:
        if self._daemon is None:
            if self._after_daemon:
                self._exit_or_upgrade(self._after_daemon)
            if now < self._boot_at:
                return self._boot_at
            self._start_daemon(now)
        elif now >= self._heard_at + self._phase.value:
            self._silence = f"was silent for {now - self._heard_at:.0f}s"
            os.kill(self._daemon, signal.SIGKILL)  # An unreaped child's PID is not reused.
            self._heard_at = now
        return self._heard_at + self._phase.value

    def _start_daemon(self, now: float) -> None:
        ours, theirs = socket.socketpair()
        self._started_at, self._heard_at, self._phase = now, now, _Phase.BOOTING
        with theirs:
            handover = self._handover.copy()
            handover["fds"] = {**handover["fds"], "launcher": theirs.fileno()}
            argv, env = command(sys.executable, "nodectl.daemon", handover)
            try:
                # Its own process group keeps a terminal's Ctrl-C for us alone.
                self._daemon = os.posix_spawn(argv[0], argv, env, setpgroup=0)
            except OSError as error:
                ours.close()
                remedy = "`nodectl upgrade` moves the node to another installation"
                self._daemon_ended(f"could not be started: {error} ({remedy})")
                return
        _sign(self._handover, self._daemon)
        self._channel = Channel(ours)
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

    def _daemon_ended(self, how: str, killed: bool = False) -> None:
        if self._channel:
            # What it asked for is done first, so that its successor finds every keeper.
            while self._channel.open:
                for message in self._channel.receive():
                    self._obey(message)
            self._channel.connection.close()
        self._daemon = self._channel = None
        if self._after_daemon:
            return
        self._replaced, self._silence = self._silence or how, None
        _complain(f"the daemon {self._replaced}")
        lasted = time.monotonic() > self._started_at + _PROVEN_AFTER
        booted = self._phase is not _Phase.BOOTING and (lasted or killed)
        self._failed_boots = 0 if booted else self._failed_boots + 1
        self._boot_at = time.monotonic() + min(0.2 * self._failed_boots, 5.0)
        if self._failed_boots < _BOOT_ATTEMPTS:
            return
        if python := self._folder.take_successor():
            _complain(f"moving to {python}")
            self._after_daemon = {"type": "upgrade", "python": python, "back": True}
        elif python := self._handover["fallback"]:
            _complain(f"the upgrade failed; going back to {python}")
            self._after_daemon = {"type": "upgrade", "python": python, "back": True}
        elif not (self._served or self._keepers):
            self._after_daemon = {"type": "exit", "code": 1}

    def _obey(self, message: ToLauncher) -> None:
        self._heard_at = time.monotonic()
        match message["type"]:
            case "alive":
                self._phase, self._served = _Phase.SERVING, True
                if self._heard_at > self._started_at + _PROVEN_AFTER:
                    self._handover["fallback"] = None
            case "spawn":
                self._fork_keeper(message)
            case "forget":
                with contextlib.suppress(KeyError):
                    os.close(self._handover["fifos"].pop(message["run"]))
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
        return self._handover.get("job_keeper") in self._keepers and self._kill_at == math.inf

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

    # Keepers

    def _fork_keeper(self, request: Spawn) -> None:
        run, error = request["run"], None
        request["in_job"] = request["attached"] and signals.has_terminal()
        try:
            if request["log"]:
                self._hold_fifo(run)
            with listen(self._folder.keeper_socket(run)) as listener:
                # A keeper must go on while its job is suspended.
                signal.pthread_sigmask(signal.SIG_BLOCK, signals.JOB_CONTROL)
                try:
                    if (pid := os.fork()) == 0:
                        self._become_keeper(request, listener)
                finally:
                    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.JOB_CONTROL)
            self._keepers.add(pid)
            if request["in_job"]:
                self._handover["job_keeper"] = pid
        except OSError as failure:
            error = f"cannot start a keeper: {failure}"
        if self._channel:
            self._channel.send({"type": "spawned", "run": run, "error": error})

    def _hold_fifo(self, run: str) -> None:
        # A FIFO keeps its content only while it is open somewhere: here, if all the rest dies.
        if run not in self._handover["fifos"]:
            with contextlib.suppress(FileExistsError):
                os.mkfifo(self._folder.fifo(run), 0o600)
            self._handover["fifos"][run] = os.open(self._folder.fifo(run), os.O_RDWR)

    def _become_keeper(self, request: Spawn, listener: socket.socket) -> NoReturn:
        code = 1
        try:
            # A parent outside the group would make the kernel think that a shell tends the job.
            # Where none does, as in `docker run -it`, Ctrl-Z would then suspend it for good.
            if not request["in_job"]:
                os.setpgid(0, 0)
            if not request["attached"]:  # So that no reader of our output waits for a keeper.
                for fd in (0, 1):
                    os.dup2(os.open(os.devnull, os.O_RDWR), fd)
            linux.close_all_but(listener.fileno())
            Keeper(self._folder, request, listener).run()
            code = 0
        except BaseException:
            _complain(f"the keeper of {request['run']} failed:\n{traceback.format_exc()}")
        finally:
            os._exit(code)

    def _reap(self) -> bool:
        """Reap a bounded batch, and return whether any child is left."""
        for _ in range(_REAP_BATCH):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self._keepers.discard(pid)
            if pid == self._daemon:
                code = os.waitstatus_to_exitcode(status)
                how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"
                self._daemon_ended(how, killed=code == -signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGCHLD)  # Come back for the rest.
        return True

    # The end

    def _back_up_stop(self, now: float) -> float:
        """Keep a stop's deadline even if keepers and daemon are stuck, as on a hung disk."""
        if now < self._kill_at + _KILL_AFTER:
            return self._kill_at + _KILL_AFTER
        self._kill_services()
        if now >= self._kill_at + _GIVE_UP_AFTER and self._phase is not _Phase.BOOTING:
            self._give_up()
        if now >= self._kill_at + _Phase.BOOTING.value or self._failed_boots >= _BOOT_ATTEMPTS:
            self._give_up()
        return now + 0.2

    def _give_up(self) -> NoReturn:
        _complain("the daemon did not finish the stop in time")
        if self._daemon:
            os.kill(self._daemon, signal.SIGKILL)
        self._exit(4)

    def _kill_services(self) -> None:
        children = procfs.by_parent(procfs.scan())
        for root in [os.getpid()] if self._handover["sole_reaper"] else self._keepers:
            for process in procfs.below(root, children):
                if process.pid not in self._keepers and process.pid != self._daemon:
                    procfs.send_signal(process.identity, signal.SIGKILL)

    def _exit_or_upgrade(self, action: Exit | Upgrade) -> None:
        if action["type"] == "exit":
            self._exit(action["code"])
        self._after_daemon = None
        self._handover["keepers"] = list(self._keepers)
        self._handover["upgraded"] = True
        self._handover["fallback"] = None if action.get("back") else sys.executable
        argv, env = command(action["python"], "nodectl.host.launcher", self._handover)
        for fd in self._handover["fifos"].values():
            os.set_inheritable(fd, True)
        try:
            os.execve(argv[0], argv, env)  # Signals stay blocked, and wait for our successor.
        except OSError as error:
            _complain(f"cannot upgrade: {error}")

    def _exit(self, code: int) -> NoReturn:
        deadline = time.monotonic() + 0.5
        while self._reap() and self._keepers and time.monotonic() < deadline:
            time.sleep(0.001)
        if self._handover["cgroup"]:
            cgroups.remove_node(self._handover["cgroup"])
        records.remove(self._folder.control)
        if self._interrupted and code == 128 + signal.SIGINT:
            signals.die_of(signal.SIGINT)  # Or the script that called us would carry on.
        os._exit(code)


def _sign(handover: Handover, *others: int) -> None:
    sign_lock(handover["fds"]["lock"], [os.getpid(), *others], handover["foreground"])


def _complain(text: str) -> None:
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 0)[1]:  # A stalled reader must not stall us.
            line = f"{journald.prefix(journald.WARNING)}nodectl: {text}\n"
            os.write(2, line.encode(errors="replace")[: select.PIPE_BUF])


def main() -> NoReturn:
    handover: Handover = json.loads(os.environ.pop(HANDOVER))
    linux.close_all_but(*handover["fds"].values(), *handover["fifos"].values())
    for fd in handover["fifos"].values():
        os.set_inheritable(fd, False)
    _sign(handover)
    os.chdir("/")
    Launcher(handover).run()


if __name__ == "__main__":
    main()
