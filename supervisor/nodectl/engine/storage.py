"""The daemon's use of the state folder: the history, the state, and a disk that may hang or fill.

A call to a hung disk never returns, so a thread makes each call while the loop waits for a limited
time. The callers stay synchronous, and their writes reach the disk in the order of their calls.

An event is written when the loop next turns, and the state that produced it a moment later. If the
daemon dies in between, its successor starts from the older state and produces the event again. So
a new daemon reads what the history has beyond the stored state, and leaves those events out when
they recur.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TypeVar

import msgspec

from nodectl.core.ids import RunId
from nodectl.core.order import StopRequest
from nodectl.core.records import EventKind
from nodectl.engine import blocking
from nodectl.engine.tasks import Changes
from nodectl.host import folder
from nodectl.host.folder import Folder
from nodectl.host.loop import until_tick
from nodectl.linux.fs import OutOfResourcesError
from nodectl.store import history, threads
from nodectl.store.history import Details, Event
from nodectl.store.state import State

T = TypeVar("T")

_TIMEOUT = 1.0
_LOOK_EVERY = 2.0


class Disk:
    def __init__(self, folder: Folder, on_change: Callable[[], None]) -> None:
        self.folder = folder
        self._on_change = on_change
        self._hung = self._removed = self._refusing = False

    def attempt(self, work: Callable[[], T], default: T, timeout: float = _TIMEOUT) -> T:
        """Return the result of `work`, or `default` in a shortage or on a timeout.

        Work that timed out may still take effect. Until it returns, no other work is begun.
        """
        was_hung, self._hung = self._hung, False
        try:
            return threads.call(self.folder.path, work, timeout)
        except (OutOfResourcesError, TimeoutError) as error:
            self._hung = isinstance(error, TimeoutError)
            return default
        finally:
            if self._hung != was_hung:
                self._on_change()

    def note_save(self, saved: bool) -> None:
        if self._refusing == saved:
            self._refusing = not saved
            self._on_change()

    async def watch(self) -> None:
        """Check the folder periodically, so that an idle node too notices a hang or a removal."""
        while True:
            await asyncio.sleep(until_tick(_LOOK_EVERY))
            if (removed := self.attempt(self._is_removed, self._removed)) != self._removed:
                self._removed = removed
                self._on_change()

    def _is_removed(self) -> bool:
        try:
            os.statvfs(self.folder.lock)  # Unlike `stat`, this is never answered from a cache.
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def warnings(self) -> list[str]:
        subject = f"the state folder {self.folder.path}"
        if self._hung:
            return [f"the disk of {subject} does not answer, so nothing is stored or logged"]
        if self._removed:
            return [f"{subject} was removed (stop the node, and start it again)"]
        return [f"{subject} cannot be written to: is it full or read-only?"] * self._refusing


_SYNC_AFTER = 1.0
_SYNC_TIMEOUT = 10.0
_RECURS_WITHIN = 1.0
_TOLD_APART_BY_TEXT = ("warning", "notice", "request")
_FROM_JOURNALS = ("start", "signal", "warning")
_NODE = ""
"""The run name under which the node's own events, such as those of its stop, are recalled."""


class Recorder:
    def __init__(self, path: str, state: State, disk: Disk) -> None:
        self._path = path
        self._disk = disk
        self._state = state
        self._writer = history.Writer(path)
        self._listeners: list[Callable[[Event], None]] = []
        self._writing: asyncio.Handle | None = None
        self._syncing: asyncio.Task[None] | None = None
        self._unsynced = False

    def recall(self, runs: Collection[str]) -> None:
        """Note which events of these runs an earlier daemon recorded after it stored the state."""
        if self._state.history:
            found = history.read(self._path, self._state.history)
        elif runs:
            # The state is lost or is from nodectl 0.1, so every journal is read from its start.
            found = history.read(self._path)
            starts = [i for i, event in enumerate(found) if event.starts_node]
            found = [e for e in found[max(starts, default=0) :] if e.kind in _FROM_JOURNALS]
        else:
            return
        for event in found:
            if (run := _run_of(event)) in runs or event.kind in ("request", "stopped"):
                self._state.recorded_early.setdefault(run, []).append(_key(event))

    def expire_recalled_events(self) -> None:
        """Clear the recalled events soon, so that one that never recurs cannot hide a new one."""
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
        """Write the queued events, retrying any that failed. Return where the history now ends."""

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
        if not self._syncing or self._syncing.done():
            self._syncing = asyncio.create_task(self._sync())

    async def _sync(self) -> None:
        sync = partial(blocking.call, self._path, self._writer.sync, _SYNC_TIMEOUT)
        while self._unsynced:
            await asyncio.sleep(_SYNC_AFTER)
            self._unsynced = False
            await blocking.retry(sync)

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


_SAVE_AFTER = 0.05
_RETRY_AFTER = 2.0
_LAST_TIMEOUT = 3.0


class Storage:
    def __init__(self, path: str, state: State, recorder: Recorder, disk: Disk) -> None:
        self.state = state
        self.disk = disk
        self.saves = Changes()
        """Announces each attempt to save, even one that a full disk refused."""
        self._path = path
        self._recorder = recorder
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0
        self._cost = 0.0
        self._after_save: list[Callable[[], None]] = []
        self._closed = False

    def touch(self) -> None:
        """Schedule a save, late enough that saving takes about a tenth of our time at most."""
        self.save_within(_SAVE_AFTER + 10 * self._cost)

    def save_within(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + seconds
        if not self._timer or due < self._due:
            if self._timer:
                self._timer.cancel()
            self._timer, self._due = loop.call_later(seconds, self.save), due

    def after_save(self, action: Callable[[], None]) -> None:
        """Call `action` after the next save. Use it to remove what the stored state refers to."""
        self._after_save.append(action)
        self.touch()

    def save_if_changed(self) -> None:
        if self._timer:
            self.save()

    def save(self) -> bool:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if self._closed:
            return False
        began = time.monotonic()
        self.state.history = self._recorder.flush()
        record = msgspec.to_builtins(self.state)
        saved = self.disk.attempt(lambda: folder.write_json(self._path, record), False)
        self.disk.note_save(saved)
        self._cost = min(time.monotonic() - began, 0.2)
        # Even if the save failed, or a crash loop would use up the launcher's descriptors.
        self._run_actions()
        self.saves.announce()
        if not saved:
            self.save_within(_RETRY_AFTER)
        return saved

    def save_fingerprints(self) -> None:
        """Store the fingerprints of the variables' values. Call it whenever a config was read."""
        from nodectl.store import fingerprints  # Imported late, so that launches come first.

        self.disk.attempt(lambda: fingerprints.save(self.disk.folder, self.state), None)

    def close(self, keep: bool) -> None:
        """Save for the last time or, if no process is left to keep track of, remove the state."""
        if keep:
            self.save()
        else:
            self.disk.attempt(lambda: folder.remove_file(self._path), None, _LAST_TIMEOUT)
            self._run_actions()
        self._closed = True
        self._recorder.close()

    def _run_actions(self) -> None:
        while self._after_save:
            self._after_save.pop()()
