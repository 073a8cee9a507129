"""The death of nodectl's own processes, damaged state, and upgrades."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import nodectl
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
from nodectl.control.connection import Connection
from nodectl.host.folder import Folder
from nodectl.linux import procfs

COUNTER = python(
    "import os, time\nfor n in range(100000): os.write(1, b'%d\\n' % n); time.sleep(0.002)"
)


def own(node):
    roles = ("launcher", "daemon", "warden", "keeper")
    return [pid for role in roles for pid in node.pids(role=role)]


def assert_unbroken(log):
    numbers = log.split("\n")[:-1]
    assert numbers == [str(n) for n in range(len(numbers))]


def test_a_killed_daemon_is_replaced_and_nothing_is_lost(node):
    exits = shell("until [ -e go ]; do sleep 0.02; done; exit 42") | {"restart": "never"}
    node.start(counter=COUNTER, exits=exits)
    before = node.status()
    counter, exiting = (service["pid"] for service in before["services"])
    os.kill(before["pids"]["launcher"], signal.SIGSTOP)  # Holds the gap open.
    kill(before["pids"]["daemon"])
    (node.folder / "go").touch()
    wait_for(lambda: not is_alive(exiting))
    with running(
        "curl", "-s", f"http://{before['endpoints']['http']}/livez", stdout=subprocess.PIPE
    ) as poll:
        os.kill(before["pids"]["launcher"], signal.SIGCONT)
        assert json.loads(poll.stdout.read()) == {"live": True}
    assert node.service("exits")["last_exit"]["code"] == 42
    assert node.service("counter")["pid"] == counter
    node("stop")
    assert_unbroken(node.log("counter"))
    assert len(node.events("start")) == 2


def test_a_service_that_is_unready_when_it_is_adopted_is_still_probed_for_liveness(node):
    ready = {"exec": ["test", "!", "-e", "unready"], "interval": 0.05, "failures": 1}
    live = {"exec": ["test", "!", "-e", "dead"], "interval": 0.05}
    node.start(one={"command": SLEEP, "ready": ready, "live": live, "restart": "never"})
    (node.folder / "unready").touch()
    node.wait("one", ready=False)
    node("upgrade")
    (node.folder / "dead").touch()
    assert node.wait("one", state="failed")["last_exit"]["kind"] == "unresponsive"


@pytest.mark.parametrize("ends", ["before the gap", "in the gap"])
def test_a_failed_drain_command_runs_once_and_is_reported_by_the_next_daemon(node, ends):
    drain = ["sh", "-c", "echo $$$$ >> drains; until [ -e go ]; do sleep 0.02; done; exit 7"]
    node.start(one=shell("trap '' TERM; exec sleep 300") | {"stop": {"drain": drain, "timeout": 3}})
    pids, drains = node.status()["pids"], node.folder / "drains"
    stopping = node.spawn("stop", "one")
    command = int(wait_for(lambda: drains.exists() and drains.read_text()))
    if ends == "before the gap":
        (node.folder / "go").touch()
        node.wait("one", state="terminating")
    os.kill(pids["launcher"], signal.SIGSTOP)
    kill(pids["daemon"])
    (node.folder / "go").touch()
    wait_for(lambda: not is_alive(command))
    os.kill(pids["launcher"], signal.SIGCONT)
    assert "the drain command exited with code 7" in stopping.communicate()[0]
    assert drains.read_text() == f"{command}\n"
    assert len(node.events("drain")) == 2


def test_a_stop_by_name_has_the_report_of_a_run_that_ended_between_two_daemons(node):
    drain = "kill -KILL $(cat daemon); kill $NODECTL_PID; exit 7"
    node.start(one=shell("exec sleep 300") | {"stop": {"drain": drain}})
    (node.folder / "daemon").write_text(str(node.status()["pids"]["daemon"]))
    [report] = node.json("stop", "one")["services"]
    assert report["drain_fault"] == "the drain command exited with code 7"
    assert len(node.events("request")) == 1


def test_a_stop_ends_though_the_keeper_of_a_probe_is_frozen(node):
    freeze = ["sh", "-c", "kill -STOP $PPID; touch frozen"]
    node.start(one={"command": SLEEP, "live": {"exec": freeze, "interval": 0.1}})
    wait_for((node.folder / "frozen").exists)
    assert "no process is left" in node("stop", "-g", "0.5").stdout


@pytest.mark.parametrize("daemon", ["dead", "frozen, then killed"])
def test_a_sighup_that_no_daemon_has_acted_on_reaches_the_next(node, daemon):
    node.start(one=SLEEP)
    pids = node.status()["pids"]
    node.configure(one=SLEEP, two=SLEEP)
    if daemon == "dead":
        os.kill(pids["launcher"], signal.SIGSTOP)
        kill(pids["daemon"])
        os.kill(pids["launcher"], signal.SIGHUP)
        os.kill(pids["launcher"], signal.SIGCONT)
    else:
        os.kill(pids["daemon"], signal.SIGSTOP)
        os.kill(pids["launcher"], signal.SIGHUP)
        status = Path(f"/proc/{pids['launcher']}/status")
        wait_for(lambda: "ShdPnd:\t0000000000000000" in status.read_text())
        kill(pids["daemon"])
    wait_for(lambda: [s["ready"] for s in node.status()["services"]] == [True, True])
    node("upgrade")
    assert [event["message"] for event in node.events("request")].count(
        "SIGHUP asked to reload"
    ) == 1


@pytest.mark.slow
def test_a_hung_daemon_is_replaced(node):
    node.start(one=SLEEP)
    before = node.status()
    os.kill(before["pids"]["daemon"], signal.SIGSTOP)
    with taking(at_most=16, at_least=8):
        assert node.service("one")["pid"] == before["services"][0]["pid"]
    assert "the daemon was silent for 10s" in node("events").stdout


@pytest.mark.parametrize("victims", [["daemon"], ["daemon", "launcher"]])
def test_a_stop_in_progress_keeps_its_deadline(node, victims):
    drain = ["sh", "-c", "echo >> drains; exec sleep 300"]
    node.start(one=shell("trap '' TERM; exec sleep 300") | {"stop": {"drain": drain}})
    pids = node.status()["pids"]
    with taking(at_most=7, at_least=4):
        stopping = node.spawn("stop", "-g", "4")
        wait_for((node.folder / "drains").exists)
        kill(*(pids[role] for role in victims))
        assert stopping.wait(30) == 0, stopping.communicate()
    assert not strangers()
    assert (node.folder / "drains").read_text() == "\n"


@pytest.mark.slow
def test_a_stop_gets_past_a_stuck_launcher_that_owes_the_node_a_warden(node):
    node.start(one=SLEEP)
    service, [warden] = node.service("one")["pid"], node.pids(role="warden")
    with held("freeze", node.status()["pids"]["launcher"]):
        kill(warden)
        assert "no process is left" in node("stop", "--force").stdout
        assert not is_alive(service)


def test_a_daemon_that_is_orphaned_as_it_boots_makes_way_for_the_next_launcher(node):
    node.start(one=SLEEP)
    pids, [warden] = node.status()["pids"], node.pids(role="warden")
    service = node.service("one")["pid"]
    kill(pids["daemon"])
    [booting] = wait_for(lambda: [p for p, argv in strangers().items() if "nodectl.daemon" in argv])
    kill(pids["launcher"], warden)
    wait_for(lambda: not is_alive(booting))
    node("start")
    assert node.service("one")["pid"] == service


def test_after_the_launchers_death_start_adopts_and_stop_works_alone(contained):
    node = contained
    node.env["FLAVOUR"] = "first"
    node.start(counter=COUNTER, other=shell("echo $FLAVOUR; exec sleep 300"))
    before = node.status()
    kill(before["pids"]["launcher"])
    assert "UNSUPERVISED" in node("status", code=1).stdout
    node.env["FLAVOUR"] = "second"
    after = node.json("start")
    assert [s["pid"] for s in after["services"]] == [s["pid"] for s in before["services"]]
    assert after["endpoints"] == before["endpoints"]
    node("restart", "other")
    assert node.log("other") == "first\nfirst\n"
    kill(*after["pids"].values())
    assert "no process is left" in node("stop").stdout
    assert not strangers()
    assert_unbroken(node.log("counter"))


@pytest.mark.parametrize("command", ["stop", "start"])
def test_a_sweep_goes_on_when_its_own_launcher_is_killed(node, command):
    node.start(one=shell("trap '' TERM; exec sleep 300") | {"stop": {"timeout": 3}})
    old = node.service("one")["pid"]
    kill(*own(node))
    sweeping = node.spawn(command)
    wait_for(lambda: node.events("signal"))
    kill(*node.status()["pids"].values())
    assert sweeping.wait(20) in (0, 4)
    assert not is_alive(old)


def test_a_killed_keepers_processes_are_swept_and_the_service_restarts(contained):
    workload = Workload(contained.folder, "double_fork")
    contained.start(one=workload.service, counter=COUNTER)
    wait_for(lambda: workload.reported("ready"))
    old = contained.pids("one")
    kill(old[0], contained.keeper("counter"))
    last = contained.wait("one", restarts=1, ready=True)["last_exit"]
    assert (last["cause"], last["code"]) == ("its keeper was killed", None)
    assert not [pid for pid in old if is_alive(pid)]
    assert workload.reported("graceful")
    contained.wait("counter", restarts=1, ready=True)
    assert_unbroken(contained.log("counter").partition("\n0\n")[0] + "\n")
    assert not contained.events("warning")


def test_output_outlasts_an_adopted_run_and_its_keeper(node):
    script = "until [ -e go ]; do sleep 0.02; done; echo last words"
    node.start(one=shell(script) | {"restart": "never"})
    kill(*node.status()["pids"].values())
    node("start")
    leader, keeper = node.service("one")["pid"], node.keeper("one")
    [warden] = node.pids(role="warden")
    with held("freeze", warden):
        (node.folder / "go").touch()
        wait_for(lambda: not is_alive(leader))
        kill(keeper, warden)
    node.wait("one", state="failed")
    assert node.log("one") == "last words\n"


def test_an_orphan_with_no_mark_at_all_is_found_through_the_launcher(nodes):
    node = nodes(env={"NODECTL_CONTAINMENT": "keeper"})
    node.start(one=shell("(setsid env -i sleep 301 > /dev/null 2>&1 &); exec sleep 300"))
    [hidden] = node.pids("one", "orphan")
    kill(node.keeper("one"))
    node.wait("one", restarts=1)
    assert not is_alive(hidden)


@pytest.mark.parametrize("command", ["stop", "start"])
def test_when_all_ours_are_killed_what_can_be_proved_is_swept(contained, command):
    node = contained
    workloads = [Workload(node.folder, name) for name in ("double_fork", "setsid_child")]
    node.start(a=workloads[0].service, b=workloads[1].service)
    wait_for(lambda: all(workload.reported("ready") for workload in workloads))
    old = node.pids()
    kill(*own(node))
    assert "not stopped cleanly" in node("status", code=3).stdout
    proved = node.env["NODECTL_CONTAINMENT"] == "cgroup"
    said = node(command, code=0 if proved or command == "start" else 4)
    assert ("NOT PROVED" in said.stdout + said.stderr) != proved
    assert not [pid for pid in old if is_alive(pid)]
    assert all(workload.reported("graceful") for workload in workloads)


def test_a_bystander_with_a_recorded_pid_survives(contained):
    node = contained
    node.start(one=SLEEP)
    recorded = node.pids()
    kill(*recorded)
    bystanders = []
    try:
        wait_for(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in recorded))
        for pid in recorded:
            Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
            bystanders.append(subprocess.Popen(SLEEP, start_new_session=True))
        assert [bystander.pid for bystander in bystanders] == recorded
        node("stop", code=None)
        assert [bystander.poll() for bystander in bystanders] == [None] * len(recorded)
        assert not node.events("signal")
    finally:
        for bystander in bystanders:
            bystander.kill()
            bystander.wait()


def test_a_sweeper_does_not_take_the_dead_launchers_pid_for_the_launcher(node):
    node.configure(one=shell("trap '' TERM; exec sleep 300") | {"stop": {"timeout": 3}})
    launcher = node.spawn("run")
    wait_for(lambda: node("status", code=None).returncode == 0)
    pid = node.service("one")["pid"]
    kill(node.keeper("one"))
    wait_for(lambda: node.events("signal"))
    launcher.kill()
    launcher.wait()
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(launcher.pid - 1))
    with running("sh", "-c", "cat; true", stdin=subprocess.PIPE, start_new_session=True) as parent:
        assert parent.pid == launcher.pid
        wait_for(lambda: not is_alive(pid))
        assert parent.poll() is None


def test_without_a_journal_an_adopted_run_is_not_called_proved(nodes):
    node = nodes(env={"NODECTL_CONTAINMENT": "keeper"})
    node.start(one=SLEEP)
    kill(*own(node))
    (node.state / "runs" / "one@1.json").unlink()
    assert "NOT PROVED" in node("stop", code=4).stdout


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no socket", "held daemon"])
def test_stop_does_without_a_daemon_that_never_answers(node, fault):
    node.start(one=SLEEP)
    pids = node.status()["pids"]
    with contextlib.ExitStack() as stack, taking(at_most=20):
        if fault == "no socket":
            (node.state / "control.sock").unlink()
        else:
            stack.enter_context(held("freeze", pids["daemon"]))
            kill(pids["launcher"])
        assert "no process is left" in node("stop").stdout
    assert not strangers()


def test_a_hidden_pid_1_does_not_make_this_boot_another():
    span, _, started = procfs.boot().rpartition("/")
    assert procfs.is_this_boot(f"{span}/0")
    assert not procfs.is_this_boot(f"{span}/{int(started) + 1}")


def test_start_works_with_its_streams_closed(node):
    node.configure(one=SLEEP)
    node("start", under=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
    assert node.status()["ready"]


@pytest.mark.parametrize("state_too", [True, False])
def test_state_from_before_a_reboot_signals_nobody(nodes, state_too):
    node = nodes(env={"NODECTL_CONTAINMENT": "keeper"})
    node.start(one=SLEEP)
    pid = node.service("one")["pid"]
    kill(*own(node))
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    for path in node.state.rglob("*.json"):
        path.write_text(path.read_text().replace(boot_id, "an-earlier-boot"))
    if not state_too:
        (node.state / "node.json").unlink()
    node("stop")
    assert is_alive(pid)
    kill(pid)


DAMAGE = {
    "torn": lambda text: text[: len(text) // 2],
    "corrupt": lambda text: text.replace('"services": {', '"services": {"x": 1, '),
    "newer": lambda text: text.replace('"format": 1', '"format": 99'),
}


@pytest.mark.parametrize(
    ("damage", "victims"),
    [("torn", ["daemon"]), ("corrupt", ["daemon", "launcher"]), ("newer", ["daemon", "launcher"])],
)
def test_damaged_state_is_set_aside_and_the_keepers_still_adopted(node, damage, victims):
    node.start(one=SLEEP)
    before = node.status()
    os.kill(before["pids"]["daemon"], signal.SIGSTOP)
    path = node.state / "node.json"
    path.write_text(damaged := DAMAGE[damage](path.read_text()))
    kill(*(before["pids"][role] for role in victims))
    node("start")
    assert node.service("one")["pid"] == before["services"][0]["pid"]
    [aside] = node.state.glob("node.json.unreadable-*")
    assert aside.read_text() == damaged
    assert str(aside) in node("events").stdout


def test_stop_needs_no_state_at_all(contained):
    contained.start(one=SLEEP)
    kill(*contained.status()["pids"].values())
    (contained.state / "node.json").write_text("")
    assert "set aside" in contained("stop").stderr
    assert not strangers()


def test_upgrades_of_a_foreground_node_neither_drop_nor_repeat_its_output(node):
    node.configure(counter=COUNTER)
    with open(output := node.folder / "output", "w") as file:
        launcher = node.spawn("run", stdout=file, stderr=file)
    wait_for(lambda: "counter | 0" in output.read_text())
    for _ in range(3):
        node("upgrade")
    node("stop")
    assert launcher.wait(60) == 0
    assert re.findall(r"(?m)^counter \| (\d+)$", output.read_text()) == node.log("counter").split()


def test_an_upgrade_drops_no_output_that_a_slow_reader_has_yet_to_get(node):
    node.configure(many=shell("seq 100000; sleep 300"))
    launcher = node.spawn("run", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    first = launcher.stdout.readline()
    wait_for(lambda: node.log("many").endswith("100000\n"))
    node("upgrade")
    stopping = node.spawn("stop")
    lines = (first + launcher.stdout.read()).splitlines()
    assert list(dict.fromkeys(lines)) == [f"many | {n}" for n in range(1, 100001)]
    launcher.communicate(timeout=60)
    stopping.communicate(timeout=60)
    assert (launcher.returncode, stopping.returncode) == (0, 0)


def test_upgrade_moves_to_new_code_only_if_it_starts(nodes, folder):
    installed = folder / "installed" / "nodectl"
    shutil.copytree(Path(nodectl.__file__).parent, installed)
    node = nodes(env={"PYTHONPATH": str(installed.parent)})
    node.start(counter=COUNTER)
    before = node.status()

    good = (installed / "host" / "keeper.py").read_text()
    (installed / "ray" / "backend.py").rename(folder / "backend.py")
    assert "the running version stays" in node("upgrade", code=1).stderr
    assert node.status()["pids"] == before["pids"]

    (folder / "backend.py").rename(installed / "ray" / "backend.py")
    (installed / "__init__.py").write_text('__version__ = "99.0"\n')
    (installed / "host" / "keeper.py").write_text(good.replace("nodectl-keeper", "newer-keeper"))
    assert f"upgraded from {before['version']} to 99.0" in node("upgrade").stdout
    after = node.status()
    assert (after["version"], after["pids"]["launcher"]) == ("99.0", before["pids"]["launcher"])
    assert after["services"][0]["pid"] == before["services"][0]["pid"]
    assert_unbroken(node.log("counter"))
    node("restart")
    assert Path(f"/proc/{node.keeper('counter')}/comm").read_text() == "newer-keeper\n"


@pytest.mark.parametrize(
    ("module", "line"),
    [("daemon.py", "uvloop.run("), ("engine/runner.py", "context.keeper.follow(")],
)
def test_upgrade_goes_back_if_the_new_daemon_does_not_come_up(node, folder, module, line):
    venv.create(folder / "new", symlinks=True)
    [site] = folder.glob("new/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    broken = shutil.copytree(Path(nodectl.__file__).parent, site / "nodectl") / module
    broken.write_text(broken.read_text().replace(line, f"1 / 0 and {line}"))
    node.start(one=SLEEP)
    pid = node.service("one")["pid"]
    said = node("upgrade", under=[folder / "new/bin/python"], code=1).stderr
    assert "the running version stays" in said
    assert node.service("one")["pid"] == pid
    assert "ZeroDivisionError" in node.own_log()
    (node.state / "nodectl.log").write_text("")


def test_an_upgrade_to_a_python_that_has_just_been_removed_leaves_the_launcher_as_it_was(node):
    def open_in_state_folder():
        return sorted(
            path
            for path in procfs.open_files(launcher).values()
            if f"{node.state}/" in path and not path.endswith(".fifo")
        )

    node.start(one=SLEEP)
    (vanishing := node.folder / "python").write_text(
        f'#!/bin/sh\nrm "$0"\nexec {sys.executable} "$@"'
    )
    vanishing.chmod(0o755)
    (launcher, daemon), pid = node.status()["pids"].values(), node.service("one")["pid"]
    before = open_in_state_folder()
    Connection(Folder(str(node.state))).upgrade(str(vanishing))
    wait_for(
        lambda: node.status()["pids"]["daemon"] != daemon and "cannot upgrade" in node.own_log()
    )
    assert node.service("one")["pid"] == pid
    assert open_in_state_folder() == before


def test_launcher_and_keepers_load_only_the_standard_library():
    code = "import sys; before = set(sys.modules); import nodectl.host.launcher\n"
    code += "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    standard = {*sys.stdlib_module_names, "_missing_stdlib_info"}  # Python 3.15 does not list it.
    assert set(loaded) - standard == {"nodectl"}
