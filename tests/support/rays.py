"""Small Ray nodes under nodectl, and drivers that put work on them."""

import contextlib
import os
import platform
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness import BIN, TOOLS, running, wait_for

RAY_BIN = Path(os.environ.get("TEST_RAY_BIN", BIN))
SMALL = ["--object-store-memory=100000000", "--num-cpus=4"]
SMALL_HEAD = [*SMALL, "--include-dashboard=false"]
HEAD = "127.0.0.2:6379"
# Ray takes any loopback address but 127.0.0.1 as it is, so each node can have its own.
CLUSTER = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
QUICK_PROBES = {"interval": 0.3, "timeout": 1.5, "failures": 3}

_PRELUDE = """
import functools, os, pathlib, signal, subprocess, sys, time, ray
print = functools.partial(print, file=os.fdopen(os.dup(1), "w"), flush=True)
os.dup2(2, 1)  # Ray has its say on standard output too.
ray.init({options}, logging_level="ERROR", log_to_driver=False)
folder = pathlib.Path({folder!r})
def mark(name):
    (folder / f"{{os.getpid()}}.tmp").write_text(str(os.getpid()))
    (folder / f"{{os.getpid()}}.tmp").rename(folder / name)
def until(name):
    while not (folder / name).exists():
        time.sleep(0.02)
"""


def private(node, **table):
    node.configure(ray={"executable": [RAY_BIN / "ray"], "args": SMALL_HEAD, **table})
    return node


def head(nodes, env=None, **table):
    node = nodes("head", env=CLUSTER | (env or {}))
    args = [*SMALL_HEAD, "--num-cpus=0", "--node-ip-address=127.0.0.2"]
    node.configure(ray={"executable": [RAY_BIN / "ray"], "head": True, "args": args, **table})
    return node


def worker(nodes, number=1, env=None, **table):
    node = nodes(f"worker{number}", env=CLUSTER | (env or {}))
    args = [*SMALL, "--num-cpus=2", f"--node-ip-address=127.0.0.{2 + number}"]
    node.configure(ray={"executable": [RAY_BIN / "ray"], "address": HEAD, "args": args, **table})
    return node


def start_together(*nodes):
    for starting in [node.spawn("start") for node in nodes]:
        assert starting.wait(150) == 0, starting.communicate()


@contextlib.contextmanager
def driver(node, code):
    """Runs `code`, which has `mark(name)` and `until(name)` for talking to the test."""
    address = node.status()["ray"]["address"]
    options = f"{address!r}, _node_ip_address={address.partition(':')[0]!r}"
    script = _PRELUDE.format(options=options, folder=str(node.folder)) + textwrap.dedent(code)
    argv = [RAY_BIN / "python", "-u", "-c", script]
    with running(*argv, env=node.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        yield child


def output(child, seconds=90):
    out, err = child.communicate(timeout=seconds)
    assert child.returncode == 0, out + err
    return out.strip()


def runs_a_task(node):
    with driver(node, "print(ray.get(ray.remote(lambda: 6 * 7).remote(), timeout=60))") as child:
        return output(child) == "42"


def marked(node, name):
    """The PID of the process that makes this mark."""
    wait_for((node.folder / name).exists, 60, lambda: name)
    return int((node.folder / name).read_text())


def signals(node):
    """Each signal sent, in order, with the PID that got it."""
    return [(e["signal"], p["pid"]) for e in node.events("signal") for p in e["processes"]]


def listed(node, node_id):
    return next(row for row in node.client.nodes()["nodes"] if row["node_id"] == node_id)


def thread(pid, name):
    """The oldest thread with this name. Those that it starts inherit the name, for other work."""
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return next(int(t.name) for t in tasks if (t / "comm").read_text().strip() == name)


def deadlock(tid):
    if platform.machine() != "x86_64":
        pytest.skip("a thread is put to sleep through the registers of x86-64")
    subprocess.run([sys.executable, TOOLS / "hold.py", "deadlock", str(tid)], check=True)


def version():
    code = "from importlib.metadata import version; print(version('ray'))"
    said = subprocess.check_output([RAY_BIN / "python", "-c", code], text=True)
    return tuple(map(int, said.split(".")[:2]))


_COUNT = """
    @ray.remote(num_cpus=1)
    class Counter:
        count = 0
        def add(self):
            self.count += 1
            return self.count
    named = dict(name="counter", namespace="test", lifetime="detached", get_if_exists=True)
    counter = Counter.options(**named).remote()
    print(ray.get(counter.add.remote(), timeout=60))
"""


def counted(node):
    """The next number from a detached actor, which is made on the first call."""
    with driver(node, _COUNT) as job:
        return int(output(job))
