"""Faults that last for a while: a frozen process, and a lack of descriptors or inodes.

Each is a context manager. A victim is an identity, and may die at any moment.
"""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from harness import TOOLS, is_real_root, running, wait_for
from nodectl.linux import procfs


class Faults:
    """The faults that are in place. Each ends on time, even while the test waits for nodectl."""

    def __init__(self):
        self._lasting = {}

    def begin(self, fault, seconds, kind=None):
        """A fault of some `kind` ends the last one of that kind."""
        self._end(kind := kind or fault)
        (stack := contextlib.ExitStack()).enter_context(fault)
        (timer := threading.Timer(seconds, stack.close)).start()
        self._lasting[kind] = timer, stack

    def end(self):
        for kind in list(self._lasting):
            self._end(kind)

    def _end(self, kind):
        if kind in self._lasting:
            timer, stack = self._lasting.pop(kind)
            timer.cancel()
            timer.join()
            stack.close()


@contextlib.contextmanager
def stopped(victim):
    procfs.send_signal(victim, signal.SIGSTOP)
    try:
        yield
    finally:
        procfs.send_signal(victim, signal.SIGCONT)


@contextlib.contextmanager
def traced(victim):
    """Freeze the main thread so that no SIGCONT helps."""
    hold = (sys.executable, "-IS", TOOLS / "hold.py", "freeze", str(victim[0]))
    with running(*hold, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as tracer:
        tracer.stdout.readline()
        yield


@contextlib.contextmanager
def few_descriptors(victim, spare):
    """Leave the victim at most `spare` free descriptors. What it forks meanwhile has as few."""
    usual, few = None, None
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        used = set(map(int, os.listdir(f"/proc/{victim[0]}/fd")))
        usual = resource.prlimit(victim[0], resource.RLIMIT_NOFILE)
        few = next(fd for fd in itertools.count() if fd not in used) + spare, usual[1]
        resource.prlimit(victim[0], resource.RLIMIT_NOFILE, few)
    try:
        yield
    finally:
        for _ in range(2):  # One may fork just before its turn.
            for process in procfs.scan():
                with contextlib.suppress(ProcessLookupError):
                    if resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == few:
                        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, usual)


@contextlib.contextmanager
def tmpfs(path):
    path.mkdir()
    _mount("-t", "tmpfs", "-o", "mode=700,nr_inodes=1m", "tmpfs", path)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@contextlib.contextmanager
def no_inodes(path):
    """Leave a `tmpfs` only the inodes that are in use."""

    def shrink():  # The kernel refuses a limit below what is in use, which may just have grown.
        disk = os.statvfs(path)
        return _mount("-o", f"remount,nr_inodes={disk.f_files - disk.f_ffree}", path, check=False)

    wait_for(shrink)
    try:
        yield
    finally:
        _mount("-o", "remount,nr_inodes=1m", path)


@contextlib.contextmanager
def fuse(mount):
    """Mount a disk. Yields a block during which its server is stopped."""
    if not (is_real_root() and shutil.which("bindfs") and os.path.exists("/dev/fuse")):
        pytest.skip("needs root, /dev/fuse and bindfs")
    os.mkdir(f"{mount}.source")
    with running("bindfs", "-f", f"{mount}.source", mount) as server:
        wait_for(lambda: os.path.ismount(mount))
        identity = procfs.read(server.pid).identity
        try:
            yield lambda: stopped(identity)
        finally:
            subprocess.run(["umount", "--lazy", mount], check=True)


def _mount(*words, check=True):
    argv = ["mount", "--no-mtab", *words]
    return subprocess.run(argv, check=check, capture_output=True).returncode == 0
