"""What the launcher, the warden and the keepers write to nodectl's own log. It never blocks."""

import contextlib
import os
import select

from nodectl.host import journald, parked

_MOST_WRITERS = 8


class Complaints:
    def __init__(self, to_file: bool) -> None:
        """With `to_file`, standard error is a file in the state folder, and is parked."""
        self.log: parked.Parked | None = None
        self.writers: set[int] = set()
        """The children that are writing a line. Whoever reaps one removes it."""
        if to_file:
            self.log = parked.Parked(os.dup(2))
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, 1)
            os.dup2(null, 2)
            os.close(null)

    @property
    def fds(self) -> list[int]:
        """The descriptors that a child must keep open in order to complain."""
        return [self.log.fileno()] if self.log else []

    def restore(self) -> None:
        """Make the log standard output and error again, for a program that is about to be run."""
        if self.log:
            log = self.log.copy()
            os.dup2(log, 1)
            os.dup2(log, 2)

    def say(self, text: str) -> None:
        prefix = "" if self.log else journald.prefix(journald.WARNING)
        line = f"{prefix}nodectl: {text}\n".encode(errors="replace")[: select.PIPE_BUF]

        def write() -> None:
            self.restore()
            os.write(2, line)

        with contextlib.suppress(OSError):
            if not self.log:
                if select.select([], [2], [], 0)[1]:  # A stalled reader must not stall us.
                    write()
            elif len(self.writers) < _MOST_WRITERS:
                pid, result = parked.in_child(write, *self.fds)
                self.writers.add(pid)
                os.close(result)
