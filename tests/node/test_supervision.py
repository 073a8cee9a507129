"""Crashes, restarts, dependencies and reloads."""

import os
import signal

import pytest

from harness import SLEEP, Workload, is_alive, kill, python, shell, strangers, wait_for

AT_ONCE = {"first": "10ms", "max": "10ms"}


def test_ten_crashes_never_give_two_generations_at_once(contained):
    # The children inherit the lock, so it is free only when a whole generation is gone.
    code = """if True:
        import fcntl, os, signal, time
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for _ in range(3):
            if os.fork() == 0:
                os.setsid()
                break
        else:
            print("alone")
        time.sleep(100)
    """
    contained.start(one={"command": python(code), "backoff": AT_ONCE, "stop": {"timeout": 0.1}})
    for crashes in range(10):
        wait_for(lambda crashes=crashes: contained.log("one").count("alone\n") > crashes)
        kill(wait_for(lambda: contained.service("one")["pid"]))
    contained.wait("one", restarts=10, ready=True)
    assert contained.log("one") == "alone\n" * 11
    assert [event["killed_count"] for event in contained.events("exit")] == [3] * 10


def test_an_exit_is_noticed_while_a_grandchild_holds_the_output(node):
    script = "(setsid sleep 300 &); until [ -e go ]; do sleep 0.05; done; echo bye; exit 3"
    node.start(one=shell(script) | {"restart": "never"})
    [orphan] = node.pids("one", "orphan")
    (node.folder / "go").touch()
    assert node.wait("one", state="failed")["last_exit"]["code"] == 3
    assert not is_alive(orphan)


def test_why_explains_a_kill_with_the_daemon_down(node):
    node.start(one=shell("echo last words; exec sleep 300") | {"restart": "never"})
    kill(node.service("one")["pid"])
    node.wait("one", state="failed")
    node("stop")
    said = node("why", "one").stdout
    assert said.startswith("one: killed by SIGKILL, not sent by nodectl\n")
    assert "  | last words\n" in said
    [answer] = node.json("why")
    assert (answer["exit"]["code"], answer["exit"]["signal"]) == (None, "SIGKILL")


def test_services_start_by_readiness_and_not_by_launch(node):
    node.configure(
        db={"command": SLEEP, "ready": {"exec": ["test", "-e", "go"], "interval": 0.1}},
        setup={"command": ["touch", "set-up"], "type": "oneshot", "after": ["db"]},
        api=shell("test -e set-up && exec sleep 300") | {"after": ["setup"]},
    )
    node("start", "--no-wait")
    wait_for(lambda: "exec probe" in node.service("db")["detail"])
    assert node.service("setup")["detail"] == "waits for db"
    assert node.service("api")["state"] == "waiting"
    (node.folder / "go").touch()
    node("start")
    assert [(s["state"], s["ready"], s["restarts"]) for s in node.status()["services"]] == [
        ("running", True, 0),
        ("done", True, 0),
        ("running", True, 0),
    ]


@pytest.mark.parametrize(
    ("policy", "code", "state", "runs"),
    [("on-failure", 0, "done", 1), ("on-failure", 1, "failed", 3), ("always", 0, "failed", 3)],
)
def test_the_policy_and_the_limit_decide_on_restarts(node, policy, code, state, runs):
    backoff = AT_ONCE | {"limit": 2}
    node.configure(one=shell(f"echo; exit {code}") | {"restart": policy, "backoff": backoff})
    node("start", "--no-wait")
    node.wait("one", state=state)
    assert node.log("one") == "\n" * runs


def test_an_optional_service_makes_the_node_degraded_and_not_unready(node):
    node.start(main=SLEEP, extra={"command": ["no-such-program"], "required": False})
    assert "DEGRADED" in node("status").stdout
    assert (node.http("/readyz")[0], node.http("/readyz/extra")[0]) == (200, 503)


def test_a_forking_service_lives_while_any_process_does(node):
    node.start(one=shell("sleep 300 & sleep 301 &") | {"type": "forking", "restart": "never"})
    first, second = node.pids("one")[1:]
    assert node.service("one")["pid"] == first
    kill(first)
    node.wait("one", state="running", pid=second)
    kill(second)
    assert "its last process" in node.wait("one", state="failed")["last_exit"]["cause"]


def test_an_essential_service_ends_the_node_with_its_code(node):
    other = Workload(node.folder, "polite")
    wait = f"until [ -s {other.folder}/events ]; do sleep 0.05; done"
    node.configure(other=other.service, main=shell(f"{wait}; exit 7") | {"essential": True})
    node("run", code=7)
    assert other.reported("graceful")
    assert not strangers()


def test_a_rolling_restart_keeps_replicas_up_and_halts_at_a_bad_one(node):
    script = 'test ! -e "broken-$NODECTL_REPLICA" && exec sleep 300'
    node.start(api=shell(script) | {"replicas": 3})
    node("restart", "--rolling", "api")
    told = [(e["kind"], e["service"]) for e in node.events() if e["kind"] in ("exit", "ready")]
    assert told[3:] == [(kind, f"api.{n}") for n in range(3) for kind in ("exit", "ready")]

    last = node.service("api.2")["pid"]
    (node.folder / "broken-1").touch()
    said = node("restart", "--rolling", "api", code=1).stderr
    assert "api.1 did not become ready; halted before api.2" in said
    assert node.service("api.2")["pid"] == last


