"""Observers: the parts of the daemon that watch the node or its machine, and steer nothing.

The node does not depend on them. One that fails is reported and started again, and meanwhile the
node is degraded. A shortage of resources is not a failure: the method is retried shortly.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

from msgspec import Struct

from nodectl.core import pacing, text
from nodectl.core.answers import Process
from nodectl.engine import blocking
from nodectl.engine.context import Context
from nodectl.engine.storage import Recorder
from nodectl.engine.tasks import Changes
from nodectl.linux.fs import OutOfResourcesError
from nodectl.store.history import Event

T = TypeVar("T")

_FIRST_WAIT = 1.0
_LONGEST_WAIT = 60.0
_FINISH_WITHIN = 0.3
LAST_EVENT_WITHIN = 3.0
_DESCRIBE_WITHIN = 2.0
_LONGEST_DELAY = 15.0


class Metric(Struct, frozen=True):
    name: str
    """Without the prefix `nodectl_`."""
    meaning: str
    samples: Mapping[tuple[str, ...], float]
    """Each value, by the values of its labels."""
    labels: Sequence[str] = ()
    kind: Literal["gauge", "counter"] = "gauge"


class Observer:
    """The base class of observers. Every method runs on the daemon's loop, so none may block."""

    name: str
    """What to call it in a warning."""
    section: str | None = None
    """The key under which `status` and `/readyz` show the result of `status()`."""

    async def run(self) -> None:
        """Do the observer's own work, for as long as the daemon runs."""

    async def finish(self) -> None:
        """Complete what is under way, within `_FINISH_WITHIN`. The node has stopped."""

    async def send_last_event(self) -> None:
        """Pass on the node's last event, which follows `finish`, within `LAST_EVENT_WITHIN`."""

    async def before_launch(self, context: Context) -> None:
        """Return when the run may be launched. After `_LONGEST_DELAY` it is launched anyway."""

    async def describe(self, rows: Sequence[Process]) -> None:
        """Add to the rows of `ps`. What is not there after `_DESCRIBE_WITHIN` is left out."""

    def on_event(self, event: Event) -> None:
        """Handle an event that was added to the history."""

    def on_output(self, service: str) -> None:
        """Handle new output in a log. Set `Keepers.report_output` to be called as the log grows."""

    def dropped(self, service: str) -> int:
        """Return how many bytes of the service's output this observer has lost."""
        return 0

    def status(self) -> Mapping[str, object] | None:
        return None

    def warnings(self) -> list[str]:
        """Return what makes the node degraded."""
        return []

    def metrics(self) -> list[Metric]:
        return []


class _Guarded:
    """Calls one observer, catches its exceptions, and restarts it after a failure."""

    def __init__(self, observer: Observer, recorder: Recorder, changes: Changes) -> None:
        self.observer = observer
        self.fault: str | None = None
        self._recorder = recorder
        self._changes = changes
        self._failed = asyncio.Event()

    def call(self, method: Callable[[Observer], T], default: T) -> T:
        if self.fault is None:
            try:
                return method(self.observer)
            except OutOfResourcesError:
                pass
            except Exception as error:
                self._fail(error)
        return default

    async def supervise(self) -> None:
        tries = 0
        while True:
            began, task = time.monotonic(), asyncio.create_task(self.guard(self.observer.run))
            try:
                await self._failed.wait()
            finally:
                task.cancel()
            if time.monotonic() > began + _LONGEST_WAIT:
                tries = 0
            await asyncio.sleep(pacing.backoff(_FIRST_WAIT, _LONGEST_WAIT, tries))
            tries, self.fault = tries + 1, None
            self._failed.clear()
            self._changes.announce()

    async def guard(self, method: Callable[[], Awaitable[None]]) -> None:
        try:
            if self.fault is None:
                await blocking.retry(method)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        why = text.shorten(text.mask(text.printable(f"{type(error).__name__}: {error}")), 200)
        self.fault = f"{self.observer.name} has failed, and will be restarted ({why})"
        self._failed.set()
        logging.error("%s failed", self.observer.name, exc_info=error)
        self._recorder.warn(self.fault)
        self._changes.announce()


class Observers:
    def __init__(self, recorder: Recorder, changes: Changes) -> None:
        self._recorder = recorder
        self._changes = changes
        self._all: list[_Guarded] = []
        self._tasks: list[asyncio.Task[None]] = []  # The loop holds only weak references.
        recorder.listen(self._on_event)

    def add(self, observer: Observer) -> None:
        self._all.append(_Guarded(observer, self._recorder, self._changes))

    def start(self) -> None:
        self._tasks = [asyncio.create_task(guarded.supervise()) for guarded in self._all]

    async def finish(self) -> None:
        await self._await_each(lambda observer: observer.finish(), _FINISH_WITHIN)

    async def send_last_event(self) -> None:
        await self._await_each(lambda observer: observer.send_last_event(), LAST_EVENT_WITHIN)

    async def before_launch(self, context: Context) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_DELAY):
                for guarded in self._all:  # One by one, so that a launch creates no task.
                    await guarded.guard(partial(guarded.observer.before_launch, context))

    async def describe(self, rows: Sequence[Process]) -> None:
        await self._await_each(lambda observer: observer.describe(rows), _DESCRIBE_WITHIN)

    async def _await_each(
        self, method: Callable[[Observer], Awaitable[None]], seconds: float
    ) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(g.guard(partial(method, g.observer)) for g in self._all))

    def _each(self, method: Callable[[Observer], T], default: T) -> list[T]:
        return [guarded.call(method, default) for guarded in self._all]

    def _on_event(self, event: Event) -> None:
        self._each(lambda observer: observer.on_event(event), None)

    def on_output(self, service: str) -> None:
        self._each(lambda observer: observer.on_output(service), None)

    def dropped(self, service: str) -> int:
        return sum(self._each(lambda observer: observer.dropped(service), 0))

    def sections(self) -> dict[str, Any]:
        return {
            section: guarded.call(lambda observer: observer.status(), None)
            for guarded in self._all
            if (section := guarded.observer.section)
        }

    def warnings(self) -> list[str]:
        found = [
            line for lines in self._each(lambda o: o.warnings(), list[str]()) for line in lines
        ]
        return found + [guarded.fault for guarded in self._all if guarded.fault]

    def metrics(self) -> list[Metric]:
        return [
            metric for some in self._each(lambda o: o.metrics(), list[Metric]()) for metric in some
        ]
