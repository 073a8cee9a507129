"""Hooks around a run, `start_timeout` and `autostart`."""

import pytest

from harness import SLEEP, is_alive, kill, shell, taking, wait_for

TELL = 'echo "after $NODECTL_EXIT_KIND/$NODECTL_EXIT_CODE/$NODECTL_EXIT_SIGNAL" >> told'
# With `exec`, since SIGKILL reaches a child first, and a shell that is quick then prints "Killed".
HANG = "trap '' TERM; setsid sleep 300 & echo $! > hung; exec sleep 300"


def told(node):
    return (node.folder / "told").read_text().splitlines()


def hung(node):
    path = node.folder / "hung"
    return int(wait_for(lambda: path.exists() and path.read_text()))


def test_hooks_run_around_every_run_and_are_told_how_it_ended(node):
    hooks = {"before_start": "echo before >> told", "after_stop": TELL}
    node.start(one=shell("echo run >> told; exec sleep 300") | {"hooks": hooks})
    kill(node.service("one")["pid"])
    node.wait("one", restarts=1, ready=True)
    [report] = node.json("stop")["services"]
    assert told(node) == [
        *("before", "run", "after signalled//SIGKILL"),
        *("before", "run", "after stopped//SIGTERM"),
    ]
    assert "cleaning" in report["steps"]
    assert "hook_fault" not in report


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo locked; exit 3", "exited with code 3"),
        (f"echo locked; {HANG}", "did not end in time"),
    ],
    ids=["fails", "hangs"],
)
def test_a_failed_before_start_is_a_failed_launch(node, script, cause):
    hooks = {"before_start": script, "after_stop": TELL, "timeout": 0.5}
    node.configure(one=shell("echo run >> told") | {"hooks": hooks})
    assert f"one: its before_start hook {cause}\n  | locked\n" in node("start", code=1).stderr
    assert told(node) == ["after not_launched//"]


def test_a_before_start_that_hangs_delays_no_stop(node):
    hooks = {"before_start": HANG, "timeout": 300}
    node.configure(one=shell("echo run >> told") | {"hooks": hooks})
    node("start", "--no-wait")
    child = hung(node)
    assert node.service("one")["detail"] == "waits for its before_start hook"
    with taking(at_most=8):
        node("stop")
    assert not is_alive(child)
    assert not (node.folder / "told").exists()


@pytest.mark.slow
def test_an_after_stop_that_hangs_is_bounded_by_its_timeout_and_by_the_grace_period(node):
    def service(timeout):
        hooks = {"after_stop": ["sh", "-c", HANG], "timeout": timeout}
        return {"command": SLEEP, "hooks": hooks, "stop": {"timeout": 2}}

    node.start(one=service(0.2), two=service(300))
    assert node.json("check")["longest_stop"] == 302
    assert "the after_stop hook did not end in time" in node("stop", "one").stdout
    assert not is_alive(hung(node))
    with taking(at_most=8):
        [report] = node.json("stop", "--grace-period", "1s")["services"]
    assert report["hook_fault"] == "the after_stop hook did not end in time"


def test_a_forced_stop_skips_after_stop_and_says_so(node):
    node.start(one=shell("sleep 300") | {"hooks": {"after_stop": TELL}})
    assert "the after_stop hook was skipped" in node("stop", "--force").stdout
    assert not (node.folder / "told").exists()


def test_a_launch_that_hangs_is_replaced_at_its_start_timeout(node):
    script = "[ -e tried ] && touch well; touch tried; exec sleep 300"
    ready = {"exec": "test -e well", "interval": 0.1}
    node.configure(one=shell(script) | {"ready": ready, "start_timeout": 1.5})
    node("start", "--no-wait")
    last = node.wait("one", ready=True)["last_exit"]
    assert last["kind"] == "unresponsive"
    assert last["cause"].startswith("was not ready after its start_timeout of 1.5s (exec probe: ")
    assert node.events("evidence")


@pytest.mark.slow
def test_a_service_without_autostart_runs_only_when_named_or_needed(node):
    manual = {"command": SLEEP, "autostart": False}
    services = {"db": manual, "api": {"command": SLEEP, "after": ["db"]}, "debug": manual}

    def running():
        assert node.status()["ready"]
        return [s["name"] for s in node.status()["services"] if s["state"] != "stopped"]

    node.start(**services)
    assert running() == ["db", "api"]
    node.configure(**services, extra=manual)
    node("reload")
    node("start")
    node("restart")
    assert running() == ["db", "api"]
    node("start", "debug")
    assert running() == ["db", "api", "debug"]
    node("stop", "debug")
    assert running() == ["db", "api"]
    node.configure(**services, extra=manual, lifted=manual)
    node("reload")
    node.configure(**services, extra=manual, lifted=SLEEP, new={"command": SLEEP, "after": "extra"})
    node("reload")
    assert running() == ["db", "api", "extra", "lifted", "new"]
