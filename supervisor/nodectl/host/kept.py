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

from nodectl.host import cgroups, ledger, linux, procfs
from nodectl.host.channel import Loop
from nodectl.host.disk import Disk
from nodectl.host.ladder import Ladder
from nodectl.host.ledger import Fact, Ledger
from nodectl.host.protocol import (
    CANNOT_START,
    PROTOCOL,
    Began,
    Deadlines,
    Entry,
    FromKeeper,
    Identity,
    Lost,
    Order,
    Reaped,
    Start,
    ToKeeper,
)
from nodectl.host.pump import Pump
from nodectl.host.trees import MARKER, Descendants, Remains, Table

_FACTS_AT_ONCE = 1024
_RECENT_EXITS = 64
_OOM_WINDOW = 2.0
_KEEPER_PATIENCE = 1.0
_DISK_PAUSE = 0.05


class Note(TypedDict):
    """Something that a new warden must know, beside the orders."""

    read_to: int
    """How much of the keeper's facts had been acted on."""
    entry: NotRequired[Entry]
    sent: NotRequired[list[int]]
    """The PIDs that got the entry's signal."""
    stop: NotRequired[Deadlines]
    watch: NotRequired[list[tuple[int, str]]]


class Host(NamedTuple):
    """What all runs share."""

    loop: Loop
    disk: Disk
    tell: Callable[["KeptRun", FromKeeper | Lost], None]
    changed: Callable[["KeptRun"], None]
    """Called when a run may need `advance`, or may be over."""
    used: Callable[["KeptRun"], None]
    """Called when a run has opened files that it can open again."""


