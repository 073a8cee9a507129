"""Drives the installed command, and looks at what it does from outside."""

import contextlib
import errno
import fcntl
import http.client
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from nodectl.client import Client
from nodectl.linux import cgroups, procfs

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "tests" / "tools"
BIN = Path(sys.executable).parent
NODECTL = str(BIN / "nodectl")
NOBODY = 65534
SLEEP = ["sleep", "300"]


def wait_for(condition, seconds=20, describe=None):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds}s in vain: {describe and describe()}"
        time.sleep(0.02)
    return value


def holds_for(condition, seconds):
    """For showing that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.05)


@contextlib.contextmanager
def taking(at_most, at_least=0):
    began = time.monotonic()
    yield
    assert at_least <= time.monotonic() - began <= at_most


@contextlib.contextmanager
def no_descriptors(pid):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def kill(*pids):
    """SIGKILL, all as if at once, and wait until they are dead."""
    victims = [process.identity for process in map(procfs.read, pids) if process]
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            procfs.send_signal(victim, signum)
    wait_for(lambda: not any(map(procfs.find, victims)))


def strangers():
    """The live processes in our PID namespace, beside this one and its ancestors."""
    ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    return {
        process.pid: process.info["cmdline"]
        for process in psutil.process_iter(["cmdline"])
        if process.pid not in ours and is_alive(process.pid)
    }


def free_port():
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return trial.getsockname()[1]


def is_real_root():
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[2] != "1"


def cgroup_trouble():
    try:
        cgroups.own()
    except cgroups.CgroupError as error:
        return str(error)
    return None


def open_up(*paths):
    """In our mount namespace alone, let other users reach paths below a closed folder."""
    paths = [path.resolve() for path in paths]
    for closed in sorted({p for path in paths for p in path.parents if not p.stat().st_mode & 1}):
        stand_in = tempfile.mkdtemp(dir=os.environ["HOME"])
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", stand_in], check=True)
        for name in {p.relative_to(closed).parts[0] for p in paths if closed in p.parents}:
            os.mkdir(f"{stand_in}/{name}")
            subprocess.run(["mount", "--rbind", closed / name, f"{stand_in}/{name}"], check=True)
        subprocess.run(["mount", "--no-mtab", "--move", stand_in, closed], check=True)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return json.dumps(value, default=str, ensure_ascii=False)


def python(code):
    return [sys.executable, "-u", "-c", code]


def shell(script):
    return {"command": script, "shell": True}


class Workload:
    """One of tools/workloads.py, and what it reports."""

    def __init__(self, folder, name):
        self.folder = folder / f"workload-{name}"
        self.folder.mkdir()
        self.folder.chmod(0o777)
        self.service = {
            "command": [sys.executable, str(TOOLS / "workloads.py"), name],
            "env": {"WORKLOAD_DIR": str(self.folder)},
            "stop": {"timeout": 1},
        }

    def reported(self, event):
        path = self.folder / "events"
        lines = path.read_text().splitlines() if path.exists() else []
        return [int(line.split()[1]) for line in lines if line.startswith(event)]

    def is_alive(self):
        """By a lock that all its processes share, which no change of PID can hide."""
        with open(self.folder / "alive") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


class Node:
    def __init__(self, folder, name, env=None, uid=None, program=NODECTL):
        self.name = name
        self.program = program
        self.folder = folder
        self.uid = uid
        self.config = folder / f"{name}.toml"
        self.env = {
            **os.environ,
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "HOME": str(folder),
            "RAY_TMPDIR": str(folder),
            "NODECTL_STATE_DIR": str(folder / "state"),
            "NODECTL_NAME": name,
            **(env or {}),
        }
        self.env = {key: value for key, value in self.env.items() if value is not None}
        self._children = []
        # Keeps a Ray dashboard from asking cloud metadata services where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")

    @property
    def state(self):
        return Path(self.env["NODECTL_STATE_DIR"]) / self.name

    @property
    def client(self):
        return Client(self.name, self.env["NODECTL_STATE_DIR"])

    def configure(self, text="", *, node=None, ray=None, **services):
        """Write the config: as text, or as tables. A service given as a list is its command."""
        tables = {"node": node, "ray": ray} | {
            f"services.{name}": {"command": table} if isinstance(table, list) else table
            for name, table in services.items()
        }
        for header, table in tables.items():
            if table is not None:
                keys = "".join(f"{key} = {toml(value)}\n" for key, value in table.items())
                text += f"[{header}]\n{keys}"
        self.config.write_text(text)
        self.env["NODECTL_CONFIG"] = str(self.config)

    def spawn(self, *words, under=(), **options):
        """Begin a command. `under` is a program that runs it."""
        user = {"user": self.uid, "group": self.uid, "extra_groups": []} if self.uid else {}
        defaults = {
            "env": self.env,
            "cwd": self.folder,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        argv = [*under, self.program, *map(str, words)]
        child = subprocess.Popen(argv, **defaults | user | options)
        self._children.append(child)
        return child

    def __call__(self, *words, code=0, input=None, timeout=150, **options):
        """Run a command, which must exit with `code` unless that is None."""
        child = self.spawn(*words, **options, **({"stdin": subprocess.PIPE} if input else {}))
        out, err = child.communicate(input, timeout)
        said = f"nodectl {words} exited {child.returncode}\n{out}{err}{self.own_log()}"
        assert code in (None, child.returncode), said
        assert "nodectl/cli" not in str(err), said
        return subprocess.CompletedProcess(words, child.returncode, out, err)

    def json(self, *words, code=0):
        return json.loads(self(*words, "--json", code=code).stdout)

    def start(self, *words, **tables):
        if tables:
            self.configure(**tables)
        return self("start", *words)

    def status(self):
        return self.client.status()

    def service(self, name):
        return next(service for service in self.status()["services"] if service["name"] == name)

    def wait(self, name, seconds=20, **expected):
        """Wait until a service has these values in `status`."""

        def matching():
            service = self.service(name)
            return service if expected.items() <= service.items() else None

        return wait_for(matching, seconds, lambda: (expected, self.service(name)))

    def pids(self, service=None, role=None):
        return [
            process["pid"]
            for process in self.client.processes(own=True)
            if service in (None, process["service"]) and role in (None, process["role"])
        ]

    def keeper(self, service):
        return psutil.Process(self.service(service)["pid"]).ppid()

    def events(self, kind=None, service=None):
        return [
            event
            for event in map(json.loads, self("events", "--json").stdout.splitlines())
            if kind in (None, event["kind"]) and service in (None, event["service"])
        ]

    def log(self, service):
        parts = sorted((self.state / "logs" / service).glob("*.log"))
        return b"".join(part.read_bytes() for part in parts).decode(errors="replace")

    def http(self, path, method="GET", **options):
        """The status and the body of an answer from the health port."""
        address = self.status()["endpoints"]["http"]
        with contextlib.closing(http.client.HTTPConnection(address, timeout=20)) as connection:
            connection.request(method, path, **options)
            answer = connection.getresponse()
            return answer.status, answer.read().decode()

    def own_log(self):
        with contextlib.suppress(OSError, KeyError):
            return (self.state / "nodectl.log").read_text()
        return ""

    def cgroups(self):
        return [] if cgroup_trouble() else list(Path(cgroups.own()).glob(f"nodectl-{self.name}-*"))

    def tear_down(self):
        try:
            self("stop", "--force")
        finally:
            for child in self._children:
                with child:
                    child.kill()


def remove_in_use(folder):
    """Removes a folder in which running programs may make a file meanwhile."""

    def is_removed():
        try:
            shutil.rmtree(folder)
        except OSError as error:
            assert error.errno in (errno.ENOTEMPTY, errno.ENOENT), error
            return not os.path.exists(folder)
        return True

    wait_for(is_removed)


@contextlib.contextmanager
def running(*argv, **options):
    """A process of the test's own, killed afterwards."""
    with subprocess.Popen(argv, text=True, **options) as child:
        try:
            yield child
        finally:
            child.kill()


@contextlib.contextmanager
def held(mode, tid):
    """See tools/hold.py."""
    with running(
        sys.executable, TOOLS / "hold.py", mode, str(tid), stdout=subprocess.PIPE
    ) as tracer:
        assert tracer.stdout.readline() == "held\n"
        yield
