"""The warden's work for one run: its journal, its output and its stop.

The keeper's facts become the entries of the journal. Each entry, and each request of the daemon,
is noted in the ledger, so that a new warden goes on where this one stopped.
"""

import contextlib
import errno
import math
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Literal, NamedTuple, NotRequired, TypedDict

from nodectl.host import ledger
from nodectl.host.disk import Disk
from nodectl.host.ladder import Ladder
from nodectl.host.ledger import Fact, Ledger
from nodectl.host.logs import Logs, Pump
from nodectl.host.loop import Loop
from nodectl.host.protocol import (
    PROTOCOL,
    Began,
    Cap,
    Deadlines,
    Entry,
    Lost,
    Order,
    Reaped,
    RunRequest,
    RunUpdate,
    Start,
    refusal_in_shortage,
)
from nodectl.host.trees import MARKER, Descendants, Leftovers, Table
from nodectl.linux import Identity, cgroups, procfs, syscalls

_FACTS_AT_ONCE = 1024
_RECENT_EXITS = 64
_OOM_WINDOW = 2.0
_KEEPER_TIMEOUT = 1.0
_DISK_PAUSE = 0.05


class Note(TypedDict):
    """A frame of the ledger that saves the warden's state, for the next warden to recover."""

    read_to: int
    """How much of the keeper's facts had been acted on."""
    entry: NotRequired[Entry]
    sent: NotRequired[list[int]]
    """The PIDs that got the entry's signal."""
    stop: NotRequired[Deadlines]
    cap: NotRequired[Cap]
    watch: NotRequired[list[tuple[int, str]]]
    oom: NotRequired[tuple[int, float]]
    """The count of OOM kills in the run's cgroup, and when the last was seen."""


class Host(NamedTuple):
    """What all runs share."""

    loop: Loop
    disk: Disk
    logs: Logs
    tell: Callable[["KeptRun", RunUpdate | Lost], None]
    changed: Callable[["KeptRun"], None]
    """Called when a run may need `advance`, or may be over."""
    used: Callable[["KeptRun"], None]
    """Called after a run has used its ledger or log, to close them if descriptors are short."""


