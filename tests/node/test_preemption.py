"""Spot notices. Every call goes to a stand-in on loopback."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import clouds
from harness import SLEEP, free_port, holds_for, kill, shell, wait_for
from nodectl.core.spec import Preemption, Reactions, ServiceSpec
from nodectl.engine.probes import ProbeError
from nodectl.observers.spot import rules as spot
from nodectl.observers.spot.rules import Notice
from nodectl.observers.spot.watch import BY_PROVIDER, Cloud, PreemptionWatch
from simulation import simulated

NOW = 1893456000  # 2030-01-01T00:00:00Z


@pytest.fixture
def cloud():
    with clouds.stand_in() as made:
        yield made


def asker(provider, address):
    client = BY_PROVIDER[provider](Preemption(provider, address))
    return lambda: asyncio.run(client.notice())


@pytest.mark.parametrize(
    ("action", "time", "expected"),
    [
        ("terminate", "2030-01-01T00:01:55Z", Notice("terminate", 115)),
        ("stop", "2030-01-01T09:00:00Z", Notice("stop", 120)),
        ("stop", "2029-12-31T23:59:50Z", Notice("stop", 0)),
        ("terminate", "2029-12-31T20:00:00Z", None),
        ("hibernate", "2030-01-01T00:00:00Z", None),
    ],
)
def test_what_aws_says(action, time, expected):
    assert spot.from_aws(json.dumps({"action": action, "time": time}).encode(), NOW) == expected


def test_only_the_events_of_azure_that_end_a_machine_count():
    kinds = {"Freeze": 1, "Reboot": 2, "Redeploy": 3, "Terminate": 300, "Preempt": 30}
    events = [clouds.scheduled(kind, ["a"], NOW + seconds) for kind, seconds in kinds.items()]
    events.append(clouds.scheduled("Preempt", ["b"], None))
    assert spot.from_azure(json.dumps({"Events": events}).encode(), NOW) == [
        Notice("preempt", 0, ("b",)),
        Notice("preempt", 30, ("a",)),
        Notice("terminate", 300, ("a",)),
    ]


@pytest.mark.parametrize(("seconds", "grace"), [(120, 110), (30, 25), (6, 5), (0, 0)])
def test_sigkill_comes_before_the_machine_ends(seconds, grace):
    assert spot.stop_for("aws", Notice("stop", seconds)).grace == grace


@pytest.mark.parametrize("provider", BY_PROVIDER)
def test_a_notice_is_timed_by_the_clouds_clock_and_passes_no_proxy(cloud, provider, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    ask, cloud.skew = asker(provider, cloud.address), -3600
    assert ask() is None
    cloud.token = "the first has expired"
    cloud.give_notice(30)
    assert 20 < ask().seconds <= 30


def test_gcp_is_asked_to_answer_when_the_notice_comes(cloud):
    ask = asker("gcp", cloud.address)
    assert ask() is None
    with ThreadPoolExecutor() as pool:
        held = pool.submit(ask)
        wait_for(lambda: len(cloud.asked) == 2)
        holds_for(held.running, 0.1)
        cloud.give_notice(30)
        assert 20 < held.result().seconds <= 30


@pytest.mark.parametrize(("outage", "left"), [(9, 21), (600, 15)])
def test_a_notice_from_gcp_may_be_as_old_as_an_outage(cloud, monkeypatch, outage, left):
    clock = mock.Mock(**{"monotonic.return_value": 0})
    monkeypatch.setattr("nodectl.observers.spot.watch.time", clock)
    ask = asker("gcp", cloud.address)
    assert ask() is None
    cloud.raw = b"HTTP/1.1 503 Maintenance\r\n\r\n"
    with pytest.raises(ValueError, match="503"):
        ask()
    cloud.give_notice(30)
    cloud.raw, clock.monotonic.return_value = None, outage
    assert ask().seconds == left


def test_a_notice_from_gcp_that_a_new_daemon_finds_is_not_taken_as_fresh(cloud):
    cloud.give_notice(30)
    assert asker("gcp", cloud.address)().seconds == 15


def test_a_token_is_kept(cloud):
    ask = asker("aws", cloud.address)
    assert (ask(), ask()) == (None, None)
    assert [method for method, _ in cloud.asked] == ["PUT", "GET", "GET"]


BODIES = [
    b"",
    b"<html>TRUE</html>",
    b"\xff\x00",
    b"null",
    b"[" * 5000,
    b'{"action": "terminate"}',
    b'{"action": "terminate", "time": "soon"}',
    b'{"action": "dance", "time": "2030-01-01T00:00:00Z"}',
    b'{"Events": [{"EventType": "Preempt"}]}',
    b'{"Events": [{"EventType": "Preempt", "Resources": ["workers_3"], "NotBefore": "soon"}]}',
    b"TRUE" + b" " * (2 << 20),
]
ANSWERS = [
    b"",
    b"TRUE\r\n\r\n",
    b"HTTP/1.1 500 Oops\r\n\r\nTRUE",
    b"HTTP/1.1 302 Found\r\nLocation: /elsewhere\r\n\r\nTRUE",
    b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nTRUE",
    *(b"HTTP/1.1 200 OK\r\n\r\n" + body for body in BODIES),
]


@pytest.mark.parametrize("provider", BY_PROVIDER)
def test_a_malformed_or_absent_answer_is_no_notice(cloud, provider):
    for cloud.raw in ANSWERS:
        with pytest.raises((ValueError, ProbeError)):
            asker(provider, cloud.address)()
    assert not [path for _, path in cloud.asked if "elsewhere" in path]
    with pytest.raises(ProbeError, match="refused"):
        asker(provider, f"127.0.0.1:{free_port()}")()


def test_silence_degrades_the_node_until_an_answer_comes_and_stops_nothing(tmp_path, monkeypatch):
    class Slow(Cloud):
        delay = 1000

        async def notice(self):
            await asyncio.sleep(Slow.delay)
            return Notice("preempt", 30) if Slow.delay > 3 else None

    monkeypatch.setitem(BY_PROVIDER, "gcp", Slow)
    with simulated(tmp_path, (ServiceSpec("a", "a", ("polite",)),)) as world:

        async def begin():
            world.engine.state.reactions = Reactions(preemption=Preemption("gcp", "127.0.0.1:9"))
            world.engine.observers.add(PreemptionWatch(world.operations))
            world.engine.observers.start()

        world.run(begin())
        world.wait(2000)
        health = world.operations.views.health
        missed = ["a spot notice from gcp would be missed: no answer in 3s"]
        assert (health().ready, health().warnings) == (True, missed)
        Slow.delay = 0
        world.wait(10)
        assert (health().ready, health().warnings) == (True, [])
        assert [event.message for event in world.events() if event.kind == "warning"] == missed


@pytest.mark.parametrize("first", ["notice", "shutdown"])
def test_the_drain_holds_when_gcps_notice_also_shuts_the_system_down(node, cloud, first):
    drain = "touch draining; until [ -e go ]; do sleep 0.05; done; touch drained"
    one = shell("sleep 300") | {"stop": {"drain": drain, "drain_timeout": 200}}
    node.configure(node=cloud.config("gcp", notice=60), one=one)
    running = node.spawn("run")
    wait_for(lambda: cloud.asked and node("status", code=None).returncode == 0, 60)
    steps = [lambda: cloud.give_notice(60), running.terminate]  # systemd signals only `run`.
    for step in steps if first == "notice" else steps[::-1]:
        step()
        wait_for((node.folder / "draining").exists)
    wait_for(lambda: node.events("preemption"))
    wait_for(lambda: 10 < node.service("one")["seconds_left"] <= 50)
    (node.folder / "go").touch()
    assert (running.wait(20), (node.folder / "drained").exists()) == (0, True)


def test_a_node_outlasts_a_bad_answer_and_then_stops_in_time_for_a_notice(node, cloud):
    drain = 'echo "$NODECTL_STOP_REASON" >reason; sleep 300'
    deaf = shell("trap '' TERM; sleep 300") | {"stop": {"drain": drain}}
    node.start(deaf=deaf, other=SLEEP)
    assert cloud.asked == []

    cloud.raw = b"HTTP/1.1 200 OK\r\n\r\nperhaps"
    node.configure(node=cloud.config("gcp", notice=6), deaf=deaf, other=SLEEP)
    assert re.search(r"update +\[node\] +preemption", node("reload").stdout)
    wait_for(lambda: cloud.asked)
    assert node.status()["ready"]

    daemon = node.status()["pids"]["daemon"]
    cloud.give_notice(6)
    cloud.raw = None
    wait_for((node.folder / "reason").exists)
    kill(daemon)
    wait_for(lambda: node("status", code=None).returncode == 3)
    [notice], [request] = node.events("preemption"), node.events("request")[1:]
    assert notice["message"].startswith("gcp gave a spot notice (preempt in ")
    assert request["by"] == "gcp"
    assert 0 < request["grace"] <= 2.5
    assert (node.folder / "reason").read_text() == f"{request['reason']}\n"
    assert "stopped by gcp: spot notice" in node("why", "deaf").stdout
