"""Copies the services' output to a standard stream of `nodectl run`."""

import asyncio
import datetime
import json
import time

from nodectl.core import text
from nodectl.engine import blocking
from nodectl.engine.engine import Engine
from nodectl.engine.observer import Observer
from nodectl.engine.storage import Disk
from nodectl.linux.fs import SHORTAGES, OutOfResourcesError
from nodectl.observers.console.outlet import Outlet
from nodectl.store.logs import Lines, Log

_SAVE_WITHIN = 1.0
_STALLED_AFTER = 10.0
_LEAST_TIME = 0.5
"""The final flush gets at least this long, even after a stop's deadline."""
_PIECE = 2048
"""How many bytes of a log are written between two updates of its stored offset."""


class Mirror(Observer):
    name = "the copy of the services' output"

    def __init__(self, engine: Engine) -> None:
        self._engine, self._storage = engine, engine.storage
        self.has_dropped = False
        # With a COMMAND, standard output is the command's alone.
        invocation = engine.state.launch.invocation
        fd, log_format = 2 if invocation.command else 1, invocation.log_format or "prefixed"
        self.outlet = _Copier(fd, engine.folder.logs, engine.state.mirrored, log_format)
        engine.keepers.report_output = engine.flushing = True

    async def run(self) -> None:
        """Once the last service has ended, flush the output, and warn of any that was lost."""
        engine = self._engine
        await engine.changes.until(lambda: engine.node.over)
        try:
            why = await self._flush()
            names = self._storage.state.mirrored
            lost = {name: self.outlet.lost(name, self._storage.disk) for name in names}
            if parts := [f"{text.size(count)} of {name}" for name, count in lost.items() if count]:
                self.has_dropped = True
                engine.recorder.warn(
                    f"output was dropped, since {why}: up to {text.listing(parts)}"
                    " (`nodectl logs` has the newest)"
                )
        finally:
            engine.flushing = False
            engine.changes.announce()

    async def _flush(self) -> str:
        """Wait for as long as the reader makes progress. Return the cause to give for any loss."""
        outlet, began = self.outlet, time.monotonic()
        outlet.flush()
        try:
            while outlet.is_busy:
                if outlet.stalled_for > _STALLED_AFTER:
                    return f"its reader took nothing for {text.duration(_STALLED_AFTER)}"
                if (now := time.monotonic()) > max(self._engine.deadline, began + _LEAST_TIME):
                    return "the stop's time was up"
                if now > began + _LEAST_TIME:
                    self._engine.announce_shutdown()  # Or the launcher and systemd would end us.
                await asyncio.sleep(min(0.001 + (now - began) / 10, 0.1))
        finally:
            outlet.abandoned = outlet.is_busy
        return "its reader had gone, or fell behind the log's rotation"

    def on_output(self, service: str) -> None:
        # Add the key here: if the thread did, the dict could grow while the state is being saved.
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
        """How far each log has been copied. It is stored, so the next daemon resumes there."""
        self._read_to: dict[str, int] = {}
        self._lines: dict[str, Lines] = {}
        self._behind: dict[str, None] = {}
        self._finishing = False
        self._dropped: dict[str, int] = {}
        super().__init__(fd)

    def dropped(self, name: str, disk: Disk) -> int:
        """Return the bytes lost so far, including those rotated away during a blocked write."""
        overtaken = 0
        if name in self._behind:
            overtaken = disk.attempt(Log(self._logs, name).start, 0) - self._next(name)
        return self._dropped.get(name, 0) + max(overtaken, 0)

    def lost(self, name: str, disk: Disk) -> int:
        """Return an upper bound on the bytes lost, if nothing more is written."""
        lost = self._dropped.get(name, 0)
        if self.abandoned:
            lost += max(disk.attempt(Log(self._logs, name).end, 0) - self._offsets.get(name, 0), 0)
        return lost

    def wake(self, name: str) -> None:
        self._behind[name] = None
        self._woken.set()

    def flush(self) -> None:
        self._finishing = True
        super().flush()

    def _work(self, woken: bool) -> None:
        while self._behind and not self.abandoned:
            for name in list(self._behind):  # Round robin, one block of each log.
                del self._behind[name]
                try:
                    self._copy_block(name)
                except (OutOfResourcesError, OSError) as error:
                    # After any other error, the service's next output makes us try again.
                    if isinstance(error, OutOfResourcesError) or error.errno in SHORTAGES:
                        self._behind[name] = None
                        time.sleep(blocking.RETRY_AFTER)
        if self._finishing or not woken:
            for name, lines in self._lines.items():
                self._write_lines(name, lines.flush(), self._read_to[name])
        held = any(lines.held for lines in self._lines.values())
        self._wait_timeout = Lines.FLUSH_AFTER if held else None

    def _next(self, name: str) -> int:
        return self._read_to.get(name, self._offsets.get(name, 0))

    def _copy_block(self, name: str) -> None:
        log = Log(self._logs, name)
        offset = log.resume_at(self._next(name))
        start, data = log.read(offset, 1 << 18)
        if not data or self.abandoned:
            return
        self._dropped[name] = self._dropped.get(name, 0) + start - offset
        if start != self._next(name):
            self._offsets[name] = start
        self._read_to[name], self._behind[name] = start + len(data), None
        prefix = f"{name} | ".encode() if self._format == "prefixed" else b""
        lines = self._lines.setdefault(name, Lines())
        for at in range(0, len(data), _PIECE):
            whole = lines.feed(piece := data[at : at + _PIECE], prefix)
            held = len(lines.held.removeprefix(prefix))
            self._write_lines(name, whole, start + at + len(piece) - held)

    def _write_lines(self, name: str, lines: bytes, end: int) -> None:
        """Write lines that end at this offset of the log."""
        failed = self._write(_as_json(name, lines) if self._format == "json" else lines)
        if not self.abandoned:
            self._dropped[name] += end - self._offsets.get(name, 0) if failed else 0
            self._offsets[name] = end


def _as_json(service: str, lines: bytes) -> bytes:
    """Return one JSON object for each line, with the same keys as the JSON log of events."""
    now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    shared = {"kind": "output", "service": service, "timestamp": now}
    texts = lines.decode(errors="replace").split("\n")[:-1]
    return "".join(f"{json.dumps({**shared, 'event': line})}\n" for line in texts).encode()
