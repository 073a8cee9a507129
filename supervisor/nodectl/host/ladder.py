"""A keeper's part of a stop: the stop signal in waves, then SIGKILL until nothing is left."""

import math
import signal
import time
from collections.abc import Callable

from nodectl.host import cgroups, procfs
from nodectl.host.procfs import Process
from nodectl.host.protocol import Deadlines, Entry, Identity, Wave
from nodectl.host.trees import Descendants

_MOST_NAMED = 500
_LONGEST_COMMAND = 2000
_EVERYONE: Wave = {"members": None, "until": math.inf, "kill": False}


class Ladder:
    def __init__(self, tree: Descendants, journal: Callable[[Entry], None]) -> None:
        self._tree = tree
        self._journal = journal
        self._signal: int = signal.SIGTERM
        self._term_at = self._kill_at = math.inf
        self._waves: list[Wave] | None = None
        self._wave = 0
        self._awaited: list[Identity] = []
        self._acted_at = 0.0
        self._killing = False
        self._named = 0
        self.leader: Identity | None = None
        self.sent: set[tuple[int, int]] = set()
        """Each PID and signal that was sent to it."""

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

    def advance(self, now: float) -> float:
        """Do what is due, and return when to be called again."""
        if now >= self._kill_at:
            self._kill(now)
            return now + self._pause(now)
        if now < self._term_at:
            return min(self._term_at, self._kill_at)
        until = self._terminate(now)
        return min(now + self._pause(now), until, self._kill_at)

    def _pause(self, now: float) -> float:
        # Only our own children announce their exits. For the rest, look often at first.
        return min(max((now - self._acted_at) / 10, 0.005), 0.5)

    def _terminate(self, now: float) -> float:
        waves = [*(self._waves or [self._leader_first()]), _EVERYONE]
        while True:
            wave = waves[self._wave]
            while self._awaited and not procfs.find(self._awaited[-1]):
                self._awaited.pop()
            if not self._awaited:
                members = self._members(wave, waves[self._wave + 1 :])
                self._awaited = [process.identity for process in members]
                self._send(members, self._signal, now)
                wave["until"] = min(wave["until"], now + wave.get("within", math.inf))
            waits = bool(self._awaited) or wave.get("pause", False)
            if wave is _EVERYONE or (waits and now < wave["until"]):
                return wave["until"]
            if wave["kill"]:
                self._send(_live(self._awaited), signal.SIGKILL, now)
            self._wave, self._awaited = self._wave + 1, []

    def _leader_first(self) -> Wave:
        members: list[Identity] = [self.leader] if self.leader else []
        return {"members": members, "until": (self._term_at + self._kill_at) / 2, "kill": False}

    def _members(self, wave: Wave, later: list[Wave]) -> list[Process]:
        if wave["members"] is not None:
            return _live(wave["members"])
        spared = {tuple(identity) for other in later for identity in other["members"] or ()}
        return [process for process in self._tree.members() if process.identity not in spared]

    def _kill(self, now: float) -> None:
        if not self._killing:
            self._killing, self._acted_at = True, now
            self._journal({"type": "killing", "at": time.monotonic()})
        # The youngest first: it is the one most likely to fork again.
        members = self._tree.members()[::-1]
        self._send(members, signal.SIGKILL, self._acted_at)
        if self._tree.cgroup:
            cgroups.kill(self._tree.cgroup)

    def _send(self, processes: list[Process], signum: int, now: float) -> None:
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
            self.sent.update((pid, signum) for pid in pids)
            named = [(pid, commands[pid]) for pid in pids if pid in commands]
            self._named += len(named)
            self._acted_at = now
            self._journal(
                {
                    "type": "signalled",
                    "at": time.monotonic(),
                    "signal": int(signum),
                    "count": len(pids),
                    "named": named,
                }
            )


def _live(identities: list[Identity]) -> list[Process]:
    return [process for process in map(procfs.find, identities) if process]


def _command(process: Process) -> list[str]:
    return "\0".join(procfs.argv(process))[:_LONGEST_COMMAND].split("\0")
