"""Instruments. They look from outside, in the same way at every contender."""

import contextlib
import http.client
import os
import select
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from sandbox import PATIENCE, TrialError

T = TypeVar("T")


class Sample(NamedTuple):
    metric: str
    contender: str
    value: float


def in_turn(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """Everyone once a round, with another going first each time."""
    for first in range(rounds):
        for step in range(len(contenders)):
            yield contenders[(first + step) % len(contenders)]


def timed(action: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def pss(pids: Iterable[int]) -> int:
    """Bytes of memory, with each shared page divided among those that share it."""
    return sum(
        int(line.split()[1]) * 1024
        for pid in pids
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        if line.startswith("Pss:")
    )


def cpu_seconds(pids: Iterable[int]) -> float:
    # The CPU clock of a whole process counts nanoseconds; /proc/PID/stat counts 10 ms ticks.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def get(address: str, path: str) -> None:
    """On a new connection, as a probe or a scrape comes."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET", path)
        answer = connection.getresponse()
        body = answer.read()
    if answer.status != 200:
        raise TrialError(f"GET {path} gave {answer.status}: {body[:200]!r}")


class Fifo:
    """Lines between the benchmark and its services, which wake the reader without polling."""

    def __init__(self, path: Path) -> None:
        os.mkfifo(path)
        self.path = path
        self._fd = os.open(path, os.O_RDWR)  # Both ends, so that no other open of it blocks.
        self._unread = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def send(self, count: int) -> None:
        """Let `count` calls of a shell's `read` return."""
        os.write(self._fd, b"\n" * count)

    def receive(self, count: int) -> list[str]:
        while (got := self._unread.count(b"\n")) < count:
            if not select.select([self._fd], [], [], PATIENCE)[0]:
                raise TrialError(f"only {got} of {count} processes have reported")
            self._unread += os.read(self._fd, 1 << 16)
        *lines, self._unread = self._unread.split(b"\n", count)
        return [line.decode() for line in lines]
