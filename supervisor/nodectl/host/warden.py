"""The warden: one process that does, for all runs, the work that their keepers need not do.

It prepares each launch, logs the output, keeps the journals, and sends the signals of a stop on
time. It decides nothing. It may be killed at any moment: the launcher then forks another, which
reads the ledgers. It outlives the launcher for as long as a run does.
"""

import collections
import contextlib
import itertools
import math
import os
import resource
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from nodectl.host import ledger, signals
from nodectl.host.disk import Disk
from nodectl.host.folder import Folder
from nodectl.host.ledger import Ledger
from nodectl.host.logs import Logs
from nodectl.host.loop import Channel, FdChannel, Loop, until_tick
from nodectl.host.protocol import (
    MOST_FORKS,
    Attach,
    FromWarden,
    Lost,
    NewKeeper,
    Order,
    RunUpdate,
    Spawn,
    ToWarden,
    WardenRequest,
    refusal_in_shortage,
)
from nodectl.host.run import Host, KeptRun
from nodectl.host.trees import MARKER, ScanCutoff, Table
from nodectl.linux import Identity, fs, procfs, syscalls, systemd

NAME = "nodectl-warden"
LAUNCHER = "nodectl-launch"
"""The launcher's name, which a keeper has too until its ledger is in place."""
_HEARTBEAT = 1.0
_LONGEST_TURN = 1.25
"""A longer gap between two turns of the loop means that we, and perhaps the runs, were frozen."""
_MOST_OWED = 2
"""While the launcher has more keepers than this to fork, further launches wait in a batch."""
_LONGEST_BACKLOG = 1 << 20
"""With more unsent bytes than this, a daemon gets no "output" or "watchdog" messages."""
_SPARE_IN_RECOVERY, _SPARE_AFTER_HELPER, _SPARE_AFTER_SERVICE = 8, 16, 32
"""Descriptors to leave free, so that a helper and a new warden still fit on a full node."""
_DESCRIPTORS_OF_A_RUN = 10
_CHECKS_PER_BEAT = 4
_STORE_AGAIN_AFTER = 2.0
_PAUSE_PER_RUN = 0.0005
"""The seconds that each stopping run adds to the interval at which all of them are polled."""


