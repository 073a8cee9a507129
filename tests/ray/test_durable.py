"""A head whose GCS has storage, with real Ray."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

import rays
from harness import BIN, is_alive, kill, strangers, wait_for

pytestmark = pytest.mark.ray

HOLD_BACK = """
import pathlib, time
here = pathlib.Path(__file__).parent
(here / "held").touch()
for _ in range(600):
    time.sleep(0 if (here / "go").exists() else 0.1)
"""


def session(node):
    return Path(node.status()["ray"]["session_dir"]).name


def aside(parent):
    return sorted(parent.glob("ray-tables.*"))


def test_a_durable_head_keeps_its_cluster_until_it_is_told_to_begin_anew(nodes):
    head, worker = rays.head(nodes, durable=True), rays.worker(nodes)
    deploy = '[services.deploy]\ntype = "oneshot"\nrestart_with = ["ray"]\n'
    deploy += 'command = ["sh", "-c", "echo once >>deployed"]\n'
    head.configure(head.config.read_text() + deploy)
    rays.start_together(head, worker)
    first, tables = session(head), head.state / "ray-tables"
    assert stat.S_IMODE(tables.stat().st_mode) == 0o700
    assert 'disk_full{folder="tables"}' in head.http("/metrics")[1]
    assert f"durable:  {tables}" in head("status").stdout

    work = """
        @ray.remote(num_cpus=1)
        class Counter:
            count = 0
            def add(self):
                self.count += 1
                return self.count
        counter, stored = Counter.remote(), ray.put(bytes(1 << 20))
        ray.get(counter.add.remote())
        mark("began")
        until("go")
        print(ray.get(counter.add.remote()), len(ray.get(stored)))
    """
    assert rays.counted(head) == 1
    others = {role: head.pids(role=role) for role in ("raylet", "log-monitor", "autoscaler")}
    with rays.driver(head, work) as job:
        rays.marked(head, "began")
        kill(*head.pids(role="gcs"))
        wait_for(lambda: (s := head.status())["ready"] and s["ray"]["restarts"]["gcs"] == 1, 60)
        head("restart", "ray.gcs")
        (head.folder / "go").touch()
        assert rays.output(job) == f"2 {1 << 20}"
    assert head.status()["ray"]["restarts"]["gcs"] == 2
    assert {role: head.pids(role=role) for role in others} == others
    assert "ray.gcs: the GCS was killed by SIGKILL" in head("why").stdout

    head.configure(head.config.read_text().replace('"--num-cpus=0"', '"--num-cpus=0", "-v"'))
    head("reload", code=1)
    head("restart", "ray")
    assert rays.counted(head) == 2
    assert (head.folder / "deployed").read_text() == "once\n"

    kill(*head.pids())  # As a reboot does, which also empties the temp folder.
    (head.folder / "ray" / "ray_current_cluster").unlink()
    assert f"carrying on the cluster of {first}" in head("start").stderr + head("events").stdout
    assert rays.counted(head) == 3
    worker.wait("ray", ready=True, restarts=0)

    assert "`nodectl stop` first" in head("start", "--fresh", code=2).stderr
    worker("stop", "--force")
    head("stop")
    config = head.config.read_text()
    head.configure(config.replace("durable = true", ""))
    assert "was a durable head" in head("start", code=2).stderr
    head.configure(config)
    assert "are set aside as" in head("start", "--fresh").stderr
    assert session(head) != first
    [old] = aside(head.state)
    assert (old / "session_name").read_text() == first


def test_an_actor_whose_worker_starts_as_the_gcs_ends_gets_its_place(nodes):
    """Left to Ray, that worker keeps the group's one CPU, and the actor waits for ever."""
    node = rays.private(nodes("node"), durable=True)
    (node.folder / "site").mkdir()
    (node.folder / "site" / "sitecustomize.py").write_text(HOLD_BACK)
    node("start")
    work = f"""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside
        @ray.remote(num_cpus=1, runtime_env={{"env_vars": {{"PYTHONPATH": "{node.folder}/site"}}}})
        class Actor:
            def greet(self):
                return "hello"
        inside = Inside(ray.util.placement_group([{{"CPU": 1}}]))
        print(ray.get(Actor.options(scheduling_strategy=inside).remote().greet.remote()))
    """
    with rays.driver(node, work) as job:
        wait_for((node.folder / "site" / "held").exists, 60)
        node("restart", "ray.gcs")
        (node.folder / "site" / "go").touch()
        assert rays.output(job) == "hello"
    assert node("events").stdout.count("ended unused worker") == 1
    assert not node.events("worker")


def test_a_job_that_died_with_the_head_reads_failed(node):
    rays.private(node, args=rays.SMALL, durable=True)("start")
    submit = [BIN / "ray", "job", "submit", "--no-wait", "--submission-id=lost", "--"]
    subprocess.run([*submit, "sleep", "300"], env=node.env, check=True)
    status = [BIN / "ray", "job", "status", "lost"]
    wait_for(lambda: b"RUNNING" in subprocess.check_output(status, env=node.env), 60)
    kill(*node.pids())
    node("start")
    wait_for(lambda: "job lost died" in node("events").stdout)
    assert b"the head was restarted" in subprocess.check_output(status, env=node.env)

    rays.private(node, args=rays.SMALL)("reload", code=1)
    assert "no longer durable" in node("restart", "ray", "--force").stderr
    assert len(aside(node.state)) == 1


def test_tables_that_cannot_be_used_are_set_aside_and_none_is_opened_twice(nodes, folder):
    node, second = (rays.private(nodes(name), durable=folder / "kept") for name in ("one", "two"))
    tables = folder / "kept" / "ray-tables"
    node("start")
    sessions = [session(node)]
    for words in (["start"], ["start", "--fresh"]):
        assert "another head is using the tables" in second(*words, code=1).stderr

    def spoil():
        for manifest in tables.glob("*/MANIFEST*"):
            manifest.write_bytes(os.urandom(200))

    def is_new_cluster():
        return node.status()["ready"] and session(node) not in sessions

    for fault, said in ((spoil, "Corruption"), (lambda: shutil.rmtree(tables), "found none")):
        fault()
        kill(*node.pids(role="gcs"))
        wait_for(is_new_cluster, 90, node.events)
        assert said in node("why").stdout
        sessions.append(session(node))
    assert len(aside(tables.parent)) == 2  # The second are the empty ones that the new GCS made.

    def of_another_release():
        (tables / "ray_release").write_text("2.57.0\n")

    for fault, said in ((spoil, "are corrupt (Corruption"), (of_another_release, "of Ray 2.57.0")):
        node("stop")
        fault()
        told = node("start").stderr
        assert said in told and "set aside as" in told
        assert is_new_cluster()
        sessions.append(session(node))
    assert len(aside(tables.parent)) == 4
    assert rays.runs_a_task(node)


def test_a_ray_without_rocksdb_is_refused_by_name(node):
    before = set(strangers())
    node.configure(ray={"executable": ["sh", "-c", "echo ray, version 2.56.0", "ray"]})
    said = node("start", "--durable", code=1).stderr
    assert "Ray 2.56.0 has no embedded RocksDB, and `durable` needs Ray 2.57 or later" in said
    assert not [pid for pid in set(strangers()) - before if is_alive(pid)]
    assert "--fresh is for a durable head" in node("start", "--fresh", code=2).stderr
