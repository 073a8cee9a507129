"""Real Tune, Train, Serve and Data, stopped by nodectl and by Ray's own commands."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request
from typing import get_args

import pytest

import clouds
import ray_cases
import rays
from harness import BIN, ROOT, TOOLS, holds_for, is_alive, kill, running, wait_for
from nodectl.core.spec import Provider
from sandbox import sandbox

pytestmark = pytest.mark.workloads


@pytest.fixture
def run(monkeypatch):
    """Runs one of the benchmark's cases, by default under nodectl."""
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")

    def run(case, under=ray_cases.Supervised, **options):
        with sandbox() as box:
            return case(under(box, **options))

    return run


def test_tune_and_train_move_on_when_a_drain_runs_out(run):
    ours = run(ray_cases.training, drain=3)
    assert ours.lost == 0
    assert "killed" not in ours.said


def test_a_serve_head_answers_what_is_in_flight_where_ray_stop_drops_it(run):
    ours, plain = run(ray_cases.serve_head), run(ray_cases.serve_head, under=ray_cases.Cluster)
    assert ours.lost == 0 < plain.lost
    assert "cut short" not in ours.said
    assert "killed" not in ours.said


def test_a_serve_worker_loses_no_request_and_needs_no_sigkill(run):
    ours = run(ray_cases.serve_worker)
    assert ours.lost == 0
    assert "killed" not in ours.said


def test_the_helpers_of_a_finished_data_job_do_not_hold_a_head(run):
    ours = run(ray_cases.after_data)
    assert "drained in" in ours.said
    assert "cut short" not in ours.said
    assert "killed" not in ours.said


