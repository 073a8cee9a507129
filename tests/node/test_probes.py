"""Readiness and liveness probes of each kind."""

import os
import signal
import socket
import sys

import pytest

from harness import SLEEP, free_port, holds_for, python, running, shell, taking, wait_for

QUICK = {"interval": 0.1, "timeout": 2, "failures": 2}

# Each server is well while the file "well" exists.
SERVERS = {
    "http": """
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204 if os.path.exists("well") and self.path == "/health?a=b" else 500)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
""",
    "tcp": """
import os, socket, time
while not time.sleep(0.02):
    if os.path.exists("well"):
        with socket.create_server(("127.0.0.1", int(os.environ["PORT"])), backlog=999):
            while os.path.exists("well"):
                time.sleep(0.02)
""",
    "grpc": """
import concurrent.futures, grpc, os, time
from grpc_health.v1 import health, health_pb2_grpc
server, servicer = grpc.server(concurrent.futures.ThreadPoolExecutor(2)), health.HealthServicer()
health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
server.add_insecure_port("127.0.0.1:" + os.environ["PORT"])
server.start()
while not time.sleep(0.02):
    servicer.set("model", "SERVING" if os.path.exists("well") else "NOT_SERVING")
""",
    "exec": "import time; time.sleep(300)",
    "process": """
import os, subprocess, time
while not time.sleep(0.02):
    if os.path.exists("well"):
        with subprocess.Popen(["sleep", os.environ["PORT"]]) as engine:
            while os.path.exists("well"):
                time.sleep(0.02)
            engine.kill()
""",
    "notify": """
import os, socket, time
sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
assert os.environ["WATCHDOG_USEC"] == "500000"
while not time.sleep(0.02):
    if os.path.exists("well"):
        sender.sendto(b"READY=1\\nWATCHDOG=1", "\\0" + os.environ["NOTIFY_SOCKET"][1:])
""",
}
TARGETS = {
    "http": "http://127.0.0.1:${PORT}/health?a=b",
    "tcp": "127.0.0.1:${PORT}",
    "grpc": "127.0.0.1:${PORT}/model",
    "exec": ["test", "-e", "well"],
    "process": "^sleep ${PORT}$$",
    "notify": True,
}


def probed(kind, *keys):
    probe = {kind: TARGETS[kind], **QUICK, **({"interval": 0.5} if kind == "notify" else {})}
    service = {"command": python(SERVERS[kind]), "env": {"PORT": free_port()}}
    return service | dict.fromkeys(keys, probe)


@pytest.mark.parametrize("kind", SERVERS)
def test_a_probe_gates_readiness_and_a_failed_one_restarts_with_evidence(node, kind):
    node.configure(one=probed(kind, "ready", "live"))
    node("start", "--no-wait")
    wait_for(lambda: node.service("one")["detail"])
    assert node.service("one")["state"] == "starting"
    (node.folder / "well").touch()
    pid = node.wait("one", ready=True)["pid"]
    (node.folder / "well").unlink()
    last = node.wait("one", restarts=1)["last_exit"]
    assert f"failed its liveness probe 2 times in a row ({kind} probe: " in last["cause"]
    [answer] = node.json("why")
    [seen] = [process for process in answer["evidence"] if process["pid"] == pid]
    assert seen["threads"][0]["state"] in "RSD"
    kinds = [event["kind"] for event in node.events()]
    assert kinds.index("evidence") < kinds.index("signal")


def test_failed_readiness_restarts_nothing_and_can_recover(node):
    (node.folder / "well").touch()
    node.start(one=probed("http", "ready"))
    pid = node.service("one")["pid"]
    (node.folder / "well").unlink()
    assert node.wait("one", ready=False)["detail"] == "http probe: HTTP status 500"
    assert node.http("/readyz")[0] == 503
    assert "HTTP status 500" in node.status()["reasons"][0]
    (node.folder / "well").touch()
    node.wait("one", ready=True, pid=pid)
    os.kill(pid, signal.SIGSTOP)
    assert node.wait("one", ready=False)["detail"] == "http probe: no answer in 2s"


