"""The signals of one run's stop: the stop signal in waves, then SIGKILL until nothing is left."""

import math
import signal
import time
from collections.abc import Callable

from nodectl.host import cgroups, procfs, trackers
from nodectl.host.procfs import Process
from nodectl.host.protocol import Deadlines, Entry, Identity, Wave
from nodectl.host.trees import Descendants, Remains, Table

_MOST_NAMED = 500
_LONGEST_COMMAND = 2000
_SHORTEST_PAUSE = 0.005
_LONGEST_PAUSE = 0.5
_EVERYONE: Wave = {"members": None, "until": math.inf, "kill": False}


class Ladder:
    def __init__(self, journal: Callable[[Entry, list[int]], None]) -> None:
        """`journal` gets each new entry with the PIDs that it is about, and calls `take_in`."""
        self._journal = journal
        self._signal: int = signal.SIGTERM
        self._term_at = self._kill_at = math.inf
        self._waves: list[Wave] | None = None
        self._wave = 0
        self._awaited: list[Process] = []
        self._acted_at = math.inf
        self._named = 0
        self._trackers: set[tuple[int, int]] = set()
        self.is_killing = False
        self.leader: Identity | None = None
        self.sent: set[tuple[int, int]] = set()
        """Each PID and signal that was sent to it."""

    def take_in(self, entry: Entry, pids: list[int]) -> None:
        """Learn from an entry of the journal, whether it is new or an earlier warden's."""
        if entry["type"] == "began":
            self.leader = entry.get("leader")
        elif entry["type"] == "killing":
            self.is_killing, self._acted_at = True, entry["at"]
        elif entry["type"] == "signalled":
            self.sent.update((pid, entry["signal"]) for pid in pids)
            self._named += len(entry["named"])
            self._acted_at = self._acted_at if self.is_killing else entry["at"]

    def has_waited(self, now: float, seconds: float) -> bool:
        """Return whether the signals began this long ago."""
        return now >= min(self._term_at, self._kill_at) + seconds

    @property
    def is_scheduled(self) -> bool:
        return self._kill_at < math.inf

    def schedule(self, deadlines: Deadlines) -> None:
        """Take new deadlines. They only ever come forward."""
        self._signal = deadlines["signal"]
        self._term_at = min(self._term_at, deadlines["term_at"])
        self._kill_at = min(self._kill_at, deadlines["kill_at"])
        if deadlines["waves"] is not None:
            self._waves, self._wave, self._awaited = deadlines["waves"], 0, []

    def advance(self, now: float, tree: Descendants | Remains, table: Table, pause: float) -> float:
        """Do what is due, and return when to be called again: after `pause` or later, if we can."""
        if now < min(self._term_at, self._kill_at):
            return min(self._term_at, self._kill_at)
        if now >= self._kill_at:
            self._kill(now, tree, table)
            return now + max(self._pause(now), pause)
        until = self._terminate(now, lambda: tree.members(table))
        # The keeper tells of its own children's exits. For the rest, look often at first.
        parent = self._awaited[-1].ppid if self._awaited else None
        told = isinstance(tree, Descendants) and parent == tree.keeper
        pause = max(_LONGEST_PAUSE if told else self._pause(now), pause)
        return min(now + pause, until, self._kill_at)

    def _pause(self, now: float) -> float:
        since = self._term_at if self._acted_at == math.inf else self._acted_at
        return min(max((now - since) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _terminate(self, now: float, everyone: Callable[[], list[Process]]) -> float:
        waves = [*(self._waves or [self._leader_first()]), _EVERYONE]
        while True:
            wave = waves[self._wave]
            while self._awaited and not procfs.find(self._awaited[-1].identity):
                self._awaited.pop()
            if not self._awaited:
                members = _members(wave, waves[self._wave + 1 :], everyone)
                self._awaited = self._without_trackers(members, look=True)
                self._send(self._awaited, self._signal)
                wave["until"] = min(wave["until"], now + wave.get("within", math.inf))
            waits = bool(self._awaited) or wave.get("pause", False)
            if wave is _EVERYONE or (waits and now < wave["until"]):
                return wave["until"]
            if wave["kill"]:
                self._send(_live([process.identity for process in self._awaited]), signal.SIGKILL)
            self._wave, self._awaited = self._wave + 1, []

    def _leader_first(self) -> Wave:
        members: list[Identity] = [self.leader] if self.leader else []
        return {"members": members, "until": (self._term_at + self._kill_at) / 2, "kill": False}

    def _kill(self, now: float, tree: Descendants | Remains, table: Table) -> None:
        if is_first := not self.is_killing:
            self._journal({"type": "killing", "at": time.monotonic()}, [])
        members = tree.members(table)
        if in_grace := now < self._acted_at + trackers.GRACE:
            # One look, so as not to slow the chase of what keeps forking.
            members = self._without_trackers(members, look=is_first)
        # The youngest first: it is the one most likely to fork again.
        self._send(members[::-1], signal.SIGKILL)
        # Ask for each tracker by itself: a walk of the tree can miss one whose parent is dying.
        if tree.cgroup and not (in_grace and any(map(procfs.find, self._trackers))):
            cgroups.kill(tree.cgroup)

    def _without_trackers(self, processes: list[Process], look: bool) -> list[Process]:
        """Leave out the resource trackers. They are remembered: one that exits has no command."""
        for process in processes if look else ():
            if trackers.is_tracker(procfs.argv(process)):
                self._trackers.add(process.identity)
                procfs.send_signal(process.identity, signal.SIGCONT)
        return [process for process in processes if process.identity not in self._trackers]

    def _send(self, processes: list[Process], signum: int) -> None:
        if signum != signal.SIGKILL:  # A second SIGTERM means "hurry" to many programs.
            processes = [p for p in processes if (p.pid, signum) not in self.sent]
        # Read the commands before any signal, since a parent's death can take its children along.
        fresh = [process for process in processes if (process.pid, signum) not in self.sent]
        room = _MOST_NAMED * (2 if signum == signal.SIGKILL else 1) - self._named
        commands = {process.pid: _command(process) for process in fresh[: max(room, 0)]}
        reached = set()
        for process in processes:
            if procfs.send_signal(process.identity, signum):
                reached.add(process.pid)
                if signum != signal.SIGKILL:
                    # A stopped process runs no handler until it is continued.
                    procfs.send_signal(process.identity, signal.SIGCONT)
        if pids := [process.pid for process in fresh if process.pid in reached]:
            named = [(pid, commands[pid]) for pid in pids if pid in commands]
            self._journal(
                {
                    "type": "signalled",
                    "at": time.monotonic(),
                    "signal": int(signum),
                    "count": len(pids),
                    "named": named,
                },
                pids,
            )


def _members(wave: Wave, later: list[Wave], everyone: Callable[[], list[Process]]) -> list[Process]:
    if wave["members"] is not None:
        return _live(wave["members"])
    spared = {tuple(identity) for other in later for identity in other["members"] or ()}
    found = [process for process in everyone() if process.identity not in spared]
    parents = {process.pid for process in found} if wave.get("roots") else ()
    return [process for process in found if process.ppid not in parents]


def _live(identities: list[Identity]) -> list[Process]:
    return [process for process in map(procfs.find, identities) if process]


def _command(process: Process) -> list[str]:
    return "\0".join(procfs.argv(process))[:_LONGEST_COMMAND].split("\0")
