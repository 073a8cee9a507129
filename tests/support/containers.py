"""Real containers under runc, with this installation mounted at its own path."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from harness import BIN, ROOT, TOOLS, wait_for

IMAGE = ROOT / ".container-root"
SHARED = "/mnt"
"""Where the test's folder is inside."""
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SMALL = ["--num-cpus=1", "--object-store-memory=100000000"]
# A task that runs until the test makes the file `go`.
SLOW_TASK = f"""
import pathlib, time, ray
def task(folder=pathlib.Path({SHARED!r})):
    (folder / "began").touch()
    deadline = time.monotonic() + 120
    while not (folder / "go").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    (folder / "finished").touch()
ray.init("auto")
ray.get(ray.remote(task).remote())
"""


class Container:
    def __init__(
        self, folder, *args, env=None, uid=0, read_only=False, cgroupfs="ro", binds=(), name="test"
    ):
        self.folder = folder
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        self._children = []
        ours = {str(ROOT), sys.prefix, sys.base_prefix} - {"/usr"}
        settings = {
            "args": args,
            "env": {"PATH": f"{SYSTEM_PATH}:{BIN}", **(env or {})},
            "uid": uid,
            "read_only": read_only,
            "cgroupfs": cgroupfs,
            "binds": [
                *([path, path, "ro"] for path in sorted(ours)),
                [folder, SHARED, "rw"],
                *([host, inside, "rw"] for host, inside in binds),
            ],
        }
        argv = [TOOLS / "with-container", IMAGE, json.dumps(settings, default=str)]
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        self._runtime = wait_for(self._find_runtime, 60, self.output)
        self.wait_for(lambda: '"running"' in self.runc("state", "test").stdout)

    def _find_runtime(self):
        assert self.process.poll() is None, self.output()
        with contextlib.suppress(psutil.NoSuchProcess):
            below = psutil.Process(self.process.pid).children(recursive=True)
            return next((p.pid for p in below if p.cmdline()[:2] == ["runc", "run"]), None)

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def output(self):
        return self.stdout + self.stderr

    def _runc(self, *words):
        cgroup = f"/proc/{self._runtime}/root/sys/fs/cgroup/runtime/cgroup.procs"
        join = ["sh", "-c", 'echo 0 >"$0" && exec "$@"', cgroup]
        enter = ["nsenter", f"--target={self._runtime}", "--pid", "--mount", "--net", "--cgroup"]
        return [*join, *enter, "env", "-i", f"PATH={SYSTEM_PATH}", "runc", *map(str, words)]

    def runc(self, *words):
        return subprocess.run(
            self._runc(*words),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
            check=False,
        )

    def exec(self, *argv, code=0, uid=None):
        """As `docker exec`. The command must exit with `code` unless that is None."""
        done = self.runc("exec", *self._as(uid), "test", *argv)
        said = f"{argv} exited {done.returncode}\n{done.stdout}{done.stderr}{self.output()}"
        assert code in (None, done.returncode), said
        return done

    def spawn(self, *argv, uid=None):
        """Begin an `exec`, with both its outputs in one pipe."""
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        argv = self._runc("exec", *self._as(uid), "test", *argv)
        self._children.append(subprocess.Popen(argv, text=True, **streams))
        return self._children[-1]

    @staticmethod
    def _as(uid):
        return [] if uid is None else [f"--user={uid}:{uid}"]

    def status(self, *words, uid=None):
        done = self.exec("nodectl", "status", "--json", *words, code=None, uid=uid)
        return json.loads(done.stdout or '{"ready": false, "services": []}')

    def wait_for(self, condition, seconds=180):
        def check():
            assert self.process.poll() is None, self.output()
            return condition()

        return wait_for(check, seconds, self.output)

    def await_ready(self, *words):
        self.wait_for(lambda: self.status(*words)["ready"])

    def begin_task(self, uid=None):
        driver = self.spawn(BIN / "python", "-c", SLOW_TASK, uid=uid)
        self.wait_for(lambda: (self.folder / "began").exists() or driver.poll() is not None)
        assert driver.poll() is None, driver.stdout.read()

    def ends_with(self, code):
        assert self.process.wait(120) == code, self.output()
        assert "Traceback" not in self.output(), self.output()

    def close(self):
        if self.process.poll() is None:
            self.runc("kill", "test", "KILL")
            self.process.wait(60)
        for child in self._children:
            with child:
                child.kill()


def write(path, text, mode=0o644):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    os.chmod(path, mode)
