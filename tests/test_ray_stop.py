"""What a real Ray learns of a stop, and what a drain waits for."""

import json
import os
import signal
import subprocess
import time

import pytest

import rays
from harness import holds_for, is_alive, kill, wait_for

pytestmark = pytest.mark.ray

# A trial is an actor in a placement group, in a cluster on which Tune has left its mark.
TRIAL_AND_OTHER = """
    import json
    from ray.experimental.internal_kv import _internal_kv_put
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
    _internal_kv_put(b"library_usage_tune", b"", namespace=b"usage_stats")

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

    store, group = Store.remote(), ray.util.placement_group([{"CPU": 1}])
    ray.get(store.keep.remote("nothing"))
    actors = {
        "trial": Busy.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote(),
        "other": Busy.remote(),
    }
    calls = {name: actor.run.remote(name, store) for name, actor in actors.items()}
    print(json.dumps({name: preempted(call) for name, call in calls.items()}))
"""
MARKS = [
    f"{name}{step}"
    for name in ("trial", "other")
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
    with rays.driver(head, TRIAL_AND_OTHER) as job:
        for name in ("trial", "other"):
            rays.marked(head, name)
        stop()
        seen = json.loads(rays.output(job))
    worker("stop")
    reached = {name for name in MARKS if name.endswith(("tidied", "stored"))}
    return {n for n in seen if seen[n]}, {n for n in reached if (head.folder / n).exists()}


def warnings(node):
    return " ".join(event["message"] for event in node.events("warning"))


@pytest.mark.release
def test_a_trial_is_preempted_after_the_other_workers_have_tidied_up(nodes, head):
    worker = rays.worker(nodes)
    rays.start_together(head, worker)
    preempted, reached = interrupt(head, worker, lambda: worker("stop", "--no-drain"))
    assert preempted == {"trial"}
    assert reached >= {"other-tidied", "other-stored"}
    too_old = rays.version() < (2, 40)
    assert ("trial-tidied" in reached) != too_old
    assert ("too old" in warnings(worker)) == too_old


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
    assert preempted == {"trial", "other"}
    assert reached >= {"trial-tidied", "other-tidied"}

    worker("start")
    preempted, reached = interrupt(head, worker, lambda: stop_as("workers-first"))
    assert preempted == set()
    assert reached == {"trial-tidied", "other-tidied", "other-stored"}

    worker("start")
    preempted, reached = interrupt(head, worker, lambda: worker("stop", "--force"))
    assert (preempted, reached) == ({"trial", "other"}, set())


def test_a_trial_is_preempted_though_the_daemon_dies_or_hangs(nodes, head):
    worker = rays.worker(nodes, stop={"drain_timeout": 3, "timeout": 30})
    rays.start_together(head, worker)

    def replace_the_daemon():
        [daemon] = worker.pids(role="daemon")
        worker.spawn("stop")
        rays.marked(head, "other-interrupted")
        kill(daemon)
        wait_for(lambda: worker("status", code=None).stdout.count("terminating"))
        assert not (head.folder / "trial-interrupted").exists()
        (head.folder / "tidy").touch()

    preempted, reached = interrupt(head, worker, replace_the_daemon, tidy=False)
    assert preempted == {"trial"}
    assert reached == {"trial-tidied", "other-tidied", "other-stored"}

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
    assert preempted == {"trial"}
    assert reached >= {"other-tidied", "other-stored"}


def test_without_its_gcs_a_worker_says_that_it_could_not_report_the_preemption(nodes, head):
    worker = rays.worker(nodes, stop={"interrupt": "preempt"})
    rays.start_together(head, worker)
    [gcs] = head.pids(role="gcs")
    (head.folder / "tidy").touch()
    with rays.driver(head, TRIAL_AND_OTHER):
        for name in ("trial", "other"):
            rays.marked(head, name)
        os.kill(gcs, signal.SIGSTOP)
        said = worker("stop", "--no-drain").stderr
        os.kill(gcs, signal.SIGCONT)
    assert "could not be told of the preemption" in said
    assert (head.folder / "trial-tidied").exists()
    assert (head.folder / "other-tidied").exists()


@pytest.mark.release
def test_a_drain_waits_for_all_but_what_the_config_lets_go(node):
    stop = {"ignore_actors": ["Cache"], "drain_timeout": 200}
    rays.private(node, stop=stop)("start")
    work = """
        @ray.remote(num_cpus=0)
        class Cache:
            def fill(self):
                self.kept = ray.put(bytes(1 << 20))
        @ray.remote(num_cpus=0)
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

    with rays.driver(node, work):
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
    rays.private(node, stop=stop | {"wait_for_objects": False})("start")
    with rays.driver(node, work):
        rays.marked(node, "began")
        (node.folder / "kill").touch()
        stopping = node.spawn("stop", "--json", stderr=subprocess.DEVNULL)
        held_by("1 task (slow)")
        (node.folder / "go").touch()
        [report] = json.loads(stopping.communicate(timeout=60)[0])["services"]
        assert (node.folder / "finished").exists()
    assert report["drain_fault"] is None


def test_a_second_stop_brings_forward_the_deadline_that_ray_knows(node):
    rays.private(node)("start")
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
    with rays.driver(node, work) as child:
        rays.marked(node, "began")
        node.spawn("stop", "--grace-period", "200s")
        rays.marked(node, "told")
        asked = time.time()
        node("stop", "--grace-period", "60s")
        assert asked + 49 <= int(rays.output(child)) / 1000 <= asked + 55
