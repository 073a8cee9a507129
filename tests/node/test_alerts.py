"""The command of `node.on_event`."""

import json
import os
import subprocess
from typing import get_args

import pytest

from harness import SLEEP, kill, strangers, taking, wait_for
from manual import first_column, sections
from nodectl.core.records import EventKind
from nodectl.core.spec import OnEvent, Reactions
from nodectl.observers import alerts
from nodectl.store.history import Event
from simulation import simulated


def received(node):
    path = node.folder / "alerts"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_the_manual_has_every_kind():
    assert first_column(sections("api.md")["Kinds of event"]) == set(get_args(EventKind))


@pytest.mark.parametrize("size", [1, 400_000])
def test_input_of_any_size_arrives_as_it_is_and_by_no_other_way(size):
    line = json.dumps("$(touch x) `y` %s \\n ' \n é" * size)[:size].ljust(40, "%")
    argv, env, _ = alerts.with_input(["sh", "-c", "cat; env >&2"], line)
    done = subprocess.run(argv, env={"PATH": os.defpath, **env}, capture_output=True, check=True)
    assert done.stdout.decode() == f"{line}\n"
    assert line[:40] not in " ".join(argv) + done.stderr.decode()


def test_the_chosen_events_arrive_in_order_down_to_the_last(node):
    command = ["sh", "-c", 'cat >>alerts; echo "$NODECTL_NAME $*" >>words', "alert", "a b"]
    on_event = {"command": command, "kinds": ["exit", "request", "stopped"]}
    node.start(node={"on_event": on_event}, one=SLEEP)
    kill(node.service("one")["pid"])
    node.wait("one", restarts=1, ready=True)
    wait_for(lambda: 'nodectl_alerts_total{outcome="sent"} 1.0' in node.http("/metrics")[1])
    node("stop", "--force", "--reason", "$(touch injected)")
    assert received(node) == [e for e in node.events() if e["kind"] in on_event["kinds"]]
    assert [event["kind"] for event in received(node)] == ["exit", "request", "exit", "stopped"]
    assert (node.folder / "words").read_text() == "default a b\n" * 4
    assert not (node.folder / "injected").exists()


def test_a_hung_command_holds_up_nothing_and_misses_neither_a_new_daemon_nor_the_end(node):
    hung = ["sh", "-c", "trap '' TERM; cat >>alerts; sleep 300"]
    node.start(node={"on_event": {"command": hung, "timeout": 300}}, one=SLEEP)
    kill(node.service("one")["pid"])
    node.wait("one", restarts=1, ready=True)
    wait_for(lambda: len(received(node)) == 1)
    kill(node.status()["pids"]["daemon"])
    wait_for(lambda: len(received(node)) == 2)
    with taking(at_most=8):
        assert node.json("stop")["seconds"] < 3
    assert [event["kind"] for event in received(node)] == ["node", "node", "stopped"]
    assert not strangers()
    assert not list((node.state / "runs").iterdir())


def flooded(world, count):
    """Add that many events to a node that alerts on all, and return its queue."""

    async def begin():
        world.engine.state.reactions = Reactions(OnEvent(("alert",), "/"))
        world.engine.observers.add(alerts.Alerts(world.engine))
        world.engine.observers.start()
        for number in range(count):
            world.engine.recorder.add(Event("notice", None, str(number)))

    world.run(begin())
    return world.engine.state.alerts


def test_a_flood_is_bounded_and_keeps_the_newest(tmp_path):
    with simulated(tmp_path, ()) as world:
        queue, began = flooded(world, 500), world.now
        while world.now < began + 59:
            world.wait(0.25)
            running = world.running()
            assert len(running) <= 1
            for run in running:
                world.keepers[run].exit(0)
        assert queue.counts == {"dropped": 500 - alerts.MOST_WAITING, "sent": alerts.MOST_A_MINUTE}
        assert json.loads(queue.waiting[-1])["message"] == "499"
        assert [event.kind for event in world.events()].count("warning") == 1


def test_commands_that_outlast_their_time_give_one_warning_and_no_further_alert(tmp_path):
    with simulated(tmp_path, ()) as world:
        queue = flooded(world, 3)
        world.wait(100)
        assert (queue.counts, queue.waiting, world.running()) == ({"failed": 3}, [], [])
        [warning] = [event.message for event in world.events() if event.kind == "warning"]
        assert warning.startswith("on_event: the command did not end in time")


def test_a_command_beyond_sigkill_is_told_of_and_no_other_joins_it(tmp_path):
    with simulated(tmp_path, ()) as world:
        queue = flooded(world, 2)
        world.wait(0.25)
        [run] = world.running()
        world.keepers[run].exit = lambda **_: None
        world.wait(100)
        assert (world.running(), queue.counts) == ([run], {})
        [warning] = [event.message for event in world.events() if event.kind == "warning"]
        assert warning == "on_event: the command outlasted SIGKILL, so alerts wait"
