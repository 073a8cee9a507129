"""`stack`, `why`, `logs --job`, `ps`, `top`, `report` and a stop for maintenance, with real Ray."""

import subprocess
import sys
import tarfile

import pytest

import rays
from harness import BIN, NODECTL, taking, wait_for

pytestmark = pytest.mark.ray

JOB = """
import ctypes, os, pathlib, signal, subprocess, sys, time

def mark(name):
    pathlib.Path(sys.argv[1], f"{name}.tmp").write_text(str(os.getpid()))
    pathlib.Path(sys.argv[1], f"{name}.tmp").rename(pathlib.Path(sys.argv[1], name))

def stuck_in_allreduce():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    mark("native")
    libc.pthread_mutex_lock(mutex)

def serves_with_sigterm_blocked():
    from concurrent.futures import ThreadPoolExecutor
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # gRPC's threads inherit that.
    import grpc
    server = grpc.server(ThreadPoolExecutor(1))
    server.add_insecure_port("127.0.0.1:0")
    server.start()
    mark("blocked")
    server.wait_for_termination(200)

def sleeps_through_sigterm(password="hunter2-" * 2):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    mark("ignoring")
    time.sleep(200)

if sys.argv[2:]:
    globals()[sys.argv[2]]()
else:
    import ray
    print("the job has begun", flush=True)

    @ray.remote
    def train(argv):
        sys.argv = argv
        print("the task has begun", flush=True)
        stuck_in_allreduce()

    for name in ("serves_with_sigterm_blocked", "sleeps_through_sigterm"):
        subprocess.Popen([sys.executable, *sys.argv, name])
    result = train.remote(sys.argv)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # With the driver, the raylet would end its task.
    mark("driver")
    ray.get(result)
"""


def screen(node, command, columns, rows, expected):
    """What a command shows in a terminal of this size."""
    tmux = ["tmux", "-u", "-S", str(node.folder / f"tmux-{command}-{columns}"), "-f", "/dev/null"]
    size = ["-x", str(columns), "-y", str(rows)]
    run = f"{NODECTL} {command}; sleep 60"
    subprocess.run([*tmux, "new-session", "-d", *size, run], env=node.env, check=True)
    try:

        def shown():
            seen = subprocess.check_output([*tmux, "capture-pane", "-p"], text=True)
            return seen if expected in seen else None

        return wait_for(shown, 30)
    finally:
        subprocess.run([*tmux, "kill-server"], check=True)


def test_hung_work_is_shown_while_it_runs_and_explained_after_its_kill(node):
    rays.private(node, args=rays.SMALL)("start")
    (script := node.folder / "job.py").write_text(JOB)
    submit = ["job", "submit", "--no-wait", "--submission-id=hangs", "--", sys.executable]
    subprocess.run([BIN / "ray", *submit, script, node.folder], env=node.env, check=True)
    pids = {name: rays.marked(node, name) for name in ("native", "blocked", "ignoring", "driver")}

    now = node("stack", "ray").stdout
    assert "ray, task train of job hangs:" in now
    assert "MainThread, holding the GIL:\n      stuck_in_allreduce (job.py:" in now
    assert "dashboard" not in now
    [one] = node.json("stack", "--pid", pids["ignoring"])
    assert one["stacks"][0]["frames"][0].startswith("sleeps_through_sigterm (job.py:")

    assert "the job has begun" in node("logs", "--job", "hangs").stdout
    [owner] = [p["owner"] for p in node.json("ps") if p["pid"] == pids["native"]]
    assert "the task has begun" in node("logs", "--job", owner["job_id"]).stdout
    assert 'did you mean "hangs"' in node("logs", "--job", "hang", code=2).stderr

    for command in ("ps", "top"):
        for columns, rows in ((80, 24), (200, 50)):
            shown = screen(node, command, columns, rows, "helpers")
            assert shown.index("ray::train") < shown.index("raylet ", shown.index("ray::train"))
            assert "JobHead" not in shown and "sleep 1" not in shown
    assert "JobHead" in node("ps", "--all").stdout

    with taking(at_most=10):
        assert "stopping ray" in node("stop", "ray", "-g", "24h", "--no-wait").stdout
    wait_for(lambda: "held by" in node.service("ray")["detail"])
    assert "Ray cannot undo a drain" in node("start", code=1).stderr
    assert "--num-cpus=4" in node("status", code=1).stdout
    node("report", "report.tgz")
    with tarfile.open(node.folder / "report.tgz") as archive:
        parts = {m.name.partition("/")[2]: archive.extractfile(m).read().decode() for m in archive}
    assert "stuck_in_allreduce" in parts["stack.txt"]
    assert "raylet" in parts["logs/ray.raylet.txt"]
    assert (node.folder / ".ray/auth_token").read_text().strip() not in str(parts)

    with taking(at_most=16):
        node("stop", "--no-drain", "--grace-period", "10")
    [why] = node.json("why")
    saved = {one["pid"]: one for one in why["evidence"]}
    said = node("why").stdout
    for name, signal, frame in (
        ("native", "SIGTERM was caught, but its handler never ran", "stuck_in_allreduce"),
        ("blocked", "SIGTERM is blocked", "serves_with_sigterm_blocked"),
        ("ignoring", "SIGTERM is ignored", "sleeps_through_sigterm"),
    ):
        assert saved[pids[name]]["signal"].startswith(signal)
        assert frame in str(saved[pids[name]]["stacks"][0]["frames"])
        assert signal in said and frame in said
    assert "hunter2" not in (node.state / "events.jsonl").read_text()
