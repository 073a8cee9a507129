"""What a run leaves in /dev/shm."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import kill, python, taking, wait_for
from nodectl.host import trees
from nodectl.host.ladder import Ladder
from nodectl.linux import procfs

SHM = Path("/dev/shm")
TRACKED = """
import multiprocessing, signal, time
from multiprocessing import shared_memory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
segment = shared_memory.SharedMemory(create=True, size=1 << 20)
lock = multiprocessing.get_context("spawn").Lock()
open("made", "w").close()
time.sleep(300)
"""
UNTRACKED = """
import ctypes, os, time
libc = ctypes.CDLL(None)
libc.sem_open(b"/lock", os.O_CREAT, 0o600, 1)
held = open("/dev/shm/open", "w")
tidied = open("/dev/shm/tidied", "w")
open("made", "w").close()
time.sleep(300)
"""
ENDLESS_TRACKER = "from multiprocessing.resource_tracker import main; import time; time.sleep(300)"
MADE = {"exec": ["rm", "made"], "interval": 0.1, "failures": 1 << 30}


@pytest.fixture
def new_files():
    before = set(SHM.iterdir())
    yield lambda: set(SHM.iterdir()) - before
    for path in set(SHM.iterdir()) - before:
        path.unlink()


def test_pythons_resource_tracker_outlives_sigkill_and_cleans_up(contained, new_files):
    stop = {"timeout": 0.2}
    contained.start(one={"command": python(TRACKED), "ready": MADE, "stop": stop})
    assert len(new_files()) == 2
    [report] = contained.json("stop")["services"]
    assert not new_files()
    assert report["killed_count"] == 1
    assert "left_in_shm" not in report


def test_the_tracker_is_spared_a_stop_signal_that_it_does_not_ignore(node, new_files):
    stop = {"signal": "USR1", "scope": "all"}
    node.start(one={"command": python(TRACKED), "ready": MADE, "stop": stop})
    [tracker] = [p["pid"] for p in node.client.processes() if "tracker" in p["command"]]
    os.kill(tracker, signal.SIGSTOP)
    [report] = node.json("stop")["services"]
    assert (report["terminated"], report["killed_count"], new_files()) == (1, 0, set())


@pytest.mark.slow
def test_a_tracker_that_does_not_end_is_killed_in_time(node):
    node.start(one=python(ENDLESS_TRACKER))
    with taking(at_least=2, at_most=8):
        [report] = node.json("stop", "--force")["services"]
    assert (report["killed_count"], report["survived"]) == (1, False)


def test_a_tracker_that_one_look_misses_is_not_killed_with_the_cgroup(tmp_path):
    """A walk of the tree misses a process that changes its parent meanwhile."""
    (switch := tmp_path / "cgroup.kill").touch()

    def journal(entry, pids):
        ladder.take_in(entry, pids)

    def advance(now, seen):
        tree = SimpleNamespace(cgroup=str(tmp_path), members=lambda table: seen)
        ladder.advance(now, tree, table=None, pause=0)
        return switch.read_text()

    ladder = Ladder(journal)
    ladder.schedule({"signal": signal.SIGTERM, "term_at": 0, "kill_at": 0, "waves": None})
    with subprocess.Popen(python(ENDLESS_TRACKER)) as tracker:
        try:
            wait_for(lambda: trees.is_tracker(procfs.argv(procfs.read(tracker.pid))))
            asleep, began = procfs.read(tracker.pid)._replace(state="S"), time.monotonic()
            assert advance(began, [asleep]) == ""
            assert advance(began, []) == ""
            assert advance(time.monotonic() + trees.TRACKER_GRACE, []) == "1"
        finally:
            tracker.kill()


def test_a_sweep_of_orphans_spares_their_tracker_too(node, new_files):
    command = ["sh", "-c", '("$@" &); exec sleep 300', "-", *python(TRACKED)]
    node.start(one={"command": command, "ready": MADE, "stop": {"timeout": 0.2}})
    assert len(new_files()) == 2
    assert [orphan["outcome"] for orphan in node.json("sweep")["orphans"]] == ["killed"]
    assert not new_files()


def test_the_report_of_a_crash_names_what_the_run_left_and_nothing_else(node, new_files):
    (SHM / "strangers").touch()
    hooks = {"after_stop": ["rm", str(SHM / "tidied")]}
    node.start(
        one={"command": python(UNTRACKED), "ready": MADE, "restart": "never", "hooks": hooks}
    )

    def noted():
        run = json.loads((node.state / "node.json").read_text())["runs"].get("one@1", {})
        return len(run.get("shared", ())) == 3

    wait_for(noted)
    kill(node.service("one")["pid"])
    node.wait("one", state="failed")
    assert node.events("exit")[0]["left_in_shm"] == ["/dev/shm/open", "/dev/shm/sem.lock"]
    assert "left /dev/shm/open, /dev/shm/sem.lock" in node("why", "one").stdout
    assert {path.name for path in new_files()} == {"strangers", "open", "sem.lock"}
