"""Adds events to the history, each of them once.

An event is written when the loop next turns, and the state that produced it a moment later. If the
daemon dies in between, its successor starts from the older state and produces the event again. So
a new daemon reads what the history has beyond the stored state, and leaves those events out when
they recur.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator

from nodectl.core.ids import RunId
from nodectl.core.kinds import EventKind
from nodectl.core.order import StopRequest
from nodectl.engine.disk import Disk
from nodectl.store import history
from nodectl.store.history import Details, Event
from nodectl.store.state import State

NODE_STARTED = "started the node"
_SYNC_AFTER = 1.0
_RECURS_WITHIN = 1.0
_TOLD_APART_BY_TEXT = ("warning", "notice", "request")
_FROM_JOURNALS = ("start", "signal", "warning")
_NODE = ""
"""In place of a run, for the beginning and the end of the node's stop."""


class Recorder:
    def __init__(self, path: str, state: State, disk: Disk) -> None:
        self._path = path
        self._disk = disk
        self._state = state
        self._writer = history.Writer(path)
        self._listeners: list[Callable[[Event], None]] = []
        self._writing: asyncio.Handle | None = None
        self._syncing = self._unsynced = False

    def recall(self, runs: Collection[str]) -> None:
        """Note which events of these runs an earlier daemon recorded after it stored the state."""
        if self._state.history:
            found = history.read(self._path, self._state.history)
        elif runs:
            # The state is lost or is from nodectl 0.1, so every journal is read from its start.
            found = history.read(self._path)
            starts = [i for i, event in enumerate(found) if event.message.endswith(NODE_STARTED)]
            found = [e for e in found[max(starts, default=0) :] if e.kind in _FROM_JOURNALS]
        else:
            return
        for event in found:
            if (run := _run_of(event)) in runs or event.kind in ("request", "stopped"):
                self._state.recorded_early.setdefault(run, []).append(_key(event))

    def stop_skipping_soon(self) -> None:
        """Forget the recalled events soon, so that one which did not recur hides no later one."""
        asyncio.get_running_loop().call_later(_RECURS_WITHIN, self._state.recorded_early.clear)

    def add(self, event: Event) -> None:
        self._writer.queue(event)
        self._writing = self._writing or asyncio.get_running_loop().call_soon(self._write)
        for listener in self._listeners:
            listener(event)

    def add_once(self, event: Event) -> None:
        """Add an event that follows from the state, unless an earlier daemon has added it."""
        early = self._state.recorded_early.get(_run_of(event), [])
        if _key(event) in early:
            early.remove(_key(event))
        else:
            self.add(event)

    def of_run(
        self, run: RunId, kind: EventKind, message: str, details: Details | None = None
    ) -> None:
        self.add_once(Event(kind, run.service, message, run.number, details))

    def warn(self, message: str) -> None:
        self.add(Event("warning", None, message))

    def flush(self) -> history.Position:
        """Try again to write what a full disk refused. Return where the history now ends."""

        def flush() -> history.Position:
            self._writer.flush()
            return self._writer.position()

        return self._disk.attempt(flush, self._state.history or history.Position())

    def close(self) -> None:
        if self._writing:
            self._writing.cancel()
        self.flush()
        self._disk.attempt(self._writer.close, None)

    def _write(self) -> None:
        self._writing = None
        self._disk.attempt(self._writer.flush, None)
        self._unsynced = True
        self._sync_soon()

    def _sync_soon(self) -> None:
        """Only one sync is under way at a time, or a hung disk would take every thread."""
        if self._unsynced and not self._syncing:
            self._syncing = True
            asyncio.get_running_loop().call_later(_SYNC_AFTER, self._sync)

    def _sync(self) -> None:
        self._unsynced = False
        sync = asyncio.get_running_loop().run_in_executor(None, self._writer.sync)
        sync.add_done_callback(self._synced)

    def _synced(self, _: object) -> None:
        self._syncing = False
        self._sync_soon()

    def listen(self, listener: Callable[[Event], None]) -> None:
        self._listeners.append(listener)

    @contextlib.contextmanager
    def listening(self, listener: Callable[[Event], None]) -> Iterator[None]:
        self.listen(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)


def request_event(verb: str, what: str, request: StopRequest) -> Event:
    message = f"{request.by} asked to {verb} {what}"
    message += f": {request.reason}" if request.reason else ""
    details = history.Request(request.by, request.reason, request.grace)
    return Event("request", None, message, details=details)


def _run_of(event: Event) -> str:
    return str(RunId(event.service, event.run)) if event.service and event.run else _NODE


def _key(event: Event) -> str:
    # The text of most events has times or PIDs in it, which may differ when the event recurs.
    return f"{event.kind}: {event.message}" if event.kind in _TOLD_APART_BY_TEXT else event.kind
