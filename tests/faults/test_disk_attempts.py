"""Work that the launcher leaves to a child, because the disk may hang."""

import os
import time

import psutil
import pytest

from harness import is_alive, wait_for
from nodectl.host import disk


@pytest.mark.parametrize("result", [b"done", None])
def test_the_child_is_gone_when_an_attempt_returns(result):
    before = set(psutil.Process().children())
    assert disk.attempt(lambda: result, 30) == (result or b"")
    assert set(psutil.Process().children()) <= before


def test_an_attempt_that_hangs_gives_nothing_and_its_child_is_killed():
    before = set(psutil.Process().children())
    assert disk.attempt(lambda: time.sleep(60) or b"late", 0.1) == b""
    for child in set(psutil.Process().children()) - before:
        wait_for(lambda pid=child.pid: not is_alive(pid))
        os.waitpid(child.pid, 0)
