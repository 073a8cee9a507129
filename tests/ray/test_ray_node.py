"""One real Ray node: its start, its stop, and what it leaves."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import rays
from harness import (
    BIN,
    SLEEP,
    free_port,
    is_alive,
    kill,
    remove_in_use,
    running,
    strangers,
    taking,
    wait_for,
)

pytestmark = pytest.mark.ray


def test_a_bare_start_gives_a_private_head_that_ray_init_finds(nodes, outside_address):
    unset = dict.fromkeys(["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"])
    node = nodes(env=unset)
    started = node("start")
    token = node.folder / ".ray" / "auth_token"
    assert str(token) in started.stderr
    assert "ray.init()" in started.stdout

    code = "import ray; ray.init(); print(ray.get(ray.remote(lambda: ray.get_runtime_context()"
    code += ".get_node_id()).remote()))"
    found = subprocess.check_output([BIN / "python", "-c", code], env=node.env, text=True)
    status = node.status()
    assert found.split()[-1] == status["ray"]["node_id"]
    assert status["ray"]["address"].startswith("127.0.0.1:")
    told = {"RAY_ADDRESS": started.stdout.partition("export RAY_ADDRESS=")[2].split()[0]}
    subprocess.run([BIN / "ray", "health-check"], env=node.env | told, check=True, timeout=60)
    listening = [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"]
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
    assert "Usage stats collection is disabled" in node.log("ray")

    roles = {process["role"]: process for process in node.json("ps")}
    assert {"gcs", "raylet", "agent", "worker", "dashboard", "log-monitor"} <= roles.keys()
    assert roles["raylet"]["pid"] == node.service("ray")["pid"]
    assert "raylet+plasma" in node("ps").stdout
    assert {finding["level"] for finding in node.json("doctor")} <= {"ok", "warning"}

    kill(roles["log-monitor"]["pid"])
    wait_for(lambda: node.status()["ray"]["restarts"]["log-monitor"])
    assert "log-monitor was killed by SIGKILL" in node("why").stdout
    assert node.http("/readyz")[0] == 200

    assert "killed" not in node("stop").stdout
    assert ("SIGHUP", roles["autoscaler"]["pid"]) in rays.signals(node)
    assert not strangers()
    assert not (node.folder / "ray" / "ray_current_cluster").exists()
    assert not list(Path(status["ray"]["session_dir"], "sockets").iterdir())
    secret = token.read_bytes().strip()
    assert not [p for p in node.state.rglob("*") if p.is_file() and secret in p.read_bytes()]
    assert not token.stat().st_mode & 0o077


def test_only_the_nodes_users_can_read_the_session_of_a_private_head(node, nobody):
    guest, temp = 4321, node.folder / "own"

    def finds_secret(uid):
        grep = ["grep", "-rqs", "made-up-secret", f"{session}/logs"]
        return not subprocess.run(
            grep, user=uid, group=uid, extra_groups=[], check=False
        ).returncode

    def await_closed_again():
        for path in (session, f"{session}/logs"):
            os.chmod(path, 0o777)  # As each new worker does.
        assert not finds_secret(guest)
        wait_for(lambda: not os.stat(session).st_mode & 0o007, 2.5)

    ray = {"executable": [rays.RAY_BIN / "ray"], "args": [*rays.SMALL_HEAD, f"--temp-dir={temp}"]}
    node.start(ray=ray, reader={"command": ["sleep", "300"], "user": nobody, "after": ["ray"]})
    session = node.status()["ray"]["session_dir"]
    code = "ray.get(ray.remote(lambda: os.write(1, b'made-up-secret')).remote())"
    with rays.driver(node, code) as job:
        rays.output(job)
    assert (finds_secret(nobody), finds_secret(guest)) == (True, False)
    assert temp.stat().st_mode & 0o777 == 0o777
    for _ in range(5):
        await_closed_again()

    remove_in_use(temp)
    node("restart", "ray.raylet", "--no-drain")
    Path(session, "logs", "later.out").write_text("made-up-secret")
    assert (finds_secret(nobody), finds_secret(guest)) == (True, False)
    await_closed_again()
    node("stop")
    assert not os.stat(session).st_mode & 0o007


def test_a_ray_start_line_works_with_the_name_changed(node):
    line = """nodectl stop; ulimit -n 4321; export A_B=from-the-caller
        nodectl start --head --port=6379 --object-manager-port=8076 --include-dashboard false \
          --object-store-memory=100000000 --resources='{"a": 1}'"""
    subprocess.run(["sh", "-ec", line], env=node.env, cwd=node.folder, check=True)
    assert node.status()["ray"]["address"] == "127.0.0.1:6379"
    raylet = psutil.Process(node.service("ray")["pid"])
    assert raylet.environ()["A_B"] == "from-the-caller"
    assert raylet.cwd() == str(node.folder)
    assert raylet.rlimit(psutil.RLIMIT_NOFILE) == (4321, 4321)
    assert 8076 in [connection.laddr.port for connection in raylet.net_connections()]
    assert node.json("nodes")["totals"]["a"] == {"used": 0, "total": 1}

    assert "flags differ" in node("start", "--head", "--port=6380").stderr
    assert node.service("ray")["pid"] == raylet.pid


@pytest.mark.release
def test_a_running_task_finishes_and_only_our_processes_go(nodes):
    node, neighbour = rays.private(nodes()), nodes("neighbour")
    neighbour.start(monitor=["bash", "-c", "exec -a raylet sleep 300"])
    node("start")
    status = node.status()
    assert all(check["ok"] for check in status["ray"]["checks"].values())
    assert 'nodectl_ray_component_up{component="plasma"} 1.0' in node.http("/metrics")[1]
    work = """
        @ray.remote(max_retries=0)
        def six_seconds():
            for script in (
                "exec sleep 101",
                "(setsid env -i sleep 102 &)",
                "trap '' TERM; exec sleep 103",
            ):
                subprocess.Popen(script, shell=True, start_new_session=True)
            mark("began")
            time.sleep(6)
            mark("finished")
        result = six_seconds.remote()
        until("stopped")
    """
    (node.folder / "my_monitor.py").touch()
    look_alike = ["tail", "-f", node.folder / "my_monitor.py"]
    with running(*look_alike) as bystander, rays.driver(node, work):
        rays.marked(node, "began")
        ours = wait_for(lambda: len(found := _sleepers()) == 3 and found) + node.pids("ray")
        stopping = node.spawn("stop", "--json", "-g", "12", "--reason", "spot")
        wait_for(lambda: "1 task (six_seconds" in node.service("ray")["detail"])
        [report] = json.loads(stopping.communicate()[0])["services"]
        assert stopping.returncode == 0
        assert (node.folder / "finished").exists()
        assert not [pid for pid in ours if is_alive(pid)]
        assert report["drain_fault"] is None
        assert bystander.poll() is None
    assert neighbour.service("monitor")["restarts"] == 0
    assert neighbour.status()["ready"]


def _sleepers():
    wanted = [["sleep", str(seconds)] for seconds in (101, 102, 103)]
    return [pid for pid, argv in strangers().items() if argv in wanted]


@pytest.mark.release
def test_without_a_drain_workers_get_sigterm_first_and_the_stubborn_are_named(node):
    rays.private(node, args=[*rays.SMALL_HEAD, "--num-cpus=6"], stop={"timeout": 5})("start")
    work = """
        @ray.remote
        def tidy(name, waits_for=None):
            try:
                mark(name)
                ray.get(waits_for) if waits_for else time.sleep(100)
            finally:
                time.sleep(1)
                mark(f"{name}-tidied")
        @ray.remote
        def holds_the_gil():
            import ctypes
            mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
            libc.pthread_mutex_lock(mutex)
            mark("gil")
            libc.pthread_mutex_lock(mutex)
        @ray.remote
        def deaf():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            mark("deaf")
            time.sleep(100)
        never = deaf.remote()
        results = [tidy.remote("busy"), tidy.remote("blocked", [never]), holds_the_gil.remote()]
        for name in ("busy", "blocked", "gil", "deaf"):
            until(name)
        ray.get(ray.remote(lambda: mark("idle")).remote())
        until("stopped")
    """
    with rays.driver(node, work):
        pid = {name: rays.marked(node, name) for name in ("busy", "blocked", "gil", "deaf", "idle")}
        raylet, [gcs] = node.service("ray")["pid"], node.pids(role="gcs")
        with taking(at_most=8, at_least=4):
            said = node("stop", "--no-drain").stdout
    sent = rays.signals(node)
    terminated = [target for name, target in sent if name == "SIGTERM"]
    assert set(pid.values()) <= set(terminated)
    if raylet in terminated:  # Or it has left by itself, once its last worker was gone.
        assert max(map(terminated.index, pid.values())) < terminated.index(raylet)
    assert terminated[-1] == gcs
    assert (node.folder / "busy-tidied").exists()
    assert (node.folder / "blocked-tidied").exists()
    killed = {target for name, target in sent if name == "SIGKILL"}
    assert killed & set(pid.values()) == {pid["gil"], pid["deaf"]}
    assert f"pid {pid['gil']}, ray::holds_the_gil" in said
    assert f"pid {pid['deaf']}, ray::deaf" in said


def test_an_endless_actor_is_named_and_does_not_outlast_the_grace_period(node):
    rays.private(node)("start")
    work = """
        @ray.remote
        class Forever:
            def keep(self):
                self.kept = ray.put(bytes(5 << 20))
                mark("kept")
        actor = Forever.remote()
        actor.keep.remote()
        until("stopped")
    """
    with rays.driver(node, work):
        actor = rays.marked(node, "kept")
        with taking(at_most=7, at_least=3):
            said = node("stop", "-g", "5").stdout
        assert not is_alive(actor)
    assert "held by 1 actor (Forever), objects (5.0 MiB)" in said


def test_a_stopped_raylet_does_not_outlast_the_grace_period(node):
    rays.private(node)("start")
    os.kill(node.service("ray")["pid"], signal.SIGSTOP)
    with taking(at_most=7):
        node("stop", "-g", "5")
    assert not strangers()


def test_a_dead_gcs_does_not_outlast_the_grace_period(node):
    rays.private(node, restart="never")("start")
    kill(*node.pids(role="gcs"))
    with taking(at_most=7):
        node("stop", "-g", "5")
    assert not strangers()
    assert "the GCS was killed by SIGKILL" in node("why").stdout


def test_rounds_on_the_same_ports_each_run_a_task(node):
    ports = ["--port=6379", "--object-manager-port=8076", "--node-manager-port=8077"]
    for how in ([], ["--force"], ["--no-drain"], []):
        node("start", "--head", *ports, *rays.SMALL_HEAD)
        assert rays.runs_a_task(node)
        node("stop", *how)
        assert not strangers()


def test_a_heads_raylet_that_exits_0_is_healed_and_why_says_what_went_with_its_gcs(node):
    rays.private(node)("start")
    before = node.status()["ray"]
    kill(node.status()["pids"]["daemon"])
    assert node.status()["ray"]["node_id"] == before["node_id"]
    wait_for(lambda: node.status()["ray"]["joined"])
    os.kill(node.service("ray")["pid"], signal.SIGTERM)
    last = node.wait("ray", 90, restarts=1, ready=True)["last_exit"]
    assert (last["code"], last["kind"]) == (0, "crashed")
    said = node("why", "ray").stdout
    assert "the raylet exited with code 0" in said
    assert "raylet.out:" in said
    assert "SIGTERM" in said.partition("raylet.out:")[2]
    assert node.status()["ray"]["session_dir"] == before["session_dir"]
    kill(*node.pids(role="gcs"))
    node.wait("ray", 90, restarts=2, ready=True)
    assert "not sent by nodectl; the cluster's state goes with" in node("why", "ray").stdout
    after = node.status()["ray"]
    assert after["address"] == before["address"]

    stranger = Path(before["session_dir"]).with_name("session_of_someone_else")
    stranger.mkdir()
    told = {
        row["path"]: row["why"] for row in node.json("prune", "--dry-run") if not row["workers"]
    }
    assert told.keys() == {before["session_dir"], after["session_dir"]}
    assert told[after["session_dir"]].startswith("in use by pid")
    assert Path(before["session_dir"]).exists()
    node("prune")
    assert not Path(before["session_dir"]).exists()

    node("stop")
    with running(*SLEEP, cwd=after["session_dir"]):
        assert not node.json("prune")[0]["removed"]
    rays.private(node, retention="1ms")("start")
    wait_for(lambda: not Path(after["session_dir"]).exists())
    assert stranger.exists()


def test_a_stop_does_not_wait_for_a_ray_that_is_half_started(nodes):
    def dashboard_awaits_its_children():
        commands = (p.info["cmdline"] or () for p in psutil.process_iter(["cmdline"]))
        return any("resource_tracker" in " ".join(command) for command in commands)

    node = rays.private(nodes(), args=rays.SMALL, stop={"timeout": 30})
    starting = node.spawn("start")
    wait_for(dashboard_awaits_its_children, 60)
    node("stop")
    starting.wait(30)
    assert node.events("exit")[-1]["steps"]["terminating"] < 15
    assert not strangers()


def test_two_heads_started_at_once_do_not_clash(nodes):
    both = [rays.private(nodes(name), args=rays.SMALL) for name in ("one", "two")]
    rays.start_together(*both)
    for node in both:
        assert rays.runs_a_task(node)
        assert not node.status()["degraded"]
        assert node.pids(role="dashboard")
        logs = Path(node.status()["ray"]["session_dir"], "logs").glob("*.*")
        assert not [log for log in logs if "ddress already in use" in log.read_text()]
    raylet = both[1].service("ray")["pid"]
    both[0]("stop")
    assert both[1].service("ray")["pid"] == raylet
    current = both[1].folder / "ray" / "ray_current_cluster"
    port = both[1].status()["ray"]["address"].partition(":")[2]
    wait_for(lambda: current.exists() and current.read_text() == f"0.0.0.0:{port}")


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--bogus", "No such option"),
        ("--resources={oops", "not a valid JSON string"),
        ("--object-store-memory=5", "the minimum allowed is"),
    ],
)
def test_a_flag_that_ray_refuses_gives_its_reason(nodes, flag, reason):
    node = nodes(env={"RAY_AUTH_TOKEN": "0123456789abcdef"})
    said = node("start", "--head", flag, code=1).stderr
    assert reason in said.splitlines()[0]
    assert "Traceback" not in said
    assert 'File "' not in said
    assert not strangers()


def test_a_failed_check_or_a_segfault_in_ray_is_told_without_its_stack(nodes):
    redis = f"127.0.0.1:{free_port()}"
    away = {"RAY_REDIS_ADDRESS": redis, "RAY_redis_db_connect_retries": "1"}
    said = rays.private(nodes("away", env=away))("start", code=1).stderr
    assert f"failed: RedisError: Could not establish connection to Redis {redis}" in said
    assert said.count("Check failed") == 1
    assert "[0x" not in said
    assert "a bug in Ray" not in said

    node = rays.private(nodes(), restart="never")
    node("start")
    os.kill(node.service("ray")["pid"], signal.SIGSEGV)
    node.wait("ray", 60, state="failed")
    said = node("why", "ray").stdout
    assert "*** SIGSEGV received" in said
    assert all("PC: @" in line for line in said.splitlines() if " @ " in line)


def test_a_pinned_port_that_is_taken_is_named_with_its_holder(nodes):
    node = nodes(env={"RAY_AUTH_TOKEN": "0123456789abcdef"})
    with socket.create_server(("127.0.0.1", 6379)):
        said = node("start", "--head", code=1).stderr
    assert f"port 6379 (--port): Address already in use by pid {os.getpid()}" in said
    assert not strangers()


def test_worker_ports_that_are_all_taken_are_refused_by_name(nodes):
    node = nodes(env={"RAY_AUTH_TOKEN": "0123456789abcdef"})
    ranges = ["--min-worker-port=10002", "--max-worker-port=10003"], ["--worker-port-list=10003"]
    with socket.create_server(("127.0.0.1", 10002)), socket.create_server(("", 10003)):
        for flags in ranges:
            said = node("start", "--head", *flags, code=1).stderr
            assert "every port for Ray's workers is taken" in said
            assert f"by pid {os.getpid()}" in said


def test_a_helper_that_dies_during_the_start_makes_the_node_degraded(node):
    (node.folder / "scaling.yaml").write_text("{}")
    rays.private(node, args=[*rays.SMALL, "--autoscaling-config=scaling.yaml"])("start")
    assert "its autoscaler exited" in wait_for(lambda: node.status()["warnings"])[0]


def test_a_stop_during_the_start_leaves_nothing(node):
    rays.private(node)("start", "--no-wait")
    wait_for(lambda: node.pids(role="gcs"), 60)
    [report] = node.json("stop")["services"]
    assert "draining" not in report["steps"]
    assert not strangers()