class KeptRun:
    def __init__(self, host: Host, request: Order, files: Ledger, pipe: int) -> None:
        self.name = request["run"]
        self.request: Order = {**request, "env": {}}
        self.ledger = files
        self.entries: list[Entry] = []
        self.keeper: Identity | None = None
        self.end: Literal["ended", "lost"] | None = None
        self.stored = False
        """Whether the journal's copy on disk is current. It is written at the start and the end."""
        self.wakeup: int | None = None
        log = host.logs.open(request["log"]) if request["log"] else None
        self.pump = Pump(host.loop, host.disk, log, files, pipe, self._tell, self._used)
        self._host = host
        self._pipe = pipe
        self._tree: Descendants | Leftovers | None = None
        self.ladder = Ladder(self._journal)
        self._orders: dict[int, str] = {}
        """The label of each order that the keeper has yet to carry out, by where it ends."""
        self._generations: dict[str, int] = {}
        self._watched: dict[int, str] = {}
        self._recent_exits: dict[int, Reaped] = {}
        self._acted_to = 0
        self._emptied_at: float | None = None
        self._suspected_at = math.inf
        self._memory_events: int | None = None
        self._oom_kills: int | None = None
        self._oom_at = -math.inf
        self._timeout = request["stop"]

    def listen(self, wakeup: int) -> None:
        self.wakeup = wakeup
        self._host.loop.add(wakeup, self._on_wakeup)
        self.pump.update()

    def recover(self, frames: list[tuple[int, int, Note | Order]]) -> None:
        """Replay the notes of earlier wardens, and then act on the facts they had not reached."""
        for _, end, frame in frames[1:]:
            if "read_to" in frame:
                self._take_in(frame)  # type: ignore[arg-type]
            else:
                self._expect(end, frame["label"], frame["generation"])
        self.pump.recover()
        self.ledger.rewind(self._acted_to)
        if self.ladder.leader and not self.end:
            self._watch_memory(is_new=False)
        self._read_facts()
        self._ask_keeper()

    # The journal

    def _used(self) -> None:
        self._host.used(self)

    def _tell(self, message: RunUpdate) -> None:
        self._host.tell(self, message)

    def _journal(self, entry: Entry, sent: list[int] | None = None) -> None:
        self._note({"read_to": self.ledger.read_to, "entry": entry, "sent": sent or []})
        self._tell(entry)

    def _note(self, note: Note) -> None:
        with contextlib.suppress(OSError):  # The keeper may be dead.
            self.ledger.append(ledger.NOTE, note)
        self._take_in(note)

    def _take_in(self, note: Note) -> None:
        self._acted_to = note["read_to"]
        self._watched.update(note.get("watch", ()))
        if "oom" in note:
            self._oom_kills, self._oom_at = note["oom"]
        if "stop" in note:
            self.ladder.schedule(note["stop"])
        if "cap" in note and self.pump.log:
            self.pump.log.cap(note["cap"]["size"], note["cap"]["total"])
        if (entry := note.get("entry")) is None:
            return
        self.entries.append(entry)
        self.ladder.take_in(entry, note["sent"])
        if entry["type"] == "began":
            self._take_in_began(entry)
        elif entry["type"] == "started":
            self._watched[entry["process"][0]] = entry["label"]
            self._orders = {
                at: label for at, label in self._orders.items() if label != entry["label"]
            }
        elif entry["type"] == "exited":
            self._watched.pop(entry["pid"], None)
        elif entry["type"] == "refused":
            self._watched.clear()
        elif entry["type"] == "ended":
            self.end, self.stored = "ended", False

    def _take_in_began(self, began: Began) -> None:
        self.keeper = began["keeper"]
        if leader := began.get("leader"):
            self._watched[leader[0]] = "leader"
        if remains := began["remains"]:
            pipe = procfs.fd_target("self", self._pipe) or ""
            self._tree = Leftovers(began["cgroup"], began["marker"], pipe, remains)
        else:
            self._tree = Descendants(self.keeper, began["cgroup"])

    @property
    def since(self) -> int:
        """A clock tick before which none of the run's processes can have started."""
        if remains := self.request["remains"]:
            return remains["leader"][1] if remains["leader"] else 0
        return self.keeper[1] if self.keeper else 0

    def store(self) -> None:
        if self.keeper and not self.stored:
            self.stored = self._host.disk.store(self.name, self.entries)

    # What the keeper has seen

    def catch_up(self) -> None:
        if self.wakeup is not None and syscalls.is_readable(self.wakeup):
            self._on_wakeup()

    def _on_wakeup(self) -> None:
        assert self.wakeup is not None
        with contextlib.suppress(BlockingIOError):
            if not os.read(self.wakeup, 1 << 16):
                self._host.loop.close(self.wakeup)
                self.wakeup = None
        self._read_facts()

    def _read_facts(self) -> None:
        count = 0
        for fact in () if self.end else self.ledger.facts(_FACTS_AT_ONCE):
            count += 1
            if fact.kind == ledger.EMPTY and not self.request["remains"]:
                self._emptied_at = fact.at
            elif self.ledger.read_to > self._acted_to and not self.end:
                self._act_on(fact)
            elif fact.kind == ledger.EXITED and all(e.get("pid") != fact.pid for e in self.entries):
                self._remember(self._reaped(fact))
        if self.ledger.has_old_facts and not self.end:
            self._note({"read_to": self.ledger.read_to})
            self.ledger.free_old_facts()
        if count == _FACTS_AT_ONCE:  # A storm of exits must starve no other run.
            self._host.loop.call_at(0, self._read_facts)
        elif self.wakeup is None and not self.end and self._emptied_at is None:
            self._lose()
        self._host.changed(self)

    def _act_on(self, fact: Fact) -> None:
        match fact.kind:
            case ledger.BEGAN:
                self.ledger.keeper = fact.pid
                if self.request["remains"]:
                    self._begin(fact, None)
            case ledger.FORKED if not self.entries:
                self._begin(fact, self._child(fact.pid))
            case ledger.FORKED if label := self._orders.pop(fact.value, None):
                process = self._child(fact.pid)
                self._journal(
                    {"type": "started", "at": fact.at, "label": label, "process": process}
                )
            case ledger.UNFORKED:
                if self.ledger.keeper and not self.entries:
                    self._begin(fact, None)
                self._journal(refusal_in_shortage(os.strerror(fact.value), fact.at))
            case ledger.LAUNCHED if fact.value:
                error = self.ledger.get(ledger.ERROR_AT).decode(errors="replace")
                self._journal({"type": "refused", "at": fact.at, "error": error})
            case ledger.LAUNCHED if leader := self.ladder.leader:
                self._journal({"type": "launched", "at": fact.at, "leader": leader})
                self._watch_memory(is_new=True)
            case ledger.EXITED:
                self._take_exit(fact)
            case ledger.READY if all(entry["type"] != "notified" for entry in self.entries):
                self._journal({"type": "notified", "at": fact.at})
            case ledger.WATCHDOG:
                self._tell({"type": "watchdog"})

    def _child(self, pid: int) -> Identity:
        """Return the identity of a child of the keeper. One that is gone matches no process."""
        process = procfs.read(pid)
        return process.identity if process and process.ppid == self.ledger.keeper else (pid, 0)

    def _begin(self, fact: Fact, leader: Identity | None) -> None:
        request = self.request
        began: Began = {
            "type": "began",
            "at": fact.at,
            "protocol": PROTOCOL,
            "boot": procfs.boot(),
            "keeper": self.ledger.identify_keeper(),
            "offset": request.get("offset", 0),
            "cgroup": request["cgroup"],
            "marker": request["marker"],
            "remains": request["remains"],
            "starts": bool(request["log"]) and not request["remains"],
            "in_job": request.get("in_job", False),
        }
        if leader:
            began["leader"] = leader
        self._journal(began)
        self.store()

    def _reaped(self, fact: Fact) -> Reaped:
        code = os.waitstatus_to_exitcode(fact.value)
        self._count_oom_kills()
        return {
            "type": "exited",
            "at": fact.at,
            "pid": fact.pid,
            "code": code if code >= 0 else None,
            "signal": -code if code < 0 else None,
            "ours": (fact.pid, -code) in self.ladder.sent,
            "oom": code != 0 and fact.at - self._oom_at < _OOM_WINDOW,
        }

    def _take_exit(self, fact: Fact) -> None:
        if label := self._watched.get(fact.pid):
            self.pump.flush(4)  # Log its last output before the daemon hears of the exit.
            self._journal({**self._reaped(fact), "label": label})
        else:
            self._remember(self._reaped(fact))

    def _remember(self, reaped: Reaped) -> None:
        self._recent_exits[reaped["pid"]] = reaped
        if len(self._recent_exits) > _RECENT_EXITS:
            del self._recent_exits[next(iter(self._recent_exits))]

    def _watch_memory(self, is_new: bool) -> None:
        if cgroup := self.request["cgroup"]:
            with contextlib.suppress(OSError):
                fd = self._memory_events = os.open(f"{cgroup}/memory.events", os.O_RDONLY)
                # It is always readable. A change is EPOLLPRI.
                self._host.loop.add(fd, self._count_oom_kills, select.EPOLLPRI)
                if self._oom_kills is None:  # A new run, or one from a warden of release 0.2.
                    kills = 0 if is_new else cgroups.counter(os.pread(fd, 4096, 0), "oom_kill")
                    self._note({"read_to": self._acted_to, "oom": (kills, -math.inf)})

    def _count_oom_kills(self) -> None:
        if self._memory_events is None:
            return
        try:
            count = cgroups.counter(os.pread(self._memory_events, 4096, 0), "oom_kill")
        except OSError:  # Someone has removed the cgroup.
            self._unwatch_memory()
            return
        if count > (self._oom_kills or 0):
            self._note({"read_to": self._acted_to, "oom": (count, time.monotonic())})

    def _unwatch_memory(self) -> None:
        if self._memory_events is not None:
            self._host.loop.close(self._memory_events)
            self._memory_events = None

    # What the daemon asks for

    def obey(self, message: RunRequest) -> None:
        if self.end:
            return
        if message["type"] == "stop":
            self._note({"read_to": self._acted_to, "stop": message})
        elif message["type"] == "start":
            self._start_beside(message)
        elif message["type"] == "follow":
            self.pump.follow()
        elif message["type"] == "cap":
            self._note({"read_to": self._acted_to, "cap": message})
        elif message["type"] == "listen":
            self._listen()
        elif message["type"] == "watch":
            if new := [(p, to) for p, to in message["processes"] if self._watched.get(p) != to]:
                self._note({"read_to": self._acted_to, "watch": new})
            for pid, label in message["processes"]:
                if pid in self._recent_exits:
                    self._journal({**self._recent_exits.pop(pid), "label": label})
        self._host.changed(self)

    def _listen(self) -> None:
        now = time.monotonic()
        if self.keeper and self.pump.reading and _is_idle(self.keeper[0]):
            self._read_facts()
            self._tell({"type": "heard", "until": now})

    def _start_beside(self, start: Start) -> None:
        if self.ladder.is_scheduled or self.request["remains"]:
            return
        label, generation = start["label"], start["generation"]
        if generation > self._generations.get(label, 0):
            env = {**start["env"], MARKER: self.request["marker"]}
            order: Order = {**self.request, "argv": start["argv"], "env": env}
            order.update({"label": label, "generation": generation, "streams": start["streams"]})
            order["directory"] = start["directory"]
            with contextlib.suppress(OSError):  # The daemon asks again.
                self._expect(self.ledger.append(ledger.ORDER, order), label, generation)
        self._ask_keeper()

    def _expect(self, end: int, label: str, generation: int) -> None:
        self._orders[end], self._generations[label] = label, generation

    def _ask_keeper(self) -> None:
        if self._orders and self.keeper:
            procfs.send_signal(self.keeper, ledger.NEW_ORDER)

    # Time

    def advance(self, now: float, table: Table, least_pause: float) -> float:
        """Do what is due, and return when to be called again."""
        if self.end or not (tree := self._tree):
            return math.inf
        if self._emptied_at is not None:
            return self._finish(self._emptied_at, now)
        if self._timeout and now >= self._timeout["term_at"]:
            self.ladder.schedule(self._timeout)
            self._timeout = None
        wake_at = self.ladder.advance(now, tree, table, least_pause)
        wake_at = min(wake_at, self._timeout["term_at"]) if self._timeout else wake_at
        if isinstance(tree, Leftovers):
            if not tree.members(table):
                return self._finish(now, now)
            return min(wake_at, now + max(least_pause, 0.1))
        if self._suspected_at < now or self.ladder.has_waited(now, _KEEPER_TIMEOUT):
            self.check_keeper(now)
        return min(wake_at, max(self._suspected_at + _KEEPER_TIMEOUT, now + least_pause))

    def excuse(self, seconds: float) -> None:
        """Extend a helper's timeout, and the keeper's, by a time in which the node was frozen."""
        self._suspected_at += seconds
        if timeout := self._timeout:
            term_at, kill_at = timeout["term_at"] + seconds, timeout["kill_at"] + seconds
            self._timeout = {**timeout, "term_at": term_at, "kill_at": kill_at}

    def check_keeper(self, now: float) -> None:
        """Send SIGCONT to a keeper that is stopped or does not reap. If that fails, kill it."""
        if self.end or not self.keeper or not (keeper := procfs.find(self.keeper)):
            return
        found = filter(None, map(procfs.read, self._watched))
        zombies = [process for process in found if process.ppid == keeper.pid and not process.alive]
        # State R only waits for a core. States t (traced) and D (disk) matter once SIGKILL is due.
        is_held = keeper.state == "T" or (keeper.state in "tD" and self.ladder.is_killing)
        if keeper.state == "R" or not (zombies or is_held):
            self._suspected_at = math.inf
        elif self._suspected_at == math.inf:
            procfs.send_signal(self.keeper, signal.SIGCONT)
            self._suspected_at = now
            self._host.changed(self)
        elif now >= self._suspected_at + _KEEPER_TIMEOUT:
            self._read_facts()
            for zombie in zombies:  # The kernel still knows how they ended.
                if (status := procfs.wait_status(zombie)) is not None:
                    self._take_exit(Fact(ledger.EXITED, zombie.pid, status, now))
            procfs.send_signal(self.keeper, signal.SIGKILL)
            self._suspected_at = math.inf

    # The end

    def _finish(self, at: float, now: float) -> float:
        """End the journal, unless the run's last output must wait. Return when to try again."""
        if (
            now < self._host.disk.wait_for_disk_until
            and self.pump.log
            and syscalls.is_readable(self._pipe)
        ):
            return now + _DISK_PAUSE
        self.pump.flush(4096)
        self._unwatch_memory()
        if cgroup := self.request["cgroup"]:
            cgroups.remove(cgroup)
        self._journal(
            {
                "type": "ended",
                "at": at,
                "last": next(reversed(self._recent_exits.values()), None),
                "dropped": self.pump.dropped,
                "output": self.pump.tail.decode(errors="replace"),
            }
        )
        return math.inf

    def _lose(self) -> None:
        if not self.ledger.keeper and not self.entries:  # The launcher never got the request.
            self._journal(refusal_in_shortage(os.strerror(errno.EMFILE), time.monotonic()))
        self.end, self.stored = "lost", False
        self._host.tell(self, {"type": "lost"})

    def release_keeper(self) -> None:
        """Kill the keeper and close the run's files, once the ledger is no longer needed."""
        if self.keeper and self.wakeup is not None:
            procfs.send_signal(self.keeper, signal.SIGKILL)
        self.pump.close()
        self._unwatch_memory()
        self.ledger.close()


def _is_idle(keeper: int) -> bool:
    """Return whether a keeper has read all notify messages: it sleeps, with no SIGIO pending.

    A frozen keeper also shows as sleeping.
    """
    status = procfs.status(keeper)
    sleeps = status.get("State", "").startswith("S")
    return sleeps and signal.SIGIO not in procfs.signals_in(status, "ShdPnd")
