"""nodectl's own trouble never counts against a service, and never keeps a node from stopping."""

import asyncio
import contextlib
import functools
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
from functools import partial
from unittest.mock import Mock

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from msgspec.structs import replace

import faults
from harness import (
    SLEEP,
    holds_for,
    is_alive,
    kill,
    no_descriptors,
    remove_in_use,
    shell,
    strangers,
    wait_for,
)
from nodectl.cli import app
from nodectl.client import NodectlError
from nodectl.core import reports
from nodectl.core.events import Reloaded, Report
from nodectl.core.exits import Exit, Kind
from nodectl.core.ids import RunId
from nodectl.core.order import StopRequest
from nodectl.core.run import Member, Run, report
from nodectl.core.service import Phase
from nodectl.core.spec import Hooks, Probe, ServiceSpec, Stop, Timing
from nodectl.engine import blocking, plain, processes
from nodectl.engine.plain import PlainBackend
from nodectl.host import folder
from nodectl.host.folder import Folder
from nodectl.linux import procfs
from nodectl.linux.fs import OutOfResourcesError
from nodectl.store import files
from simulation import SILENCE, simulated

TOUCHY = {"interval": 0.1, "failures": 1}


def poll(address):
    """The status and the body of `/readyz`, asked without the state folder."""
    try:
        with urllib.request.urlopen(f"http://{address}/readyz", timeout=10) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as answer:
        with answer:
            return answer.status, json.load(answer)


def warnings_without_disk(node):
    return str(json.loads(node.spawn("status", "--json").communicate(timeout=20)[0])["warnings"])


# No keeper can be had


NO_PROCESS = "no free process"


def probed(**more):
    live = Probe("exec", ("check",), Timing(interval=1, timeout=1, failures=1))
    return ServiceSpec("api", "api", ("serve",), live=live, **more)


@pytest.mark.parametrize("launcher", ["refuses", "is silent"])
def test_an_exec_probe_that_cannot_be_launched_has_no_result(tmp_path, launcher):
    with simulated(tmp_path, (probed(),)) as world:
        world.wait(0.5)
        world.trouble = NO_PROCESS if launcher == "refuses" else SILENCE
        world.wait(30)
        health = world.operations.views.health()
        assert health.ready
        assert [line.startswith("nodectl cannot probe api") for line in health.warnings] == [True]
        assert world.running() == ["api@1"]
        assert [event.kind for event in world.events()].count("warning") == 1
        if launcher == "refuses":
            world.trouble = None
            world.wait(5)  # The probe now runs, and hangs: that is the service's fault.
            assert world.engine.node.services["api"].last_exit.kind is Kind.UNRESPONSIVE
            assert not world.operations.views.health().warnings


def test_a_start_that_cannot_be_probed_does_not_time_out(tmp_path):
    ready = Probe("exec", ("check",), Timing(interval=1, timeout=1, failures=1))
    spec = ServiceSpec("api", "api", ("serve",), ready=ready, start_timeout=10.0, restart="never")
    with simulated(tmp_path, (spec,)) as world:
        world.wait(0.5)
        world.trouble = NO_PROCESS
        world.wait(60)
        assert world.running() == ["api@1"]
        world.trouble = None
        world.wait(5)  # The probe now runs, and hangs.
        assert "start_timeout" in world.engine.node.services["api"].last_exit.cause


def test_a_launch_that_fails_for_our_trouble_is_retried_and_not_counted(tmp_path):
    spec = ServiceSpec("api", "api", ("serve",), restart="never", essential=True)
    with simulated(tmp_path, (spec,)) as world:
        world.wait(1)
        world.trouble = NO_PROCESS
        world.run(world.operations.restart(["api"], StopRequest("test"), False, None))
        world.wait(60)
        assert 10 < len(world.refused) < 30
        assert "no free process" in world.operations.views.health().warnings[0]
        world.trouble = None
        world.wait(5)
        service = world.engine.node.services["api"]
        assert (service.phase, service.restarts, service.streak) == (Phase.RUNNING, 0, 0)
        assert world.engine.state.tallies["api"].exits == {"stopped": 1}
        assert not world.operations.views.health().warnings


def test_a_drain_command_is_launched_as_soon_as_it_can_be(tmp_path):
    spec = ServiceSpec("api", "api", ("serve",), stop=Stop(drain=("drain",)))
    with simulated(tmp_path, (spec,)) as world:
        world.wait(1)
        world.trouble = NO_PROCESS
        world.run(world.operations.stop(["api"], StopRequest("test"), wait=False))
        world.wait(5)
        world.trouble = None
        world.wait(1)
        assert world.running() == ["api@1", "api@1+drain"]


