"""What test_guest.py runs in its guest, as root, with the cpu, memory and pids controllers.

The guest is slow at starting programs, so each test does much with one node.
"""

import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

from harness import SLEEP, Workload, is_alive, kill, python, shell, wait_for
from nodectl.linux import cgroups, procfs

TOP = Path("/sys/fs/cgroup")
HOG = "bytearray(b'x') * (200 << 20)"
FORKER = """
import os, time
for _ in range(30):
    try:
        os.fork() or os.execlp("sleep", "sleep", "300")
    except BlockingIOError:
        break
print("full")
time.sleep(300)
"""


@pytest.fixture
def folder():
    path = Path(tempfile.mkdtemp())
    yield path
    shutil.rmtree(path)


@pytest.fixture
def delegated():
    """An empty cgroup, as systemd or a container runtime would give one."""
    path = TOP / "delegated"
    path.mkdir()
    yield path
    cgroups.remove(str(path))


def within(cgroup):
    return ["sh", "-c", f'echo 0 >{cgroup}/cgroup.procs && exec "$@"', "sh"]


def cgroup_of(pid):
    return TOP / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def count(path, name):
    return cgroups.counter(path.read_bytes(), name)


def assert_as_given(cgroup):
    assert not (cgroup / "cgroup.subtree_control").read_text().split()
    assert not [path for path in cgroup.iterdir() if path.is_dir()]


def test_limits_hold_in_a_delegated_cgroup(node, delegated):
    once = {"required": False, "restart": "never"}
    limits = {"memory": "64MiB", "cpu": 0.5, "tasks": 20}
    memory = {"limits": {"memory": "64MiB"}, **once}
    node.configure(
        plain={"command": SLEEP, "limits": limits, **once},
        hog={"command": python(HOG), **memory},
        parent={"command": ["sh", "-c", '"$@"; exit 7', "sh", *python(HOG)], **memory},
        forker={"command": python(FORKER), "limits": {"tasks": 20}},
        spinner=shell("for i in $(seq 30000); do :; done; exec sleep 300")
        | {"limits": {"cpu": 0.05}},
    )
    run = node.spawn("run", under=within(delegated))
    wait_for(lambda: "full" in node.log("forker") or run.poll() is not None, 120)
    assert run.poll() is None, run.communicate()
    assert cgroup_of(run.pid).name == "supervisor"

    plain = node.wait("plain", state="running")["pid"]
    files = ("memory.max", "cpu.max", "pids.max")
    values = [(cgroup_of(plain) / file).read_text().strip() for file in files]
    assert values == [str(64 << 20), "50000 100000", "20"]
    assert len(node.pids("forker")) == 20 + 1  # And its keeper.
    spinner = cgroup_of(node.wait("spinner", state="running")["pid"])
    wait_for(lambda: count(spinner / "cpu.stat", "nr_throttled"), 60)

    hog, parent = (node.wait(name, 60, state="failed")["last_exit"] for name in ("hog", "parent"))
    assert (hog["kind"], hog["signal"]) == ("out_of_memory", "SIGKILL")
    assert (parent["kind"], parent["code"]) == ("out_of_memory", 7)
    os.kill(plain, signal.SIGKILL)
    assert node.wait("plain", state="failed")["last_exit"]["kind"] == "signalled"

    run.terminate()
    assert run.wait(60) == 0
    assert_as_given(delegated)
    assert "out of memory" in node("why", "hog").stdout
    why = node("why", "plain").stdout
    assert "SIGKILL" in why
    assert "out of memory" not in why


def test_a_new_warden_tells_an_old_oom_kill_from_one_that_it_missed(node, delegated):
    def service(script):
        command = ["sh", "-c", script, "sh", *python(HOG)]
        limits = {"memory": "64MiB"}
        return {"command": command, "limits": limits, "required": False, "restart": "never"}

    go = "echo waiting; until [ -e go ]; do sleep 0.1; done"
    node.configure(
        old=service(f'"$@"; {go}; exit 7'), missed=service(f'{go}; "$@"; exit 7'), plain=SLEEP
    )
    run = node.spawn("run", under=within(delegated))
    wait_for(lambda: all("waiting" in node.log(name) for name in ("old", "missed")), 120)
    time.sleep(2.5)  # An exit within 2 s of an OOM kill is put down to it.
    leaders = [node.service(name)["pid"] for name in ("old", "missed")]
    wardens = node.pids(role="warden")
    os.kill(run.pid, signal.SIGSTOP)  # So that both exit while there is no warden.
    kill(*wardens)
    (node.folder / "go").touch()
    wait_for(lambda: not any(map(is_alive, leaders)), 60)
    os.kill(run.pid, signal.SIGCONT)

    old, missed = (node.wait(name, 60, state="failed")["last_exit"] for name in ("old", "missed"))
    assert (old["cause"], missed["kind"]) == ("exited with code 7", "out_of_memory")
    run.terminate()
    assert run.wait(60) == 0


def test_the_leaf_is_undone_after_the_launcher_was_killed(delegated):
    child = os.fork()
    if child == 0:
        try:
            cgroups.enter(str(delegated))
            node = cgroups.create_node("node")
            cgroups.create_run(f"{node}/run", {"memory.max": str(64 << 20), "pids.max": "5"})
            os.execvp(SLEEP[0], SLEEP)
        finally:
            os._exit(1)
    wait_for(lambda: procfs.read(child).name == "sleep")
    assert "memory" in (delegated / "cgroup.subtree_control").read_text()
    kill(child)
    os.waitpid(child, 0)
    cgroups.remove_node(str(delegated / "node"))
    assert_as_given(delegated)


def test_a_shared_cgroup_is_refused_and_left_alone(node, delegated):
    node.configure(api={"command": SLEEP, "limits": {"memory": "64MiB"}})
    under = [*within(delegated), "sh", "-c", '"$@"; exit', "sh"]
    said = node("start", under=under, code=2).stderr
    assert f"other processes share {delegated}" in said
    assert f"other processes share {delegated}" in node("check", under=under).stdout
    assert "warning" not in node("check", under=within(delegated)).stdout
    assert_as_given(delegated)


def test_a_keeper_finds_children_by_the_kernels_list(nodes, folder):
    assert procfs.LISTS_CHILDREN
    node = nodes(env={"NODECTL_CONTAINMENT": "keeper"})
    workloads = {n: Workload(folder, n) for n in ("double_fork", "respawner", "setsid_hopper")}
    node.start(**{name: workload.service for name, workload in workloads.items()})
    wait_for(lambda: all(workload.reported("ready") for workload in workloads.values()), 60)
    assert len(node.pids("respawner")) == 5 + 1
    assert node.client.stop()["code"] == 0
    assert not any(workload.is_alive() for workload in workloads.values())


def test_ray_keeps_the_oom_protection_that_a_service_drops(nodes, folder):
    def note(name):
        return [
            "sh",
            "-c",
            f"cat /proc/self/oom_score_adj > {name}.tmp; mv {name}.tmp {name}; sleep 300",
        ]

    node = nodes(env={"RAY_AUTH_MODE": "disabled"})
    node.configure(ray={"executable": note("of-ray")}, beside=note("of-service"))
    node("start", "--no-wait", under=["choom", "-n", "-500", "--"])
    scores = [folder / "of-ray", folder / "of-service"]
    wait_for(lambda: all(score.exists() for score in scores), 90)
    assert [score.read_text() for score in scores] == ["-500\n", "0\n"]
