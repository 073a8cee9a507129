"""A keeper: the parent of one run's processes, which records what happens to them.

It starts the leader, moves output, reaps, signals when told to, and exits when the kernel says
that it has no child left. It decides nothing. All that it sees goes into a journal, which it
replays to every daemon that connects and leaves on disk when it ends.

A keeper whose request has "remains" starts nothing: it stands in for one that was killed.
"""

import contextlib
import math
import os
import select
import signal
import socket
import time

from nodectl.host import cgroups, linux, notify, procfs, records
from nodectl.host.channel import Channel, Poller
from nodectl.host.folder import Folder
from nodectl.host.ladder import Ladder
from nodectl.host.output import Log, Tail
from nodectl.host.protocol import (
    PROTOCOL,
    Began,
    Entry,
    FromKeeper,
    Output,
    Reaped,
    Spawn,
    Start,
    ToKeeper,
    Watchdog,
)
from nodectl.host.spawn import spawn, spawn_beside
from nodectl.host.trees import MARKER, Descendants, Remains

_REAP_BATCH = 256
_RECENT_EXITS = 64
_OUTPUT_NEWS_EVERY = 0.05
_OOM_WINDOW = 2.0
_MOST_FLUSHES = 4096


class Keeper:
    def __init__(self, folder: Folder, request: Spawn, listener: socket.socket) -> None:
        self._folder = folder
        self._request = request
        self._run = request["run"]
        self._listener = listener
        self._channels: list[Channel[ToKeeper, FromKeeper]] = []
        self._entries: list[Entry] = []
        self._tree = self._choose_tree()
        self._ladder = Ladder(self._tree, self._journal)
        self._watched: dict[int, str] = {}
        self._generations: dict[str, int] = {}
        self._recent_exits: dict[int, Reaped] = {}
        self._sink: Log | Tail = Log(**request["log"]) if request["log"] else Tail()
        self._pipe: int | None = None
        self._news_at, self._has_news, self._dropped = 0.0, False, 0
        self._followed = False
        self._exec_pipe: int | None = None
        self._notices: notify.Listener | None = None
        self._memory_events: int | None = None
        self._oom_kills, self._oom_at = 0, -math.inf

    def _choose_tree(self) -> Descendants:
        request = self._request
        if not (remains := request["remains"]):
            return Descendants(request["cgroup"])
        return Remains(request["cgroup"], request["marker"], self._folder.fifo(self._run), remains)

    def run(self) -> None:
        linux.set_name("nodectl-keeper")
        linux.become_subreaper()
        signals = linux.signal_pipe(signal.SIGCHLD)
        self._begin()
        while True:
            more_to_reap = self._reap()
            if self._exec_pipe is None and self._tree.is_empty():
                break
            now = time.monotonic()
            wake_at = now if more_to_reap else min(self._ladder.advance(now), self._tell_news(now))
            self._poller(signals).wait(wake_at - time.monotonic())
        self._end()

    def _poller(self, signals: int) -> Poller:
        poller = Poller()
        poller.on(signals, lambda: os.read(signals, 4096))
        poller.on(self._listener.fileno(), self._accept)
        for channel in [channel for channel in self._channels if not channel.open]:
            channel.connection.close()
            self._channels.remove(channel)
        for channel in self._channels:
            poller.on_channel(channel, self._obey)
        if self._pipe is not None:
            poller.on(self._pipe, self._pump)
        if self._exec_pipe is not None:
            poller.on(self._exec_pipe, self._confirm_exec)
        if self._notices:
            poller.on(self._notices.socket.fileno(), self._take_notice)
        if self._memory_events is not None:  # It is always readable; a change is POLLPRI.
            poller.on(self._memory_events, self._count_oom_kills, select.POLLPRI)
        return poller

    # Beginning

    def _begin(self) -> None:
        request = self._request
        began: Began = {
            "type": "began",
            "at": time.monotonic(),
            "protocol": PROTOCOL,
            "boot": procfs.boot(),
            "keeper": procfs.identify(os.getpid()),
            "offset": self._sink.offset if isinstance(self._sink, Log) else 0,
            "cgroup": request["cgroup"],
            "marker": request["marker"],
            "remains": request["remains"],
            "starts": bool(request["log"]) and not request["remains"],
            "in_job": request.get("in_job", False),
        }
        self._journal(began)
        if request["stop"]:
            self._ladder.schedule(request["stop"])
        try:
            output = None if request["attached"] else self._open_pipe()
            if not request["remains"]:
                began["leader"] = self._launch(output)
            if output is not None:
                os.close(output)
        except OSError as error:
            self._refuse(f"cannot start a process: {error}")
        self._save()

    def _open_pipe(self) -> int:
        """Set up `_pipe`, and return the end that the run writes to."""
        if isinstance(self._sink, Tail):
            self._pipe, output = os.pipe()
            os.set_blocking(self._pipe, False)
            os.dup(output)  # Kept open, so that the pipe never reads as ended.
        else:
            # A FIFO that the run opens for reading too: if we are killed, the run gets no
            # SIGPIPE, and what it wrote waits there for our successor.
            path = self._folder.fifo(self._run)
            self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            output = os.open(path, os.O_RDWR)
        if user := self._request["user"]:
            with contextlib.suppress(PermissionError):  # So that it can open /dev/stdout.
                os.fchown(output, user["uid"], user["gid"])
        return output

    def _launch(self, output: int | None) -> tuple[int, int]:
        request = self._request
        request["env"][MARKER] = request["marker"]
        if request["notify"]:
            user = request["user"]
            self._notices = notify.Listener(user["uid"] if user else os.geteuid())
            request["env"]["NOTIFY_SOCKET"] = self._notices.address
        pid, self._exec_pipe = spawn(request, output)
        leader = self._ladder.leader = procfs.identify(pid)
        self._watched[pid] = "leader"
        return leader

    def _refuse(self, error: str) -> None:
        self._journal({"type": "refused", "at": time.monotonic(), "error": error})

    def _confirm_exec(self) -> None:
        if self._exec_pipe is None or (leader := self._ladder.leader) is None:
            return
        error = os.read(self._exec_pipe, 4096).decode(errors="replace")
        os.close(self._exec_pipe)
        self._exec_pipe = None
        if error:
            self._watched.clear()
            self._refuse(error)
            return
        self._journal({"type": "launched", "at": time.monotonic(), "leader": leader})
        if self._tree.cgroup:
            with contextlib.suppress(OSError):
                self._memory_events = os.open(f"{self._tree.cgroup}/memory.events", os.O_RDONLY)

    # The journal

    def _journal(self, entry: Entry) -> None:
        self._entries.append(entry)
        for channel in self._channels:
            channel.send(entry)

    def _hint(self, message: Output | Watchdog) -> None:
        """Send a message outside the journal, to each daemon that keeps up with its reading."""
        for channel in self._channels:
            if not channel.backlog:
                channel.send(message)

    def _save(self) -> bool:
        return records.write(self._folder.journal(self._run), {"entries": self._entries})

    def _accept(self) -> None:
        channel = Channel[ToKeeper, FromKeeper](self._listener.accept()[0])
        self._channels.append(channel)
        for entry in self._entries:
            channel.send(entry)
        channel.send({"type": "replayed", "dropped": self._dropped})

    def _obey(self, message: ToKeeper) -> None:
        if message["type"] == "stop":
            self._ladder.schedule(message)
        elif message["type"] == "start":
            self._start_beside(message)
        elif message["type"] == "follow":
            self._followed = self._has_news = True
        elif message["type"] == "watch":
            for pid, label in message["processes"]:
                if pid in self._recent_exits:
                    self._journal({**self._recent_exits.pop(pid), "label": label})
                else:
                    self._watched[pid] = label

    def _start_beside(self, start: Start) -> None:
        label, request = start["label"], self._request
        repeated = start["generation"] <= self._generations.get(label, 0)
        if repeated or self._ladder.is_scheduled or request["remains"]:
            return
        env = {**start["env"], MARKER: request["marker"]}
        # If the fork fails, nothing is journalled, and the daemon asks again.
        with contextlib.suppress(OSError), open(self._folder.fifo(self._run), "r+b", 0) as output:
            request = {**request, "argv": start["argv"], "env": env}
            process = procfs.identify(spawn_beside(request, output.fileno(), start["streams"]))
            self._generations[label], self._watched[process[0]] = start["generation"], label
            self._journal(
                {"type": "started", "at": time.monotonic(), "label": label, "process": process}
            )

    def _reap(self) -> bool:
        """Reap a bounded batch, so that a storm of exits starves nothing. Return if more wait."""
        for _ in range(_REAP_BATCH):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return False
            self._note_exit(pid, os.waitstatus_to_exitcode(status))
        return True

    def _note_exit(self, pid: int, code: int) -> None:
        if pid in self._watched:
            self._confirm_exec()
            self._flush()  # So that the log has its last output when the daemon hears of the exit.
        self._count_oom_kills()
        entry: Reaped = {
            "type": "exited",
            "at": time.monotonic(),
            "pid": pid,
            "code": code if code >= 0 else None,
            "signal": -code if code < 0 else None,
            "ours": (pid, -code) in self._ladder.sent,
            "oom": code != 0 and time.monotonic() - self._oom_at < _OOM_WINDOW,
        }
        if label := self._watched.pop(pid, None):
            self._journal({**entry, "label": label})
            return
        self._recent_exits[pid] = entry
        if len(self._recent_exits) > _RECENT_EXITS:
            del self._recent_exits[next(iter(self._recent_exits))]

    def _count_oom_kills(self) -> None:
        if self._memory_events is not None:
            count = cgroups.counter(os.pread(self._memory_events, 4096, 0), "oom_kill")
            if count > self._oom_kills:
                self._oom_kills, self._oom_at = count, time.monotonic()

    def _take_notice(self) -> None:
        lines = self._notices.receive() if self._notices else []
        if b"READY=1" in lines and all(entry["type"] != "notified" for entry in self._entries):
            self._journal({"type": "notified", "at": time.monotonic()})
        if b"WATCHDOG=1" in lines:
            self._hint({"type": "watchdog"})

    # Output

    def _pump(self) -> bool:
        if self._pipe is None or not select.select([self._pipe], [], [], 0)[0]:
            return False
        with contextlib.suppress(BlockingIOError):
            self._sink.take(self._pipe)
        dropped = self._sink.dropped if isinstance(self._sink, Log) else 0
        self._has_news |= self._followed or dropped > self._dropped
        self._dropped = dropped
        return True

    def _flush(self, most: int = 4) -> None:
        # Bounded, since other processes of the run may go on writing after the leader's exit.
        for _ in range(most):
            if not self._pump():
                return

    def _tell_news(self, now: float) -> float:
        if self._has_news and now >= self._news_at:
            self._hint({"type": "output", "dropped": self._dropped})
            self._has_news, self._news_at = False, now + _OUTPUT_NEWS_EVERY
        return self._news_at if self._has_news else math.inf

    # Ending

    def _end(self) -> None:
        self._flush(_MOST_FLUSHES)
        if self._tree.cgroup:
            cgroups.remove(self._tree.cgroup)
        kept = self._sink.kept if isinstance(self._sink, Tail) else b""
        self._journal(
            {
                "type": "ended",
                "at": time.monotonic(),
                "last": next(reversed(self._recent_exits.values()), None),
                "dropped": self._dropped,
                "output": kept.decode(errors="replace"),
            }
        )
        if self._save():
            return
        # The disk is full, so the journal must be handed over. A daemon that has read it to
        # the end says so.
        taken: list[ToKeeper] = []
        while not any(message["type"] == "taken" for message in taken):
            poller = Poller()
            poller.on(self._listener.fileno(), self._accept)
            for channel in self._channels:
                if channel.open:
                    poller.on_channel(channel, taken.append)
            poller.wait(math.inf)
