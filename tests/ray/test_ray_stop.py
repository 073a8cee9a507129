"""What a real Ray learns of a stop, and what a drain waits for."""

import functools
import json
import os
import signal
import subprocess
import time

import pytest

import rays
from harness import holds_for, is_alive, kill, wait_for

pytestmark = pytest.mark.ray

# Two actors, each with a clean-up that a second SIGTERM would cut short.
WORK = """
    import json

    @ray.remote(num_cpus=0, resources={"node:127.0.0.2": 0.001})
    class Store:
        def keep(self, name):
            mark(f"{name}-stored")

    @ray.remote(num_cpus=1)
    class Busy:
        def run(self, name, store):
            try:
                mark(name)
                time.sleep(100)
            finally:
                mark(f"{name}-interrupted")
                until("tidy")
                time.sleep(0.5)
                mark(f"{name}-tidied")
                if name == "other":
                    ray.get(store.keep.remote(name), timeout=2)

    def preempted(call):
        try:
            ray.get(call)
        except ray.exceptions.RayError as error:
            return getattr(error, "preempted", False)

    store = Store.remote()
    ray.get(store.keep.remote("nothing"))
    wrapper = folder / "wrapper"  # It passes the signal on, as `uv run` does.
    wrapper.write_text(f'''#!/bin/bash
        {sys.executable} "$@" &
        trap 'sleep 0.2; kill $!' TERM
        until wait $!; [ $? -le 128 ]; do :; done''')
    wrapper.chmod(0o755)
    can_wrap = tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 46)
    env = {"py_executable": str(wrapper)} if can_wrap else {}
    actors = {"wrapped": Busy.options(runtime_env=env).remote(), "other": Busy.remote()}
    calls = {name: actor.run.remote(name, store) for name, actor in actors.items()}
    print(json.dumps({name: preempted(call) for name, call in calls.items()}))
"""
MARKS = [
    f"{name}{step}"
    for name in ("wrapped", "other")
    for step in ("", "-interrupted", "-tidied", "-stored")
]


@pytest.fixture
def head(nodes):
    return rays.head(nodes)


def interrupt(head, worker, stop, tidy=True):
    """Run `stop` under the two actors. Return who saw a preemption, and how far each got."""
    for name in (*MARKS, "tidy"):
        (head.folder / name).unlink(missing_ok=True)
    if tidy:
        (head.folder / "tidy").touch()
    with rays.driver(head, WORK) as job:
        for name in ("wrapped", "other"):
            rays.marked(head, name)
        stop()
        seen = json.loads(rays.output(job))
    worker("stop")
    reached = {name for name in MARKS if name.endswith(("tidied", "stored"))}
    return {n for n in seen if seen[n]}, {n for n in reached if (head.folder / n).exists()}


def warnings(node):
    return " ".join(event["message"] for event in node.events("warning"))


@pytest.mark.release
def test_by_default_all_are_preempted_and_then_get_one_sigterm(nodes, head):
    worker = rays.worker(nodes)
    rays.start_together(head, worker)
    preempted, reached = interrupt(head, worker, lambda: worker("stop", "--no-drain"))
    too_old = rays.version() < (2, 40)
    assert preempted == {"wrapped", "other"}
    assert (reached >= {"wrapped-tidied", "other-tidied"}) != too_old
    assert ("too old" in warnings(worker)) == too_old
    logs = head.folder.glob("ray/session_latest/logs/*")
    assert not [log for log in logs if log.is_file() and b"is unexpected" in log.read_bytes()]
    if not too_old:
        worker("start")
        stop = functools.partial(worker, "restart", "ray.raylet", "--no-drain")
        assert interrupt(head, worker, stop) == (preempted, reached)


