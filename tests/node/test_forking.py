"""Forking services: which process is the master, and what its end means."""

import os
import signal

import pytest
from msgspec.structs import replace

from harness import holds_for, is_alive, kill, python, running, shell, taking, wait_for
from nodectl.core.exits import Exit, Kind
from nodectl.core.run import MasterExit
from nodectl.core.spec import ServiceSpec
from nodectl.engine import forking

# It forks twice. Its worker exits with 0 when the master is gone. nginx's linger instead.
DAEMON = """
import os, signal
for _ in range(2):
    if os.fork():
        os._exit(0)
while True:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    gone, held = os.pipe()
    if not (worker := os.fork()):
        os.close(held)
        os.read(gone, 1)
        os._exit(0)
    print("master", os.getpid())
    signal.sigwait([signal.SIGUSR2])
    os.kill(worker, signal.SIGKILL)
    os.waitpid(worker, 0)
    if os.fork():
        os._exit(0)
"""
FORKING = {"type": "forking", "restart": "never"}


def master(node, number):
    """Wait until `status` shows the daemon's master of this number, counted from 0."""
    pid = int(wait_for(lambda: node.log("one").split("\n")[number:-1])[0].split()[1])
    return node.wait("one", pid=pid, ready=True)["pid"]


def test_a_master_may_hand_over_and_its_crash_is_the_runs(node):
    node.start(one={"command": python(DAEMON), **FORKING})
    os.kill(master(node, 0), signal.SIGUSR2)
    second = master(node, 1)
    assert node.pids("one", "leader") == [second]
    kill(second)
    last = node.wait("one", state="failed")["last_exit"]
    assert (last["kind"], last["signal"]) == ("signalled", "SIGKILL")
    assert last["cause"].startswith("its master killed by SIGKILL")


def test_a_master_that_crashes_while_no_daemon_watches_is_noticed(node):
    node.start(one={"command": python(DAEMON), **FORKING})
    pid, daemon = master(node, 0), node.status()["pids"]["daemon"]
    [worker] = node.pids("one", "child")
    os.kill(daemon, signal.SIGSTOP)
    kill(pid)
    wait_for(lambda: not is_alive(worker))
    kill(daemon)
    wait_for(lambda: node.events("exit"))
    assert node.wait("one", state="failed")["last_exit"]["signal"] == "SIGKILL"


@pytest.mark.slow
def test_a_master_whose_parent_lives_is_followed_too(node):
    script = "(sleep 301 & echo $! > d.pid; wait; sleep 300) &"
    node.start(one=shell(script) | FORKING | {"pid_file": "d.pid"})
    pid = int((node.folder / "d.pid").read_text())
    assert node.service("one")["pid"] == pid
    kill(pid)
    assert "its master is gone" in node.wait("one", state="failed")["last_exit"]["cause"]


@pytest.mark.slow
def test_a_pid_file_is_believed_only_if_it_names_a_process_of_the_run(node):
    path, service = node.folder / "d.pid", shell("sleep 300 &") | FORKING | {"pid_file": "d.pid"}

    def says(why):
        node.wait("one", state="starting", pid=None, detail=f"its pid_file {path} {why}")

    with running("sleep", "301") as stranger:
        node.configure(one=service)
        node("start", "--no-wait")
        says("cannot be read: No such file or directory")
        os.mkfifo(path)
        says("does not begin with a PID")
        path.unlink()
        path.write_text(f"{stranger.pid}\n")
        says(f"names pid {stranger.pid}, which is not one of its processes")
        node("signal", "KILL", "one", code=1)
        with taking(at_most=8):
            node("stop", "one")
        node("start", "--no-wait", "one")
        says(f"names pid {stranger.pid}, which is not one of its processes")
        [own] = node.pids("one", "child")
        path.write_bytes(f"\ufeff {own}\r\n/var/lib/data\r\n".encode())
        node.wait("one", ready=True, pid=own)
        path.write_text(f"{stranger.pid}\n")
        holds_for(lambda: node.service("one")["pid"] == own, 1.2)
        node("stop")
        assert stranger.poll() is None


def test_a_forking_service_that_stays_in_the_foreground_says_what_it_waits_for(node):
    node.configure(one={"command": ["sleep", "300"], **FORKING})
    node("start", "--no-wait")
    node.wait("one", detail='waits for its first process to exit, since its type is "forking"')


def test_a_run_goes_only_so_long_without_a_pid_file_that_names_its_master():
    spec = ServiceSpec("a", "a", ("a",), type="forking", pid_file="/a.pid")
    launch, late = MasterExit(100.0, None, False), 100.0 + forking.PID_FILE_TIMEOUT
    left = MasterExit(100.0, Exit(Kind.FINISHED, "exited with code 0", 0), True)
    for master_exit in (launch, left):
        assert forking.without_master(spec, master_exit, "why", late - 0.1) is None
        assert forking.without_master(replace(spec, pid_file=None), master_exit, "", late) is None
    assert forking.without_master(spec, launch, "why", late) == Exit(
        Kind.CRASHED, "has no master: why"
    )
    assert forking.without_master(replace(spec, start_timeout=60), launch, "why", late) is None
    assert forking.without_master(spec, left, "why", late) == Exit(
        Kind.FINISHED, "its master exited with code 0", 0
    )