def job(node, name):
    argv = [sys.executable, TOOLS / "ray_work.py", name, rays.HEAD, "127.0.0.2", node.folder]
    return running(*argv, env=node.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def outcome(node, name, child):
    said = child.communicate(timeout=150)[0]
    assert child.returncode == 0, said
    return json.loads((node.folder / f"{name}.json").read_text())


def appears(node, name):
    wait_for((node.folder / name).exists, 150, lambda: name)


@contextlib.contextmanager
def load(node, url):
    """Yields a list, which afterwards has the status of every request."""
    statuses = []
    for name in ("enough", "load-began"):
        (node.folder / name).unlink(missing_ok=True)
    argv = [sys.executable, TOOLS / "http_load.py", node.folder, "8", url]
    with running(*argv, stdout=subprocess.PIPE) as child:
        appears(node, "load-began")
        yield statuses
        (node.folder / "enough").touch()
        statuses += outcome(node, "load", child)


def flags(number, *more):
    return [*rays.SMALL, "--num-cpus=2", f"--node-ip-address=127.0.0.{number}", *more]


@pytest.mark.parametrize("how", ["--no-drain", "--force"])
def test_tune_and_train_move_on_without_a_drain(nodes, how):
    head, worker = rays.head(nodes, args=flags(2, "--include-dashboard=false")), rays.worker(nodes)
    rays.start_together(head, worker)
    with job(head, "tune") as tune, job(head, "train") as train:
        appears(head, "tune-began")
        appears(head, "train-began")
        worker("stop", how)
        for name, child in (("tune", tune), ("train", train)):
            result = outcome(head, name, child)
            assert result["error"] is None
            assert result["resumed_at"] >= 2


def test_train_saves_and_moves_on_at_the_spot_notice_of_each_cloud(nodes):
    """Each notice gives 30 s, as GCP's and Azure's do, and Train has its default settings."""
    head, workers = rays.head(nodes), [rays.worker(nodes, number) for number in (1, 2, 3, 4)]
    with contextlib.ExitStack() as stack:
        stand_ins = {name: stack.enter_context(clouds.stand_in()) for name in get_args(Provider)}
        for worker, (provider, cloud) in zip(workers, stand_ins.items(), strict=False):
            worker.configure(worker.config.read_text(), node=cloud.config(provider))
        rays.start_together(head, workers[0])
        train = stack.enter_context(job(head, "spot"))
        for number, (provider, cloud) in enumerate(stand_ins.items(), 1):
            leaver, successor = workers[number - 1 : number + 1]
            appears(head, f"spot-began-{number}")
            before = leaver.status()
            cloud.give_notice(30)
            wait_for((head.folder / f"spot-saved-{number}").exists, 30, leaver.events)
            successor("start")
            wait_for(lambda pid=before["pids"]["launcher"]: not is_alive(pid), 60)
            [request], [stopped] = leaver.events("request"), leaver.events("stopped")
            assert request["by"] == provider
            assert request["time"] + request["grace"] < cloud.ends_at
            assert stopped["code"] == 0
            assert "spot notice" in rays.listed(head, before["ray"]["node_id"])["cause"]
        assert outcome(head, "spot", train) == {"moves": [f"127.0.0.{n}" for n in (3, 4, 5, 6)]}


def test_an_idle_map_worker_does_not_hold_a_worker_and_no_row_is_lost(nodes):
    mapper = '--resources={"mapper": 1}'
    head = rays.head(nodes, args=flags(2, mapper, "--include-dashboard=false"))
    stop = {"drain_timeout": 200, "wait_for_objects": False}
    worker = rays.worker(nodes, args=flags(3, mapper), stop=stop)
    rays.start_together(head, worker)
    with job(head, "pipeline") as pipeline:
        appears(head, "pipeline-began")
        [report] = worker.json("stop")["services"]
        assert pipeline.poll() is None
        assert (report["drain_fault"], report["killed"]) == (None, [])
        assert outcome(head, "pipeline", pipeline) == {"rows": 60}


def test_the_last_node_with_room_for_an_app_serves_until_another_has_taken_over(nodes):
    quick = {"RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "1"}
    # Proxies that share a port share its clients, who would then reach the one that is leaving.
    apart = quick | {"RAY_SERVE_WORKER_PROXY_HTTP_PORT": "8001"}
    head = rays.head(nodes, quick)
    worker = rays.worker(nodes, env=apart, stop={"drain_timeout": 200})
    rays.start_together(head, worker)
    with job(head, "serve") as deploying:
        outcome(head, "serve", deploying)
    with load(head, "http://127.0.0.1:8000/?seconds=1") as requests:
        [daemon] = worker.pids(role="daemon")
        stopping = worker.spawn("stop")
        wait_for(lambda: "Serve" in worker.service("ray")["detail"])
        kill(daemon)
        holds_for(lambda: not (head.folder / "replica-closed").exists(), 3)
        rays.worker(nodes, 2, apart)("start")
        assert stopping.wait(100) == 0
    assert requests
    assert not [(ended - began, status) for began, ended, status in requests if status != 200]
    assert (head.folder / "replica-closed").exists()
    assert not [name for name, _ in rays.signals(worker) if name == "SIGKILL"]


@pytest.mark.parametrize("haproxy", ["0", "1"])
def test_a_restart_of_a_heads_raylet_answers_or_refuses_each_request(nodes, folder, haproxy):
    files = ("CONFIG_FILE_LOC", "SOCKET_PATH", "SERVER_STATE_FILE")
    env = {f"RAY_SERVE_HAPROXY_{name}": f"{folder}/ha/{name.lower()}" for name in files}
    env |= {"RAY_SERVE_HAPROXY_SERVER_STATE_BASE": f"{folder}/ha"}
    env |= {"RAY_SERVE_ENABLE_HA_PROXY": haproxy}
    head = rays.head(nodes, env, args=flags(2, "--include-dashboard=false"))
    head("start")
    with job(head, "serve") as deploying:
        outcome(head, "serve", deploying)
    with load(head, "http://127.0.0.1:8000/?seconds=3") as requests:
        raylet = head.service("ray")["pid"]
        head("restart", "ray.raylet", "--no-wait")
        wait_for(lambda: not is_alive(raylet), 25)  # The drain has 30 s.
    assert {status for began, ended, status in requests if ended - began > 2.5} == {200}
    assert 503 in {status for _, _, status in requests}
    assert (head.folder / "replica-closed").exists()
    wait_for(lambda: answers("http://127.0.0.1:8000/"), 100)


def test_a_closed_proxy_gives_a_grpc_stream_the_status_alone(node):
    rays.private(node)("start")
    work = """
        import grpc
        from ray import serve
        from ray.serve.generated import serve_pb2, serve_pb2_grpc

        @serve.deployment
        class App:
            def Streaming(self, request):
                if request.name == "slow":
                    mark("began")
                    until("go")
                yield serve_pb2.UserDefinedResponse(greeting="hello")

        adder = "ray.serve.generated.serve_pb2_grpc.add_UserDefinedServiceServicer_to_server"
        serve.start(grpc_options={"port": 9000, "grpc_servicer_functions": [adder]})
        serve.run(App.options(num_replicas=2, max_ongoing_requests=1).bind())
        stub = serve_pb2_grpc.UserDefinedServiceStub(grpc.insecure_channel("127.0.0.1:9000"))
        slow, items = stub.Streaming(serve_pb2.UserDefinedMessage(name="slow")), []
        try:
            while True:
                items += stub.Streaming(serve_pb2.UserDefinedMessage())
        except grpc.RpcError as error:
            mark("go")
            print(error.code().name, *{item.greeting for item in [*items, *slow]})
        os._exit(0)
    """
    with rays.driver(node, work) as child:
        wait_for((node.folder / "began").exists, 120)
        node("stop")
        assert rays.output(child) == "UNAVAILABLE hello"


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5) as answer:
        return answer.status == 200
    return False


def test_the_serve_example_deploys_again_and_loses_no_request_behind_a_balancer(node):
    app = "http://127.0.0.1:8000/"
    node.start("-c", ROOT / "config/serve.toml", *rays.SMALL_HEAD)
    assert answers(app)

    kill(*node.pids(role="gcs"))
    wait_for(lambda: node.http("/readyz")[0] == 503)
    wait_for(lambda: node.http("/readyz")[0] == 200, 150)
    assert answers(app)

    with load(node, f"{app}?seconds=1,http://127.0.0.1:8780/readyz") as requests:
        reports = node.json("stop")["services"]
    assert {status for _, _, status in requests} == {200}
    assert [(report["drain_fault"], report["killed"]) for report in reports] == [(None, [])] * 2