def test_a_hook_is_launched_as_soon_as_it_can_be_and_the_wait_is_no_failure(tmp_path):
    spec = ServiceSpec("api", "api", ("serve",), restart="never")
    with simulated(tmp_path, (replace(spec, hooks=Hooks(after_stop=("out",))),)) as world:
        world.wait(1)
        world.trouble = NO_PROCESS
        world.run(world.operations.stop(["api"], StopRequest("test"), wait=False))
        world.wait(5)
        world.trouble = None
        world.wait(1)
        world.keepers["api@1+after_stop"].exit(0)
        world.wait(1)
        assert world.engine.state.reports["api"].hook_fault is None

        changed = replace(spec, hooks=Hooks(before_start=("in",)))
        world.loop.call_soon(world.engine.post, Reloaded((changed,), "test"))
        world.trouble = NO_PROCESS
        world.run(world.operations.start(["api"], "test", None))
        world.wait(20)
        assert "before_start" in world.operations.views.health().warnings[0]
        world.trouble = None
        world.wait(5)
        [hook] = world.running()
        assert hook.endswith("+before_start")
        assert world.engine.state.tallies["api"].exits == {"stopped": 1}


def test_an_end_that_no_keeper_confirms_is_not_blamed_on_0_processes():
    end = Report(RunId("api", 1), Exit(Kind.ASKED, "stopped"), {}, survived=True)
    result = reports.stop_result([report(Run(), end, [], True, [])], 1.0)
    assert result["code"] == 4
    assert result["message"].startswith("not proved to have stopped: api")


def test_an_exec_probe_that_gets_no_process_has_no_result(nodes, nobody):
    node = nodes(uid=nobody)
    node.start(one={"command": SLEEP, "live": {"exec": ["true"], **TOUCHY}})
    pid, launcher = node.service("one")["pid"], node.status()["pids"]["launcher"]
    limit = ["setpriv", f"--reuid={nobody}", f"--regid={nobody}", "--clear-groups", "prlimit"]
    subprocess.run([*limit, f"--pid={launcher}", "--nproc=1:"], check=True)
    wait_for(lambda: "cannot probe one" in node("status").stdout)
    assert node.service("one")["pid"] == pid
    assert "no process is left" in node("stop").stdout


# Descriptors


def test_a_probe_or_a_look_at_a_master_that_gets_no_descriptor_has_no_result(nodes):
    other, node = nodes("other"), nodes()
    other.start(one=SLEEP)
    served = other.status()["endpoints"]
    targets = {
        "tcp": served["http"],
        "http": f"http://{served['http']}/livez",
        "grpc": served["grpc"],
        "process": "sleep",
    }
    services = {k: {"command": SLEEP, "live": {k: v, **TOUCHY}} for k, v in targets.items()}
    services["daemon"] = shell("sleep 300 & echo $! > pid") | {"type": "forking", "pid_file": "pid"}
    node.start(**services)
    before = node.status()
    with no_descriptors(before["pids"]["daemon"]):
        wait_for(lambda: {e["service"] for e in node.events("warning")} >= {*services})
    wait_for(lambda: not node.status()["degraded"])
    after = node.status()
    assert after["pids"] == before["pids"]
    assert [s["pid"] for s in after["services"]] == [s["pid"] for s in before["services"]]
    (node.state / "nodectl.log").write_text("")  # gRPC may have logged a traceback of its own.


@pytest.mark.slow
def test_the_first_probe_of_its_kind_may_find_no_descriptor_to_load_its_code(node):
    node.start(one={"command": SLEEP, "live": {"process": "sleep", "interval": 2, "failures": 1}})
    before = node.status()["pids"]
    with no_descriptors(before["daemon"]):
        wait_for(lambda: node.events("warning"))
    assert (node.status()["pids"], node.service("one")["restarts"]) == (before, 0)


def test_a_process_probe_has_no_result_if_it_could_not_see_every_process():
    def briefly_short():
        with no_descriptors(0):
            return [processes.member(p) for p in [procfs.read(os.getpid())] if p]

    def in_disk_sleep():
        return [Member(7, 1, 1, ["[engine]"], readable=False)]

    for members, why in ((briefly_short, "no free file descriptor"), (in_disk_sleep, "of pid 7")):
        context = Mock(state=Run(), members=members, read=partial(blocking.call, "run"))
        with pytest.raises(OutOfResourcesError, match=why):
            asyncio.run(plain._probe_process(context, "live", "pytest", 10))


