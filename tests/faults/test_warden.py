"""A warden or a keeper that dies or sticks is found and replaced, and nothing is lost."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from harness import (
    SLEEP,
    held,
    is_alive,
    kill,
    no_descriptors,
    python,
    running,
    shell,
    strangers,
    taking,
    wait_for,
)
from nodectl.host import ledger
from nodectl.linux import procfs
from nodectl.linux.procfs import Silence

COUNTER = python(
    "import os, time\nfor n in range(100000): os.write(1, b'%d\\n' % n); time.sleep(0.002)"
)
EXITS = shell("until [ -e go ]; do sleep 0.02; done; echo last; exit 7") | {"restart": "never"}
DEAF = shell("trap '' TERM; exec sleep 300")


@contextlib.contextmanager
def struck(how, pid):
    if how == "held":  # By a debugger, so that SIGCONT does not help.
        with held("freeze", pid):
            yield
    else:
        os.kill(pid, signal.SIGKILL if how == "killed" else signal.SIGSTOP)
        yield


STRIKES = ["killed", "stopped", pytest.param("held", marks=pytest.mark.slow)]


@pytest.mark.parametrize("how", STRIKES)
def test_the_next_warden_has_every_exit_and_every_byte(node, how):
    probed = {"command": SLEEP, "live": {"exec": ["true"], "interval": 0.05, "failures": 1}}
    node.start(counter=COUNTER, exits=EXITS, probed=probed)
    before = node.status()
    with struck(how, *node.pids(role="warden")):
        (node.folder / "go").touch()
        assert node.wait("exits", state="failed")["last_exit"]["code"] == 7
    assert node.log("exits") == "last\n"
    for name, service in zip(("counter", "probed"), before["services"][::2], strict=True):
        assert node.service(name)["pid"] == service["pid"]
    assert ("was replaced" in node("events").stdout) == (how != "stopped")
    node("stop")
    numbers = node.log("counter").split("\n")[:-1]
    assert numbers == [str(n) for n in range(len(numbers))]


def test_a_stop_keeps_its_deadline_and_sends_no_signal_twice_while_wardens_die(node):
    counts = python(
        "import signal, time\nsignal.signal(15, lambda *_: print('term'))\nprint('up')\n"
        "time.sleep(300)"
    )
    node.start(one={"command": counts, "stop": {"timeout": 2}})
    wait_for(lambda: node.log("one") == "up\n")
    with taking(at_least=2, at_most=6):
        stopping = node.spawn("stop", "one")
        wait_for(lambda: node.events("signal"))
        for _ in range(3):
            kill(*wait_for(lambda: node.pids(role="warden")))
        assert "killed 1" in stopping.communicate()[0]
    assert node.log("one") == "up\nterm\n"


@pytest.mark.parametrize("how", STRIKES[1:])
def test_a_service_that_exits_under_a_frozen_keeper_gets_its_real_cause(node, how):
    node.start(exits=EXITS)
    with struck(how, node.keeper("exits")):
        (node.folder / "go").touch()
        last = node.wait("exits", 10, state="failed")["last_exit"]
    assert (last["code"], last["cause"]) == (7, "exited with code 7")


@pytest.mark.slow
@pytest.mark.parametrize("role", ["launcher", "warden", "keeper"])
def test_a_stop_ends_whichever_of_ours_is_frozen(node, role):
    node.start(one=DEAF | {"stop": {"timeout": 1, "drain": ["true"]}})
    pid = node.service("one")["pid"]
    with struck("stopped" if role == "launcher" else "held", *node.pids(role=role)):
        with taking(at_most=10):
            assert "no process is left" in node("stop").stdout
        assert not is_alive(pid)
    wait_for(lambda: not strangers())


def test_output_is_logged_while_the_node_has_no_launcher(node):
    node.start(counter=COUNTER)
    kill(*node.status()["pids"].values())
    logged = len(node.log("counter"))
    wait_for(lambda: len(node.log("counter")) > logged + 500)


def test_a_wait_for_a_core_is_no_silence_but_running_and_sleeping_are(monkeypatch):
    def lasted(state, share_of_a_core):
        silence = Silence(0.0)
        for now in range(1, 11):
            ticks = round(now * share_of_a_core * os.sysconf("SC_CLK_TCK"))
            thread = procfs.read(os.getpid())._replace(state=state, cpu_ticks=ticks)
            monkeypatch.setattr(procfs, "threads", lambda _, thread=thread: [thread])
            seconds = silence.lasted(1, now)
        return seconds

    assert (lasted("S", 0), lasted("R", 1)) == (10, 10)
    assert lasted("R", 0.1) == pytest.approx(2.8)


def test_a_handover_too_long_for_a_variable_reaches_the_next_process(tmp_path):
    runs = [
        f"{'n' * 48}.{replica}@1{helper}" for replica in range(2000) for helper in ("", "+live")
    ]
    sent = {"folder": str(tmp_path), "fds": {}, "fifos": {}, "inherited": runs}
    assert len(text := json.dumps(sent)) > 128 << 10
    imports = "import json, sys; from nodectl.host import folder; "
    (tmp_path / "next.py").write_text(imports + "print(json.dumps(folder.take_handover()))")
    first = python(
        imports + "folder.exec_with_handover(sys.executable, 'next', json.load(sys.stdin))"
    )
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert json.loads(subprocess.check_output(first, input=text, text=True, env=env)) == sent


def test_output_waits_for_a_descriptor(node):
    node.start(counter={"command": COUNTER, "log": {"size": "1KiB", "total": "1GiB"}})
    [warden] = node.pids(role="warden")
    for _ in range(3):
        with no_descriptors(warden):
            logged = len(node.log("counter"))
            wait_for(lambda until=logged + 1024: len(node.log("counter")) > until)
    assert node.service("counter")["dropped_bytes"] == 0


def test_the_heir_of_a_keepers_pid_is_not_taken_for_it():
    with contextlib.closing(ledger.Ledger.create("/tmp")) as files:
        keep = f"exec sleep 300 {ledger.FACTS}<&0"
        with running("sh", "-c", keep, stdin=files.fd(ledger.FACTS)) as keeper:
            files.keeper = keeper.pid
            wait_for(lambda: files.identify_keeper() == procfs.identify(keeper.pid))
        with running(*SLEEP) as heir:
            files.keeper = heir.pid
            assert not procfs.find(files.identify_keeper())
