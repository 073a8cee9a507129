"""The files in config/, and the generated diagram."""

import sys
import urllib.request

import pytest

import diagram
from harness import ROOT, TOOLS, kill
from nodectl.core.service import Phase

EXAMPLES = ROOT / "config"
SMALL = ("--include-dashboard=false", "--object-store-memory=100000000")
CHECKED = {
    "head.toml": ([["ray"]], 41, "ray --head --port=6379 --num-cpus=0"),
    "worker.toml": ([["ray"]], 311, """--address=127.0.0.2:6379 '--resources={"fast_disk": 1}'"""),
    "model-server.toml": ([["llm"]], 75, "m --host 127.0.0.1 --port 8000 --shutdown-timeout 30"),
    "serve.toml": ([["ray"], ["app"]], 82, "serve run hello:app"),
    "ray-with-services.toml": (
        [["ray"], ["warm-up"], ["web"]],
        58,
        "python -m http.server 8101 --bind 127.0.0.1",
    ),
}


@pytest.fixture
def equipped(node, folder):
    """A node with the variables and the programs that the examples ask for."""
    (folder / "vllm").write_text(f'#!/bin/sh\nexec {sys.executable} {TOOLS}/fake_vllm.py "$@"')
    (folder / "vllm").chmod(0o755)
    node.env |= {"RAY_HEAD_IP": "127.0.0.2", "MODEL": "m", "PATH": f"{folder}:{node.env['PATH']}"}
    return node


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.toml")))
def test_an_example_passes_check(equipped, name):
    told = equipped.json("check", "-c", EXAMPLES / name)
    start_order, longest_stop, last_command = CHECKED[name]
    assert (told["start_order"], told["longest_stop"]) == (start_order, longest_stop)
    assert told["services"][-1]["command"].endswith(last_command)
    assert told["warnings"] == []


@pytest.mark.slow
def test_the_model_server_is_replaced_when_its_engine_dies(equipped):
    node = equipped
    node.start("-c", EXAMPLES / "model-server.toml")
    kill(*node.pids("llm", "child"))
    assert node.wait("llm", restarts=1, ready=True)["last_exit"]["kind"] == "unresponsive"
    assert node.http("/readyz")[0] == 200
    [report] = node.client.stop(drain=False)["services"]
    assert (report["terminated"], report["killed_count"]) == (2, 0)


@pytest.mark.ray
def test_ray_with_services_starts_and_stops(node):
    node.start("-c", EXAMPLES / "ray-with-services.toml", *SMALL)
    states = {service["name"]: service["state"] for service in node.status()["services"]}
    assert states == {"ray": "running", "warm-up": "done", "web.0": "running", "web.1": "running"}
    assert "42" in node.log("warm-up").splitlines()
    for port in (8100, 8101):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=20) as answer:
            assert answer.status == 200
    assert "no process is left" in node("stop").stdout
    assert not [event for event in node.events("signal", "web.0") if event["signal"] == "SIGKILL"]


@pytest.mark.ray
def test_the_worker_joins_the_head(nodes):
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_HEAD_IP": "127.0.0.2"}
    head, worker = nodes("head", env=env), nodes("worker", env=env)
    head.start("-c", EXAMPLES / "head.toml", "--node-ip-address=127.0.0.2", *SMALL)
    worker.start("-c", EXAMPLES / "worker.toml", "--node-ip-address=127.0.0.3", SMALL[1])
    assert head.status()["endpoints"]["http"] == "127.0.0.1:8780"
    ray = worker.status()["ray"]
    assert (ray["address"], ray["joined"]) == ("127.0.0.2:6379", True)
    assert ray["node_id"] in head("nodes", "--json").stdout
    for node in (worker, head):
        assert "no process is left" in node("stop").stdout


def test_the_state_diagram_is_current():
    page = diagram.PAGE.read_text()
    assert page == diagram.rewritten(page), "run `make generated`"


def test_the_state_diagram_reaches_every_state():
    assert {after for _, after in diagram.edges()} == set(Phase)