@pytest.mark.parametrize("role", ["launcher", "warden"])
def test_an_exec_probe_that_gets_no_descriptor_has_no_result(node, role):
    node.start(one={"command": SLEEP, "live": {"exec": ["true"], **TOUCHY}})
    pid, [ours] = node.service("one")["pid"], node.pids(role=role)

    def is_skipped():
        with no_descriptors(ours):  # Again and again, since a warden raises its own limit.
            return "cannot make its live probe" in node("events").stdout

    wait_for(is_skipped)
    wait_for(lambda: not node.status()["degraded"])
    assert node.service("one")["pid"] == pid


@pytest.mark.parametrize(
    "read",
    [
        lambda me: procfs.read(me.pid),
        lambda me: procfs.find(me.identity),
        lambda me: procfs.threads(me.pid),
        lambda me: procfs.descendants(me.ppid),
        lambda me: procfs.send_signal(me.identity, 0),
        lambda me: procfs.scan(),
        procfs.argv,
        lambda me: procfs.environ(me.pid),
        lambda me: procfs.status(me.pid),
        processes.evidence,
        lambda me: procfs.memory_bytes(me.pid),
        lambda me: procfs.open_paths(me.pid),
    ],
)
def test_with_no_descriptor_a_process_does_not_read_as_gone(read):
    me = procfs.read(os.getpid())
    assert read(me)
    with pytest.raises(OutOfResourcesError, match="no free file descriptor"), no_descriptors(0):
        read(me)


@pytest.mark.parametrize("error", [OutOfResourcesError, TimeoutError])
@pytest.mark.parametrize("method", ["prepare", "probe", "drain", "terminate", "judge", "finish"])
def test_a_backends_method_that_meets_a_shortage_is_called_again(
    tmp_path, monkeypatch, method, error
):
    real, calls = getattr(PlainBackend, method), []

    def fails_twice(*arguments):
        calls.append(1)
        if len(calls) <= 2:
            raise error("no free descriptor")
        return real(*arguments)

    spec = ServiceSpec("api", "api", ("deaf",), stop=Stop(drain=("drain",)), ready_after=1)
    with simulated(tmp_path, ()) as world:
        monkeypatch.setattr(PlainBackend, method, fails_twice)
        world.loop.call_soon(world.engine.post, Reloaded((spec,), "test"))
        world.wait(5)
        assert world.engine.node.services["api"].ready
        assert not world.operations.views.health().warnings
        world.run(world.operations.stop(["api"], StopRequest("test"), wait=True))
        assert len(calls) >= 3
        assert (world.spawned[0], world.running()) == ("api@1", [])
        assert world.engine.state.tallies["api"].exits == {"stopped": 1}
        [warning] = [event.message for event in world.events() if event.kind == "warning"]
        assert warning.endswith("no free descriptor")


def test_a_daemon_with_no_descriptor_says_so_to_its_clients_and_still_stops_a_service(node):
    node.start(one=SLEEP)
    before, pid = node.status()["pids"], node.service("one")["pid"]
    client = http.client.HTTPConnection("node")
    client.sock = socket.socket(socket.AF_UNIX)
    client.sock.connect(str(node.state / "control.sock"))

    def ask(route, **body):
        client.request("POST" if body else "GET", route, json.dumps(body) if body else None)
        answer = client.getresponse()
        return answer.status, json.loads(answer.read().splitlines()[-1])

    why = "the daemon cannot do that for now: no free file descriptor (Too many open files)"
    with contextlib.closing(client):
        ask("/livez")
        with no_descriptors(before["daemon"]):
            assert ask("/v1/processes") == ask("/metrics") == (503, {"error": why})
            assert ask("/v1/signal", services=["one"], signal="HUP")[1]["message"] == why
            assert ask("/v1/status")[1]["services"][0]["pid"] == pid
            assert ask("/v1/stop", services=["one"])[1]["code"] == 0
    assert (is_alive(pid), node.status()["pids"]) == (False, before)


def test_a_command_or_a_client_with_no_descriptor_gets_a_clear_error(node, capsys):
    node.start(one=SLEEP)
    client = node.client
    with no_descriptors(0):
        assert app._reporting(lambda: procfs.read(1)) == 1
        with pytest.raises(NodectlError, match=r"no free file descriptor|Too many open files"):
            client.stop()
    assert capsys.readouterr().err == "nodectl: no free file descriptor (Too many open files)\n"


