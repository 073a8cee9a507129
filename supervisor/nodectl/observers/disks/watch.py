"""Watches the disks that the node needs. One that is nearly full, or hung, degrades it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from functools import partial

from nodectl.core import text
from nodectl.core.pacing import CpuBudget
from nodectl.engine import blocking
from nodectl.engine.engine import Engine
from nodectl.engine.observer import Metric, Observer
from nodectl.host.loop import until_tick
from nodectl.observers.disks import measure, rules
from nodectl.observers.disks.rules import Space, Survey
from nodectl.store.history import Disk, Event

_LOOK_EVERY = 5.0
_USUALLY_WITHIN = 0.5
_ANSWER_WITHIN = 5.0
_SURVEY_FOR = 1.0
_SURVEY_EVERY = 30.0
_SURVEY_BUDGET = CpuBudget(0.001)
"""Limits the share of time spent on surveys, so a folder with many files is counted less often."""
_FULL, _SILENT = "full", "silent"


def _measure_one(path: str) -> Space:
    measure.await_thaw(path)
    return measure.measure(path)


class Disks(Observer):
    name = "the watch on disks"

    def __init__(self, engine: Engine, more_folders: Callable[[], Mapping[str, str]]) -> None:
        self._engine = engine
        self._more_folders = more_folders
        self._spaces: dict[str, Space] = {}
        self._surveys: dict[int, tuple[float, Survey]] = {}
        """By device, the time at which the next survey is due, and the last result."""
        self._warnings: list[str] = []

    async def run(self) -> None:
        while True:
            await self._look()
            await asyncio.sleep(until_tick(_LOOK_EVERY))

    async def _look(self) -> None:
        state = self._engine.state
        folders = {"state": self._engine.folder.path, "shm": "/dev/shm", **self._more_folders()}
        spaces, faults = await self._measure(folders)
        self._spaces, warnings = spaces, [*faults.values()]
        for name, fault in faults.items():
            self._note([name], _SILENT, fault)
        for device in dict.fromkeys(space.device for space in spaces.values()):
            names = [name for name, space in spaces.items() if space.device == device]
            space, was_full = spaces[names[0]], _FULL in map(state.disks.get, names)
            if rules.is_full(space, state.reactions.disk_full, was_full):
                found = await self._survey([folders[name] for name in names], space)
                warnings.append(rules.complaint(names, space, found))
                self._note(names, _FULL, warnings[-1])
            else:
                self._surveys.pop(device, None)
                free = text.size(space.free)
                self._note(names, None, f"{rules.title(names)} is well again, with {free} free")
        if warnings != self._warnings:
            self._warnings = warnings
            self._engine.changes.announce()

    async def _measure(self, folders: Mapping[str, str]) -> tuple[dict[str, Space], dict[str, str]]:
        """Return two dicts by folder name: the space of its disk, or why that was not measured."""

        def all_at_once() -> dict[str, Space]:
            return {name: _measure_one(path) for name, path in folders.items()}

        with contextlib.suppress(OSError):  # One call for all: waking a thread is the main cost.
            return await blocking.call("all disks", all_at_once, _USUALLY_WITHIN), {}
        spaces, faults = {}, {}
        for name, path in folders.items():
            try:
                measure = partial(_measure_one, path)
                spaces[name] = await blocking.call(f"the space of {path}", measure, _ANSWER_WITHIN)
            except OSError as error:  # TimeoutError is one.
                why = f"cannot be measured: {error.strerror}" if error.errno else "does not answer"
                faults[name] = text.printable(f"{rules.title([name])} {why} ({path})")
        return spaces, faults

    async def _survey(self, paths: list[str], space: Space) -> Survey:
        due, found = self._surveys.get(space.device, (0.0, Survey(0, [], complete=False)))
        if (began := time.monotonic()) >= due:
            with contextlib.suppress(TimeoutError):
                work = partial(measure.survey, paths, space, _SURVEY_FOR)
                found = await blocking.call(f"the files of {space.device}", work, 2 * _SURVEY_FOR)
            now = time.monotonic()
            pause = max(_SURVEY_EVERY, _SURVEY_BUDGET.pause_after(now - began, now))
            self._surveys[space.device] = began + pause, found
        return found

    def _note(self, names: list[str], trouble: str | None, message: str) -> None:
        """Record an event if `trouble` differs from the stored state of any of these folders."""
        known = self._engine.state.disks
        if any(known.get(name) != trouble for name in names):
            known.update(dict.fromkeys(names, trouble))
            self._engine.recorder.add(Event("disk", None, message, details=Disk(names, trouble)))
            self._engine.storage.touch()

    def warnings(self) -> list[str]:
        return self._warnings

    def metrics(self) -> list[Metric]:
        troubles = self._engine.state.disks
        table: list[tuple[str, str, Callable[[str, Space], float]]] = [
            ("used_bytes", "Used on its disk.", lambda _, space: space.used),
            ("free_bytes", "Free on its disk.", lambda _, space: space.free),
            ("used_ratio", "Of its disk's bytes or inodes.", lambda _, space: space.share),
            ("full", "Whether it is nearly full.", lambda name, _: troubles.get(name) == _FULL),
        ]
        return [
            Metric(
                f"disk_{suffix}",
                meaning,
                {(name,): value(name, space) for name, space in self._spaces.items()},
                ["folder"],
            )
            for suffix, meaning, value in table
        ]
