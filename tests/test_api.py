"""Health, metrics and the control API, through other people's clients."""

import json
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from harness import SLEEP, kill, python, shell, wait_for
from nodectl import client
from nodectl.client import NodectlError, NotRunningError

Reply = health_pb2.HealthCheckResponse


def curl(*words):
    """The status and the body."""
    argv = ["curl", "--silent", "--write-out", "\n%{http_code}", *map(str, words)]
    body, _, status = subprocess.run(
        argv, capture_output=True, text=True, check=False
    ).stdout.rpartition("\n")
    return int(status), body


def control(node, path, *words):
    return curl("--unix-socket", node.state / "control.sock", *words, f"http://node{path}")


def test_curl_gets_the_truth_by_get_and_head(node):
    node.start(api={"command": SLEEP, "replicas": 2}, db=SLEEP)
    base = f"http://{node.status()['endpoints']['http']}"
    paths = ["/livez", "/readyz", "/readyz/api", "/readyz/api.0", "/readyz/db", "/readyz/nope"]
    assert [curl(base + path)[0] for path in paths] == [200, 200, 200, 200, 200, 404]
    node("stop", "api.1")
    for method in ([], ["--head"]):
        assert [curl(*method, base + path)[0] for path in paths] == [200, 503, 503, 200, 200, 404]
    assert curl(f"{base}/readyz/")[0] == 404  # Not a redirect, which passes for health.
    assert json.loads(curl(f"{base}/readyz")[1])["reasons"] == ["api.1 is stopped: stopped by root"]


def test_nothing_on_tcp_can_change_or_reveal_more(node):
    node.start(one=SLEEP)
    assert node.http("/v1/stop", "POST")[0] == 404
    assert node.http("/v1/status")[0] == 404
    assert node.http("/readyz", "POST")[0] == 405
    assert node.status()["ready"]


def test_a_stock_grpc_client_can_check_and_watch_across_a_new_daemon(node):
    node.start(one=SLEEP)
    status = node.status()
    with grpc.insecure_channel(status["endpoints"]["grpc"]) as channel:
        health = health_pb2_grpc.HealthStub(channel)

        def ask(method, service):
            request = health_pb2.HealthCheckRequest(service=service)
            return method(request, timeout=30, wait_for_ready=True)

        assert ask(health.Check, "").status == ask(health.Check, "one").status == Reply.SERVING
        with pytest.raises(grpc.RpcError) as refusal:
            ask(health.Check, "nope")
        assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
        assert next(ask(health.Watch, "nope")).status == Reply.SERVICE_UNKNOWN

        kill(status["pids"]["daemon"])
        assert node.status()["endpoints"] == status["endpoints"]
        watch = ask(health.Watch, "")
        assert next(watch).status == Reply.SERVING
        node.client.stop("one")
        assert next(watch).status == Reply.NOT_SERVING
        node.client.start("one")
        assert next(watch).status == Reply.SERVING


def test_prometheus_parses_metrics_that_count_whole_trees(node):
    child = "import time\nkept = b'x' * (60 << 20)\nwhile time.process_time() < 0.5: pass\n"
    child += "print('burnt'); time.sleep(300)"
    node.start(
        tree=["sh", "-c", '"$@" & wait', "sh", *python(child)],
        deaf=shell("trap '' TERM; exec sleep 300") | {"stop": {"timeout": 0.2}},
    )
    kill(node.service("deaf")["pid"])
    node.wait("deaf", restarts=1, ready=True)
    node("stop", "deaf")
    wait_for(lambda: node.log("tree"))
    values = {
        (sample.name.removeprefix("nodectl_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(node.http("/metrics")[1])
        for sample in family.samples
    }
    assert values["ready",] == 0
    assert values["service_state", "deaf", "stopped"] == 1
    assert values["service_state", "deaf", "running"] == 0
    assert values["service_restarts_total", "deaf"] == 1
    assert values["service_exits_total", "deaf", "signalled"] == 1
    assert values["service_exits_total", "deaf", "stopped"] == 1
    assert values["service_forced_kills_total", "deaf"] == 1
    assert values["service_stop_seconds_sum", "deaf"] >= 0.2
    assert values["service_processes", "tree"] == 2
    assert values["service_cpu_seconds_total", "tree"] >= 0.45
    assert values["service_memory_bytes", "tree"] > 60 << 20


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("{", 400, "bad request"),
        ('{"forse": true}', 400, "forse"),
        ('{"grace_period": -1}', 400, "grace_period"),
        ('{"services": ["nope"]}', 404, "nope"),
        (json.dumps({"reason": "x" * 70000}), 413, "64 KiB"),
    ],
    ids=["torn", "unknown key", "negative", "unknown service", "too large"],
)
def test_a_bad_request_is_refused_and_changes_nothing(node, body, status, message):
    node.start(one=SLEEP)
    answer = control(node, "/v1/stop", "--data", body)
    assert (answer[0], message in json.loads(answer[1])["error"]) == (status, True)
    assert node.status()["ready"]


def test_headers_over_64_kib_are_refused(node):
    node.start(one=SLEEP)
    assert node.http("/livez", headers={"X-Big": "x" * 70000})[0] == 431
    assert node.http("/livez", headers={"X-Big": "x" * 60000})[0] == 200


def test_an_operation_over_the_socket_ends_with_its_result(node):
    node.start(one=SLEEP)
    status, body = control(node, "/v1/stop", "--data", '{"by": "a robot", "reason": "test"}')
    lines = [json.loads(line) for line in body.splitlines()]
    assert (status, lines[0]["type"], lines[-1]["type"]) == (200, "accepted", "result")
    assert lines[-1]["services"][0]["exit"]["cause"] == "stopped by a robot: test"


def test_the_client_gives_what_its_types_say(node):
    node.start(one=SLEEP)
    assert node.client.restart("one", rolling=True)["code"] == 0
    status = node.client.status()
    assert status.keys() == client.Status.__annotations__.keys()
    assert status["services"][0].keys() == client.Service.__annotations__.keys()
    assert status["services"][0]["last_exit"].keys() == client.Exit.__annotations__.keys()
    assert node.client.processes()[0].keys() == client.Process.__annotations__.keys()
    with pytest.raises(NodectlError, match="runs no Ray"):
        node.client.nodes()
    assert node.client.stop()["code"] == 0
    with pytest.raises(NotRunningError):
        node.client.status()


def test_a_service_cannot_put_escapes_on_the_terminal(node):
    nasty = "\x1b]0;owned\x07\x1b[2J\x9b31m\r"
    node.start(
        one={"command": [*python(f"import time; print({nasty!r}); time.sleep(300)"), nasty]},
        two={
            "command": SLEEP,
            "required": False,
            "ready": {"exec": ["sh", "-c", 'echo "$0"; false', nasty]},
        },
    )
    wait_for(lambda: node.log("one") and "owned" in node.service("two")["detail"])
    said = node("ps", text=False).stdout
    kill(node.service("one")["pid"])
    node.wait("one", restarts=1, ready=True)
    for command in ("status", "why", "events"):
        said += node(command, text=False).stdout
    assert said.count(b"owned") >= 3
    assert not set(said.decode()) & set("\x1b\x07\x9b\r")
