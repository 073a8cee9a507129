"""What can happen to a cluster. To add a disturbance, give it a row in WINDOWS."""

import contextlib
import http.server
import io
import os
import secrets
import shutil
import socket
import subprocess
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import psutil

import faults
import rays
from compare.cluster import run
from compare.work import PYTHON, RECOVERY_TIMEOUT, Driver
from harness import held, kill, python, running, wait_for
from nodectl.linux import procfs


class Disturbance(NamedTuple):
    name: str
    seconds: float
    """How long it lasts. Only one that must outlast a timeout of nodectl's is long."""
    apply: Callable
    """Takes the cluster. If it returns a context manager, leaving that ends the disturbance."""
    chaos: bool = True
    """It ends by itself, plain Ray lives through it, and it can be repeated."""
    spoils: bool = False
    """The cluster is unfit for another disturbance afterwards."""
    costs: tuple[str, ...] = ()
    """What the operator has asked nodectl to end, and plain Ray has no command for."""
    recovery: float = RECOVERY_TIMEOUT
    """How long Ray itself may need afterwards, before all work goes on."""


@contextmanager
def each(fault, pids):
    with contextlib.ExitStack() as stack:
        for process in filter(None, map(procfs.read, pids)):
            stack.enter_context(fault(process.identity))
        yield


def found(node, *components):
    """Waits, since nodectl may just be replacing a helper."""
    for component in components:
        wait_for(lambda c=component: node.pids(c), 30, lambda c=component: f"{node.name}'s {c}")
    return node.pids(*components)


def paused(node, *components):
    return each(faults.stopped, found(node, *components))


def machines_paused(*nodes):
    return each(faults.stopped, [process.pid for node in nodes for process in node.processes()])


def traced(node, thread="raylet"):
    """A debugger holds one thread of the raylet."""
    return held("freeze", rays.thread(found(node, "raylet")[0], thread))


@contextmanager
def cpu_starved(_):
    """Each spinner has a session of its own, since the kernel may share the CPU by session."""
    spin = python("import signal\nsignal.alarm(120)\nwhile True: pass")
    with contextlib.ExitStack() as stack:
        for _ in range(8 * len(os.sched_getaffinity(0))):
            stack.enter_context(running(*spin, start_new_session=True))
        yield


@contextmanager
def raylet_busy(cluster):
    """Its main thread gets a burst of tasks, and only what a spinning task leaves of one core."""
    [raylet], cores = found(cluster.worker, "raylet"), os.sched_getaffinity(0)

    def schedule(tid, policy, cores):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(tid, policy, os.sched_param(0))
            os.sched_setaffinity(tid, cores)

    burst = Driver(cluster, "burst")
    burst.start(cluster.worker, stdin=subprocess.PIPE)
    try:
        wait_for(burst.step.exists, 60, burst.log.read_text)
        schedule(burst.last_pid(), os.SCHED_OTHER, {max(cores)})
        schedule(raylet, os.SCHED_IDLE, {max(cores)})
        os.write(burst.process.stdin.fileno(), b"\n")
        yield
    finally:
        for process in cluster.worker.processes():  # What it started meanwhile has inherited both.
            with contextlib.suppress(psutil.NoSuchProcess):
                for thread in process.threads():
                    schedule(thread.id, os.SCHED_OTHER, cores)
        burst.stop()


@contextmanager
def disk_frozen(node):
    run("fsfreeze", "--freeze", node.disk)
    try:
        yield
    finally:
        run("fsfreeze", "--unfreeze", node.disk)


@contextmanager
def disk_full(node):
    with open(node.disk / "filler", "wb") as filler:
        os.unlink(filler.name)
        size = 0
        for block in (2**26, 2**20, 2**12):
            with contextlib.suppress(OSError):
                while size < 2**30:
                    os.posix_fallocate(filler.fileno(), size, block)
                    size += block
        yield


@contextmanager
def shared_memory_full(_):
    """This /dev/shm is the one that `isolate` has mounted."""
    usage = shutil.disk_usage("/dev/shm")
    run("mount", "--no-mtab", "-o", f"remount,size={usage.used + 4096}", "/dev/shm")
    try:
        yield
    finally:
        run("mount", "--no-mtab", "-o", f"remount,size={usage.total}", "/dev/shm")