def test_a_record_that_cannot_be_opened_for_want_of_a_descriptor_is_not_set_aside(tmp_path):
    (path := tmp_path / "record.json").write_text('{"format": 1}')
    with pytest.raises(OSError, match="Too many open files"), no_descriptors(0):
        files.load(str(path), dict, pytest.fail)
    assert path.exists()


def test_a_daemon_with_no_descriptor_still_sweeps_what_a_killed_keeper_left(node):
    node.start(one=SLEEP)
    pid, keeper = node.service("one")["pid"], node.keeper("one")
    with no_descriptors(node.status()["pids"]["daemon"]):
        os.kill(keeper, signal.SIGKILL)
        wait_for(lambda: not is_alive(pid))
    assert node.wait("one", restarts=1)["last_exit"]["kind"] == "keeper_lost"


@pytest.mark.slow
@pytest.mark.parametrize("limit", [160, 161])  # A run takes two, so one of these leaves none over.
def test_with_more_runs_than_descriptors_a_helper_and_a_new_warden_still_fit(node, limit):
    node.configure(a={"command": SLEEP, "stop": {"drain": ["touch", "drained"]}, "replicas": 70})
    said = node("start", "--no-wait", under=["prlimit", f"--nofile={limit}"]).stderr
    assert "70 instances need 204 descriptors" in said
    wait_for(lambda: "cannot be launched" in node("status", code=None).stdout)
    pid = node.wait("a.0", ready=True)["pid"]
    kill(*node.pids(role="warden"))
    wait_for(lambda: "was replaced" in node("events").stdout)
    assert node.service("a.0")["pid"] == pid
    node("stop", "a.0")
    assert (node.folder / "drained").exists()
    assert "killed" not in node("stop", "--no-drain").stdout
    assert node.own_log().count("the warden") == 1


def test_idle_clients_of_any_port_starve_no_poll_and_slow_no_stop(node):
    node.configure(one=SLEEP)
    node("start", under=["prlimit", "--nofile=256"])
    status = node.status()
    http, rpc = (tuple(status["endpoints"][key].split(":")) for key in ("http", "grpc"))
    half_post = b"POST /v1/stop HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"
    floods = [
        (rpc, b""),
        (rpc, b"PRI * HTTP/2.0\r\n"),
        (http, b"GET /readyz HTTP/1.1\r\nHo"),
        (str(node.state / "control.sock"), half_post),
        (folder.spare_address(Folder(str(node.state))), half_post),
    ]
    with contextlib.ExitStack() as idle:
        for address, words in floods * 150:
            family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
            client = idle.enter_context(socket.socket(family))
            client.connect(address if isinstance(address, str) else (address[0], int(address[1])))
            with contextlib.suppress(ConnectionError):
                client.sendall(words)
        with grpc.insecure_channel(status["endpoints"]["grpc"]) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            answer = check(health_pb2.HealthCheckRequest(), timeout=10)
        assert answer.status == answer.SERVING
        assert poll(status["endpoints"]["http"])[0] == 200
        assert node.status()["pids"] == status["pids"]
        assert psutil.Process(status["pids"]["daemon"]).num_fds() < 200
        assert node.client.stop()["code"] == 0


def test_a_grpc_poll_waits_for_a_place_while_grpcs_own_server_is_full(node):
    node.configure(one=SLEEP)
    node("start", under=["prlimit", "--nofile=256"])
    status, request = node.status(), health_pb2.HealthCheckRequest()
    host, port = status["endpoints"]["grpc"].split(":")
    socket.create_connection((host, int(port))).close()  # The first client starts the server.
    daemon = psutil.Process(status["pids"]["daemon"])
    sockets = functools.partial(daemon.net_connections, "unix")
    [inner] = wait_for(lambda: {one.laddr for one in sockets() if "/grpc/" in one.laddr})

    def is_admitted():
        client = places.enter_context(socket.socket(socket.AF_UNIX))
        wait_for(lambda: client.connect_ex(inner.replace("@", "\0", 1)) == 0)
        return bool(client.recv(1))

    with grpc.insecure_channel(f"{host}:{port}") as channel:
        with contextlib.ExitStack() as places:
            assert not all(is_admitted() for _ in range(100))
            answer = health_pb2_grpc.HealthStub(channel).Check.future(request, timeout=20)
            holds_for(lambda: not answer.done(), 0.5)
        assert answer.result().status == health_pb2.HealthCheckResponse.SERVING


