"""Finds py-spy, and runs it in helpers to add Python stacks to the evidence of a kill."""

import asyncio
import contextlib
import os
import shutil
import sys
import time
from collections.abc import Mapping

from msgspec.structs import replace

from nodectl.core import stacks
from nodectl.core.reports import ProcessEvidence
from nodectl.core.spec import ServiceSpec
from nodectl.engine import blocking
from nodectl.engine.keepers import Helpers
from nodectl.linux import procfs, syscalls

_MOST_PROCESSES = 16
"""How many processes of one run py-spy reads before a kill."""
_AT_ONCE = 4
_LONGEST_OUTPUT = 4 << 20


def find_py_spy(spec: ServiceSpec | None, env: Mapping[str, str]) -> str | None:
    """Find py-spy beside nodectl, on PATH, or beside the service's program if it has no `user`."""
    folders = [os.path.dirname(sys.executable), *env.get("PATH", os.defpath).split(":")]
    folders += [os.path.dirname(spec.command[0])] if spec and spec.command and not spec.user else []
    return shutil.which("py-spy", path=":".join(filter(os.path.isabs, folders)))


def is_python(pid: int) -> bool:
    """Return whether the process's program is a Python. Its title may be anything."""
    program = procfs.program(pid) or "".join(procfs.status(pid).get("Name", "").split()[:1])
    return os.path.basename(program).startswith(("python", "ray::"))


class Dumper:
    def __init__(self, helpers: Helpers, env: Mapping[str, str]) -> None:
        self._helpers = helpers
        self._env = env
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def add_stacks(
        self, found: dict[int, ProcessEvidence], spec: ServiceSpec, until: float
    ) -> None:
        """Add stacks to each Python process's entry in `found`, until the deadline `until`."""
        pythons = list(filter(is_python, found))
        for index, pid in enumerate(pythons):
            late = "py-spy did not finish in time"
            why = late if index < _MOST_PROCESSES else f"only {_MOST_PROCESSES} processes are read"
            found[pid] = replace(found[pid], missing=why)
        with contextlib.suppress(*blocking.NO_ANSWER):
            async with asyncio.timeout(until - time.monotonic()):
                await self._dump_all(found, pythons[:_MOST_PROCESSES], spec, until)

    async def _dump_all(
        self, found: dict[int, ProcessEvidence], pids: list[int], spec: ServiceSpec, until: float
    ) -> None:
        async def add(pid: int) -> None:
            if not py_spy:
                found[pid] = replace(found[pid], missing=stacks.NOT_INSTALLED)
                return
            async with self._turns:
                with contextlib.suppress(OSError):  # Such as a lack of descriptors.
                    found[pid] = await self._dump(py_spy, found[pid], until)

        if pids:
            py_spy = await blocking.call("py-spy's disk", lambda: find_py_spy(spec, self._env), 1.0)
            await asyncio.gather(*map(add, pids))

    async def _dump(self, py_spy: str, process: ProcessEvidence, until: float) -> ProcessEvidence:
        # A helper's journal keeps only the end of its output, and the disk may be full or hung.
        fd = syscalls.nameless_file("stack", "/dev/shm")
        redirect = ["/bin/sh", "-c", 'exec "$@" >>"$0"', procfs.fd_path(os.getpid(), fd)]
        argv = [*redirect, py_spy, *stacks.PY_SPY_OPTIONS, str(process.pid)]
        helper = self._helpers.start_for_node("stack", argv, until)
        try:
            errors = (await helper.result()).output
            output = os.pread(fd, _LONGEST_OUTPUT, 0)
            return stacks.shortened(stacks.with_stacks(process, output, errors))
        finally:
            # Close only after the helper ends, or it could open another file under that number.
            helper.task.add_done_callback(lambda _: os.close(fd))
            self._helpers.dismiss(helper)
