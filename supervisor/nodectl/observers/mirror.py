"""Copies the services' output to a standard stream of `nodectl run`."""

import datetime
import json

from nodectl.engine.disk import Disk
from nodectl.engine.engine import Engine
from nodectl.engine.observers import Observer
from nodectl.observers.outlet import Outlet
from nodectl.store.logs import Lines, Log

_SAVE_WITHIN = 1.0


class Mirror(Observer):
    name = "the copy of the services' output"

    def __init__(self, engine: Engine) -> None:
        self._storage = engine.storage
        # With a COMMAND, standard output is the command's alone.
        invocation = engine.state.launch.invocation
        fd, log_format = 2 if invocation.command else 1, invocation.log_format or "prefixed"
        self.outlet = _Copier(fd, engine.folder.logs, engine.state.mirrored, log_format)
        engine.keepers.report_output = True

    def on_output(self, service: str) -> None:
        # Added here and not by the thread, which could do so while the state is being saved.
        self._storage.state.mirrored.setdefault(service, 0)
        self.outlet.wake(service)
        self._storage.save_within(_SAVE_WITHIN)

    def dropped(self, service: str) -> int:
        return self.outlet.dropped(service, self._storage.disk)


class _Copier(Outlet):
    """Copies services' logs, in whole lines of the chosen format.

    It reads the log files, so a slow reader falls behind without loss until rotation overtakes it.
    """

    def __init__(self, fd: int, logs: str, offsets: dict[str, int], log_format: str) -> None:
        self._format = log_format
        self._logs = logs
        self._offsets = offsets
        self._lines: dict[str, Lines] = {}
        self._behind: dict[str, None] = {}
        self._finishing = False
        self._dropped: dict[str, int] = {}
        super().__init__(fd)

    def dropped(self, name: str, disk: Disk) -> int:
        """Return the bytes lost so far, with what was rotated away during a blocked write."""
        overtaken = 0
        if name in self._behind:
            overtaken = disk.attempt(Log(self._logs, name).start, 0) - self._offsets.get(name, 0)
        return self._dropped.get(name, 0) + max(overtaken, 0)

    def wake(self, name: str) -> None:
        self._behind[name] = None
        self._woken.set()

    def finish(self, most: float) -> None:
        self._finishing = True
        super().finish(most)

    def _work(self, woken: bool) -> None:
        while self._behind:
            for name in list(self._behind):  # A block of each in turn.
                del self._behind[name]
                self._copy_block(name)
        if self._finishing or not woken:
            for name, lines in self._lines.items():
                self._write_lines(name, lines.flush())
        held = any(lines.held for lines in self._lines.values())
        self._patience = Lines.PATIENCE if held else None

    def _copy_block(self, name: str) -> None:
        log = Log(self._logs, name)
        offset = log.resume_at(self._offsets.get(name, 0))
        start, data = log.read(offset, 1 << 18)
        if not data:
            return
        self._offsets[name], self._behind[name] = start + len(data), None
        self._dropped[name] = self._dropped.get(name, 0) + start - offset
        prefix = f"{name} | ".encode() if self._format == "prefixed" else b""
        if self._write_lines(name, self._lines.setdefault(name, Lines()).feed(data, prefix)):
            self._dropped[name] += len(data)

    def _write_lines(self, name: str, lines: bytes) -> int:
        return self._write(_as_json(name, lines) if self._format == "json" else lines)


def _as_json(service: str, lines: bytes) -> bytes:
    """Return an object for each line, with the keys that the log of events has."""
    now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    shared = {"kind": "output", "service": service, "timestamp": now}
    texts = lines.decode(errors="replace").split("\n")[:-1]
    return "".join(f"{json.dumps({**shared, 'event': line})}\n" for line in texts).encode()
