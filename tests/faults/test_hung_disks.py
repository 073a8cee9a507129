"""A disk that hangs or is frozen holds up only what is on it."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from faults import fuse
from harness import SLEEP, held, is_alive, is_real_root, python, shell, wait_for
from nodectl.linux import procfs

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def ext4(mount):
    """Mount a disk. Yields a block during which it is frozen."""
    if not (is_real_root() and shutil.which("fsfreeze") and os.path.exists("/dev/loop-control")):
        pytest.skip("needs root, fsfreeze and loop devices")

    @contextlib.contextmanager
    def frozen():
        subprocess.run(["fsfreeze", "--freeze", mount], check=True)
        try:
            yield
        finally:
            subprocess.run(["fsfreeze", "--unfreeze", mount], check=True)

    subprocess.run(["mkfs.ext4", "-q", f"{mount}.img", "16M"], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", f"{mount}.img", mount], check=True)
    try:
        yield frozen
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)


@pytest.mark.parametrize("kind", [ext4, fuse])
def test_with_rays_temp_disk_stuck_the_node_is_degraded_and_all_else_works(node, kind):
    (disk := node.folder / "disk").mkdir()
    polite = shell("trap 'touch told; exit' TERM; sleep 300 & wait")
    with kind(disk) as stuck:
        node.configure(ray={"args": ["--head", f"--temp-dir={disk}"]}, one=SLEEP, polite=polite)
        node("start", "one", "polite")
        with stuck():
            wait_for(lambda: "temp folder does not answer" in str(node.status()["warnings"]), 30)
            assert node.http("/livez")[0] == 200
            os.kill(node.service("one")["pid"], signal.SIGKILL)
            pid = node.wait("one", restarts=1, ready=True)["pid"]
            assert pid in node.pids()

            # On a frozen disk, not even SIGKILL ends the daemon's thread that waits for it.
            before = node.status()["pids"]["daemon"]
            if kind is fuse:
                os.kill(before, signal.SIGKILL)
            else:
                node("upgrade", timeout=20)
            wait_for(lambda: node.status()["pids"]["daemon"] != before)
            wait_for(lambda: "temp folder does not answer" in str(node.status()["warnings"]), 30)
            assert "no process is left" in node("stop", timeout=20).stdout
            assert (is_alive(pid), (node.folder / "told").exists()) == (False, True)
            node("start", "one")  # The lock and the ports are free.
            node("stop")


def test_a_killed_daemon_is_replaced_though_a_frozen_disk_holds_one_of_its_threads(node):
    (disk := node.folder / "disk").mkdir()
    with ext4(disk) as frozen:
        node.configure(ray={"args": ["--head", f"--temp-dir={disk}"]}, one=SLEEP)
        node("start", "one")
        before = node.status()["pids"]["daemon"]
        with frozen():
            wait_for(lambda: procfs.waits_for_disk(procfs.read(before)))
            os.kill(before, signal.SIGKILL)
            wait_for(lambda: "killed by signal 9 and was replaced" in str(node.events("warning")))
            assert node.service("one")["restarts"] == 0
            assert is_alive(before)


LOCKS_ITS_MEMORY = """
import ctypes, mmap, os, threading, time
libc = ctypes.CDLL(None)
with open("disk/file", "w+b") as file:
    file.truncate(4096)
    mapping = mmap.mmap(file.fileno(), 4096)
address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))

def protect():  # Takes the lock, and waits for the thread that writes.
    time.sleep(0.5)
    libc.mprotect(address, 4096, mmap.PROT_READ)

open("mapped", "w").close()
while not os.path.exists("frozen"):
    time.sleep(0.01)
threading.Thread(target=libc.memset, args=[address, 1, 1]).start()
threading.Thread(target=protect).start()
time.sleep(300)
"""


def test_a_process_whose_command_line_cannot_be_read_holds_up_no_stop(node):
    (disk := node.folder / "disk").mkdir()
    with ext4(disk) as frozen:
        stuck = {"command": python(LOCKS_ITS_MEMORY), "stop": {"timeout": 1}}
        node.start(stuck=stuck, one=SLEEP)
        pid, other, before = *(node.service(n)["pid"] for n in ("stuck", "one")), node.status()
        wait_for((node.folder / "mapped").exists)
        with frozen():
            (node.folder / "frozen").touch()
            wait_for(lambda: [thread.state for thread in procfs.threads(pid)].count("D") == 2)
            assert f"pid {pid}" in node("stop", "stuck", code=4, timeout=20).stdout
            node("stop", "one")
            assert not is_alive(other)
            assert node.status()["pids"] == before["pids"]
            assert "was replaced" not in node("events").stdout


def test_a_run_that_ends_while_the_disk_is_in_doubt_keeps_its_last_output(node):
    node.start(
        exits={
            **shell("until [ -e go ]; do sleep 0.02; done; echo last; exit 3"),
            "restart": "never",
        }
    )
    leader, [warden] = node.service("exits")["pid"], node.pids(role="warden")
    (disk := node.folder / "disk").mkdir()
    (node.state / "runs" / ".trial").symlink_to(disk / "trial")  # The next warden's check waits.
    with ext4(disk) as frozen:
        with frozen():
            with held("freeze", warden):
                (node.folder / "go").touch()
                wait_for(lambda: not is_alive(leader))
                os.kill(warden, signal.SIGKILL)
            wait_for(lambda: node.service("exits")["state"] != "running")
        node.wait("exits", state="failed")
    assert node.log("exits") == "last\n"


def test_a_daemon_makes_way_though_one_thread_is_stuck_and_another_still_works(node):
    (disk := node.folder / "disk").mkdir()
    with ext4(disk) as frozen:
        node.configure(ray={"args": ["--head", f"--temp-dir={disk}"]}, one=SLEEP)
        node("start", "one")
        with frozen():
            for _ in range(4):
                wait_for(
                    lambda: procfs.waits_for_disk(procfs.read(node.status()["pids"]["daemon"]))
                )
                node("upgrade", timeout=30)
        assert node.service("one")["restarts"] == 0
