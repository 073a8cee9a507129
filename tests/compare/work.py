"""The work on a cluster, and what has become of each piece of it."""

import contextlib
import os
import secrets
import shlex
import signal
import time
from typing import NamedTuple

import rays
from compare.cluster import HERE, START_TIMEOUT
from harness import BIN, is_alive, wait_for

KEPT, RESTARTED, LOST = FATES = "kept", "restarted", "lost"
"""From best to worst. Work that Ray has restarted goes on, but without the state that it had."""
RECOVERY_TIMEOUT = 45
"""Work that takes no step for this long after a disturbance is lost."""
PYTHON = rays.RAY_BIN / "python"


class Fate(NamedTuple):
    kind: str
    reason: str = ""


class Driver:
    """One piece of drivers.py."""

    def __init__(self, cluster, name, uv=False):
        self.cluster, self.name, self.uv = cluster, name, uv
        self.folder = cluster.folder / "work"
        self.log, self.step = self.folder / f"{name}.log", self.folder / f"{name}.step"
        self.process = self.state = None
        self.project = self.folder / "project"
        self.project.mkdir(parents=True, exist_ok=True)

    def argv(self, node):
        uv = [BIN / "uv", "run", "--no-project", "--python", PYTHON, "python"]
        python = uv if self.uv else [PYTHON]
        return [*python, HERE / "drivers.py", self.name, rays.HEAD, node.ip, self.folder]

    def start(self, node=None, **options):
        node = node or self.cluster.drivers
        self.step.unlink(missing_ok=True)
        self.process = node.spawn(self.argv(node), self.log, cwd=self.project, **options)

    def stop(self):
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
        self.process = self.state = None

    def last_pid(self):
        """The process that took the last step."""
        return int(self.step.read_text().split()[0])

    def error(self):
        """Why the work has ended, if it has."""
        if self.process.poll() is None:
            return None
        lines = self.log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if "Error" in line and not line.startswith(" ")]
        return (errors or lines or ["the driver exited"])[-1].strip()[:200]

    def fate(self, since):
        """None until the work has ended, or has taken a step that began after `since`."""
        if error := self.error():
            return Fate(LOST, error)
        state, began = self.step.read_text().split() if self.step.exists() else (None, 0)
        if float(began) < since:
            return None
        before, self.state = self.state, state
        return Fate(KEPT if before in (None, state) else RESTARTED)


class Job(Driver):
    """A submitted job, whose driver is on the worker node."""

    id = None

    def start(self):
        self.step.unlink(missing_ok=True)
        self.id = secrets.token_hex(4)
        job = {
            "submission_id": self.id,
            "entrypoint": shlex.join(map(str, self.argv(self.cluster.worker))),
            "entrypoint_resources": {"worker": 1},
        }

        def is_submitted():
            with contextlib.suppress(OSError):
                return self.cluster.jobs("", job)
            with contextlib.suppress(OSError):
                return self.cluster.jobs(self.id)

        wait_for(is_submitted, 60, lambda: "the Jobs API takes no job")

    def stop(self):
        if self.state and is_alive(int(self.state)):
            os.kill(int(self.state), signal.SIGKILL)
        self.state = None

    def error(self):
        return "its driver has ended" if self.state and not is_alive(int(self.state)) else None

    def record(self):
        """The fate of the job's record, which must be there and true. None while it is not."""
        try:
            job = self.cluster.jobs(self.id)
        except OSError:
            return None
        if job["status"] == "RUNNING":
            return None if self.error() else Fate(KEPT)
        if "ENTRYPOINT" in str(job.get("error_type")) and "preempt" not in job["message"]:
            return Fate(LOST, "it blames the job's command")
        return Fate(KEPT) if self.error() else None


class Work:
    def __init__(self, cluster):
        self.cluster = cluster
        self.job = Job(cluster, "job")
        pieces = [
            *(Driver(cluster, name) for name in ("head-actor", "actor", "object", "new-task")),
            *(Driver(cluster, name) for name in ("tune", "serve")),
            *(Driver(cluster, name, uv=True) for name in ("task", "train")),
            *([Driver(cluster, "new-actors")] if cluster.durable else []),
            self.job,
        ]
        self.pieces = {piece.name: piece for piece in pieces}
        self.failed_requests = self.job.folder / "failed-requests"

    def start(self, names):
        """Start these pieces anew, and return once all work is under way."""
        for _ in range(3):  # On a busy machine, Serve gives up a proxy that is slow to start.
            for piece in (piece for name, piece in self.pieces.items() if name in names):
                piece.stop()
                piece.start()
            fates = self._await_steps(START_TIMEOUT)
            names = {name: fate.reason for name, fate in fates.items() if fate.kind == LOST}
            if not names.keys() & self.pieces.keys():
                break
        assert not names, f"work did not start: {names}"
        self.failed_requests.write_text("")

    def fates(self, timeout):
        """What has become of each piece since the last call."""
        time.sleep(2)  # A process that has just been continued may yet find that it must exit.
        fates = self._await_steps(timeout)
        if failed := self.failed_requests.read_text().splitlines():
            fates["requests"] = Fate(LOST, f"{len(failed)} failed, the first with: {failed[0]}")
            self.failed_requests.write_text("")
        if self.cluster.ended_machines.exists():
            fates["head-machine"] = Fate(LOST, "the autoscaler ended it")
        while self.cluster.losses:
            name, reason = self.cluster.losses.popitem()
            fates[name] = Fate(LOST, reason)
        return {name: fate for name, fate in fates.items() if fate.kind != KEPT}

    def _await_steps(self, timeout):
        since, fates = time.monotonic(), {}
        (self.job.folder / "asked").touch()
        asks = {name: piece.fate for name, piece in self.pieces.items()}
        asks["job-record"] = lambda _: self.job.record() if "job" in fates else None
        while len(fates) < len(asks) and time.monotonic() < since + timeout:
            fates |= {
                name: fate
                for name, ask in asks.items()
                if name not in fates and (fate := ask(since))
            }
            time.sleep(0.25)
        return dict.fromkeys(asks, Fate(LOST, f"no sign of it for {timeout}s")) | fates

    def stop(self):
        for piece in self.pieces.values():
            piece.stop()
