"""Runs calls that may never return, as to a hung disk, in background threads with a timeout.

A *resource* is a name for one thing that can hang. Its calls are queued and run one at a time, so
it can block only one thread, and only its own later calls. A call's `timeout` counts from when it
starts to run. A queued call times out once the running call has taken that long, and so at once if
the resource has long been stuck.
"""

import collections
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from nodectl.linux import fs

T = TypeVar("T")


class _CallQueue:
    """The queue of calls to one resource. It exists only while a thread is working on it."""

    def __init__(self, resource: str) -> None:
        self.resource = resource
        self.waiting: collections.deque[Call[Any]] = collections.deque()
        self.moved_at = time.monotonic()


_lock = threading.Lock()
_lines: dict[str, _CallQueue] = {}
_idle: list[queue.SimpleQueue[_CallQueue]] = []
"""The inbox of each thread that has nothing to do."""
_most_idle = 0


class Call(Generic[T]):
    def __init__(
        self, resource: str, work: Callable[[], T], timeout: float, on_end: Callable[[], None]
    ) -> None:
        """Queue the work, or raise `OutOfResourcesError` if no thread can be started for it."""
        self.on_end = on_end
        self._work: Callable[[], T] | None = work
        self._timeout = timeout
        self._outcome: tuple[T] | BaseException | None = None
        with _lock:
            if not (line := _lines.get(resource)):
                line = _CallQueue(resource)
                (_idle.pop() if _idle else _start_thread()).put(line)
            self._line = _lines[resource] = line
            if self.time_left():
                line.waiting.append(self)
            else:
                self._timeout = -math.inf  # Not queued, so it stays timed out if the queue moves.

    def time_left(self) -> float:
        """Return how long to wait for `on_end` before asking again, or 0 if done or timed out."""
        left = self._line.moved_at + self._timeout - time.monotonic()
        return max(left, 0) if self._outcome is None else 0

    def result(self) -> T:
        if self._outcome is None:
            raise TimeoutError(f"no answer from {self._line.resource}")
        if isinstance(self._outcome, BaseException):
            fs.check_error(self._outcome)
            raise self._outcome
        return self._outcome[0]

    def cancel(self) -> None:
        """Drop the work, unless it has begun."""
        self._work = None

    def run(self) -> None:
        try:
            if work := self._work:
                self._outcome = (work(),)
        except BaseException as error:
            self._outcome = error


def call(resource: str, work: Callable[[], T], timeout: float) -> T:
    """Return the result of `work`, or raise TimeoutError. The work may then still take effect."""
    ended = threading.Event()
    made = Call(resource, work, timeout, ended.set)
    while left := made.time_left():
        ended.wait(left)
    made.cancel()
    return made.result()


def are_busy() -> bool:
    return bool(_lines)


def keep_idle(count: int) -> None:
    """Keep this many idle threads from now on, since starting one may fail later."""
    global _most_idle  # noqa: PLW0603
    _most_idle = count
    _idle.extend(_start_thread() for _ in range(count))


def _start_thread() -> queue.SimpleQueue[_CallQueue]:
    inbox = queue.SimpleQueue[_CallQueue]()
    try:
        threading.Thread(target=_serve, args=[inbox], daemon=True).start()
    except RuntimeError as error:
        raise fs.OutOfResourcesError(f"no free thread ({error})") from None
    return inbox


def _serve(inbox: queue.SimpleQueue[_CallQueue]) -> None:
    while _work_through(inbox.get(), inbox):
        pass


def _work_through(line: _CallQueue, inbox: queue.SimpleQueue[_CallQueue]) -> bool:
    """Run a queue's calls until it is empty. Return whether this thread stays, as an idle one."""
    made: Call[Any] | None = None
    while True:
        with _lock:
            ended, made = made, line.waiting.popleft() if line.waiting else None
            line.moved_at = time.monotonic()
            if stays := not made and len(_idle) < _most_idle:
                _idle.append(inbox)
            if not made:
                del _lines[line.resource]
        if ended:  # Only now, so that the caller's next call finds this thread idle.
            ended.on_end()
        if not made:
            return stays
        made.run()
