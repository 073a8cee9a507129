"""Random starts, stops, reloads and kills, most of which do not wait for the one before.

The seed fixes the steps, though not their timing. `make chaos` runs many more of them.
"""

import collections
import contextlib
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from harness import TOOLS, kill, strangers, wait_for
from nodectl.client import NodectlError
from nodectl.host import procfs

STEPS = int(os.environ.get("CHAOS_STEPS", "100"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
MOST_BYSTANDERS = 8
OURS = {
    "keeper": "nodectl-keeper",
    "warden": "nodectl-warden",
    "daemon": "nodectl-daemon",
    "launcher": "nodectl-launch",
}
WEIGHTS = {
    "start_node": 6,
    "stop_node": 2,
    "begin_stop": 2,
    "start_service": 6,
    "stop_service": 6,
    "restart_service": 6,
    "reload": 6,
    "kill_service": 10,
    "kill_keeper": 8,
    "kill_daemon": 4,
    "kill_launcher": 2,
    "kill_all_ours": 1,
    "settle": 5,
}


class Chaos:
    def __init__(self, node, seed):
        self.node = node
        self.random = random.Random(seed)
        self.bystanders = collections.deque()
        self.stops = []
        self.lines = 0
        (node.folder / "progress").mkdir()
        self.configure(replicas=3, extra=True, version=0)
        node("start")
        self.most_descriptors = self.descriptors()

    def configure(self, replicas, extra, version):
        def counter(name, **table):
            return {
                "command": [sys.executable, "-IS", TOOLS / "counter.py", name],
                "backoff": {"first": "10ms", "max": "50ms"},
                "stop": {"timeout": 0.2},
                "log": {"size": "16KiB", "total": "1GiB"},
                **table,
            }

        hooked = {"timeout": 0.2, "drain": ["sleep", "0.1"]}
        self.node.configure(
            db=counter("db", stop=hooked),
            api=counter(
                "api.${NODECTL_REPLICA}", after=["db"], replicas=replicas, env={"V": version}
            ),
            extra=counter("extra", live={"exec": ["true"], "interval": 0.2}) if extra else None,
        )

    def step(self):
        [action] = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
        # A step draws from its own generator, so what it finds cannot change the later steps.
        draw = random.Random(self.random.random())
        if draw.random() < 0.4 and not self.ours("launcher"):  # Most steps should meet a live node.
            self.start_node(draw)
        with contextlib.suppress(NodectlError):  # The node may be down, or going down.
            getattr(self, action)(draw)
        time.sleep(draw.choice([0, 0, 0.01, 0.05, 0.3]))
        assert not (self.node.folder / "duplicates").exists()
        assert all(bystander.poll() is None for bystander in self.bystanders)
        return action

    # What an operator does

    def start_node(self, draw):
        self.node("start", "--no-wait", code=None)

    def stop_node(self, draw):
        self.finish_stops()
        stopped = self.node("stop", *draw.choice([[], ["--force"], ["-g", "0.3"]]), code=None)
        self.check_stop(stopped.returncode, stopped.stdout + stopped.stderr)
        assert not self.others()
        self.check_logs()

    def begin_stop(self, draw):
        self.stops.append(self.node.spawn("stop", stderr=subprocess.STDOUT))

    def finish_stops(self):
        while self.stops:
            stopping = self.stops.pop()
            said = stopping.communicate(timeout=120)[0]
            self.check_stop(stopping.returncode, said)

    def start_service(self, draw):
        self.node.client.start(draw.choice(["db", "api", "api.0", "extra"]), wait=False)

    def stop_service(self, draw):
        self.node.client.stop(draw.choice(["db", "api", "api.0"]), force=draw.random() < 0.5)

    def restart_service(self, draw):
        self.node.client.restart(*draw.choice([[], ["db"], ["api"], ["api.0"]]), wait=False)

    def reload(self, draw):
        self.configure(draw.randint(1, 3), draw.random() < 0.5, draw.randint(0, 1))
        self.node.client.reload(wait=False)

    # What befalls a node

    def kill_service(self, draw):
        # With no keeper and no launcher, what is in a run's pipe goes with its last process.
        children = procfs.by_parent(procfs.scan())
        kept = [process for pid in self.ours("keeper") for process in procfs.below(pid, children)]
        self.kill_one(draw, [process.pid for process in kept])

    def kill_keeper(self, draw):
        self.kill_one(draw, self.ours("keeper"))

    def kill_daemon(self, draw):
        self.kill_one(draw, self.ours("daemon"))

    def kill_launcher(self, draw):
        self.kill_one(draw, self.ours("launcher"))

    def kill_all_ours(self, draw):
        kill(*self.ours(*OURS))

    def kill_one(self, draw, pids):
        if pids:
            kill(pid := draw.choice(pids))
            self.add_bystander(pid)

    def add_bystander(self, pid):
        """With the PID of what has just died, if it has been reaped and no fork comes between."""
        if len(self.bystanders) == MOST_BYSTANDERS:
            with self.bystanders.popleft() as oldest:
                oldest.kill()
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
        self.bystanders.append(subprocess.Popen(["sleep", "3600"], start_new_session=True))

    # What must hold

    def others(self):
        spared = {bystander.pid for bystander in self.bystanders}
        return {pid: argv for pid, argv in strangers().items() if pid not in spared}

    def ours(self, *roles):
        names = {OURS[role] for role in roles}
        return [p.pid for p in psutil.process_iter(["name"]) if p.info["name"] in names]

    def descriptors(self):
        return [psutil.Process(pid).num_fds() for pid in self.node.status()["pids"].values()]

    def check_stop(self, code, said):
        unprovable = self.node.env["NODECTL_CONTAINMENT"] == "keeper" and "NOT PROVED" in said
        assert code == 0 or (code == 4 and unprovable and "SURVIVED" not in said), said

    def settle(self, draw):
        """The node comes up whole, and has no process or descriptor that it should not have."""
        self.finish_stops()
        self.node("start", "--no-wait")
        self.node("start", "db")  # A reload fails if what it restarts needs a stopped service.
        self.node("reload")
        self.node("start", *[service["name"] for service in self.node.status()["services"]])
        wait_for(lambda: set(self.others()) == set(self.node.pids()), describe=self.others)
        wait_for(
            lambda: all(map(int.__le__, self.descriptors(), self.most_descriptors)),
            describe=lambda: (self.descriptors(), self.most_descriptors),
        )

    def check_logs(self):
        """Every line that a run knows it wrote is in the log, once and in order."""
        logged = collections.defaultdict(list)
        for name in ("db", "api.0", "api.1", "api.2", "extra"):
            for line in self.node.log(name).splitlines():
                run, number = line.split()
                logged[f"{name}@{run}"].append(int(number))
        for progress in (self.node.folder / "progress").iterdir():
            numbers, written = logged[progress.name], int(progress.read_text() or 0)
            assert numbers == list(range(len(numbers))), progress.name
            assert written <= len(numbers) <= written + 1, progress.name
        self.lines = sum(map(len, logged.values()))

    def close(self):
        for bystander in self.bystanders:
            with bystander:
                bystander.kill()


@pytest.mark.slow
def test_chaos_finds_nothing(contained):
    done = []
    with contextlib.closing(Chaos(contained, SEED)) as chaos:
        try:
            done.extend(chaos.step() for _ in range(STEPS))
            chaos.settle(chaos.random)
            chaos.stop_node(chaos.random)
        except BaseException:
            print(f"seed {SEED} failed at step {len(done) + 1}, after", *done[-12:])
            print(contained("events", "-n", "60").stdout)
            raise
    print(f"seed {SEED}: {len(done)} steps, {chaos.lines} lines of log checked")
    assert chaos.lines