def test_a_rolling_restart_spares_the_last_good_replica_and_one_stopped_meanwhile(node):
    ready = {"exec": ["test", "!", "-e", "unwell-${NODECTL_REPLICA}"], "interval": 0.05}
    node.start(api={"command": SLEEP, "replicas": 3, "ready": ready})
    good = node.service("api.0")["pid"]
    node("stop", "api.1")
    (node.folder / "unwell-1").touch()
    rolling = node.spawn("restart", "--rolling", "api")
    node.wait("api.1", state="starting")
    assert node.service("api.0")["pid"] == good
    node("stop", "api.2")
    (node.folder / "unwell-1").unlink()
    assert rolling.wait(20) == 0
    assert [s["state"] for s in node.status()["services"]] == ["running", "running", "stopped"]
    assert not is_alive(good)


def test_restart_refuses_what_could_not_come_back(node):
    node.start(db=SLEEP, web={"command": SLEEP, "after": ["db"]})
    pid = node.service("web")["pid"]
    node("stop", "db")
    assert "web cannot start without db" in node("restart", "web", code=1).stderr
    assert node.service("web")["pid"] == pid
    node("stop", "web")
    assert "nothing to restart" in node("restart", code=1).stderr
    node("restart", "db", "web")


def test_start_does_not_wait_for_what_has_failed_for_good(node):
    optional = {"type": "oneshot", "required": False, "restart": "never"}
    node.configure(
        setup=shell("echo no; exit 3") | optional, web=shell("true") | {"after": "setup"}
    )
    said = node("start", code=1, timeout=30).stderr
    assert "setup: exited with code 3\n  | no\n" in said
    assert "web cannot start without setup" in said


def test_why_tells_of_a_service_that_never_becomes_ready(node):
    script = r"printf 'loading 1\rloading 2\rno licence\n'; exec sleep 300"
    node.configure(one=shell(script) | {"ready": {"exec": ["false"]}})
    node("start", "--timeout", "1", code=1)
    assert "now: starting: exec probe: exited with code 1\n  | no licence\n" in node("why").stdout
    node("stop")
    assert "never ready: exec probe: exited with code 1\n  | no licence\n" in node("why").stdout


def test_asked_stops_do_not_hide_a_crash_from_why(node):
    node.start(calm=SLEEP, crashes=SLEEP)
    kill(node.service("crashes")["pid"])
    node.wait("crashes", restarts=1, ready=True)
    node("restart")
    node("stop")
    first = node("why").stdout.split("\n\n")[0]
    assert first.startswith("crashes: stopped by root")
    assert "before that: killed by SIGKILL" in first


def test_why_takes_a_drained_exit_for_no_failure(node):
    node.start(crashes=SLEEP, drains=SLEEP)
    for name in ("crashes", "drains"):
        kill(node.service(name)["pid"])
        node.wait(name, restarts=1, ready=True)
    node("stop")
    # Only Ray can be drained from outside, so the later of the two exits is relabelled.
    path = node.state / "events.jsonl"
    head, _, tail = path.read_text().rpartition('"kind": "signalled"')
    path.write_text(f'{head}"kind": "drained"{tail}')
    crashes, drains = node.json("why")
    assert (crashes["before"]["exit"]["kind"], drains["before"]) == ("signalled", None)
    assert node("why").stdout.startswith("crashes: ")


def test_a_new_replica_of_a_stopped_service_stays_stopped(node):
    node.start(api={"command": SLEEP, "replicas": 1})
    node("stop", "api")
    node.configure(api={"command": SLEEP, "replicas": 2})
    node("reload")
    assert [service["state"] for service in node.status()["services"]] == ["stopped"] * 2
    assert "and not with" in node("reload", "-c", "other.toml", code=2).stderr


def test_reload_applies_only_the_difference(node):
    node.start(same=SLEEP, changed=SLEEP, gone=SLEEP, policy=SLEEP)
    before = {service["name"]: service["pid"] for service in node.status()["services"]}
    node.configure(
        node={"containment": "keeper"},
        same=SLEEP,
        changed=["sleep", "301"],
        policy={"command": SLEEP, "restart": "never"},
        new=SLEEP,
    )
    assert node.json("reload", "--dry-run")["changes"] == {
        "added": ["new"],
        "removed": ["gone"],
        "restarted": {"changed": ["command"]},
        "updated": {"policy": ["restart"]},
        "ignored": ["node.containment"],
        "waiting": {},
    }
    assert all(map(is_alive, before.values()))
    node("reload")
    after = {service["name"]: service["pid"] for service in node.status()["services"]}
    assert after.keys() == {"same", "changed", "policy", "new"}
    assert {name for name, pid in before.items() if is_alive(pid)} == {"same", "policy"}
    kill(after["policy"])
    node.wait("policy", state="failed")


def test_sighup_reloads_and_a_bad_config_changes_nothing(node):
    node.start(one=SLEEP)
    pids = node.pids()
    node.configure(one={"command": ["sleep", "301"]}, two={"command": SLEEP, "after": ["tow"]})
    assert 'did you mean "two"' in node("reload", code=2).stderr
    os.kill(pids[0], signal.SIGHUP)
    wait_for(lambda: len(node.events("refused")) == 2)
    assert node.pids() == pids
    node.configure(one=SLEEP, two=SLEEP)
    os.kill(pids[0], signal.SIGHUP)
    wait_for(lambda: len(node.status()["services"]) == 2)
    assert node.service("one")["pid"] == pids[-1]