class KeptRun:
    def __init__(self, host: Host, request: Order, files: Ledger, pipe: int) -> None:
        self.name = request["run"]
        self.request: Order = {**request, "env": {}}
        self.ledger = files
        self.entries: list[Entry] = []
        self.keeper: Identity | None = None
        self.end: Literal["ended", "lost"] | None = None
        self.stored = False
        """Whether the disk has as much of the journal as it needs."""
        self.bell: int | None = None
        self.pump = Pump(host.loop, host.disk, request, files, pipe, self._tell, self._used)
        self._host = host
        self._pipe = pipe
        self._tree: Descendants | Remains | None = None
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
        self._oom_kills, self._oom_at = 0, -math.inf
        if request["stop"]:
            self.ladder.schedule(request["stop"])

    def listen(self, bell: int) -> None:
        self.bell = bell
        self._host.loop.add(bell, self._hear_bell)
        self.pump.update()

    def recover(self, frames: list[tuple[int, int, Note | Order]]) -> None:
        """Take in what earlier wardens have noted, and then the facts that they did not get to."""
        for _, end, frame in frames[1:]:
            if "read_to" in frame:
                self._take_in(frame)  # type: ignore[arg-type]
            else:
                self._expect(end, frame["label"], frame["generation"])
        self.pump.recover()
        self.ledger.rewind(self._acted_to)
        if self.ladder.leader and not self.end:
            self._watch_memory()
        self._read_facts()
        self._ask_keeper()

    # The journal

    def _used(self) -> None:
        self._host.used(self)

    def _tell(self, message: FromKeeper) -> None:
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
        if "stop" in note:
            self.ladder.schedule(note["stop"])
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
            pipe = os.readlink(f"/proc/self/fd/{self._pipe}")
            self._tree = Remains(began["cgroup"], began["marker"], pipe, remains)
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
        if self.bell is not None and linux.is_readable(self.bell):
            self._hear_bell()

    def _hear_bell(self) -> None:
        assert self.bell is not None
        with contextlib.suppress(BlockingIOError):
            if not os.read(self.bell, 1 << 16):
                self._host.loop.close(self.bell)
                self.bell = None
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
        elif self.bell is None and not self.end and self._emptied_at is None:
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
                self._refuse(f"{CANNOT_START}: {os.strerror(fact.value)}", fact.at)
            case ledger.LAUNCHED if fact.value:
                self._refuse(self.ledger.get(ledger.ERROR_AT).decode(errors="replace"), fact.at)
            case ledger.LAUNCHED if leader := self.ladder.leader:
                self._journal({"type": "launched", "at": fact.at, "leader": leader})
                self._watch_memory()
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

    def _refuse(self, error: str, at: float) -> None:
        self._journal({"type": "refused", "at": at, "error": error})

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
            self.pump.flush(4)  # So that the log has its last output when the daemon hears of it.
            self._journal({**self._reaped(fact), "label": label})
        else:
            self._remember(self._reaped(fact))

    def _remember(self, reaped: Reaped) -> None:
        self._recent_exits[reaped["pid"]] = reaped
        if len(self._recent_exits) > _RECENT_EXITS:
            del self._recent_exits[next(iter(self._recent_exits))]

    def _watch_memory(self) -> None:
        if cgroup := self.request["cgroup"]:
            with contextlib.suppress(OSError):
                fd = self._memory_events = os.open(f"{cgroup}/memory.events", os.O_RDONLY)
                # It is always readable. A change is EPOLLPRI.
                self._host.loop.add(fd, self._count_oom_kills, select.EPOLLPRI)

    def _count_oom_kills(self) -> None:
        if self._memory_events is None:
            return
        try:
            count = cgroups.counter(os.pread(self._memory_events, 4096, 0), "oom_kill")
        except OSError:  # Someone has removed the cgroup.
            self._unwatch_memory()
            return
        if count > self._oom_kills:
            self._oom_kills, self._oom_at = count, time.monotonic()

    def _unwatch_memory(self) -> None:
        if self._memory_events is not None:
            self._host.loop.close(self._memory_events)
            self._memory_events = None

    # What the daemon asks for

    def obey(self, message: ToKeeper) -> None:
        if self.end:
            return
        if message["type"] == "stop":
            self._note({"read_to": self._acted_to, "stop": message})
        elif message["type"] == "start":
            self._start_beside(message)
        elif message["type"] == "follow":
            self.pump.follow()
        elif message["type"] == "watch":
            if new := [(p, to) for p, to in message["processes"] if self._watched.get(p) != to]:
                self._note({"read_to": self._acted_to, "watch": new})
            for pid, label in message["processes"]:
                if pid in self._recent_exits:
                    self._journal({**self._recent_exits.pop(pid), "label": label})
        self._host.changed(self)

    def _start_beside(self, start: Start) -> None:
        if self.ladder.is_scheduled or self.request["remains"]:
            return
        label, generation = start["label"], start["generation"]
        if generation > self._generations.get(label, 0):
            env = {**start["env"], MARKER: self.request["marker"]}
            order: Order = {**self.request, "argv": start["argv"], "env": env}
            order.update({"label": label, "generation": generation, "streams": start["streams"]})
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
        wake_at = self.ladder.advance(now, tree, table, least_pause)
        if isinstance(tree, Remains):
            if not tree.members(table):
                return self._finish(now, now)
            return min(wake_at, now + max(least_pause, 0.1))
        if self._suspected_at < now or self.ladder.has_waited(now, _KEEPER_PATIENCE):
            self.check_keeper(now)
        return min(wake_at, max(self._suspected_at + _KEEPER_PATIENCE, now + least_pause))

    def check_keeper(self, now: float) -> None:
        """Wake a keeper that does not reap. If that does not help, kill it."""
        if self.end or not self.keeper or not (keeper := procfs.find(self.keeper)):
            return
        found = filter(None, map(procfs.read, self._watched))
        zombies = [process for process in found if process.ppid == keeper.pid and not process.alive]
        # A keeper that is runnable only lacks a core. One that is held does no harm until a stop.
        is_held = keeper.state == "T" or (keeper.state in "tD" and self.ladder.is_killing)
        if keeper.state == "R" or not (zombies or is_held):
            self._suspected_at = math.inf
        elif self._suspected_at == math.inf:
            procfs.send_signal(self.keeper, signal.SIGCONT)
            self._suspected_at = now
            self._host.changed(self)
        elif now >= self._suspected_at + _KEEPER_PATIENCE:
            self._read_facts()
            for zombie in zombies:  # The kernel still knows how they ended.
                if (status := procfs.wait_status(zombie)) is not None:
                    self._take_exit(Fact(ledger.EXITED, zombie.pid, status, now))
            procfs.send_signal(self.keeper, signal.SIGKILL)
            self._suspected_at = math.inf

    # The end

    def _finish(self, at: float, now: float) -> float:
        """End the journal, unless the run's last output must wait. Return when to try again."""
        if now < self._host.disk.hope_until and self.pump.log and linux.is_readable(self._pipe):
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
            self._refuse(f"{CANNOT_START}: {os.strerror(errno.EMFILE)}", time.monotonic())
        self.end, self.stored = "lost", False
        self._host.tell(self, {"type": "lost"})

    def release_keeper(self) -> None:
        """End the keeper, whose ledger is no longer needed."""
        if self.keeper and self.bell is not None:
            procfs.send_signal(self.keeper, signal.SIGKILL)
        self.pump.close()
        self._unwatch_memory()
        self.ledger.close()
