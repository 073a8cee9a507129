"""Writes the state to the disk soon after each change."""

import asyncio
import time
from collections.abc import Callable

import msgspec

from nodectl.engine.disk import Disk
from nodectl.engine.recorder import Recorder
from nodectl.engine.tasks import Changes
from nodectl.host import records
from nodectl.store.state import State

_SAVE_AFTER = 0.05
_RETRY_AFTER = 2.0
_LAST_PATIENCE = 3.0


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
        """Note that the state has changed. Saving takes about a tenth of our time at most."""
        self.save_within(_SAVE_AFTER + 10 * self._cost)

    def save_within(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + seconds
        if not self._timer or due < self._due:
            if self._timer:
                self._timer.cancel()
            self._timer, self._due = loop.call_later(seconds, self.save), due

    def after_save(self, action: Callable[[], None]) -> None:
        """Run this after the next save. It is for removing what the stored state still needs."""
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
        self.state.history, self.state.heard_until = self._recorder.flush(), began
        record = msgspec.to_builtins(self.state)
        saved = self.disk.attempt(lambda: records.write(self._path, record), False)
        self.disk.note_save(saved)
        self._cost = min(time.monotonic() - began, 0.2)
        # Also on a full disk, where a crash loop would otherwise use up the launcher's descriptors.
        self._run_actions()
        self.saves.announce()
        if not saved:
            self.save_within(_RETRY_AFTER)
        return saved

    def close(self, keep: bool) -> None:
        """Save for the last time or, if no process is left to keep track of, remove the state."""
        if keep:
            self.save()
        else:
            self.disk.attempt(lambda: records.remove(self._path), None, _LAST_PATIENCE)
            self._run_actions()
        self._closed = True
        self._recorder.close()

    def _run_actions(self) -> None:
        while self._after_save:
            self._after_save.pop()()
