"""The files in config/, and the generated diagram."""

import urllib.request

import pytest

import diagram
from harness import ROOT
from nodectl.core.service import Phase

EXAMPLES = ROOT / "config"
SMALL = ("--include-dashboard=false", "--object-store-memory=100000000")
CHECKED = {
    "head.toml": ([["ray"]], 40, "ray --head --port=6379 --num-cpus=0"),
    "worker.toml": ([["ray"]], 310, """--address=127.0.0.2:6379 '--resources={"fast_disk": 1}'"""),
    "serve.toml": ([["ray"], ["app"]], 81, "serve run hello:app"),
    "ray-with-services.toml": (
        [["ray"], ["warm-up"], ["web"]],
        57,
        "python -m http.server 8101 --bind 127.0.0.1",
    ),
}


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.toml")))
def test_an_example_passes_check(nodes, name):
    told = nodes(env={"RAY_HEAD_IP": "127.0.0.2"}).json("check", "-c", EXAMPLES / name)
    start_order, longest_stop, last_command = CHECKED[name]
    assert (told["start_order"], told["longest_stop"]) == (start_order, longest_stop)
    assert told["services"][-1]["command"].endswith(last_command)
    assert told["warnings"] == []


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
