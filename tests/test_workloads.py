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
from harness import BIN, ROOT, TOOLS, is_alive, kill, running, wait_for
from nodectl.core.spec import Provider
from sandbox import sandbox

pytestmark = pytest.mark.workloads


@pytest.fixture
def both(monkeypatch):
    """Runs one of the benchmark's cases under nodectl, and then under plain Ray."""
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")

    def run(case, **options):
        outcomes = []
        for kind in (ray_cases.Supervised, ray_cases.Cluster):
            with sandbox() as box:
                outcomes.append(case(kind(box, **options)))
        return outcomes

    return run


def test_tune_and_train_move_on_when_a_drain_runs_out(both):
    ours, plain = both(ray_cases.training, drain=3)
    assert ours.lost == plain.lost == 0
    assert "killed" not in ours.said


def test_a_serve_head_answers_what_is_in_flight_where_ray_stop_drops_it(both):
    ours, plain = both(ray_cases.serve_head)
    assert ours.lost == 0 < plain.lost
    assert "cut short" not in ours.said
    assert "killed" not in ours.said


def test_a_serve_worker_loses_no_request_and_needs_no_sigkill(both):
    ours, plain = both(ray_cases.serve_worker)
    assert ours.lost == plain.lost == 0
    assert "killed" not in ours.said


def test_the_helpers_of_a_finished_data_job_do_not_hold_a_head(both):
    ours, _ = both(ray_cases.after_data)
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


def test_the_last_node_with_room_for_an_app_answers_refuses_and_keeps_the_app(nodes):
    head = rays.head(nodes)
    env = {"RAY_SERVE_WORKER_PROXY_HTTP_PORT": "8001"}
    worker = rays.worker(nodes, env=env, stop={"drain_timeout": 200})
    rays.start_together(head, worker)
    with job(head, "serve") as deploying:
        outcome(head, "serve", deploying)
    wait_for(lambda: answers("http://127.0.0.1:8001/"), 60)
    with load(head, "http://127.0.0.1:8001/?seconds=3") as requests:
        [daemon] = worker.pids(role="daemon")
        stopping = worker.spawn("stop")
        wait_for(lambda: "Serve" in worker.service("ray")["detail"])
        kill(daemon)
        assert stopping.wait(100) == 0
    assert {status for began, ended, status in requests if ended - began > 2.5} == {200}
    assert 503 in {status for _, _, status in requests}
    assert (head.folder / "replica-closed").exists()
    assert not [name for name, _ in rays.signals(worker) if name == "SIGKILL"]

    worker("start")
    wait_for(lambda: answers("http://127.0.0.1:8000/"), 100)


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