@pytest.mark.release
def test_a_jobs_driver_has_all_of_the_timeout_and_is_not_blamed(nodes):
    head = rays.head(nodes, args=[*rays.SMALL, "--num-cpus=0", "--node-ip-address=127.0.0.2"])
    worker = rays.worker(nodes, stop={"timeout": 6})
    rays.start_together(head, worker)
    (head.folder / "job.py").write_text(
        "import pathlib, time, ray\n"
        f"ray.init('{rays.HEAD}', _node_ip_address='127.0.0.3')\n"
        f"try: pathlib.Path('{head.folder}/began').write_text('1'); time.sleep(100)\n"
        f"finally: time.sleep(5.2); print(flush=True); pathlib.Path('tidied').touch()\n"
    )
    work = """
        from ray.job_submission import JobSubmissionClient
        client = JobSubmissionClient("http://127.0.0.1:8265")
        steps = f"trap : EXIT; cd {folder}; {sys.executable} job.py | cat; touch went-on"
        command = f"bash -c '{steps}'"
        job = client.submit_job(entrypoint=command, entrypoint_num_cpus=1)
        while not client.get_job_status(job).is_terminal():
            time.sleep(0.1)
        print(client.get_job_info(job).message)
    """
    with rays.driver(head, work) as job:
        wait_for((head.folder / "began").exists, 90)
        worker("stop", "--no-drain", "--reason", "kernel patch")
        said = rays.output(job)
    assert "entrypoint command failed" not in said
    assert not (head.folder / "went-on").exists()
    assert (head.folder / "tidied").exists() == (rays.version() > (2, 52))
    assert "preempted" in said or rays.version() == (2, 9)


def test_the_order_is_chosen_on_reload_and_after_sigkill_all_are_preempted(nodes, head):
    worker = rays.worker(nodes)
    rays.start_together(head, worker)

    def stop_as(order):
        raylet = worker.service("ray")["pid"]
        rays.worker(lambda *_, **__: worker, stop={"interrupt": order, "drain_timeout": 1})
        worker("reload")
        assert worker.service("ray")["pid"] == raylet
        worker("stop")

    preempted, reached = interrupt(head, worker, lambda: stop_as("preempt"))
    assert preempted == {"wrapped", "other"}
    assert reached >= {"wrapped-tidied", "other-tidied"}

    worker("start")
    preempted, reached = interrupt(head, worker, lambda: stop_as("workers-first"))
    assert preempted == set()
    assert reached == {"wrapped-tidied", "other-tidied", "other-stored"}

    worker("start")
    preempted, reached = interrupt(head, worker, lambda: worker("stop", "--force"))
    assert (preempted, reached) == ({"wrapped", "other"}, set())


def test_all_are_preempted_though_the_daemon_dies_or_hangs(nodes, head):
    worker = rays.worker(nodes, stop={"drain_timeout": 3, "timeout": 30})
    rays.start_together(head, worker)

    def replace_the_daemon():
        [daemon] = worker.pids(role="daemon")
        worker.spawn("stop")
        rays.marked(head, "other-interrupted")
        kill(daemon)
        wait_for(lambda: worker("status", code=None).stdout.count("terminating"))
        (head.folder / "tidy").touch()

    preempted, reached = interrupt(head, worker, replace_the_daemon, tidy=False)
    assert preempted == {"wrapped", "other"}
    assert reached >= {"wrapped-tidied", "other-tidied"}

    def freeze_the_daemon():
        [daemon], raylet = worker.pids(role="daemon"), worker.service("ray")["pid"]
        worker.spawn("stop")
        wait_for(lambda: "2 actors" in worker.service("ray")["detail"])
        os.kill(daemon, signal.SIGSTOP)
        wait_for(lambda: not is_alive(raylet), 40)
        if is_alive(daemon):
            os.kill(daemon, signal.SIGCONT)

    worker("start")
    preempted, reached = interrupt(head, worker, freeze_the_daemon)
    assert preempted == {"wrapped", "other"}


def test_without_its_gcs_a_worker_says_that_it_could_not_report_the_preemption(nodes, head):
    worker = rays.worker(nodes)
    rays.start_together(head, worker)
    [gcs] = head.pids(role="gcs")
    (head.folder / "tidy").touch()
    with rays.driver(head, WORK):
        for name in ("wrapped", "other"):
            rays.marked(head, name)
        os.kill(gcs, signal.SIGSTOP)
        said = worker("stop", "--no-drain").stderr
        os.kill(gcs, signal.SIGCONT)
    assert "could not be told of the preemption" in said
    assert (head.folder / "wrapped-tidied").exists()
    assert (head.folder / "other-tidied").exists()


