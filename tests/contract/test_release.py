"""Today's code takes over a node of the last release, and opens what any release stored.

Each test starts its node with the release's own command, and then looks only through today's
command and `nodectl.client`. See `installs.RELEASES`.
"""

import collections
import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import installs
import rays
from harness import NODECTL, SLEEP, is_alive, kill, python, shell, strangers, wait_for
from nodectl import __version__
from nodectl.client import NodectlError
from nodectl.host.folder import Folder
from nodectl.store import state as stored_state

pytestmark = pytest.mark.slow

COUNTER = python(
    "import os, time\nfor n in range(100000): os.write(1, b'%d\\n' % n); time.sleep(0.005)"
)
CRASHES_ON_USR1 = shell("trap 'echo last words; exit 3' USR1; sleep 300 & wait")
NO_DIFFERENCE = {"added": [], "removed": [], "restarted": {}, "updated": {}, "ignored": []}
LASTING_ROLES = {"leader", "child", "gcs", "raylet", "agent", "autoscaler", "log-monitor"}


def passes_until(file):
    return {"exec": ["test", "!", "-e", file], "interval": 0.3, "timeout": 20, "failures": 2}


SERVICES = {
    "counter": COUNTER,
    "setup": {"command": ["echo", "set up"], "type": "oneshot"},
    "paused": {"command": SLEEP, "required": False},
    "crashed": CRASHES_ON_USR1,
    "probed": shell("rm -f hung; exec sleep 300")
    | {"ready": passes_until("unready"), "live": passes_until("hung")},
    "drained": {
        "command": SLEEP,
        "stop": {"drain": ["sh", "-c", "echo $NODECTL_PID $NODECTL_STOP_REASON >> drains"]},
    },
    # Sets many keys, so that a reload compares each with what the release stored.
    "tuned": {
        "command": SLEEP,
        "replicas": 2,
        "after": ["setup"],
        "required": False,
        "restart": "always",
        "backoff": {"first": "1s", "max": "1m", "reset": "5s", "limit": 9},
        "stop": {"signal": "HUP", "timeout": "7s", "drain_timeout": "8s"},
        "env": {"PORT": "800${NODECTL_REPLICA}"},
        "directory": "/",
        "umask": "027",
        "limits": {"nofile": 512, "core": "max"},
        "log": {"size": "1MiB", "total": "3MiB"},
    },
}


def start_under(release, node, **tables):
    """Start a node with the release's command, which the node keeps until `node.program` is set."""
    node.program = release
    node.start(**tables)
    assert interpreters(node) == {str(release.with_name("python"))}


def start_with_a_past(release, node, **tables):
    """Start `SERVICES` under the release, stop one by name and crash another."""
    start_under(release, node, **SERVICES, **tables)
    for optional in ("paused", "tuned.0", "tuned.1"):
        node.wait(optional, ready=True)
    node("stop", "paused", "--force")
    crash(node, "crashed")
    node.wait("crashed", restarts=1, ready=True)


def crash(node, service):
    os.kill(node.service(service)["pid"], signal.SIGUSR1)


def interpreters(node):
    """The interpreters that the launcher and the daemon run in."""
    return {psutil.Process(pid).cmdline()[0] for pid in node.status()["pids"].values()}


def assert_runs_todays_code(node):
    assert node.status()["version"] == __version__
    assert interpreters(node) == {sys.executable}


def upgrade(node):
    before = node.status()
    node.program = NODECTL
    said = node("upgrade")
    assert f"upgraded from {before['version']} to {__version__}" in said.stdout
    assert_runs_todays_code(node)
    assert node.status()["pids"]["launcher"] == before["pids"]["launcher"]
    return said.stderr


def kill_launcher(node):
    """Kill the release's launcher, wait for its daemon to leave, and turn to today's command."""
    pids = node.status()["pids"]
    kill(pids["launcher"])
    wait_for(lambda: not is_alive(pids["daemon"]))
    node.program = NODECTL


def counters(node):
    """The nonzero counters in /metrics, except CPU time, which grows by itself."""
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(node.http("/metrics")[1])
        for sample in family.samples
        if family.type in ("counter", "summary") and "cpu" not in family.name and sample.value
    }


