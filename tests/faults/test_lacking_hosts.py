"""Machines that lack something, and installations that fail or are gone."""

import importlib.metadata
import json
import os
import resource
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import nodectl
from harness import ROOT, SLEEP, TOOLS, kill, python, shell, strangers, taking, wait_for

NUMBERS = "".join(f"{number}\n" for number in range(1, 50001))


def refusing(calls, error):
    return [sys.executable, TOOLS / "refuse.py", calls, error]


@pytest.mark.parametrize(
    ("calls", "error"),
    [
        ("splice,memfd_create,close_range,pidfd_open", "ENOSYS"),
        ("splice,pidfd_send_signal", "EPERM"),
    ],
)
def test_a_node_does_without_recent_system_calls(node, calls, error):
    node.configure(api=shell("seq 50000; exec sleep 300") | {"log": {"size": "64KiB"}})
    node("start", under=refusing(calls, error))
    wait_for(lambda: node.log("api") == NUMBERS)
    assert len(list((node.state / "logs/api").glob("*.log"))) > 4
    assert "terminated" in node("stop").stdout
    assert not strangers()


@pytest.mark.parametrize(
    ("call", "error", "kind"),
    [("mknod", "EPERM", "FIFO"), ("bind", "EOPNOTSUPP", "socket"), ("flock", "ENOLCK", "lock")],
)
def test_a_state_folder_that_lacks_something_is_named_with_the_remedy(node, call, error, kind):
    node.configure(api=SLEEP)
    for command in ("start", "run"):
        [said] = node(command, under=refusing(call, error), code=1).stderr.splitlines()
        assert f"the state folder {node.state} cannot hold a {kind}" in said
        assert "--state-dir" in said
    assert not strangers()


def test_a_process_that_hidepid_hides_from_its_own_user_is_stopped(nodes, nobody):
    node = nodes(uid=nobody)
    not_dumpable = "import ctypes, signal, time; ctypes.CDLL(None).prctl(4, 0)\n"
    deaf = "signal.signal(15, lambda *_: print('term')); print('up'); time.sleep(300)"
    node.configure(one={"command": python(not_dumpable + deaf), "stop": {"timeout": 0.5}})
    hiding = ["unshare", "--mount", "sh", "-ec", 'mount -t proc -o hidepid=2 proc /proc; exec "$@"']
    user = ["sh", "setpriv", f"--reuid={nobody}", f"--regid={nobody}", "--clear-groups"]
    node("start", under=hiding + user, user=0, group=0)
    wait_for(lambda: node.log("one") == "up\n")
    assert "killed 1" in node("stop").stdout
    assert node.log("one") == "up\nterm\n"


def test_root_without_cap_sys_ptrace_takes_no_exit_code_for_0(nobody):
    code = f"""
import os
from nodectl.linux import procfs
for uid in (0, {nobody}):
    if (pid := os.fork()) == 0:
        os.setuid(uid)
        os._exit(7)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    print(procfs.wait_status(procfs.read(pid)))
    os.wait()
"""
    as_in_docker = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    said = subprocess.check_output([*as_in_docker, sys.executable, "-c", code], text=True)
    assert said.split() == [str(7 << 8), "None"]


def test_a_python_built_for_an_old_glibc_will_do(node, folder):
    lacking = "import fcntl, os, time; del fcntl.F_SETPIPE_SZ, os.O_PATH, time.CLOCK_BOOTTIME"
    (folder / "sitecustomize.py").write_text(lacking)
    node.env["PYTHONPATH"] = str(folder)
    node.start(api=shell("seq 50000; exec sleep 300"))
    wait_for(lambda: node.log("api") == NUMBERS)
    assert "sleep 300" in node("ps").stdout
    assert "terminated" in node("stop").stdout
    assert "warden" not in node.own_log()


def test_no_limit_is_stored_alike_by_every_python(node):
    assert resource.getrlimit(resource.RLIMIT_CPU)[1] == resource.RLIM_INFINITY
    node.start(api=shell("ulimit -Ht; exec sleep 300"))
    limits = json.loads((node.state / "node.json").read_text())["launch"]["limits"]
    assert [hard for number, _, hard in limits if number == resource.RLIMIT_CPU] == [-1]
    wait_for(lambda: node.log("api") == "unlimited\n")


def test_no_library_asks_for_more_than_our_minimum_of_another():
    """If one did, installing nodectl would replace a release that was good enough for it."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    minimums = dict(line.split(">=") for line in listed)
    names = list(minimums)
    for name in names:  # Grows as it is walked.
        for needed in map(Requirement, importlib.metadata.requires(name) or ()):
            if needed.marker and not needed.marker.evaluate({"extra": ""}):
                continue
            if (other := canonicalize_name(needed.name)) in minimums:
                assert minimums[other] in needed.specifier, f"{name} needs {needed}"
            elif other not in names:
                names.append(other)


# Installations


def other_python(folder):
    """The interpreter of a second installation, and its copy of the package."""
    venv.create(folder / "other", symlinks=True)
    [site] = folder.glob("other/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    package = shutil.copytree(Path(nodectl.__file__).parent, site / "nodectl")
    return folder / "other/bin/python", package


@pytest.mark.parametrize(
    "then", ["os.abort()", pytest.param("signal.pause()", marks=pytest.mark.slow)]
)
def test_a_daemon_that_does_not_come_up_fails_start_in_time_with_its_last_words(node, folder, then):
    node.env["NODECTL_CONTAINMENT"] = "keeper"
    python, package = other_python(folder)
    (package / "daemon.py").write_text(f"import os, signal; os.write(2, b'no memory\\n'); {then}")
    node.configure(api=SLEEP)
    node.state.mkdir(parents=True)
    (node.state / "nodectl.log").write_text("from an earlier node\n")
    with taking(at_most=20):
        said = node("start", "--timeout=1", under=[python], code=1).stderr
    assert "| no memory" in said
    assert "earlier" not in said
    kill(*strangers())


@pytest.mark.parametrize("command", ["start", "run"])
def test_another_installation_takes_over_a_node_whose_own_was_removed(node, folder, command):
    python, _ = other_python(folder)
    node.configure(api=SLEEP)
    node.spawn(command, under=[python])
    wait_for(lambda: node("status", code=None).returncode == 0, 60)
    before = node.status()
    shutil.rmtree(folder / "other")
    kill(before["pids"]["daemon"])

    assert f"moved to {nodectl.__version__}" in node("upgrade").stdout
    after = node.status()
    assert after["pids"]["launcher"] == before["pids"]["launcher"]
    assert {psutil.Process(pid).cmdline()[0] for pid in after["pids"].values()} == {sys.executable}
    assert after["services"][0]["pid"] == before["services"][0]["pid"]
    assert "successor.json" not in os.listdir(node.state)
    node("restart")