class Warden:
    def __init__(
        self, folder: Folder, launcher: FdChannel, daemons: FdChannel, pipes: Mapping[str, int]
    ) -> None:
        """Daemons send their connections over `daemons`. `pipes` are those of all known runs."""
        self._loop = Loop(self._beat)
        self._disk = Disk(folder, self._loop, self._on_disk_change)
        self._host = Host(
            self._loop,
            self._disk,
            Logs(),
            self._tell,
            self._on_change,
            self._close_reopenable_files,
        )
        self._launcher: FdChannel | None = launcher
        self._daemons = daemons
        self._pipes = dict(pipes)
        self._daemon: Channel[ToWarden, FromWarden] | None = None
        self._attached: set[str] = set()
        self._runs: dict[str, KeptRun] = {}
        self._waiting: dict[str, tuple[Spawn, list[ToWarden]]] = {}
        """The queued launches, each with the daemon's messages about that run since."""
        self._forgotten: collections.deque[str] = collections.deque()
        """The runs that the launcher must be told to forget. Queued, since it may be frozen."""
        self._forking: set[KeptRun] = set()
        self._leaving: set[KeptRun] = set()
        """The runs whose keeper has been sent SIGKILL, and has not yet died."""
        self._changed: dict[KeptRun, None] = {}
        self._wakes: dict[KeptRun, float] = {}
        self._unstored: set[KeptRun] = set()
        self._to_check: collections.deque[KeptRun] = collections.deque()
        self._last_cutoff = ScanCutoff(0, set())
        self._beat_at = self._stored_at = 0.0
        self._awake_at = math.inf
        self._is_short = False

    def run(self, keepers: Sequence[int], earlier_wardens: Sequence[Identity]) -> None:
        syscalls.set_name(NAME)
        fs.retry_in_shortage()  # If a shortage lasts, the launcher replaces us.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So the kernel reaps our few children.
        if earlier_wardens:
            self._disk.start_check(earlier_wardens)
        for pid in keepers:
            self._beat()
            with (
                contextlib.suppress(FileNotFoundError, PermissionError),
                _reserved_descriptors(_SPARE_IN_RECOVERY),
            ):
                self._recover(pid)
        if self._launcher:
            self._loop.add(self._launcher.fileno(), self._lose_launcher)
        self._loop.add(self._daemons.fileno(), self._admit_daemon)
        self._tend()
        while self._settle():
            self._loop.turn(min(self._wakes.values(), default=math.inf) - time.monotonic())
            self._wake_due()
        self._disk.close()

    def _recover(self, pid: int) -> None:
        deadline = time.monotonic() + 1.0
        while (process := procfs.read(pid)) and process.alive and process.name == LAUNCHER:
            if time.monotonic() > deadline:  # Stuck before it has started anything.
                procfs.send_signal(process.identity, signal.SIGKILL)
                return
            time.sleep(0.001)
        files = Ledger.of(pid)
        frames = files.load()
        request: Order = frames[0][2]
        if (name := request["run"]) not in self._pipes:
            self._pipes[name] = procfs.reopen(pid, ledger.OUTPUT, os.O_RDWR | os.O_NONBLOCK)
            self._ask_launcher({"type": "hold", "run": name}, self._pipes[name])
        os.set_blocking(self._pipes[name], False)
        wakeup = procfs.reopen(pid, ledger.WAKEUP, os.O_RDONLY | os.O_NONBLOCK)
        if earlier := self._runs.get(name):  # Its last keeper was killed, but is not yet gone.
            self._drop(earlier)
        run = self._runs[name] = KeptRun(self._host, request, files, self._pipes[name])
        run.listen(wakeup)
        run.recover(frames)

    # The launcher

    def _ask_launcher(self, request: WardenRequest, *fds: int) -> None:
        if self._launcher:
            with contextlib.suppress(OSError):  # The keepers' wake-up pipes then close.
                self._launcher.send(request, fds)

    def _beat(self) -> None:
        if (now := time.monotonic()) >= self._beat_at + _HEARTBEAT / 2 and self._launcher:
            self._beat_at = now
            if not self._launcher.has_backlog():
                self._launcher.send_if_room({"type": "alive"})

    def _pass_on_forgotten(self) -> None:
        while self._forgotten:
            request: WardenRequest = {"type": "forget", "run": self._forgotten[0]}
            if self._launcher and not self._launcher.send_if_room(request):
                self._loop.call_at(time.monotonic() + 0.005, lambda: None)
                return
            name = self._forgotten.popleft()
            if self._daemon:
                self._daemon.queue({"type": "forgotten", "run": name})

    def _lose_launcher(self) -> None:
        assert self._launcher
        self._loop.remove(self._launcher.fileno())
        self._launcher = None
        self._waiting.clear()

    # The daemon

    def _admit_daemon(self) -> None:
        if not (received := self._daemons.receive()) or not received[1]:
            if not self._daemons.open:
                self._loop.remove(self._daemons.fileno())
            return
        # Handle the last daemon's remaining requests first, so that the new one finds every run.
        if earlier := self._daemon:
            for message in earlier.receive_all():
                self._obey(message)
            self._loop.remove_channel(earlier)
            earlier.connection.close()
        self._attached.clear()
        self._daemon = Channel(socket.socket(fileno=received[1][0]))
        self._loop.add_channel(self._daemon, self._obey)
        runs = [*{*self._pipes, *self._waiting}]
        self._daemon.send({"type": "runs", "runs": runs, "pid": os.getpid()})

    def _tell(self, run: KeptRun, message: RunUpdate | Lost) -> None:
        if self._daemon and run.name in self._attached and self._runs.get(run.name) is run:
            is_hint = message["type"] in ("output", "watchdog")
            if not (is_hint and self._daemon.backlog > _LONGEST_BACKLOG):
                self._answer(run.name, message)

    def _answer(self, name: str, message: RunUpdate | Lost) -> None:
        if self._daemon:
            self._daemon.queue({"type": "of", "run": name, "message": message})

    def _obey(self, message: ToWarden) -> None:
        if message["type"] not in ("attach", "forget", "to"):
            return
        name = message["run"]
        if message["type"] == "attach":
            self._attach(message)
        elif message["type"] == "forget":
            self._forget(name)
        elif name in self._waiting:
            self._waiting[name][1].append(message)
        elif run := self._runs.get(name):
            run.obey(message["message"])

    def _attach(self, message: Attach) -> None:
        name, request = message["run"], message["spawn"]
        run = self._runs.get(name)
        self._attached.add(name)
        if request and name not in self._waiting:
            # A request that is repeated to a new warden must not start a second copy.
            is_new = (
                (not run or run.end == "lost") if request["remains"] else name not in self._pipes
            )
            if is_new:
                if run:
                    self._drop(run)
                self._waiting[name] = (request, [])
        if name in self._waiting:
            if not request:
                self._answer(name, {"type": "replayed", "dropped": 0})
            return
        if not run:
            self._answer(name, {"type": "lost", "unknown": True})
            return
        for entry in run.entries:
            self._answer(name, entry)
        self._answer(name, {"type": "replayed", "dropped": run.pump.dropped})
        if run.end == "lost":
            self._answer(name, {"type": "lost"})

    def _forget(self, name: str) -> None:
        self._waiting.pop(name, None)
        self._attached.discard(name)
        if run := self._runs.get(name):
            self._drop(run)
        if (pipe := self._pipes.pop(name, None)) is not None:
            os.close(pipe)
        self._disk.forget(name)
        self._forgotten.append(name)

    # Launching

    def _launch_waiting(self) -> None:
        self._pass_on_forgotten()
        while self._waiting and len(self._forking) <= _MOST_OWED and not self._forgotten:
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            names = list(itertools.islice(self._waiting, min(limit // 64 + 1, MOST_FORKS)))
            batch = [self._waiting.pop(name) for name in names]
            self._launch_together([cast(Order, request) for request, _ in batch])
            for _, said in batch:
                for message in said:
                    self._obey(message)

    def _launch_together(self, orders: list[Order]) -> None:
        keepers, fds = [], []
        with contextlib.ExitStack() as until_sent:
            for order in orders:
                is_service = order["log"] and not order["remains"]
                try:
                    with _reserved_descriptors(
                        _SPARE_AFTER_SERVICE if is_service else _SPARE_AFTER_HELPER
                    ):
                        keeper, own = self._prepare(order, until_sent)
                except OSError as error:
                    refusal = refusal_in_shortage(error.strerror or error, time.monotonic())
                    self._answer(order["run"], refusal)
                    self._answer(order["run"], {"type": "lost"})
                else:
                    keepers.append(keeper)
                    fds += own
                self._beat()
            self._ask_launcher({"type": "fork", "keepers": keepers}, *fds)

    def _prepare(
        self, order: Order, until_sent: contextlib.ExitStack
    ) -> tuple[NewKeeper, list[int]]:
        """Make a run's pipe and ledger. Return what the launcher needs to fork its keeper."""
        name, user, starts = order["run"], order["user"], not order["remains"]
        order["in_job"] = order["attached"] and signals.has_terminal()
        order["env"][MARKER] = order["marker"]
        if order["log"] and self._disk.answers:
            order["offset"] = self._host.logs.open(order["log"]).end()
        self._disk.store(name, [])  # If all of nodectl is killed, this shows that a run was begun.
        with contextlib.ExitStack() as on_error, contextlib.ExitStack() as for_keeper:
            if (pipe := self._pipes.get(name)) is None:
                pipe = self._disk.open_pipe(name, named=bool(order["log"]))
                on_error.callback(os.close, pipe)
            os.set_blocking(pipe, False)
            # The run opens its pipe for reading too, so that it gets no SIGPIPE if we all die.
            output = procfs.reopen("self", pipe, os.O_RDWR)
            for_keeper.callback(os.close, output)
            if user:
                with contextlib.suppress(OSError):  # So that it can open /dev/stdout.
                    os.fchown(output, user["uid"], user["gid"])
            wakeup, wakeup_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            on_error.callback(os.close, wakeup)
            for_keeper.callback(os.close, wakeup_write)
            syscalls.shrink_pipe(wakeup)
            files = Ledger.create(self._disk.folder.runs)
            on_error.callback(files.close)
            fds = [pipe, files.fd(ledger.NOTES), files.fd(ledger.FACTS), wakeup_write, output]
            if order["notify"] and starts:
                notices, address = systemd.listen(user["uid"] if user else os.geteuid())
                order["env"]["NOTIFY_SOCKET"] = address
                fds.append(for_keeper.enter_context(notices).fileno())
            end = files.append(ledger.ORDER if starts else ledger.NOTE, order)
            until_sent.push(for_keeper.pop_all())
            on_error.pop_all()
        self._pipes[name] = pipe
        run = self._runs[name] = KeptRun(self._host, order, files, pipe)
        self._forking.add(run)
        run.listen(wakeup)
        keeper: NewKeeper = {
            "run": name,
            "attached": order["attached"],
            "in_job": order["in_job"],
            "order_end": end if starts else 0,
            "count": len(fds),
        }
        return keeper, fds

    def _close_reopenable_files(self, used: KeptRun) -> None:
        """Close ledgers and logs, which reopen on demand, if descriptors are running short.

        It is called after each use of a run, since a stop uses all runs in one turn of the loop.
        """
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        was_short, self._is_short = self._is_short, len(self._pipes) * _DESCRIPTORS_OF_A_RUN > limit
        if self._is_short:
            for run in [used] if was_short else self._runs.values():
                if run.keeper:
                    run.ledger.close()
                if run.pump.log:
                    run.pump.log.close()

    # After each turn

    def _on_change(self, run: KeptRun) -> None:
        self._changed[run] = None
        self._close_reopenable_files(run)

    def _on_disk_change(self) -> None:
        for run in self._runs.values():
            run.pump.update()

    def _wake_due(self) -> None:
        now = time.monotonic()
        for run in [run for run, at in self._wakes.items() if at <= now]:
            del self._wakes[run]
            # epoll returns only some of the events, so read this run's wake-up pipe first.
            # Otherwise a busy machine would spend its time scanning runs that are over.
            run.catch_up()
            self._on_change(run)
            self._beat()

    def _settle(self) -> bool:
        """Advance the changed runs, with one scan of /proc. Return False when we may exit."""
        self._launch_waiting()
        table = Table(self._scan_cutoff, self._beat)
        while self._changed:
            changed, self._changed = list(self._changed), {}
            pause = _PAUSE_PER_RUN * (len(self._wakes) + len(changed))
            for run in changed:
                self._beat()
                self._advance(run, table, pause)
                self._close_reopenable_files(run)
            if self._daemon:
                self._daemon.flush()
            for run in changed:
                self._tidy(run)
        self._launch_waiting()
        runs = self._runs.values()
        return bool(self._launcher or self._leaving or any(run.end != "lost" for run in runs))

    def _scan_cutoff(self) -> ScanCutoff:
        since = min((run.since for run in self._runs.values() if run.keeper), default=0)
        last = self._last_cutoff
        self._last_cutoff = ScanCutoff(since, last.older if last.tick <= since else set())
        return self._last_cutoff

    def _now(self) -> float:
        """Return the time. If we were just frozen, first extend the runs' timeouts by that long."""
        last, self._awake_at = self._awake_at, time.monotonic()
        if (gap := self._awake_at - last) > _LONGEST_TURN:
            for run in self._runs.values():
                run.excuse(gap)
        return self._awake_at

    def _advance(self, run: KeptRun, table: Table, pause: float) -> None:
        wake_at = run.advance(self._now(), table, pause)
        if wake_at == math.inf:
            self._wakes.pop(run, None)
        elif wake_at < self._wakes.get(run, math.inf):
            self._wakes[run] = wake_at

    def _tidy(self, run: KeptRun) -> None:
        if run.entries or run.end:
            self._forking.discard(run)
        if run.wakeup is None:
            self._leaving.discard(run)
        if self._runs.get(run.name) is not run:
            return
        run.store()
        if run.end and (run.stored or not run.keeper):
            self._drop(run)
        elif run.keeper and not run.stored:
            self._unstored.add(run)

    def _drop(self, run: KeptRun) -> None:
        del self._runs[run.name]
        self._unstored.discard(run)
        self._wakes.pop(run, None)
        run.release_keeper()
        if run.wakeup is not None:
            self._leaving.add(run)

    def _tend(self) -> None:
        """Once a second, check a few keepers and retry the journals that could not be stored."""
        now = self._now()
        self._loop.call_at(now + until_tick(_HEARTBEAT), self._tend)
        syscalls.raise_file_limit()
        if not self._to_check:
            self._to_check.extend(self._runs.values())
        for _ in range(min(_CHECKS_PER_BEAT, len(self._to_check))):
            self._to_check.popleft().check_keeper(now)
        if now >= self._stored_at + _STORE_AGAIN_AFTER:
            self._stored_at = now
            while self._unstored:
                self._on_change(self._unstored.pop())


@contextlib.contextmanager
def _reserved_descriptors(count: int) -> Iterator[None]:
    """Hold the lowest free descriptors during the block, so that they stay free for a stop."""
    with contextlib.ExitStack() as held:
        for _ in range(count):
            held.callback(os.close, os.dup(0))
        os.close(os.dup(0))  # Fail now if none is free, or `procfs` would retry for ever.
        yield
