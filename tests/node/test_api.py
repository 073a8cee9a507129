"""Health, metrics and the control API, through other people's clients."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from harness import SLEEP, held, is_alive, kill, python, running, shell, strangers, wait_for
from nodectl import client
from nodectl.client import NodectlError, NotRunningError
from nodectl.host.folder import Folder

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
    assert json.loads(curl(f"{base}/readyz")[1])["reasons"] == ["api.1 is not ready (stopped)"]
    for path in ("/readyz", "/readyz/api"):
        reasons = json.loads(control(node, path)[1])["reasons"]
        assert reasons == ["api.1 is stopped: stopped by root"]


def test_tcp_and_systemd_get_no_probe_output_drain_command_or_stop_reason(node):
    probe = {"exec": ["sh", "-c", "test ! -e down || { echo secret-1; false; }"], "interval": 0.1}
    drain = ["sh", "-c", "until [ -e go ]; do sleep 0.05; done", "secret-2"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(node.folder / "notify"))
        systemd.settimeout(20)
        node.configure(
            db={"command": SLEEP, "ready": probe, "stop": {"drain": drain}},
            extra={"command": SLEEP, "ready": probe, "required": False},
        )
        node.spawn("run", env=node.env | {"NOTIFY_SOCKET": address})

        def check(secret, status_line):
            while status_line not in (told := systemd.recv(4096).decode()):
                assert "secret" not in told
            wait_for(lambda: secret in control(node, "/readyz")[1])
            for path in ("/livez", "/readyz", "/readyz/db", "/readyz/extra", "/metrics"):
                told += node.http(path)[1]
            assert "secret" not in told
            shown = json.loads(node.http("/readyz")[1])
            assert shown.keys() == json.loads(control(node, "/readyz")[1]).keys()
            return shown

        check("", "STATUS=ready")
        (node.folder / "down").touch()
        check("secret-1", "STATUS=db is")
        node.wait("extra", ready=False)
        shown = json.loads(node.http("/readyz")[1])
        assert (shown["degraded"], shown["warnings"]) == (True, ["extra is not ready (running)"])
        assert "secret-1" in node.service("extra")["detail"]
        node.spawn("stop", "--reason", "secret-3")
        shown = check("secret-2", "STATUS=the node is being stopped")
        assert shown["reasons"] == ["the node is being stopped", "db is not ready (draining)"]
        assert "secret-3" in control(node, "/readyz")[1]
        (node.folder / "go").touch()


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
        with contextlib.suppress(grpc.RpcError):
            ask(health.Check, "")  # Only by using it does grpcio 1.60 find a connection closed.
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


def test_the_limit_on_headers_is_for_each_request_of_a_connection(node):
    node.start(one=SLEEP)
    address = node.status()["endpoints"]["http"]
    with contextlib.closing(http.client.HTTPConnection(address, timeout=20)) as connection:
        for size, status in ((60000, 200), (60000, 200), (70000, 431)):
            connection.request("GET", "/livez", headers={"X-Big": "x" * size})
            with connection.getresponse() as answer:
                assert (answer.status, bool(answer.read())) == (status, True)


def test_an_operation_goes_on_when_its_client_leaves(node):
    drain = ["sh", "-c", "until [ -e go ]; do sleep 0.05; done"]
    node.start(one={"command": SLEEP, "stop": {"drain": drain}})
    body = control(node, "/v1/restart", "--max-time", 1, "--data", '{"services": ["one"]}')[1]
    assert '"accepted"' in body and '"result"' not in body
    node.wait("one", state="draining")
    (node.folder / "go").touch()
    node.wait("one", state="running", ready=True)
    assert "ASGI" not in node.own_log()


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


@pytest.mark.parametrize("command", ["status", "stop"])
def test_the_quick_commands_import_neither_msgspec_nor_the_config_loader(node, command):
    node.start(one=SLEEP)
    said = node(command, env=node.env | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "nodectl.control.connection" in imported
    assert not imported & {"msgspec", "nodectl.config.load"}


def test_no_launch_waits_for_the_servers_or_for_rays_driver_to_load():
    code = "import sys, nodectl.daemon; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "nodectl.engine.runner" in loaded
    later = {"grpc", "google", "h11", "psutil", "starlette", "uvicorn", "nodectl.ray.backend"}
    assert not loaded & {*later, "nodectl.config.load"}


# `Client.stop` inside somebody's program


@contextlib.contextmanager
def leaving_no_trace(node, capfd):
    """The block prints nothing, and leaves no child, descriptor, lock or changed setting."""

    def traces():
        return {
            "children": {child.pid for child in psutil.Process().children()},
            "descriptors": set(os.listdir("/proc/self/fd")),
            "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
            "mask": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
            "environment": dict(os.environ),
            "folder": os.getcwd(),
        }

    before = traces()
    capfd.readouterr()
    yield
    assert traces() == before
    assert tuple(capfd.readouterr()) == ("", "")
    assert not Folder(str(node.state)).is_locked()


def orphan(node, **services):
    """Start the node, and kill its launcher and daemon. Return the services' PIDs."""
    node.start(**services)
    status = node.status()
    kill(*status["pids"].values())
    return [service["pid"] for service in status["services"]]


