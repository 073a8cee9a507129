"""Watches the disks that the node needs. One that is nearly full, or hung, degrades it."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Callable, Mapping
from functools import partial

from nodectl.core import disks, text
from nodectl.core.disks import Space, Survey
from nodectl.engine.engine import Engine
from nodectl.engine.observers import Metric, Observer
from nodectl.engine.sideline import Sideline
from nodectl.store import space as measuring
from nodectl.store.history import Disk, Event

_LOOK_EVERY = 5.0
_USUALLY_WITHIN = 0.5
_ANSWER_WITHIN = 5.0
_SURVEY_FOR = 1.0
_SURVEY_EVERY = 30.0
_SURVEY_SHARE = 0.001
"""Of the time, so that a folder with many files is counted less often."""
_FULL, _SILENT = "full", "silent"


class Disks(Observer):
    name = "the watch on disks"

    def __init__(self, engine: Engine, more_folders: Callable[[], Mapping[str, str]]) -> None:
        self._engine = engine
        self._more_folders = more_folders
        self._sidelines: dict[str, Sideline] = collections.defaultdict(Sideline)
        self._spaces: dict[str, Space] = {}
        self._surveys: dict[int, tuple[float, Survey]] = {}
        """By device, with the time at which the next is due."""
        self._warnings: list[str] = []

    async def run(self) -> None:
        while True:
            await self._look()
            await asyncio.sleep(_LOOK_EVERY)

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
            if disks.is_full(space, state.reactions.disk_full, was_full):
                found = await self._survey([folders[name] for name in names], space)
                warnings.append(disks.complaint(names, space, found))
                self._note(names, _FULL, warnings[-1])
            else:
                self._surveys.pop(device, None)
                free = text.size(space.free)
                self._note(names, None, f"{disks.title(names)} is well again, with {free} free")
        if warnings != self._warnings:
            self._warnings = warnings
            self._engine.changes.announce()

    async def _measure(self, folders: Mapping[str, str]) -> tuple[dict[str, Space], dict[str, str]]:
        """Return the space of each folder's disk, and for the others what is wrong."""

        def all_at_once() -> dict[str, Space]:
            return {name: measuring.measure(path) for name, path in folders.items()}

        with contextlib.suppress(OSError):  # Waking a thread costs more than the calls do.
            return await self._sidelines["all"].call(all_at_once, _USUALLY_WITHIN), {}
        spaces, faults = {}, {}
        for name, path in folders.items():
            try:
                measure = partial(measuring.measure, path)
                spaces[name] = await self._sidelines[name].call(measure, _ANSWER_WITHIN)
            except OSError as error:  # TimeoutError is one.
                why = f"cannot be measured: {error.strerror}" if error.errno else "does not answer"
                faults[name] = text.printable(f"{disks.title([name])} {why} ({path})")
        return spaces, faults

    async def _survey(self, paths: list[str], space: Space) -> Survey:
        due, found = self._surveys.get(space.device, (0.0, Survey(0, [], complete=False)))
        if (began := time.monotonic()) >= due:
            with contextlib.suppress(TimeoutError):
                work = partial(measuring.survey, paths, space, _SURVEY_FOR)
                found = await self._sidelines[f"survey {space.device}"].call(work, 2 * _SURVEY_FOR)
            pause = max(_SURVEY_EVERY, (time.monotonic() - began) / _SURVEY_SHARE)
            self._surveys[space.device] = began + pause, found
        return found

    def _note(self, names: list[str], trouble: str | None, message: str) -> None:
        """Record an event if that is news of one of these folders."""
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
