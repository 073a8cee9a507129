"""Readiness and liveness probes of each kind."""

import os
import signal

import pytest

from harness import SLEEP, free_port, holds_for, python, shell, wait_for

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
    assert "HTTP status 500" in node.http("/readyz")[1]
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
    holds_for(lambda: node.service("one")["last_exit"] is None, 1)