def test_the_client_stops_a_node_whose_launcher_died(contained, capfd):
    node = contained
    [pid] = orphan(node, one=shell("trap '' TERM; exec sleep 300"))
    with pytest.raises(NodectlError, match="the launcher of default died") as refusal:
        node.client.stop("one")
    assert (refusal.value.code, is_alive(pid)) == (1, True)
    with leaving_no_trace(node, capfd):
        result = node.client.stop(grace_period=0.5, reason="tidying\n")
    [report] = result["services"]
    assert (result["code"], report["killed_count"]) == (0, 1)
    assert report["exit"]["cause"] == "stopped by root: tidying\\n"
    assert not strangers()
    for services in ((), ("one",)):
        with pytest.raises(NotRunningError), leaving_no_trace(node, capfd):
            node.client.stop(*services)


def test_the_client_returns_what_the_command_would_warn_of(node, capfd):
    orphan(node, one=SLEEP)
    (node.state / "node.json").write_text("")
    with leaving_no_trace(node, capfd):
        result = node.client.stop()
    assert result["code"] == 0
    assert "set aside" in result["warnings"][0]
    assert not strangers()


@pytest.mark.slow
def test_the_client_stops_a_node_whose_daemon_does_not_answer(node, capfd):
    node.start(one=SLEEP)
    pids, pid = node.status()["pids"], node.service("one")["pid"]
    os.kill(pids["daemon"], signal.SIGSTOP)
    # Held by a debugger, the launcher cannot be continued, and so replaces no daemon.
    with held("freeze", pids["launcher"]), leaving_no_trace(node, capfd):
        result = node.client.stop()
    assert (result["code"], is_alive(pid)) == (0, False)
    assert "the daemon does not answer" in result["warnings"][0]


def test_a_client_that_cannot_start_a_launcher_keeps_no_lock(node, capfd, monkeypatch):
    [pid] = orphan(node, one=SLEEP)
    for program, code in (("/no/such/python", 1), ("/bin/false", 4)):
        monkeypatch.setattr(sys, "executable", program)
        with leaving_no_trace(node, capfd):
            with pytest.raises(NodectlError) as failure:
                node.client.stop()
            wait_for(lambda: not psutil.Process().children())
        assert (failure.value.code, is_alive(pid)) == (code, True)


def test_threads_may_stop_an_orphaned_node_beside_the_programs_own_children(node):
    orphan(node, one=SLEEP)
    shared, done, inherited = node.client, threading.Event(), set()

    def stop():
        with contextlib.suppress(NotRunningError):  # Another thread was faster.
            return shared.stop()["code"]

    def start_children():
        for _ in range(2000):
            listing = subprocess.run(
                ["ls", "-l", "/proc/self/fd"], capture_output=True, close_fds=False, check=True
            )
            inherited.update(re.findall(rb"\S+/lock$|memfd:launch", listing.stdout, re.MULTILINE))
            if done.is_set():
                return

    with running("sh", "-c", "exit 42") as own_child, ThreadPoolExecutor(4) as pool:
        starter = pool.submit(start_children)
        codes = {future.result() for future in [pool.submit(stop) for _ in range(3)]}
        done.set()
        starter.result()
        assert own_child.wait() == 42  # We have not reaped it.
    assert codes - {None} == {0}
    assert not inherited
    wait_for(lambda: not psutil.Process().children())
    assert not strangers()


def test_the_client_stops_an_orphaned_node_from_a_daemonized_program_at_its_exit(node):
    """With no standard input, SIGCHLD ignored, and the interpreter shutting down."""
    orphan(node, one=SLEEP)
    program = python(
        "import atexit, os, signal; from nodectl.client import Client\n"
        "os.close(0); signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "atexit.register(lambda: print(Client().stop()['message']))"
    )
    done = subprocess.run(program, env=node.env, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("stopped: no process is left\n", "")
    assert not strangers()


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