def test_probes_never_overlap_and_one_slow_answer_restarts_nothing(node):
    script = """
        exec 9> lock; flock -n 9 || echo overlap >> asked
        echo asked >> asked
        if [ "$(wc -l < asked)" = 2 ]; then trap '' TERM; sleep 300 & sleep 300; fi
    """
    live = {"exec": ["sh", "-c", script], "interval": 0.01, "timeout": 1, "failures": 2}
    node.start(one={"command": SLEEP, "live": live})
    asked = node.folder / "asked"
    wait_for(lambda: asked.exists() and len(asked.read_text().split()) > 6)
    assert "overlap" not in asked.read_text()
    assert node.service("one")["restarts"] == 0


def test_liveness_is_not_asked_before_the_service_is_first_ready(node):
    never = {"exec": ["false"], **QUICK}
    node.configure(one=shell("sleep 300") | {"ready": never, "live": never})
    node("start", "--no-wait")
    pid = wait_for(lambda: "exec probe" in (one := node.service("one"))["detail"] and one["pid"])
    holds_for(lambda: node.service("one")["pid"] == pid, 1)


def test_a_process_probe_sees_neither_a_stranger_nor_another_service(node):
    ready = {"process": "^sleep 301", **QUICK}
    with running("sleep", "301"):
        node.configure(
            other=["sleep", "301"], one={"command": SLEEP, "ready": ready, "after": "other"}
        )
        node("start", "--no-wait")
        node.wait("one", detail='process probe: none of its processes matches "^sleep 301"')


def test_a_pattern_that_proves_too_slow_is_reported_and_restarts_nothing(node):
    live = {"process": r"(a|aa|\w)*\1b$", **QUICK, "failures": 1}
    node.start(one={"command": [*python(SERVERS["exec"]), "a" * 5000 + " b"], "live": live})
    [warning] = wait_for(lambda: node.status()["warnings"])
    assert "takes too long on the command line of pid" in warning
    [report] = node.json("stop")["services"]
    assert (report["run"], report["exit"]["kind"]) == (1, "stopped")


@pytest.mark.slow
def test_a_run_that_dies_before_ready_after_was_never_ready(node):
    ready = {"after": 300, "exec": ["true"]}
    node.configure(one=shell("sleep 0.6; exit 3") | {"ready": ready})
    assert "one: exited with code 3" in node("start", code=1).stderr
    assert not node.events("ready")
    assert node.events("exit")[0]["never_ready"] == "it has not yet lived for 5m"
    with taking(at_least=1.5, at_most=30):
        node.start(one={"command": SLEEP, "ready": {"after": 1.5}})


@pytest.mark.parametrize(
    ("host", "family"), [("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)]
)
def test_a_program_that_had_the_port_before_does_not_pass_the_probe(node, host, family):
    with socket.create_server((host, 0), family=family) as stranger:
        port = stranger.getsockname()[1]
        serves = f"socket.create_server(({host!r}, {port}), family={int(family)})"
        waits = "while not os.path.exists('go'): time.sleep(0.05)"
        code = f"import os, socket, time\n{waits}\ns = {serves}\ntime.sleep(300)"
        ready = {"tcp": f"[{host}]:{port}" if ":" in host else f"{host}:{port}"}
        node.configure(web={"command": python(code), "ready": ready})
        said = node("start", "--timeout=3", code=1).stderr
        assert f"another program had its port {port} before it" in said
        assert f"pid {os.getpid()} (" in node("why").stdout
    (node.folder / "go").touch()
    node.wait("web", ready=True, restarts=0)


def test_a_probe_may_go_through_another_service_unless_that_has_the_same_one(node):
    address = f"127.0.0.1:{(port := free_port())}"
    proxy = {"command": [sys.executable, "-m", "http.server", str(port)], "ready": {"tcp": address}}
    app = {"command": SLEEP, "ready": {"http": f"http://{address}/"}, "after": "proxy"}
    twin = {"command": SLEEP, "ready": proxy["ready"], "after": "proxy", "required": False}
    node.start(proxy=proxy, app=app, twin=twin)
    wait_for(lambda: f"had its port {port} before it" in str(node.service("twin")["detail"]))
    assert node.service("app")["ready"] and not node.service("twin")["ready"]