# The state folder


@pytest.mark.slow
def test_a_new_node_that_can_store_nothing_starts_nothing(node):
    node.start(one=shell("touch ran; exec sleep 300"))
    node("stop")
    (node.folder / "ran").unlink()
    shutil.move(node.state, stopped := node.folder / "stopped")
    node.state.parent.rmdir()
    with faults.tmpfs(node.state.parent):
        shutil.copytree(stopped, node.state)
        (node.state / "room for the socket").touch()
        with faults.no_inodes(node.state.parent):
            (node.state / "room for the socket").unlink()
            assert "has no free inode" in node("start", code=1).stderr
    assert not (node.folder / "ran").exists()


@pytest.mark.parametrize("stored", ["stopped", "preparing"])
def test_a_run_that_no_inode_recorded_is_swept_after_all_of_nodectl_is_killed(contained, stored):
    node, go = contained, contained.folder / "go"
    hooks = {"before_start": ["sh", "-c", "until [ -e go ]; do sleep 0.02; done"]}
    with faults.tmpfs(node.state.parent):
        node.start(one={"command": SLEEP, "hooks": hooks, "autostart": False}, other=SLEEP)
        if stored == "preparing":
            node("start", "one", "--no-wait")
        with faults.no_inodes(node.state.parent):
            go.touch()
            node("start", "one")
            pid = node.service("one")["pid"]
            kill(*{*node.pids()} - {*node.pids(role="leader")})
        node("stop", code=None)
        assert not is_alive(pid)


@pytest.fixture
def fuse(node):
    """Puts the node's state on a FUSE server. Returns a block during which that is stopped."""
    node.state.parent.mkdir()
    with faults.fuse(node.state.parent) as hung:
        yield hung
        node("stop", "--force")


@pytest.mark.slow
@pytest.mark.parametrize("by", ["SIGTERM", "stop"])
def test_on_a_hung_disk_the_node_says_so_and_still_stops(node, fuse, by):
    talker = shell("while echo word; do sleep 0.05; done")
    node.start(one=talker | {"live": {"exec": ["true"], **TOUCHY}})
    before = node.status()
    pid, address = before["services"][0]["pid"], before["endpoints"]["http"]
    with fuse():  # In here, `node(...)` would hang on reading the log.
        wait_for(lambda: poll(address)[1]["degraded"])
        wait_for(lambda: "does not answer" in warnings_without_disk(node))
        holds_for(lambda: is_alive(pid), 4)
        if by == "SIGTERM":
            status = json.loads(node.spawn("status", "--json").communicate(timeout=20)[0])
            assert (status["degraded"], status["pids"]) == (True, before["pids"])
            os.kill(before["pids"]["launcher"], signal.SIGTERM)
            wait_for(lambda: not is_alive(pid), 8)
        else:
            stopping = node.spawn("stop", stderr=subprocess.STDOUT)
            said = stopping.communicate(timeout=30)[0]
            assert (stopping.returncode, is_alive(pid)) == (0, False), said


@pytest.mark.slow
def test_a_disk_that_comes_back_gets_the_output_and_the_runs_that_began_meanwhile(node, fuse):
    node.start(one=shell("while echo $$$$; do sleep 0.05; done"))
    before = node.status()
    pid, address = before["services"][0]["pid"], before["endpoints"]["http"]
    with fuse():
        wait_for(lambda: poll(address)[1]["degraded"])
        wait_for(lambda: "does not answer" in warnings_without_disk(node))
        kill(pid)
        wait_for(lambda: ["sleep", "0.05"] in strangers().values())
    new = node.wait("one", restarts=1, ready=True)
    assert new["last_exit"]["signal"] == "SIGKILL"
    wait_for(lambda: f"{new['pid']}\n" in node.log("one") and not node.status()["degraded"])


@pytest.fixture
def tmpfs(node):
    """Puts the node's state on a small file system of its own."""
    (mount := node.state.parent).mkdir()
    options = "size=1m,nr_inodes=100,mode=700"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", mount], check=True)
    yield mount
    node("stop", "--force", code=None)
    subprocess.run(["umount", "--lazy", mount], check=True)