@contextmanager
def token_replaced(cluster):
    for node in (cluster.head, cluster.worker):
        node.token_file.write_text(secrets.token_hex(32))
    try:
        yield
    finally:
        for node in (cluster.head, cluster.worker):
            node.token_file.write_text(cluster.token)


@contextmanager
def slow_working_dir(cluster):
    """A job's working_dir trickles in until the disturbance ends. The job must then run."""
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
        files.writestr("app/main.py", "#" * 10_000)
    data, hurry = archive.getvalue(), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                for start in range(0, len(data), 50):
                    self.wfile.write(data[start : start + 50])
                    hurry.wait(1)

        def log_message(self, *_):
            pass

    def status():
        with contextlib.suppress(OSError):
            return cluster.jobs(name)["status"]

    name = secrets.token_hex(4)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        job = {
            "submission_id": name,
            "entrypoint": f"{PYTHON} main.py",
            "runtime_env": {"working_dir": f"http://127.0.0.1:{server.server_port}/{name}.zip"},
        }
        try:
            cluster.jobs("", job)
            yield
            hurry.set()
            until = time.monotonic() + RECOVERY_TIMEOUT
            while (last := status()) not in ("SUCCEEDED", "FAILED") and time.monotonic() < until:
                time.sleep(0.5)
            if last != "SUCCEEDED":
                cluster.losses["slow-job"] = f"it is {last}"
        finally:
            server.shutdown()


@contextmanager
def firewall(*rules):
    """In the network namespace that `isolate` has made."""
    table = f"ip t{secrets.token_hex(4)}"
    chain = "\n".join(["type filter hook output priority 0", *rules])
    run("nft", "-f", "-", input=f"table {table} {{\nchain out {{\n{chain}\n}}\n}}\n")
    try:
        yield
    finally:
        run("nft", f"delete table {table}")


def partitioned(cluster, node):
    others = ", ".join(other.ip for other in cluster.nodes if other is not node)
    return firewall(
        f"meta skgid {node.group} ip daddr {{ {others} }} drop",
        f"meta skgid != {node.group} ip daddr {node.ip} drop",
    )


def gcs_refused(cluster):
    return firewall(f"meta skgid {cluster.worker.group} tcp dport 6379 reject with tcp reset")


def port_scan(cluster):
    """Ask each port that the head and the worker node listen on for a web page."""
    ours = {process.pid for node in (cluster.head, cluster.worker) for process in node.processes()}
    for port in psutil.net_connections("tcp"):
        if port.status == psutil.CONN_LISTEN and port.pid in ours:
            host = "127.0.0.1" if port.laddr.ip in ("::", "0.0.0.0") else port.laddr.ip
            address = host, port.laddr.port
            with contextlib.suppress(OSError), socket.create_connection(address, 1) as link:
                link.sendall(b"GET /robots.txt HTTP/1.0\r\n\r\n")


def logs_truncated(cluster):
    for node in (cluster.head, cluster.worker):
        for log in [*node.temp.glob("session_2*/logs/*.*"), *node.node.state.rglob("*.log")]:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                os.truncate(log, 0)


def daemons(*nodes):
    return [pid for node in nodes for pid in node.own_pids("daemon")]


@contextmanager
def out_of_descriptors(node):
    """Without CAP_SYS_RESOURCE, only a process with the same group may change its limits."""

    def prlimit(pid, *words, check=True):
        argv = ["prlimit", f"--pid={pid}", "--raw", "--noheadings", "--output=SOFT", *words]
        return subprocess.run(argv, group=node.group, check=check, text=True, capture_output=True)

    with contextlib.ExitStack() as stack:
        for pid in daemons(node):
            usual = prlimit(pid, "--nofile").stdout.strip()
            prlimit(pid, "--nofile=3:")
            stack.callback(prlimit, pid, f"--nofile={usual}:", check=False)
        yield


def upgrade(cluster):
    for node in (cluster.head, cluster.worker):
        node.nodectl("upgrade")


