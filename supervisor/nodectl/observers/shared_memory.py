"""Notes which files of /dev/shm each run has open, so that its report can name those it left.

This polls while the run lives, since a process that has crashed has nothing open. While the folder
does not change, a poll costs one `stat`.
"""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.pacing import CpuBudget
from nodectl.engine import blocking, processes
from nodectl.engine.context import Context
from nodectl.engine.engine import Engine
from nodectl.engine.observer import Observer
from nodectl.engine.tasks import Changes
from nodectl.host.loop import until_tick
from nodectl.linux import procfs
from nodectl.store.history import Event

FOLDER = "/dev/shm"

Files = dict[str, int]
"""The inode of each file, by its name."""
_INTERVAL = 1.0
_SHARE = 0.01
"""The share of a core that polling may use, averaged over `_WINDOW` seconds."""
_WINDOW = 20.0
_CLOCK_STEP = 0.02
"""Two changes that are closer than this can give a folder the same mtime."""
_MOST_FILES = 100


class SharedMemory(Observer):
    name = "the watch on shared memory"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._events = Changes()
        self._newly_ready: set[str] = set()
        """Services to scan even if no file is new: they may have opened existing ones."""
        self._changed_at: float | None = None
        self._files: Files = {}
        self._budget = CpuBudget(_SHARE, _WINDOW)

    def on_event(self, event: Event) -> None:
        if event.kind == "ready" and event.service:
            self._newly_ready.add(event.service)
        self._events.announce()

    async def run(self) -> None:
        while True:
            seen, began = self._events.revision, time.process_time()
            with contextlib.suppress(OSError):  # There may be no such folder.
                await self._look()
            if pause := self._budget.pause_after(time.process_time() - began, time.monotonic()):
                await asyncio.sleep(pause)
            await self._events.after(seen, until_tick(_INTERVAL))

    async def _look(self) -> None:
        changed_at, runners = os.stat(FOLDER).st_mtime, self._engine.runners
        files = self._files if changed_at == self._changed_at else listing()
        is_settled = abs(time.time() - changed_at) > _CLOCK_STEP
        has_new = files is not self._files and not files.items() <= self._files.items()
        ready, self._newly_ready = self._newly_ready, set()
        due = [runners[name].context for name in (runners if has_new else ready) if name in runners]
        if files and due:
            found = await blocking.call(self.name, lambda: _held(due, files), _WINDOW)
            for context, held in zip(due, found, strict=True):
                kept = dict(context.state.shared.items() & files.items())
                some = itertools.islice(sorted((kept | held).items()), _MOST_FILES)
                context.save(replace(context.state, shared=dict(some)))
        self._files, self._changed_at = files, changed_at if is_settled else None


def _held(contexts: Sequence[Context], files: Files) -> list[Files]:
    table = None if procfs.LISTS_CHILDREN else procfs.by_parent(procfs.scan())
    # Skip names that are not printable text: they could not be stored in the state.
    files = {name: inode for name, inode in files.items() if name == text.printable(name)}
    return [held_by(processes.members(c.keeper, table), files) for c in contexts]


def listing() -> Files:
    with os.scandir(FOLDER) as entries:
        return {entry.name: entry.inode() for entry in entries if entry.is_file()}


def held_by(processes: Iterable[procfs.Process], files: Files) -> Files:
    """Return those of the files that any of these processes has open or mapped."""
    paths: set[str] = set()
    inodes: set[int] = set()
    for process in processes:
        paths |= procfs.open_paths(process.pid)
        if process.state != "D":  # Reading `maps` could block: see `procfs.argv`.
            # By inode, since `sem_open` maps a semaphore under a temporary name.
            inodes |= procfs.mapped_inodes(process.pid, FOLDER)
    return {
        name: inode
        for name, inode in files.items()
        if inode in inodes or f"{FOLDER}/{name}" in paths
    }