@pytest.mark.release
def test_a_drain_waits_for_all_but_what_the_config_lets_go(nodes, head):
    stop = {"ignore_actors": ["Cache"], "drain_timeout": 200}
    rays.start_together(head, node := rays.worker(nodes, stop=stop))
    work = """
        @ray.remote(num_cpus=0.1)
        class Cache:
            def fill(self):
                self.kept = ray.put(bytes(1 << 20))
        @ray.remote(num_cpus=0.1)
        class _StatsActor:  # The user's own, with the name of one of Ray's helpers.
            def ping(self):
                pass
        @ray.remote(max_retries=0)
        def slow():
            mark("began")
            until("go")
        cache, own = Cache.remote(), _StatsActor.remote()
        ray.get([cache.fill.remote(), own.ping.remote()])
        task = slow.remote()
        until("kill")
        ray.kill(own)
        ray.get(task)
        mark("finished")
        until("stopped")
    """

    def held_by(what):
        def is_so():
            return node.service("ray")["detail"].endswith(f"held by {what}")

        wait_for(is_so, 30, lambda: node.service("ray"))
        holds_for(is_so, 1.5)

    with rays.driver(head, work):
        rays.marked(node, "began")
        stopping = node.spawn("stop", "--json")
        held_by("1 task (slow), 1 actor (_StatsActor), objects (1.0 MiB)")
        (node.folder / "kill").touch()
        held_by("1 task (slow), objects (1.0 MiB)")
        (node.folder / "go").touch()
        rays.marked(node, "finished")
        held_by("objects (1.0 MiB)")
        node("stop", "--no-drain")
        assert stopping.wait(60) == 0

    for name in ("began", "kill", "go", "finished"):
        (node.folder / name).unlink()
    rays.worker(lambda *_, **__: node, stop=stop | {"wait_for_objects": False})("start")
    with rays.driver(head, work):
        rays.marked(node, "began")
        (node.folder / "kill").touch()
        stopping = node.spawn("stop", "--json", stderr=subprocess.DEVNULL)
        held_by("1 task (slow)")
        (node.folder / "go").touch()
        [report] = json.loads(stopping.communicate(timeout=60)[0])["services"]
        assert (node.folder / "finished").exists()
    assert report["drain_fault"] is None


@pytest.mark.release
def test_a_lone_head_lets_a_driver_finish_its_short_tasks_and_waits_for_no_object(node):
    rays.private(node, stop={"drain_timeout": 200})("start")
    work = """
        kept = ray.put(bytes(1 << 20))
        step = ray.remote(lambda: (mark("began"), until("go"), time.sleep(0.3)))
        for _ in range(8):
            ray.get(step.remote())
            time.sleep(0.3)
        mark("finished")
        until("stopped")
    """
    with rays.driver(node, work):
        rays.marked(node, "began")
        stopping = node.spawn("stop", "--json")
        wait_for(lambda: "held by 1 task" in node.service("ray")["detail"])
        (node.folder / "go").touch()
        [report] = json.loads(stopping.communicate(timeout=60)[0])["services"]
    assert (node.folder / "finished").exists()
    assert report["drain_fault"] is None


def test_a_second_stop_brings_forward_the_deadline_that_ray_knows(nodes, head):
    rays.start_together(head, node := rays.worker(nodes))
    work = """
        result = ray.remote(lambda: (mark("began"), until("go"))).remote()
        deadlines = []
        while len(deadlines) < 2:
            told = ray._private.state.state.get_draining_nodes().values()
            deadlines += [deadline for deadline in told if deadline not in deadlines]
            if deadlines:
                mark("told")
            time.sleep(0.05)
        mark("go")
        print(deadlines[1])
        os._exit(0)
    """
    with rays.driver(head, work) as child:
        rays.marked(node, "began")
        node.spawn("stop", "--grace-period", "200s")
        rays.marked(node, "told")
        asked = time.time()
        node("stop", "--grace-period", "60s")
        assert asked + 49 <= int(rays.output(child)) / 1000 <= asked + 55
