"""Silence counts only while nodectl itself runs, and could have heard."""

import contextlib
import os
import signal
import time

import pytest

from harness import held, kill, no_descriptors, python, shell, strangers, wait_for

WATCHED = {
    "command": python(
        """
import os, socket, time
sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
while not time.sleep(0.1):
    if not os.path.exists("hung"):
        sender.sendto(b"WATCHDOG=1", "\\0" + os.environ["NOTIFY_SOCKET"][1:])
"""
    ),
    "live": {"notify": True, "interval": 1, "failures": 1},
    "restart": "never",
}


@contextlib.contextmanager
def killed(pid):
    kill(pid)
    yield


TROUBLES = {
    "keeper held": lambda node: held("freeze", node.keeper("one")),
    "keeper short": lambda node: no_descriptors(node.keeper("one")),
    "warden held": lambda node: held("freeze", *node.pids(role="warden")),
    "warden replaced": lambda node: killed(*node.pids(role="warden")),
    "daemon held": lambda node: held("freeze", node.status()["pids"]["daemon"]),
    "daemon replaced": lambda node: killed(node.status()["pids"]["daemon"]),
}


@pytest.mark.slow
def test_a_watchdog_counts_only_when_it_could_have_been_heard(node):
    node.start(one=WATCHED)
    for name, trouble in TROUBLES.items():
        with trouble(node):
            time.sleep(2.5)  # The length of the trouble.
        wait_for(lambda: not node.status()["degraded"], describe=node.status)
        assert node.service("one")["state"] == "running", (name, node.service("one"))
    (node.folder / "hung").touch()
    assert "no WATCHDOG=1" in node.wait("one", state="failed")["last_exit"]["cause"]


@pytest.mark.slow
def test_a_pause_of_the_whole_node_costs_no_service_its_life(node):
    others, never = set(strangers()), {"restart": "never"}
    until_go = "until [ -e go ]; do sleep 0.05; done"
    slow_probe = {"exec": f"touch probing; {until_go}", "timeout": 8, "failures": 1, "interval": 1}
    services = {
        "starting": shell(f"{until_go}; touch up; exec sleep 300")
        | {"ready": {"exec": "test -e up", "interval": 0.2}, "start_timeout": 8},
        "job": shell(until_go) | {"type": "oneshot", "start_timeout": 8},
        "hooked": shell("exec sleep 300")
        | {"hooks": {"before_start": f"touch hooking; {until_go}", "timeout": 8}},
        "probed": shell("exec sleep 300") | {"live": slow_probe},
        "forking": shell(f"sh -c '{until_go}; echo $$ > pid; exec sleep 300' &")
        | {"type": "forking", "pid_file": "pid"},
        "watched": WATCHED,
    }
    node.configure(**{name: table | never for name, table in services.items()})
    node("start", "--no-wait")
    wait_for(lambda: all((node.folder / name).exists() for name in ("probing", "hooking")))
    own = node.status()["pids"], node.pids(role="warden")
    paused = []
    while fresh := sorted(set(strangers()) - others - set(paused)):  # The launcher comes first.
        paused += fresh
        signal_all(fresh, signal.SIGSTOP)
    time.sleep(12)  # Longer than each timeout, and than the launcher waits for a heartbeat.
    signal_all(paused, signal.SIGCONT)
    time.sleep(1.5)  # The services are still not done when nodectl goes on.
    (node.folder / "go").touch()
    wait_for(lambda: node.status()["ready"], describe=node.events)
    assert [event["service"] for event in node.events("exit")] == ["job"]
    assert (node.status()["pids"], node.pids(role="warden")) == own


def signal_all(pids, signum):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signum)