def processes(node):
    """The lasting processes, each with its parent. A leader's parent is its keeper."""
    return {
        (process["service"], process["role"], process["pid"], process["ppid"])
        for process in node.client.processes()
        if process["role"] in LASTING_ROLES
    }


class Snapshot:
    """What a node with `SERVICES` shows at one time, all of which must survive a takeover."""

    def __init__(self, node):
        self.status = node.status()
        self.processes = processes(node)
        self.counters = counters(node)
        self.events = node.events()
        [self.why] = node.json("why", "crashed")
        self.output = node("logs", "counter").stdout

    def assert_kept_by(self, node):
        # An exec probe that was being launched when the launcher died has to be repeated.
        wait_for(lambda: not node.status()["degraded"], describe=node.status)
        now = Snapshot(node)
        for key in ("name", "config", "containment", "endpoints", "ready", "reasons", "warnings"):
            assert now.status[key] == self.status[key]
        for old, new in zip(self.status["services"], now.status["services"], strict=True):
            assert new.pop("seconds") >= old["seconds"]
            assert includes(new, {key: old[key] for key in old.keys() - {"seconds"}}), (old, new)
        assert now.processes >= self.processes
        assert now.counters == self.counters
        assert len(now.counters) >= 6
        assert includes(now.why, self.why), (self.why, now.why)
        assert now.output.startswith(self.output)
        later = {(event["service"], event["kind"]) for event in self.events_since(node)}
        assert not [service for service, _ in later - {("probed", "warning")} if service]

    def events_since(self, node):
        """Return the later events, after checking that the earlier ones are all still there."""
        events = node.events()
        earlier, later = events[: len(self.events)], events[len(self.events) :]
        assert includes(earlier, self.events), (self.events, earlier)
        return later