@pytest.mark.parametrize("trouble", ["no inodes", "no space", "removed"])
def test_probes_drains_restarts_and_stops_need_no_disk(node, tmpfs, trouble):
    live = {"exec": ["sh", "-c", "echo >> probes"], **TOUCHY}
    node.start(one=shell("exec sleep 300") | {"live": live, "stop": {"drain": "echo >> drains"}})
    pid, probes = node.service("one")["pid"], node.folder / "probes"
    probes.write_text("")

    def spoil():
        if trouble == "removed":
            shutil.rmtree(node.state, ignore_errors=True)
        with contextlib.suppress(OSError):
            for _ in range(100 * (trouble == "no inodes")):
                os.close(tempfile.mkstemp(dir=tmpfs)[0])
            with open(tmpfs / "filler", "ab", buffering=0) as filler:
                filler.write(bytes((1 << 20) * (trouble == "no space")))

    wait_for(lambda: spoil() or len(probes.read_text()) > 5)
    assert node.service("one")["pid"] == pid
    node("restart", "one")
    assert not is_alive(pid)
    assert "no process is left" in node("stop").stdout
    assert (node.folder / "drains").read_text() == "\n\n"


@pytest.mark.parametrize("command", ["stop", "start"])
def test_a_node_whose_launcher_died_is_stopped_or_adopted_on_a_read_only_disk(node, tmpfs, command):
    node.start(one=SLEEP)
    pid = node.service("one")["pid"]
    kill(*node.status()["pids"].values())
    subprocess.run(["mount", "--bind", "-o", "ro", tmpfs, tmpfs], check=True)
    if command == "start":
        assert node.json("start")["services"][0]["pid"] == pid
    assert "no process is left" in node("stop").stdout
    wait_for(lambda: not strangers())
    subprocess.run(["umount", "--lazy", tmpfs], check=True)


def test_a_node_whose_files_were_write_protected_is_still_stopped(nodes, nobody):
    node = nodes(uid=nobody)
    node.start(one=SLEEP)
    subprocess.run(["chmod", "-R", "a-w", node.state], check=True)
    assert "no process is left" in node("stop").stdout
    assert "chmod" in node("start", code=1).stderr
    subprocess.run(["chmod", "-R", "u+w", node.state], check=True)
    node("stop", code=None)  # The last one could not remove the run's files.


@pytest.mark.parametrize("removed", ["the node's", "all"])
def test_a_node_whose_folder_was_removed_is_found_and_stopped_and_not_started_twice(node, removed):
    node.start(one=SLEEP)
    before = node.status()
    remove_in_use(node.state if removed == "the node's" else node.state.parent)
    assert [(n["name"], bool(n["status"])) for n in node.json("list")] == [("default", True)]
    assert node.json("start")["pids"] == before["pids"]
    assert "already running" in node("run", code=2).stderr
    wait_for(lambda: "was removed" in node("status").stdout)
    assert "no process is left" in node("stop").stdout
    wait_for(lambda: not strangers())


def test_without_its_spare_socket_such_a_node_is_found_by_its_launcher(node):
    with socket.socket(socket.AF_UNIX) as squatter:
        squatter.bind(folder.spare_address(Folder(str(node.state))))
        node.start(one=SLEEP)
    launcher = node.status()["pids"]["launcher"]
    remove_in_use(node.state)
    for command in ("start", "status"):
        assert f"runs as pid {launcher}" in node(command, code=1).stderr
    assert [listed["name"] for listed in node.json("list")] == ["default"]
    assert "has stopped" in node("stop").stdout
    wait_for(lambda: not strangers())


def test_such_a_node_is_stopped_though_its_launcher_has_died_too(node):
    node.start(one=shell("(setsid sleep 301 &); exec sleep 300"))
    kill(*node.status()["pids"].values())
    remove_in_use(node.state)
    assert "`nodectl stop`" in node("start", code=1).stderr
    assert "no process is left" in node("stop").stdout
    wait_for(lambda: not strangers())


@pytest.mark.parametrize("stranger", ["another user", "a container"])
def test_the_spare_socket_takes_no_strangers_request(node, nobody, stranger):
    node.start(one=SLEEP)
    name = folder.spare_address(Folder(str(node.state)))[1:]
    ask = ["curl", "--silent", "--abstract-unix-socket", name, "http://node/v1/status"]
    assert json.loads(subprocess.check_output(ask))["ready"]
    under = {
        "another user": ["setpriv", f"--reuid={nobody}"],
        "a container": ["unshare", "--pid", "--fork"],
    }
    refused = subprocess.run([*under[stranger], *ask], capture_output=True, check=False)
    assert (refused.stdout, refused.stderr) == (b"", b"")
    assert refused.returncode in (7, 52, 55, 56)  # Which one depends on when it was cut off.
