"""The signals of one run's stop: the stop signal in waves, then SIGKILL until nothing is left."""

import math
import signal
import time
from collections.abc import Callable

from nodectl.host import trees
from nodectl.host.protocol import Deadlines, Entry, Wave
from nodectl.host.relay import Relay
from nodectl.host.trees import Descendants, Leftovers, Table
from nodectl.linux import Identity, cgroups, procfs
from nodectl.linux.procfs import Process

_MOST_NAMED = 500
_LONGEST_COMMAND = 2000
_SHORTEST_PAUSE = 0.005
_LONGEST_PAUSE = 0.5
_EVERYONE: Wave = {"members": None, "until": math.inf, "kill": False}


class Ladder:
    def __init__(self, journal: Callable[[Entry, list[int]], None]) -> None:
        """`journal` is called with each new entry and its PIDs, and must call `take_in`."""
        self._journal = journal
        self._signal: int = signal.SIGTERM
        self._term_at = self._kill_at = math.inf
        self._waves: list[Wave] | None = None
        self._wave = 0
        self._awaited: list[Process] = []
        self._relay: Relay | None = None
        self._made_at = time.monotonic()
        self._acted_at = math.inf
        self._named = 0
        self._trackers: set[tuple[int, int]] = set()
        self.is_killing = False
        self.leader: Identity | None = None
        self.sent: set[tuple[int, int]] = set()
        """The pairs of PID and signal that have been sent."""

    def take_in(self, entry: Entry, pids: list[int]) -> None:
        """Update the state from a journal entry, whether it is new or an earlier warden's."""
        if entry["type"] == "began":
            self.leader = entry.get("leader")
        elif entry["type"] == "killing":
            self.is_killing, self._acted_at = True, entry["at"]
        elif entry["type"] == "signalled":
            self.sent.update((pid, entry["signal"]) for pid in pids)
            self._named += len(entry["named"])
            self._acted_at = self._acted_at if self.is_killing else entry["at"]

    def has_waited(self, now: float, seconds: float) -> bool:
        """Return whether the stop's first signal was due at least this long ago."""
        return now >= min(self._term_at, self._kill_at) + seconds

    @property
    def is_scheduled(self) -> bool:
        return self._kill_at < math.inf

    def schedule(self, deadlines: Deadlines) -> None:
        """Apply new deadlines. They can only move earlier."""
        self._signal = deadlines["signal"]
        self._term_at = min(self._term_at, deadlines["term_at"])
        self._kill_at = min(self._kill_at, deadlines["kill_at"])
        if deadlines["waves"] is not None:
            self._waves, self._wave, self._awaited = deadlines["waves"], 0, []

    def advance(
        self, now: float, tree: Descendants | Leftovers, table: Table, pause: float
    ) -> float:
        """Send the signals that are due, and return when to be called again.

        `pause` is the shortest polling interval, though a deadline may come sooner.
        """
        if now < min(self._term_at, self._kill_at):
            return min(self._term_at, self._kill_at)
        if now >= self._kill_at:
            self._kill(now, tree, table)
            return now + max(self._pause(now), pause)
        until = self._terminate(now, lambda: tree.members(table))
        least = pause if self._relay else 0.0
        # The keeper reports its own children's exits. Other processes are polled, often at first.
        parent = self._awaited[-1].ppid if self._awaited else None
        told = isinstance(tree, Descendants) and parent == tree.keeper
        pause = max(_LONGEST_PAUSE if told else self._pause(now), pause)
        return min(now + pause, max(until, now + least), self._kill_at)

    def _advance_relay(self, wave: Wave, everyone: list[Process]) -> tuple[list[Process], bool]:
        """Return the wave's processes, and whether the relay must be called again at once."""
        is_new = not self._relay
        self._relay = self._relay or Relay(
            wave["members"] or (), self._signal, self._send_stop_signal
        )
        members = self._relay.family(everyone) if wave.get("family") else everyone
        # An earlier warden's relay, or a heal in the daemon, may have left processes in SIGSTOP.
        if is_new and (self._term_at < self._made_at or wave.get("told")):
            self.sent.update((pid, self._signal) for pid in wave.get("told", ()))
            for process in members:
                procfs.send_signal(process.identity, signal.SIGCONT)
        return members, self._relay.advance(members)

    def _send_stop_signal(self, processes: list[Process]) -> None:
        self._send(self._without_trackers(processes, look=True), self._signal)

    def _pause(self, now: float) -> float:
        since = self._term_at if self._acted_at == math.inf else self._acted_at
        return min(max((now - since) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _terminate(self, now: float, everyone: Callable[[], list[Process]]) -> float:
        waves = [*(self._waves or [{**_EVERYONE, "relay": True}]), _EVERYONE]
        while True:
            wave = waves[self._wave]
            if wave.get("relay"):
                leaders = wave["members"] or ([self.leader] if self.leader else [])
                members, is_watching = self._advance_relay({**wave, "members": leaders}, everyone())
                self._awaited = []
                if (members or not wave.get("family")) and now < wave["until"]:
                    soonest = _SHORTEST_PAUSE if is_watching else self._pause(now)
                    return min(now + soonest, wave["until"])
                self._send(members if wave["kill"] else [], signal.SIGKILL)
                self._wave += 1
                continue
            while self._awaited and not procfs.find(self._awaited[-1].identity):
                self._awaited.pop()
            if not self._awaited:
                members = _members(wave, waves[self._wave + 1 :], everyone)
                self._awaited = self._without_trackers(members, look=True)
                self._send(self._awaited, wave.get("signal", self._signal))
                wave["until"] = min(wave["until"], now + wave.get("within", math.inf))
            waits = bool(self._awaited) or wave.get("pause", False)
            if wave is _EVERYONE or (waits and now < wave["until"]):
                return wave["until"]
            if wave["kill"]:
                self._send(_live([process.identity for process in self._awaited]), signal.SIGKILL)
            self._wave, self._awaited = self._wave + 1, []

    def _kill(self, now: float, tree: Descendants | Leftovers, table: Table) -> None:
        if is_first := not self.is_killing:
            self._journal({"type": "killing", "at": time.monotonic()}, [])
        members = tree.members(table)
        if in_grace := now < self._acted_at + trees.TRACKER_GRACE:
            # Look for trackers only once, since it slows the race against processes that fork.
            members = self._without_trackers(members, look=is_first)
        # The youngest first: it is the one most likely to fork again.
        self._send(members[::-1], signal.SIGKILL)
        # Check each tracker by its identity: a tree walk can miss one whose parent is dying.
        if tree.cgroup and not (in_grace and any(map(procfs.find, self._trackers))):
            cgroups.kill(tree.cgroup)

    def _without_trackers(self, processes: list[Process], look: bool) -> list[Process]:
        """Leave out the trackers. Remember them, since an exiting process has no command line."""
        for process in processes if look else ():
            if trees.is_tracker_process(process):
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
    return "\0".join(procfs.safe_argv(process))[:_LONGEST_COMMAND].split("\0")