def reload_with_retention(cluster):
    for node in (cluster.worker, cluster.head):
        node.configure(retention=f"{7 + secrets.randbelow(1000)}d")
        node.nodectl("reload", code=None)


def worker_killed(cluster):
    """Serve's replica, as the kernel would when memory runs out."""
    kill(Driver(cluster, "serve").last_pid())


def head_raylet_restarted(cluster):
    """nodectl may refuse. Either way, the autoscaler gets time to look at the head twice."""
    cluster.head.nodectl("restart", "ray.raylet", "--grace-period=6s", code=None)


def temp_emptied(node):
    for path in node.temp.iterdir():
        run("rm", "-rf", path)


def temp_aged(node):
    """What systemd does to /tmp after ten days, here after five seconds."""
    (rule := node.home / "age.conf").write_text(f"d {node.temp} - - - 5s\n")
    run("systemd-tmpfiles", "--clean", rule)


D = Disturbance
# The disturbances of one window happen together, so they must not hide each other's effects.
# The GCS gives up a raylet that is stopped for 50 s, and a raylet a GCS that is gone for 60 s.
# A partition of 20 s breaks calls in flight, and that ends a Tune trial under plain Ray too.
WINDOWS = [
    [
        D("raylet-paused", 40, lambda c: paused(c.worker, "raylet")),
        D("helpers-paused", 40, lambda c: paused(c.head, "dashboard", "autoscaler", "log-monitor")),
    ],
    [D("raylet-busy", 60, raylet_busy), D("slow-working-dir", 65, slow_working_dir)],
    [
        D("disk-frozen", 55, lambda c: disk_frozen(c.worker)),
        D("head-raylet-paused", 40, lambda c: paused(c.head, "raylet")),
    ],
    [
        D("agents-paused", 45, lambda c: paused(c.worker, "agents")),
        D("daemon-out-of-descriptors", 45, lambda c: out_of_descriptors(c.head)),
    ],
    [D("token-replaced", 45, token_replaced)],
    [
        D("debugger-attached", 40, lambda c: traced(c.worker)),
        D("store-frozen", 40, lambda c: traced(c.head, "store.io")),
    ],
    [D("gcs-paused", 40, lambda c: paused(c.head, "gcs"))],
    [D("all-paused", 35, lambda c: machines_paused(*c.nodes))],
    [D("worker-node-paused", 15, lambda c: machines_paused(c.worker))],
    [D("partition", 10, lambda c: partitioned(c, c.worker))],
    [D("gcs-refused", 10, gcs_refused)],
    [D("cpu-starved", 15, cpu_starved)],
    [
        D("head-disk-frozen", 15, lambda c: disk_frozen(c.head)),
        # A worker dies when its log needs a new block. If the next one dies before it has
        # registered, the raylet waits 60 s for it (`worker_register_timeout_seconds`).
        D("disk-full", 15, lambda c: disk_full(c.worker), recovery=60 + RECOVERY_TIMEOUT),
        D("shared-memory-full", 15, shared_memory_full, chaos=False),
    ],
    [
        D("port-scan", 0, port_scan),
        D("logs-truncated", 0, logs_truncated),
        D("daemon-killed", 3, lambda c: kill(*daemons(c.head, c.worker))),
    ],
    [D("upgrade", 0, upgrade)],
    [D("reload-retention", 0, reload_with_retention)],
    [D("worker-killed", 0, worker_killed, chaos=False)],
    [
        D(
            "restart-head-raylet",
            11,
            head_raylet_restarted,
            chaos=False,
            costs=("head-actor", "serve", "requests"),
        )
    ],
    [
        D("temp-emptied", 45, lambda c: temp_emptied(c.head), chaos=False, spoils=True),
        D("temp-aged", 0, lambda c: temp_aged(c.worker), chaos=False, spoils=True),
        D(
            "start-folder-removed",
            0,
            lambda c: c.worker.start_folder.rmdir(),
            chaos=False,
            spoils=True,
        ),
        D(
            "dashboard-killed",
            0,
            lambda c: kill(*found(c.head, "dashboard")),
            chaos=False,
            spoils=True,
        ),
    ],
]
