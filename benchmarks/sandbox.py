"""A folder for one trial, and an end to every process that the trial began."""

import contextlib
import os
import select
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from nodectl.linux import cgroups, fs

PATIENCE = 120.0
"""Seconds after which a step has failed, and is not merely slow."""


class TrialError(Exception):
    pass


def wait_for(condition: Callable[[], object], what: str, every: float = 0.002) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TrialError(f"waited {PATIENCE:.0f}s in vain for {what}")
        time.sleep(every)


class Command:
    """A command that has begun."""

    def __init__(self, *words: object, cwd: Path | None = None, **env: str) -> None:
        self._words = [str(word) for word in words]
        # Not a pipe: a daemon that inherits it would hold it open.
        with tempfile.TemporaryFile() as output:
            self._process = subprocess.Popen(
                self._words,
                cwd=cwd,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            self._output = open(os.dup(output.fileno()), "rb")  # noqa: SIM115 - `wait` closes it
        self.pid = self._process.pid

    def said(self) -> str:
        """Return its output so far."""
        return os.pread(self._output.fileno(), 1 << 20, 0).decode(errors="replace")

    def wait(self, check: bool = True) -> str:
        """Return its output, once it has exited."""
        # Popen.wait(timeout) polls, in steps of up to 50 ms.
        with open(os.pidfd_open(self.pid)) as pidfd:
            exited = select.select([pidfd], [], [], PATIENCE)[0]
        with self._output as output:
            output.seek(0)
            said = output.read().decode(errors="replace")
        if not exited or (self._process.wait() and check):
            how = f"exited {self._process.returncode}" if exited else "hangs"
            raise TrialError(f"`{shlex.join(self._words)[:200]}` {how}\n{said[-2000:]}")
        return said


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def others() -> set[psutil.Process]:
    """The live processes in this PID namespace, beside this one and its ancestors."""
    me = psutil.Process()
    return set(filter(is_alive, psutil.process_iter())) - {me, *me.parents()}


def _cgroups() -> set[str]:
    try:
        return set(fs.folders(cgroups.own()))
    except cgroups.CgroupError:
        return set()


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._earlier = others()

    def processes(self) -> list[psutil.Process]:
        """Those that began in here: not those of an enclosing sandbox, nor their children."""
        found = []
        for process in others() - self._earlier:
            with contextlib.suppress(psutil.NoSuchProcess):
                if self._earlier.isdisjoint(process.parents()):
                    found.append(process)
        return found

    def sweep(self) -> bool:
        """Return whether there was nothing to kill."""
        left = self.processes()
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return not left


@contextlib.contextmanager
def sandbox() -> Iterator[Sandbox]:
    # In the scratch folder of `isolate`, and short: Ray's socket paths lie below it.
    with tempfile.TemporaryDirectory(prefix="", dir=Path.home()) as folder:
        box, earlier = Sandbox(Path(folder)), _cgroups()
        try:
            yield box
        finally:
            wait_for(box.sweep, "the last processes of a trial to die", every=0.02)
            for cgroup in _cgroups() - earlier:  # A node that was killed could not remove its own.
                cgroups.remove(cgroup)
