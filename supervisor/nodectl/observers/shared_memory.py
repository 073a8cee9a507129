"""Notes which files of /dev/shm each run has open, so that its report can name those it left.

That cannot wait for the run's end, since a process that has crashed has nothing open. While the
folder does not change, a look costs one `stat`.
"""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Sequence

from msgspec.structs import replace

from nodectl.core import text
from nodectl.engine import processes, shared_memory
from nodectl.engine.context import Context
from nodectl.engine.engine import Engine
from nodectl.engine.observers import Observer
from nodectl.engine.shared_memory import Files
from nodectl.engine.sideline import Sideline
from nodectl.engine.tasks import Changes
from nodectl.host import procfs
from nodectl.store.history import Event

_INTERVAL = 1.0
_SHARE = 0.01
"""Of a core, over `_WINDOW` seconds."""
_WINDOW = 20.0
_CLOCK_STEP = 0.02
"""Two changes that are closer than this can give a folder the same time."""
_MOST_FILES = 100


class SharedMemory(Observer):
    name = "the watch on shared memory"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sideline = Sideline()
        self._events = Changes()
        self._newly_ready: set[str] = set()
        """These may have opened files that were there before."""
        self._changed_at: float | None = None
        self._files: Files = {}
        self._rested_at = 0.0

    def on_event(self, event: Event) -> None:
        if event.kind == "ready" and event.service:
            self._newly_ready.add(event.service)
        self._events.announce()

    async def run(self) -> None:
        while True:
            seen, began = self._events.revision, time.process_time()
            # There may be no such folder, or no descriptor or thread to spare.
            with contextlib.suppress(OSError, RuntimeError):
                await self._look()
            cost, now = time.process_time() - began, time.monotonic()
            self._rested_at = max(self._rested_at, now - _WINDOW) + cost / _SHARE
            if self._rested_at > now:
                await asyncio.sleep(self._rested_at - now)
            await self._events.until(lambda: self._events.revision != seen, _INTERVAL)  # noqa: B023

    async def _look(self) -> None:
        changed_at, runners = os.stat(shared_memory.FOLDER).st_mtime, self._engine.runners
        files = self._files if changed_at == self._changed_at else shared_memory.listing()
        is_settled = abs(time.time() - changed_at) > _CLOCK_STEP
        has_new = files is not self._files and not files.items() <= self._files.items()
        ready, self._newly_ready = self._newly_ready, set()
        due = [runners[name].context for name in (runners if has_new else ready) if name in runners]
        if files and due:
            found = await self._sideline.call(lambda: _held(due, files), _WINDOW)
            for context, held in zip(due, found, strict=True):
                kept = dict(context.state.shared.items() & files.items())
                some = itertools.islice(sorted((kept | held).items()), _MOST_FILES)
                context.save(replace(context.state, shared=dict(some)))
        self._files, self._changed_at = files, changed_at if is_settled else None


def _held(contexts: Sequence[Context], files: Files) -> list[Files]:
    table = None if procfs.LISTS_CHILDREN else procfs.by_parent(procfs.scan())
    # A name that is not text could not be stored.
    files = {name: inode for name, inode in files.items() if name == text.printable(name)}
    return [shared_memory.held_by(processes.members(c.keeper, table), files) for c in contexts]