def includes(new, old):
    """Return whether two JSON values are equal, apart from fields that only `new` has."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and includes(new[key], old[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


def assert_unbroken(output):
    numbers = output.split("\n")[:-1]
    assert numbers
    assert numbers == [str(n) for n in range(len(numbers))]


def assert_each_run_is_recorded_once(node):
    """Check the history of a stopped node: one start and one exit a run, and no signal twice."""
    starts, exits = (
        collections.Counter((event["service"], event["run"]) for event in node.events(kind))
        for kind in ("start", "exit")
    )
    assert starts == exits
    assert set(starts.values()) == {1}
    signals = rays.signals(node)
    assert len(signals) == len(set(signals))


def assert_is_supervised(node):
    """Check that the adopted runs of `SERVICES` are still logged, probed and restarted."""
    assert includes(node.json("reload")["changes"], NO_DIFFERENCE)
    logged = len(node.log("counter"))
    (node.folder / "unready").touch()
    node.wait("probed", ready=False, restarts=0)
    (node.folder / "unready").unlink()
    node.wait("probed", ready=True, restarts=0)
    (node.folder / "hung").touch()
    crash(node, "crashed")
    assert node.wait("probed", ready=True, restarts=1)["last_exit"]["kind"] == "unresponsive"
    assert node.wait("crashed", ready=True, restarts=2)["last_exit"]["code"] == 3
    assert node.service("paused")["state"] == "stopped"
    wait_for(lambda: len(node.log("counter")) > logged)


def assert_stopped_cleanly(node, before, result):
    """Check the result of `stop --reason done` on a node with `SERVICES`, and what it left."""
    assert result["code"] == 0
    assert "no process is left" in result["message"]
    for report in result["services"]:
        assert report["exit"]["kind"] == "stopped"
        assert not (report["drain_fault"] or report["unproved"] or report["survived"]), report
    [pid] = [pid for service, _, pid, _ in before.processes if service == "drained"]
    assert (node.folder / "drains").read_text() == f"{pid} done\n"
    assert not strangers()
    assert not node.cgroups()
    assert_unbroken(node("logs", "counter").stdout)
    assert node("logs", "setup").stdout == "set up\n"
    assert before.events_since(node)[-1]["kind"] == "stopped"
    assert_each_run_is_recorded_once(node)


def test_an_upgrade_keeps_everything_and_so_does_the_next_daemon(release, contained):
    node = contained
    start_with_a_past(release, node)
    before = Snapshot(node)
    upgrade(node)
    before.assert_kept_by(node)
    kill(node.status()["pids"]["daemon"])  # The next one reads the state that today's code wrote.
    before.assert_kept_by(node)
    assert_is_supervised(node)
    assert_stopped_cleanly(node, before, node.json("stop", "--reason", "done"))


@pytest.mark.ray
def test_an_upgrade_keeps_ray_and_its_work(release, node):
    ray = {"executable": [rays.RAY_BIN / "ray"], "args": rays.SMALL_HEAD}
    start_with_a_past(release, node, ray=ray)
    script = """
    @ray.remote(max_retries=0)
    def work():
        mark("working")
        until("finish")
        mark("finished")
    ray.get(work.remote())
    """
    with rays.driver(node, script):
        worker = rays.marked(node, "working")
        before = Snapshot(node)
        assert {"gcs", "raylet"} <= {role for _, role, _, _ in before.processes}
        upgrade(node)
        wait_for(lambda: node.status()["ray"]["joined"])
        before.assert_kept_by(node)
        for key in ("node_id", "address", "session_dir", "head"):
            assert node.status()["ray"][key] == before.status["ray"][key]
        assert rays.listed(node, before.status["ray"]["node_id"])["self"]
        assert rays.runs_a_task(node)
        assert includes(node.json("reload")["changes"], NO_DIFFERENCE)

        stopping = node.spawn("stop", "--reason", "done", "--json")
        wait_for(lambda: "work" in node.service("ray")["detail"], describe=node.status)
        assert node.service("ray")["state"] == "draining"
        (node.folder / "finish").touch()
        assert rays.marked(node, "finished") == worker
    assert_stopped_cleanly(node, before, json.loads(stopping.communicate(timeout=90)[0]))
    assert before.status["ray"]["session_dir"] in [row["path"] for row in node.json("prune")]


@pytest.mark.ray
def test_an_upgrade_keeps_a_worker_node_and_its_actor_at_work(release, nodes):
    head, worker = rays.head(nodes), rays.worker(nodes)
    head.program = worker.program = release
    # Each installation finds the `ray` that is beside it.
    worker.config.write_text(re.sub(r"executable = .*\n", "", worker.config.read_text()))
    (own_ray := release.with_name("ray")).symlink_to(rays.RAY_BIN / "ray")
    try:
        rays.start_together(head, worker)
    finally:
        own_ray.unlink()
    script = """
    @ray.remote(num_cpus=1)
    class Actor:
        def work(self):
            mark("working")
            until("finish")
            return os.getpid()
    actor = Actor.remote()
    print(ray.get(actor.work.remote()))
    """
    with rays.driver(head, script) as job:
        actor = rays.marked(head, "working")
        assert actor in worker.pids("ray")
        node_id, before = worker.status()["ray"]["node_id"], processes(worker)
        upgrade(worker)
        wait_for(lambda: worker.status()["ray"]["joined"])
        assert includes(worker.json("reload")["changes"], NO_DIFFERENCE)
        assert worker.status()["ray"]["node_id"] == node_id
        assert processes(worker) >= before

        stopping = worker.spawn("stop", "--json")
        worker.wait("ray", state="draining")
        (worker.folder / "finish").touch()
        assert rays.output(job) == str(actor)
    [report] = json.loads(stopping.communicate(timeout=90)[0])["services"]
    assert not report["drain_fault"]


def test_an_upgrade_keeps_a_foreground_node_with_its_output_and_its_command(release, node):
    node.program = release
    node.configure(counter=COUNTER)
    script = "touch began; until [ -e finish ]; do sleep 0.05; done; exit 9"
    with open(output := node.folder / "output", "w") as file:
        launcher = node.spawn("run", "--", "sh", "-c", script, stdout=file, stderr=file)
    wait_for((node.folder / "began").exists)
    leaders = node.pids(role="leader")
    upgrade(node)
    assert includes(node.json("reload")["changes"], NO_DIFFERENCE)
    assert node.status()["pids"]["launcher"] == launcher.pid
    assert node.pids(role="leader") == leaders
    logged = len(node.log("counter"))
    wait_for(lambda: len(node.log("counter")) > logged)
    (node.folder / "finish").touch()
    assert launcher.wait(60) == 9
    mirrored = re.findall(r"(?m)^counter\W+(\d+)$", output.read_text())
    # The daemon of 0.2 may write a few lines after it has saved how far it got.
    assert list(dict.fromkeys(mirrored)) == node.log("counter").split()
    assert_each_run_is_recorded_once(node)


def backoff_ends_between(node, service):
    """Wait for a backoff, and return the earliest and latest time at which it can be due to end."""
    asked_at = time.time()
    left = node.wait(service, state="backoff")["seconds_left"]
    return asked_at + left - 0.01, time.time() + left + 0.01


def test_an_upgrade_warns_of_a_config_that_only_the_release_before_accepts(release, node):
    start_under(release, node, hasty={"command": SLEEP, "stop": {"timeout": 0}})
    pid = node.service("hasty")["pid"]
    assert re.search(r"next reload or start will fail: .*hasty\.stop\.timeout", upgrade(node))
    assert node.service("hasty")["pid"] == pid
    node.configure(hasty={"command": SLEEP, "stop": {"timeout": "1ms"}})
    assert "warnings" not in node.json("upgrade")


def test_an_upgrade_keeps_a_backoff_and_its_deadline(release, node):
    waits = {"long": {"first": "10m", "max": "10m"}, "short": {"first": "4s"}}
    services = {
        name: CRASHES_ON_USR1 | {"backoff": wait | {"reset": "10m"}} for name, wait in waits.items()
    }
    start_under(release, node, **services)
    due = {}
    for name in services:
        crash(node, name)
        due[name] = backoff_ends_between(node, name)
    upgrade(node)
    earliest, latest = backoff_ends_between(node, "long")
    assert earliest < due["long"][1] and due["long"][0] < latest
    assert node.service("long")["last_exit"]["code"] == 3
    node.wait("short", restarts=1, ready=True)
    assert node.events("start", "short")[1]["time"] > due["short"][0]
    crash(node, "short")
    again = node.wait("short", state="backoff")
    assert again["seconds"] + again["seconds_left"] > 5  # Twice 4s, less a quarter at most.
    node("stop")
    assert [len(node.events("start", name)) for name in services] == [1, 2]
    assert_each_run_is_recorded_once(node)


def test_an_upgrade_lets_drain_commands_finish_once_with_their_outcomes(release, node):
    def draining(code):
        script = f"echo {code} >> drains; until [ -e go ]; do sleep 0.05; done; exit {code}"
        return {"command": SLEEP, "stop": {"drain": ["sh", "-c", script], "drain_timeout": "2m"}}

    start_under(release, node, good=draining(0), bad=draining(7))
    (drains := node.folder / "drains").touch()
    stopping = node.spawn("stop", "good", "bad", "--json")  # The release's command.
    wait_for(lambda: len(drains.read_text().split()) == 2)
    upgrade(node)
    assert [service["state"] for service in node.status()["services"]] == ["draining"] * 2
    (node.folder / "go").touch()
    assert json.loads(stopping.communicate(timeout=60)[0])["code"] == 0
    assert [service["state"] for service in node.status()["services"]] == ["stopped"] * 2
    faults = {event["service"]: event["drain_fault"] for event in node.events("exit")}
    assert faults["good"] is None
    assert "code 7" in faults["bad"]
    assert sorted(drains.read_text().split()) == ["0", "7"]
    assert_each_run_is_recorded_once(node)


def test_the_master_of_a_daemon_that_the_release_started_is_followed(release, node):
    daemon = shell("(sleep 300 & exec sleep 301) &") | {"type": "forking", "restart": "never"}
    start_under(release, node, one=daemon)
    master = node.service("one")["pid"]
    upgrade(node)
    kill(master)
    assert "its master killed" in node.wait("one", state="failed")["last_exit"]["cause"]


def test_start_adopts_the_services_of_a_dead_launcher(release, node):
    start_with_a_past(release, node)
    before = Snapshot(node)
    kill_launcher(node)
    assert "UNSUPERVISED" in node("status", code=1).stdout
    node("start")
    assert_runs_todays_code(node)
    before.assert_kept_by(node)
    assert_is_supervised(node)
    assert_stopped_cleanly(node, before, node.json("stop", "--reason", "done"))


def test_upgrade_takes_over_a_node_whose_installation_was_removed(release, node, folder):
    link = folder / "removed"
    link.symlink_to(release.parent.parent)
    node.program = release
    node.configure(api=SLEEP)
    node("start", under=[link / "bin/python"])
    node.program, before = NODECTL, node.status()
    link.unlink()
    kill(before["pids"]["daemon"])
    assert f"moved to {__version__}" in node("upgrade").stdout
    assert_runs_todays_code(node)
    assert node.service("api")["pid"] == before["services"][0]["pid"]


def test_stop_alone_ends_the_services_of_a_dead_launcher(release, contained):
    node = contained
    start_with_a_past(release, node)
    before = Snapshot(node)
    kill_launcher(node)
    assert_stopped_cleanly(node, before, node.json("stop", "--reason", "done"))


@pytest.mark.parametrize("left", ["all", "a launcher", "a keeper", "a keeper under 0.2"])
def test_a_running_node_of_release_0_1_is_refused_and_untouched(installed, node, left):
    start_under(installed("0.1.0"), node, one=SLEEP)
    runner = node.program
    if left == "a launcher":
        node("stop", "one")
        wait_for(lambda: not list(node.state.glob("runs/*.sock")))
    elif left == "a keeper":
        kill_launcher(node)
    elif left == "a keeper under 0.2":
        node.program = runner = installed("0.2.0")
        node("upgrade")
    node.program = NODECTL
    running, events = strangers(), node.events()
    step = "`nodectl stop` with the release that runs the node"
    try:
        for words in (["upgrade"], ["start"], ["run"], ["stop"], ["stop", "one", "--force"]):
            assert step in node(*words, code=1).stderr
        with pytest.raises(NodectlError, match=step):
            node.client.stop()
        # What the running daemon calls when the upgrade is asked for through its API.
        check = [sys.executable, "-m", "nodectl.daemon", "--check", node.state]
        assert step in subprocess.run(check, capture_output=True, text=True, check=False).stderr
        if left == "a keeper":
            assert step in node("status", code=1).stdout
        assert strangers() == running
        assert node.events() == events
    finally:
        node.program = runner
    node("stop")
    node.program = NODECTL
    node("start")
    assert_runs_todays_code(node)


@pytest.mark.parametrize("version", installs.RELEASES)
def test_the_state_of_a_node_that_was_killed_whole_is_read(installed, version, node):
    others, state = set(strangers()), node.state / "node.json"
    start_with_a_past(installed(version), node)
    wait_for(lambda: '"restarts": 1' in json.dumps(json.loads(state.read_text())))
    events, output = node.events(), node("logs", "counter").stdout
    kill(*set(strangers()) - others)
    node.program = NODECTL
    stored = stored_state.require(Folder(str(node.state))).node.services
    assert stored["tuned.1"].spec.env["PORT"] == "8001"
    assert (stored["crashed"].restarts, stored["paused"].wanted) == (1, False)
    node("start")
    assert_runs_todays_code(node)
    assert includes(node.json("reload")["changes"], NO_DIFFERENCE)
    assert includes(node.events()[: len(events)], events)
    assert node.log("counter").startswith(output)


@pytest.mark.parametrize("version", installs.RELEASES)
def test_what_a_stopped_node_left_is_read_and_continued(installed, version, node):
    start_under(installed(version), node, crashed=CRASHES_ON_USR1)
    crash(node, "crashed")
    node.wait("crashed", restarts=1, ready=True)
    node("stop")
    events, why = node.events(), node.json("why")
    node.program = NODECTL
    assert "not running" in node("status", code=3).stdout
    assert includes(node.json("why"), why)
    node("start")
    crash(node, "crashed")
    node.wait("crashed", restarts=1)
    assert node("logs", "crashed").stdout == "last words\n" * 2
    assert includes(node.events()[: len(events)], events)
    assert not node.events("warning")
