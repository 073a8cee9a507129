"""Random starts, stops, upgrades, kills, freezes and shortages. Most do not wait for the last.

The seed fixes the steps, though not their timing. `make chaos` runs many more of them.
"""

import collections
import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import faults
from harness import NODECTL, TOOLS, kill, strangers, wait_for
from nodectl.client import NodectlError
from nodectl.linux import procfs

MOST_BYSTANDERS = 8
MOST_REQUESTS = 4
LONGEST_FAULT = 15
LONGEST_STEP = LONGEST_FAULT + 25
TRACEBACK = re.compile(r"(Traceback .*\n( .*\n)*.*\n(\n.* exception.*:\n\n)?)+")
OURS = {
    "keeper": "nodectl-keeper",
    "warden": "nodectl-warden",
    "daemon": "nodectl-daemon",
    "launcher": "nodectl-launch",
}
# Steps are dealt like cards, so that even a short run has each kind. One that ends the daemon is
# rare, since the next daemon takes as long to load as many other steps.
DECK = {
    "stop_node": 2,
    "begin_stop": 2,
    "signal_launcher": 2,
    "upgrade": 1,
    "upgrade_from_release": 1,
    "start_service": 30,
    "stop_service": 15,
    "restart_service": 20,
    "reload": 20,
    "kill_service": 40,
    "kill_keeper": 25,
    "kill_warden": 15,
    "kill_daemon": 4,
    "kill_launcher": 2,
    "kill_all_ours": 1,
    "freeze": 30,
    "take_descriptors": 15,
    "take_inodes": 8,
    "settle": 4,
}
STEPS = int(os.environ.get("CHAOS_STEPS", sum(DECK.values())))
SEED = int(os.environ.get("CHAOS_SEED", "1"))


