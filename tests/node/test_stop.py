"""The stop ladder, on processes that are hard to stop."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from harness import (
    SLEEP,
    Workload,
    held,
    is_alive,
    kill,
    python,
    running,
    shell,
    strangers,
    taking,
    wait_for,
)
from nodectl.control.stop import stop_by_signal
from nodectl.host.folder import Folder
from tools.workloads import WORKLOADS

DEAF = shell("trap '' TERM; echo up; exec sleep 300")


def stop_every_workload(node):
    workloads = {name: Workload(node.folder, name) for name in WORKLOADS}
    node.start(**{name: workload.service for name, workload in workloads.items()})
    wait_for(lambda: all(workload.reported("ready") for workload in workloads.values()))
    assert all(workload.is_alive() for workload in workloads.values())
    reports = {report["service"]: report for report in node.json("stop")["services"]}
    assert not [name for name, workload in workloads.items() if workload.is_alive()]
    assert not strangers()
    for name in ("polite", "sigstopped", "shell_wrapper"):
        assert workloads[name].reported("graceful"), name
        assert not reports[name]["killed"], name
    for name in ("ignores_sigterm", "grpc_blocked", "stubborn_child", "respawner"):
        assert reports[name]["killed"], name


def test_every_workload_is_gone_when_stop_returns(contained):
    stop_every_workload(contained)


def test_every_workload_is_gone_for_an_unprivileged_user(nodes, nobody):
    stop_every_workload(nodes(uid=nobody))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fork_hopper", "setsid_hopper", "respawner"])
def test_a_forced_stop_of_one_service_catches_what_keeps_forking(contained, name):
    workload = Workload(contained.folder, name)
    contained.start(hard=workload.service, other=SLEEP)
    for round_number in range(1, 4):
        wait_for(lambda number=round_number: len(workload.reported("ready")) == number)
        assert contained.client.stop("hard", force=True)["code"] == 0
        assert not workload.is_alive()
        contained.client.start("hard")
    assert contained.service("other")["restarts"] == 0


def test_status_says_which_containment_is_in_force(contained):
    contained.start(one=SLEEP)
    kind = contained.env["NODECTL_CONTAINMENT"]
    assert f"containment: {kind}" in contained("status").stdout
    with open(f"/proc/{contained.service('one')['pid']}/cgroup") as file:
        assert ("/nodectl-default-" in file.read()) == (kind == "cgroup")


def test_the_child_of_a_leader_that_ignores_the_signal_gets_it_at_once(node):
    node.start(one=shell("sleep 300 & trap '' TERM; exec sleep 301") | {"stop": {"timeout": 2}})
    leader, child = node.pids("one")[1:]
    said = node("stop", "-v").stdout
    first, second, last = node.events("signal")
    sent = [(e["signal"], [p["pid"] for p in e["processes"]]) for e in (first, second, last)]
    assert sent == [("SIGTERM", [leader]), ("SIGTERM", [child]), ("SIGKILL", [leader])]
    assert second["time"] - first["time"] < 0.9
    assert f"one: SIGTERM to pid {child}, sleep 300" in said
    assert f"killed 1 (pid {leader}, sleep 301)" in said


def test_services_stop_in_reverse_order_with_their_own_signal(node):
    def noting(name, pause):
        script = f"trap 'sleep {pause}; echo {name} >> order; kill $!; exit 9' INT; "
        return shell(script + "sleep 300 & wait") | {"stop": {"signal": "int"}}

    node.start(
        db=noting("db", 0),
        setup={"command": ["true"], "type": "oneshot", "after": ["db"]},
        api=noting("api", 0.5) | {"after": ["setup"]},
    )
    reports = node.json("stop")["services"]
    assert (node.folder / "order").read_text().split() == ["api", "db"]
    assert {(r["exit"]["kind"], r["exit"]["code"]) for r in reports} == {("stopped", 9)}


def test_during_a_slow_drain_the_node_answers_and_a_forced_stop_cuts_it_short(node):
    drain = ["sh", "-c", 'echo "$NODECTL_PID $NODECTL_STOP_REASON" > drain; exec sleep 300']
    node.start(api={"command": SLEEP, "stop": {"drain": drain, "drain_timeout": "100s"}})
    pid = node.service("api")["pid"]
    first = node.spawn("stop", "--reason", "deploy")
    left = node.wait("api", state="draining")["seconds_left"]
    assert node.http("/readyz")[0] == 503
    assert node.http("/livez")[0] == 200
    assert "STOPPING" in node("status", code=1).stdout
    assert (node.folder / "drain").read_text() == f"{pid} deploy\n"

    first.kill()  # A client that goes away cancels nothing.
    second = node.spawn("stop", "-g", "500", "--reason", "again")
    wait_for(lambda: len(node.events("request")) == 2)
    assert node.service("api")["seconds_left"] < left
    assert second.poll() is None
    with taking(at_most=10):
        node("stop", "--force")
    assert second.wait(10) == 0
    assert not strangers()
    assert "stopped by root: deploy" in node("why").stdout


@pytest.mark.parametrize(
    ("drain", "fault"),
    [
        (["true"], None),
        (["sh", "-c", "echo no luck; exit 3"], "the drain command exited with code 3: no luck"),
        (["./missing"], "no such program"),
        (SLEEP, "the drain was cut short, held by sleep 300"),
    ],
)
def test_a_drain_ends_however_its_command_fares(node, drain, fault):
    node.start(api={"command": SLEEP, "stop": {"drain": drain, "drain_timeout": 1}})
    [report] = node.json("stop")["services"]
    assert report["exit"]["signal"] == "SIGTERM"
    assert fault in report["drain_fault"] if fault else report["drain_fault"] is None


@pytest.mark.parametrize(("timeout", "grace"), [(100, 1.5), (0.1, 1.5)])
def test_the_grace_period_is_the_time_to_sigkill(node, timeout, grace):
    node.start(one=DEAF | {"stop": {"timeout": timeout}})
    with taking(at_most=grace + 3, at_least=grace):
        node("stop", "--grace-period", grace, "--log-style", "record", "--log-color", "false")


def test_a_service_with_after_has_the_whole_grace_period_and_the_next_its_signal(node):
    saving = shell("trap 'sleep 1.5; touch saved; exit' TERM; touch up; sleep 300 & wait")
    node.start(db=SLEEP, job=saving | {"after": "db", "stop": {"timeout": 0.1}})
    wait_for((node.folder / "up").exists)
    reports = node.json("stop", "-g", "60")["services"]
    assert (node.folder / "saved").exists()
    assert [report["killed_count"] for report in reports] == [0, 0]


@pytest.mark.parametrize(("timeout", "grace"), [(100, 2), (0.1, 2), (100, 0)])
def test_the_grace_period_holds_when_only_a_signal_reaches_the_node(node, timeout, grace):
    node.start(one=DEAF | {"stop": {"timeout": timeout}})
    wait_for(lambda: "up" in node.log("one"))
    with taking(at_most=grace + 5, at_least=grace):
        assert stop_by_signal(Folder(str(node.state)), grace, print)["code"] == 0
    wait_for(lambda: not strangers())


def test_the_deadline_holds_with_the_daemon_frozen(node):
    node.start(one=DEAF | {"stop": {"drain": SLEEP}})
    pid, daemon = node.service("one")["pid"], node.status()["pids"]["daemon"]
    with taking(at_most=4):
        stopping = node.spawn("stop", "-g", "2")
        node.wait("one", state="draining")
        os.kill(daemon, signal.SIGSTOP)
        wait_for(lambda: not is_alive(pid))
    assert stopping.wait(20) == 0
    assert not strangers()


@pytest.mark.parametrize("role", ["daemon", "launcher", "keeper"])
def test_stop_ends_though_one_of_ours_was_frozen_before(node, role):
    node.start(one=DEAF)
    os.kill(node.pids(role=role)[0], signal.SIGSTOP)
    with taking(at_most=9):
        node("stop", "-g", "1")
    assert not strangers()


def test_a_process_that_outlasts_sigkill_is_named_and_stays_tracked(contained):
    contained.start(one=SLEEP)
    pid = contained.service("one")["pid"]
    with held("exit", pid):
        with taking(at_most=9, at_least=5):
            said = contained("stop", "-g", "1", code=4).stdout
        assert f"SURVIVED pid {pid}, sleep 300: state t" in said
        assert "NOT STOPPED" in contained("status", code=4).stdout
        assert f"pid {pid}" in contained("start", code=4).stderr
    wait_for(lambda: not strangers())
    assert contained("status", code=3).stdout == "default  not running\n"
    contained("stop")


def test_a_stop_during_backoff_cancels_the_restart(node):
    node.configure(one=shell("echo ran; exit 1") | {"backoff": {"first": "100s"}})
    node("start", "--no-wait")
    node.wait("one", state="backoff")
    node("stop", "one")
    assert node.service("one")["state"] == "stopped"
    assert node.log("one") == "ran\n"


def test_a_service_stopped_by_name_stays_stopped(node):
    node.start(api={"command": SLEEP, "replicas": 2}, other=SLEEP)
    node("stop", "api")
    assert "(`nodectl start api.0 api.1`)" in node("start", code=1).stderr
    for words in (["reload"], ["restart"]):
        node(*words)
        assert [s["state"] for s in node.status()["services"]] == ["stopped", "stopped", "running"]
    node("start", "api.1")
    assert [s["state"] for s in node.status()["services"]] == ["stopped", "running", "running"]


def test_secrets_in_command_lines_are_masked_everywhere(node):
    secrets = ["--password", "hunter2", "--api-token=hunter2", "redis://me:hunter2@db/0"]
    code = "import signal, time; signal.signal(15, signal.SIG_IGN); print('up'); time.sleep(300)"
    node.start(one={"command": [*python(code), *secrets], "stop": {"timeout": 0.2}})
    wait_for(lambda: node.log("one"))
    looks = [["ps", "--json"], ["ps"], ["check", "--json"], ["stop", "-v", "--json"]]
    said = [node(*words) for words in [*looks, ["events", "--json"], ["why", "--json"]]]
    assert "--password *** --api-token=*** redis://me:***@db/0" in said[0].stdout
    assert not [one.args for one in said if "hunter2" in one.stdout + one.stderr]


def test_stop_works_on_a_full_disk_and_dropped_output_is_counted(nodes, folder):
    disk = folder / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    try:
        node = nodes(env={"NODECTL_STATE_DIR": str(disk)})
        flood = "until [ -e go ]; do sleep 0.05; done; head -c 5000000 /dev/zero; touch done"
        node.start(
            one=shell(f"{flood}; exec sleep 300") | {"stop": {"drain": ["touch", "drained"]}},
            probed={"command": SLEEP, "live": {"exec": ["true"], "interval": 0.1, "failures": 1}},
        )
        (folder / "go").touch()
        wait_for((folder / "done").exists)
        wait_for(lambda: node.service("one")["dropped_bytes"] + len(node.log("one")) == 5000000)
        assert node.service("one")["dropped_bytes"] > 3000000
        subprocess.run(
            ["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True, check=False
        )
        os.kill(node.status()["pids"]["daemon"], signal.SIGKILL)
        node("restart", "one")
        assert node.service("probed")["restarts"] == 0
        assert "no process is left" in node("stop").stdout
        assert (folder / "drained").exists()
        assert not strangers()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_500_idle_connections_delay_neither_a_poll_nor_a_stop(node):
    node.start(one=SLEEP)
    host, port = node.status()["endpoints"]["http"].split(":")
    idle = [socket.create_connection((host, port)) for _ in range(500)]
    idle[0].sendall(b"GET /readyz HTTP/1.1\r\nHos")
    with taking(at_most=5):
        assert node.http("/readyz")[0] == 200
        node("stop")
    for connection in idle:
        connection.close()


def test_stop_with_nothing_running_succeeds_and_touches_nothing(node):
    with running(sys.executable, "-c", "import time; time.sleep(60)", "raylet") as bystander:
        assert json.loads(node("stop", "--json").stdout)["code"] == 0
        assert bystander.poll() is None
    assert not node.state.exists()
    for command in ("status", "ps", "restart", "reload", "nodes", "upgrade", "logs"):
        node(command, code=3)


@pytest.mark.slow
@pytest.mark.parametrize("daemon", ["lives", "hangs"])
def test_the_scope_says_who_gets_the_stop_signal_and_when(node, daemon):
    script = "trap '' TERM; sleep 300 & wait"
    scopes = {"default": {}, "leader": {"scope": "leader"}, "all": {"scope": "all"}}
    drain = {"drain": SLEEP, "drain_timeout": 1} if daemon == "hangs" else {}
    services = {
        name: {"command": ["sh", "-c", script], "stop": {"timeout": 1, **drain, **scope}}
        for name, scope in scopes.items()
    }
    node.start(**services)
    pids, frozen = node.pids(role="leader"), node.status()["pids"]["daemon"]
    stop = node.spawn("stop")
    if daemon == "hangs":
        wait_for(lambda: len(node.pids(role="hook")) == len(scopes))
        os.kill(frozen, signal.SIGSTOP)
        wait_for(lambda: not any(map(is_alive, pids)))
        kill(frozen)
    assert stop.wait() == 0
    events = node.events("signal")
    counts = {
        name: [e["count"] for e in events if (e["service"], e["signal"]) == (name, "SIGTERM")]
        for name in scopes
    }
    assert counts == {"default": [1, 1], "leader": [1], "all": [2]}


def test_the_scope_leader_lets_a_server_under_a_shell_stop_its_own_workers(node):
    server = "trap 'kill -USR1 $!; wait; exit' TERM; sleep 300 & touch up; wait"
    (node.folder / "server.sh").write_text(server)
    stop = {"scope": "leader", "timeout": 30}
    node.start(one=shell("sh server.sh; true") | {"stop": stop})
    wait_for((node.folder / "up").exists)
    parents = node.service("one")["pid"], node.pids("one", "child")[0]
    node("stop")
    assert [e["message"] for e in node.events("signal")] == [f"SIGTERM to {p}" for p in parents]


@pytest.mark.parametrize("names", [["one"], []])
def test_no_wait_returns_while_the_stop_goes_on(node, names):
    drain = ["sh", "-c", "until test -e go; do sleep 0.05; done"]
    node.start(one={"command": SLEEP, "stop": {"drain": drain}})
    pid = node.service("one")["pid"]
    assert node("stop", *names, "-g", "24h", "--no-wait").stdout.startswith("stopping ")
    assert node.wait("one", state="draining")["seconds_left"] > 23 * 3600
    (node.folder / "go").touch()
    wait_for(lambda: not is_alive(pid))
    node("stop")
    assert "is not running" in node("stop", "--no-wait").stdout


def test_no_wait_says_when_there_was_nothing_to_wait_for(node):
    node.start(one=SLEEP)
    node("stop", "one")
    assert node("stop", "one", "--no-wait").stdout == "stopped: no process is left\n"


def test_no_wait_gets_through_to_a_node_that_was_suspended(node):
    node.start(one=shell("trap '' TERM; sleep 300"))
    for pid in node.status()["pids"].values():
        os.kill(pid, signal.SIGSTOP)
    with taking(at_most=15):
        node("stop", "-g", "3", "--no-wait")
        wait_for(lambda: node("status", code=None).returncode == 3)
