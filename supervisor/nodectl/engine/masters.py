"""Follows the master of a forking service, by the rules of `core/masters.py`."""

import asyncio
import os
import stat
import time
from typing import NoReturn

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import masters, probes, text
from nodectl.core.service import Phase
from nodectl.core.spec import Timing
from nodectl.engine import shortage
from nodectl.engine.driver import RunContext
from nodectl.engine.shortage import HinderedError
from nodectl.engine.sideline import Sideline

_TIMING = Timing(interval=1.0, timeout=2.0, failures=1)


class Follower:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._path = context.service.spec.pid_file
        self._reader = Sideline()
        self._last_named: int | None = None

    async def run(self) -> NoReturn:
        context, tries = self._context, 0
        self._track()
        while True:
            if self._has_master():
                began = time.monotonic()
                await context.until(self._is_vacant, _TIMING.interval if self._path else None)
                tries = 0 if time.monotonic() > began + _TIMING.interval / 2 else tries
            # The pauses grow, since a program may keep forking and exiting.
            await asyncio.sleep(probes.pause(_TIMING, tries))
            tries += 1
            try:
                await self._look()
            except HinderedError as error:
                context.hindered(probes.MASTER, str(error))
            else:
                context.hindered(probes.MASTER, None)

    def _is_vacant(self) -> bool:
        return self._context.state.vacancy is not None

    def _has_master(self) -> bool:
        return self._context.state.master is not None and not self._is_vacant()

    def _track(self) -> None:
        if (master := self._context.state.master) and not self._is_vacant():
            self._context.track(masters.labels(master))
            self._context.post(e.LeaderFound(self._context.run, master.pid))

    async def _look(self) -> None:
        context = self._context
        if self._has_master():
            await self._check_master()
        heard = context.state.heard
        pid, why = await self._read_pid_file(self._path) if self._path else (None, "")
        if self._has_master() and pid in (None, self._last_named):
            return
        members = await shortage.in_thread(context.members)
        # After an exit the list may be out of date. With nobody in it, the run is about to end.
        if context.state.heard != heard or not members:
            return
        self._last_named = pid
        found = masters.named(members, pid) if self._path else masters.guess(context.state, members)
        if found:
            context.save(replace(context.state, master=found, vacancy=None))
            self._track()
        elif vacancy := context.state.vacancy:
            shortage.check_now()
            why = text.printable(f"its pid_file {self._path} {why}")
            if ended := masters.without_master(
                context.service.spec, vacancy, why, time.monotonic()
            ):
                context.post(e.Ended(context.run, ended))
            elif self._path and context.service.phase is Phase.STARTING:
                context.post(e.BecameUnready(context.run, why))

    async def _check_master(self) -> None:
        """Notice the end of a master whose parent lives, and so hides its exit from the keeper."""
        context, master = self._context, self._context.state.master
        if not master or context.find(master.identity):
            return
        shortage.check_now()
        if not await context.until(self._is_vacant, _TIMING.interval):
            context.save(masters.after_vanishing(context.state, time.monotonic()))

    async def _read_pid_file(self, path: str) -> tuple[int | None, str]:
        """Return the PID, if there is one, and what to say if it is not the master's."""
        try:
            pid = await self._reader.call(lambda: _read_pid(path), _TIMING.timeout)
        except TimeoutError:
            return None, "cannot be read: its disk does not answer"
        except OSError as error:
            shortage.check_error(error)
            return None, f"cannot be read: {error.strerror}"
        except RuntimeError as error:  # No thread could be started.
            raise HinderedError(str(error)) from None
        if pid is None:
            return None, "does not begin with a PID"
        return pid, f"names pid {pid}, which is not one of its processes"


def _read_pid(path: str) -> int | None:
    """Return the file's first word. More may follow, as in PostgreSQL's."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # To open a FIFO or a device could block.
        return None
    with open(path, "rb") as file:
        words = file.read(64).decode("utf-8-sig", errors="replace").split()
    return int(words[0]) if words and words[0].isdecimal() else None