class Chaos:
    def __init__(self, node, release, seed):
        self.node = node
        self.release = release
        self.random = random.Random(seed)
        self.deck = []
        self.faults = faults.Faults()
        self.operators = ThreadPoolExecutor(MOST_REQUESTS)
        self.requests = collections.deque()
        self.bystanders = collections.deque()
        self.stops = []
        self.foreground = None
        self.may_drop = False
        """Whether the logs may have gaps, since their disk has been full."""
        self.lines = 0
        self.taken = collections.deque(maxlen=30)
        self.seconds = collections.Counter()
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
        probe = {"exec": ["true"], "interval": 0.2, "timeout": 5, "failures": 1}
        self.node.configure(
            db=counter("db", stop=hooked),
            api=counter(
                "api.${NODECTL_REPLICA}", after=["db"], replicas=replicas, env={"V": version}
            ),
            extra=counter("extra", live=probe) if extra else None,
        )

    def step(self):
        if not self.deck:
            self.deck = self.random.sample(list(DECK), sum(DECK.values()), counts=DECK.values())
        action = self.deck.pop()
        # A step draws from its own generator, so what it finds cannot change the later steps.
        draw = random.Random(self.random.random())
        if draw.random() < 0.4 and not self.ours("launcher"):  # Most steps should meet a live node.
            self.take("start_node", draw)
        self.take(action, draw)
        time.sleep(draw.choice([0, 0, 0, 0.002, 0.01, 0.03, 0.15]))
        assert not (self.node.folder / "duplicates").exists()
        assert all(bystander.poll() is None for bystander in self.bystanders)

    def take(self, action, draw):
        self.taken.append(action)
        began = time.monotonic()
        getattr(self, action)(draw)
        self.seconds[action] += (took := time.monotonic() - began)
        assert took < LONGEST_STEP, f"{action} took {took:.0f}s"

    # What an operator does to the node

    def start_node(self, draw):
        words = draw.choice([["start"], ["start"], ["run"], ["run", "--", "sleep", "600"]])
        if words == ["start"]:
            self.node("start", "--no-wait", code=None)
            return
        self.finish_run()
        with open(self.node.folder / "run.log", "a") as log:
            streams = {"stdout": subprocess.DEVNULL, "stderr": log}
            run = self.foreground = self.node.spawn("run", "--no-wait", *words[1:], **streams)
        wait_for(lambda: run.poll() is not None or run.pid in self.ours("launcher"), 60)

    def finish_run(self):
        if run := self.foreground:
            self.foreground = None
            run.wait(20)

    def stop_node(self, draw):
        """With the faults still in place."""
        self.finish_stops()
        stopped = self.node("stop", *draw.choice([[], ["--force"], ["-g", "0.3"]]), code=None)
        self.check_stop(stopped.returncode, stopped.stdout + stopped.stderr)
        assert not [argv for argv in self.others().values() if "counter.py" in str(argv)]
        self.calm_down()
        self.finish_run()
        wait_for(lambda: not self.others(), 5, self.others)
        for cgroup in self.node.cgroups():  # A launcher that is killed can leave an empty one.
            cgroup.rmdir()
        self.check_logs()
        self.check_history()
        self.check_crashes()

    def begin_stop(self, draw):
        self.stops.append(self.node.spawn("stop", stderr=subprocess.STDOUT))

    def finish_stops(self):
        while self.stops:
            stopping = self.stops.pop()
            said = stopping.communicate(timeout=120)[0]
            self.check_stop(stopping.returncode, said)

    def signal_launcher(self, draw):
        for launcher in self.identities("launcher"):
            procfs.send_signal(launcher, draw.choice([signal.SIGTERM, signal.SIGHUP]))

    def upgrade(self, draw):
        self.request(self.node, "upgrade", code=None)

    def upgrade_from_release(self, draw):
        """Today's code takes over, and the release's keepers then meet the steps that follow."""
        self.stop_node(draw)
        self.node.program = self.release
        self.node("start")
        self.node.program = NODECTL
        before = self.node.pids(role="leader")
        if draw.random() < 0.7:
            self.node("upgrade")
        else:
            kill(*self.ours("launcher", "daemon"))
            self.node("start")
        assert self.node.pids(role="leader") == before

    # What an operator does to its services

    def request(self, call, *arguments, **options):
        """Make a request, and wait only if too many are unanswered."""
        self.finish_requests(leave=MOST_REQUESTS - 1)
        self.requests.append(self.operators.submit(call, *arguments, **options))

    def finish_requests(self, leave=0):
        while len(self.requests) > leave:
            with contextlib.suppress(NodectlError):  # The node may be down, or going down.
                self.requests.popleft().result(LONGEST_STEP)

    def start_service(self, draw):
        name = draw.choice(["db", "api", "api.0", "extra"])
        self.request(self.node.client.start, name, wait=False)

    def stop_service(self, draw):
        name = draw.choice(["db", "api", "api.0"])
        self.request(self.node.client.stop, name, force=draw.random() < 0.5)

    def restart_service(self, draw):
        names = draw.choice([[], ["db"], ["api"], ["api.0"]])
        self.request(self.node.client.restart, *names, wait=False)

    def reload(self, draw):
        self.configure(draw.randint(1, 3), draw.random() < 0.5, draw.randint(0, 1))
        self.request(self.node.client.reload, wait=False)

    # What befalls a node

    def kill_service(self, draw):
        # With no keeper and no launcher, what is in a run's pipe goes with its last process.
        children = procfs.by_parent(procfs.scan())
        kept = [process for pid in self.ours("keeper") for process in procfs.below(pid, children)]
        # A probe that is killed has failed, and `check_history` would take that for our fault.
        self.kill_one(draw, [p.pid for p in kept if p.name not in ("true", OURS["keeper"])])

    def kill_keeper(self, draw):
        self.kill_one(draw, self.ours("keeper"))

    def kill_warden(self, draw):
        self.kill_one(draw, self.ours("warden"))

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

    def freeze(self, draw):
        """Mostly for a moment, and now and then for longer than nodectl waits for that part."""
        role = draw.choice(list(OURS))
        seconds = draw.choice([0.02, 0.1, 0.3]) if draw.random() < 0.98 else LONGEST_FAULT
        if victims := self.identities(role):
            freeze = draw.choice([faults.stopped, faults.traced])
            self.faults.begin(freeze(draw.choice(victims)), seconds)

    def take_descriptors(self, draw):
        # A service has its keeper's name until it calls exec, and is not to be starved.
        keepers, found = self.ours("keeper"), self.identities(draw.choice(list(OURS)))
        if victims := [p.identity for p in map(procfs.find, found) if p and p.ppid not in keepers]:
            shortage = faults.few_descriptors(draw.choice(victims), spare=draw.randint(0, 3))
            self.faults.begin(shortage, draw.choice([0.05, 0.2, 0.6]), kind="descriptors")

    def take_inodes(self, draw):
        self.may_drop = True
        shortage = faults.no_inodes(self.node.state.parent)
        self.faults.begin(shortage, draw.choice([0.05, 0.2, 0.6]), kind="inodes")

    def calm_down(self):
        self.faults.end()
        self.finish_requests()

    # What must hold

    def others(self):
        spared = {bystander.pid for bystander in self.bystanders}
        return {pid: argv for pid, argv in strangers().items() if pid not in spared}

    def identities(self, *roles):
        names = {OURS[role] for role in roles}
        return [p.identity for p in procfs.scan() if p.alive and p.name in names]

    def ours(self, *roles):
        return [pid for pid, _ in self.identities(*roles)]

    def descriptors(self):
        pids = self.node.status()["pids"]
        own = [pids["launcher"], pids["daemon"], *self.ours("warden")]
        return [psutil.Process(pid).num_fds() for pid in own]

    def check_stop(self, code, said):
        unprovable = self.node.env["NODECTL_CONTAINMENT"] == "keeper" and "NOT PROVED" in said
        assert code == 0 or (code == 4 and unprovable and "SURVIVED" not in said), said

    def settle(self, draw):
        """The node comes up whole, and has no process or descriptor that it should not have."""
        self.calm_down()
        self.finish_stops()
        # An earlier step may have yet to take effect, as when a keeper's death was not yet seen.
        assert not self.fails_to_start() or not (why := self.fails_to_start()), why
        client = self.node.client
        names = [service["name"] for service in client.status()["services"]]
        wait_for(lambda: set(self.others()) == set(self.node.pids()), describe=self.others)
        if "command" not in names:  # A COMMAND is one more run than we have counted with.
            wait_for(
                lambda: all(map(int.__le__, self.descriptors(), self.most_descriptors)),
                describe=lambda: (self.descriptors(), self.most_descriptors),
            )
        wait_for(lambda: not client.status()["degraded"], describe=client.status)

    def fails_to_start(self):
        """Start every service, and return what went wrong."""
        client = self.node.client
        self.node("start", "--no-wait", code=None)
        try:
            # A reload fails if what it restarts needs a stopped service.
            results = [client.start("db"), client.reload()]
            results.append(client.start(*[each["name"] for each in client.status()["services"]]))
        except NodectlError as error:
            return [error]
        return [result for result in results if result["code"]]

    def check_logs(self):
        """Every line that a run knows it wrote is in the log, once and in order."""
        logged = collections.defaultdict(list)
        for name in ("db", "api.0", "api.1", "api.2", "extra"):
            for line in self.node.log(name).splitlines(keepends=True):
                if whole := re.fullmatch(r"(\w{12}) (\d+)\n", line):
                    logged[f"{name}@{whole[1]}"].append(int(whole[2]))
                assert whole or self.may_drop, line  # A gap can begin within a line.
        for progress in (self.node.folder / "progress").iterdir():
            numbers, written = logged[progress.name], int(progress.read_text() or 0)
            if self.may_drop:
                assert numbers == sorted(set(numbers)), progress.name
            else:
                assert numbers == list(range(len(numbers))), progress.name
                assert written <= len(numbers), progress.name
            assert len(numbers) <= written + 1, progress.name
            progress.unlink()
        self.lines += sum(map(len, logged.values()))
        self.may_drop = False
        shutil.rmtree(self.node.state / "logs", ignore_errors=True)  # Or each check takes longer.

    def check_history(self):
        """No service was ended for a probe that nodectl could not make."""
        exits = self.node.events("exit")
        assert not [end for end in exits if "unresponsive" in str(end)]

    def check_crashes(self):
        """A part of nodectl that gets no descriptor may die, and be replaced. Nothing else may."""
        for log in (self.node.folder / "run.log", self.node.state / "nodectl.log"):
            if log.exists():
                for crash in TRACEBACK.finditer(log.read_text()):
                    assert "Too many open files" in crash[0], crash[0]
                log.unlink()

    def close(self):
        self.faults.end()
        self.operators.shutdown()
        for bystander in self.bystanders:
            with bystander:
                bystander.kill()


@pytest.fixture
def small_disk(folder):
    """Puts the nodes' state on a file system whose inodes can be taken away."""
    with faults.tmpfs(folder / "state"):
        yield


@pytest.mark.slow
def test_chaos_finds_nothing(small_disk, contained, release):
    with contextlib.closing(Chaos(contained, release, SEED)) as chaos:
        try:
            for step in range(STEPS):  # noqa: B007 - the message has it
                chaos.step()
            chaos.take("settle", chaos.random)
            chaos.take("stop_node", chaos.random)
        except BaseException:
            print(f"seed {SEED} failed at step {step + 1}, the last of:", *chaos.taken)
            print(subprocess.getoutput("ps -eo pid,ppid,stat,wchan:20,etimes,comm"))
            print(contained("events", "-n", "40", code=None).stdout, contained.own_log()[-4000:])
            print(subprocess.getoutput(f"grep -v ' | ' {contained.folder}/run.log | tail -n 30"))
            raise
    print(f"seed {SEED}: {STEPS} steps, {chaos.lines} lines of log checked; the longest were")
    print(*(f"{action} {seconds:.0f}s" for action, seconds in chaos.seconds.most_common(8)))
    assert chaos.lines
