"""The evidence of each SIGKILL, and `stack`."""

import os
import shutil
import signal
import sys

import psutil
import pytest

from harness import BIN, SLEEP, python, taking, wait_for
from nodectl.core import stacks
from nodectl.core.reports import ProcessEvidence, ThreadEvidence

STUBBORN = """
import os, signal, time
def waits_here(secret="hunter2" * 2):
    time.sleep(300)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.fork() and os.fork()
print("up", flush=True)
waits_here()
"""


@pytest.fixture(autouse=True)
def py_spy():
    if not shutil.which("py-spy", path=BIN):
        pytest.skip("py-spy is not installed")


def start_stubborn(node, **table):
    stop = {"timeout": 5, "scope": "all"}
    node.start(app={"command": python(STUBBORN), "stop": stop, **table})
    wait_for(lambda: node.log("app").count("up") == 3)


def test_a_kill_is_explained_with_equal_stacks_grouped_and_comes_on_time(node):
    start_stubborn(node)
    assert node("stack").stdout.count("waits_here (<string>:4)") == 1
    [report] = node.json("stop")["services"]
    assert report["steps"]["terminating"] == pytest.approx(5, abs=1)
    said = node("why").stdout
    assert said.count("SIGTERM is ignored") == said.count("waits_here (<string>:4)") == 1
    assert "the same in pid" in said
    [why] = node.json("why")
    assert {one["pid"] for one in why["evidence"]} == {one["pid"] for one in report["killed"]}
    assert not [one for one in why["evidence"] if "hunter2" in str(one["stacks"])]


def test_a_failed_probe_saves_the_stack_and_a_slow_exit_saves_nothing(node):
    slow = "import signal, time; signal.signal(15, lambda *_: (time.sleep(3.2), exit())); print(1)"
    hung = {"command": python("import time\ndef hangs(): time.sleep(300)\nhangs()")}
    live = {"exec": "test ! -e ill", "interval": 0.1, "failures": 1}
    slow = {"command": python(f"{slow}; time.sleep(300)"), "stop": {"timeout": 5.5}}
    node.start(hung=hung | {"live": live, "restart": "never"}, slow=slow)
    wait_for(lambda: node.log("slow"))
    (node.folder / "ill").touch()
    node.wait("hung", state="failed")
    assert "hangs (<string>:2)" in node("why", "hung").stdout
    [report] = node.json("stop", "slow")["services"]
    assert (report["killed_count"], node.events("evidence", "slow")) == (0, [])


@pytest.mark.parametrize(
    ("script", "missing"),
    [
        (None, "py-spy is not installed"),
        ("echo 'Permission Denied: Try running again' >&2; exit 1", "py-spy may not read it"),
        ("trap '' TERM; sleep 100", "py-spy did not finish in time"),
    ],
)
def test_without_a_working_py_spy_the_kernels_view_is_saved_in_time(nodes, folder, script, missing):
    (programs := folder / "bin").mkdir()  # nodectl looks beside its Python, and on PATH.
    (programs / "python").symlink_to(sys.executable)
    (programs / "nodectl").write_text(f'#!/bin/sh\nexec {programs}/python -m nodectl "$@"\n')
    if script:
        (programs / "py-spy").write_text(f"#!/bin/sh\n{script}\n")
    for program in programs.glob("[np][oy][d-]*"):
        program.chmod(0o755)
    env = {"PATH": "/usr/bin:/bin", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    node = nodes(env=env, program=str(programs / "nodectl"))
    python_apart = [str(programs / "python"), "-u", "-c", STUBBORN]
    start_stubborn(node, command=python_apart, stop={"timeout": 3, "scope": "all"})
    with taking(at_most=9):
        [report] = node.json("stop")["services"]
    assert report["steps"]["terminating"] == pytest.approx(3, abs=1)
    said = node("why").stdout
    assert "SIGTERM is ignored" in said and f"no Python stack: {missing}" in said


def test_a_stop_that_is_forced_later_keeps_its_evidence_and_says_what_it_left_out(node):
    threads = "".join(
        f"def f{n}(): time.sleep(300)\nthreading.Thread(target=f{n}).start()\n" for n in range(14)
    )
    code = f"import signal, threading, time\nsignal.signal(15, signal.SIG_IGN)\n{threads}print(1)"
    node.start(app={"command": python(code), "stop": {"timeout": "1h"}})
    wait_for(lambda: node.log("app"))
    assert len(node.json("stack")[0]["stacks"]) == 15
    node("stop", "app", "--no-wait")
    wait_for(lambda: node.service("app")["seconds"] > 8)
    node("stop", "app", "--force")
    said = node("why").stdout
    assert "SIGTERM is ignored" in said and "(not saved)" in said


def test_stack_takes_only_what_is_ours(node):
    node.start(one=SLEEP)
    pid = node.service("one")["pid"]
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: psutil.Process(pid).status() == "stopped")
    [found] = node.json("stack", "one")
    assert (found["pid"], found["state"], "stacks" in found) == (pid, "T", False)
    assert "is no process of default" in node("stack", "--pid", os.getpid(), code=2).stderr
    assert 'no service is named "two"' in node("stack", "two", code=2).stderr
    assert "not both" in node("stack", "one", "--pid", pid, code=2).stderr


@pytest.mark.parametrize(
    ("state", "masks", "was_sent", "said"),
    [
        ("T", ([15], [], [15]), True, "stopped"),
        ("t", ([15], [], []), True, "stopped"),
        ("D", ([15], [], [15]), True, "in the kernel"),
        ("S", ([15], [], [15]), True, "SIGTERM is blocked"),
        ("S", ([], [15], []), False, "SIGTERM is ignored"),
        ("S", ([], [], [15]), True, "SIGTERM was caught"),
        ("S", ([], [], [15]), False, "nodectl had left SIGTERM to its parent"),
        ("S", ([], [], []), True, "it took SIGTERM"),
    ],
)
def test_why_a_signal_did_not_work(state, masks, was_sent, said):
    process = ProcessEvidence(2, 1, state, None, "x", [ThreadEvidence("x", state, None)])
    assert stacks.why_alive(process, stacks.Masks(*masks), 15, was_sent).startswith(said)
