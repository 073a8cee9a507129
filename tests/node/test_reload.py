"""What a reload changes in place, and what it holds for the sake of a cluster."""

import os
import signal
import sys

import pytest
from msgspec.structs import fields, replace

import rays
from harness import SLEEP, holds_for, is_alive, kill, shell, wait_for
from nodectl.core import events as e
from nodectl.core import health, operations, reloads
from nodectl.core.spec import LogCap, Probe, RaySpec, ServiceSpec, Timing
from story import CRASH, Story, spec

TIMING = Timing(1.0, 1.0, 3)
TCP, NOTIFY = Probe("tcp", ("localhost:1",), TIMING), Probe("notify", (), TIMING)
SLOWER = replace(NOTIFY, timing=replace(TIMING, interval=2.0))
LAXER = replace(NOTIFY, timing=replace(TIMING, failures=9))
HEAD, BIGGER = RaySpec(("--head",)), RaySpec(("--head", "--num-cpus=9"))
WORKER = RaySpec(("--address=a:1",), address="a:1")


def ray(settings=HEAD, **more):
    return spec("ray", ray=settings, **more)


def compare(story, *specs):
    return reloads.compare(story.node.services, specs)


def detail(story, name):
    return health.detail(story.node, {}, story[name])


# The rules


@pytest.mark.parametrize(
    ("old", "new", "restarts"),
    [
        ({}, {"ready": TCP, "live": TCP, "ready_after": 1.0}, False),
        ({}, {"log": LogCap(1, 2), "pid_file": "/pid"}, False),
        ({"live": NOTIFY}, {"live": LAXER, "ready": NOTIFY}, False),
        ({"ready": NOTIFY}, {"ready": SLOWER}, False),
        ({"ray": WORKER}, {"ray": replace(WORKER, retention=9.0)}, False),
        ({}, {"ready": NOTIFY}, True),
        ({"ready": NOTIFY}, {"ready": NOTIFY, "live": NOTIFY}, True),
        ({"live": NOTIFY}, {"live": SLOWER}, True),
        ({"live": NOTIFY}, {"live": TCP}, True),
        ({}, {"cgroup_limits": {"memory.max": "9"}}, True),
        ({}, {"type": "forking"}, True),
        ({"ray": WORKER}, {"ray": HEAD}, True),
        ({"ray": WORKER}, {"ray": WORKER, "command": ("other",), "named_ray": True}, True),
    ],
)
def test_only_what_the_process_would_see_restarts_it(old, new, restarts):
    story = Story(spec("a", **old))
    found = compare(story, spec("a", **new))
    assert (bool(found.restarted), bool(found.updated)) == (restarts, not restarts)
    story.reload(spec("a", **new))
    assert story["a"].serving != restarts
    assert story["a"].spec == spec("a", **(old if restarts else new))


def test_the_lists_name_real_fields():
    assert set(reloads.RESTART_FIELDS) < {field.name for field in fields(ServiceSpec)}
    assert set(reloads.RAY_RESTART_FIELDS) < {field.name for field in fields(RaySpec)}


@pytest.mark.parametrize("settings", [HEAD, WORKER])
def test_a_ray_that_is_found_elsewhere_is_for_the_next_run(settings):
    story, moved = Story(ray(settings)), ray(settings, command=("/new/ray",))
    assert compare(story, moved) == reloads.Difference([], [], {}, {})
    story.reload(moved)
    assert story["ray"].serving and not detail(story, "ray")
    story.stop("ray", then_start=True)
    story.end("ray")
    assert story["ray"].spec == moved


@pytest.mark.parametrize("ending", ["restart", "stop", "crash"])
def test_a_heads_change_waits_until_its_run_ends_and_the_rest_is_applied(ending):
    story = Story(ray(), spec("api"))
    new = ray(replace(BIGGER, retention=9.0), env={"A": "b"}), spec("api", umask=0)
    assert compare(story, *new) == reloads.Difference(
        [], [], {"api": ["umask"]}, {"ray": ["retention"]}, {"ray": ["env", "args"]}
    )
    story.reload(*new)
    assert story["ray"].ready and story["ray"].spec == ray(replace(HEAD, retention=9.0))
    assert not story["api"].serving
    assert detail(story, "ray") == "its new config waits for `nodectl restart ray`"
    assert compare(story, *new).waiting == {"ray": ["env", "args"]}
    if ending != "crash":
        story.stop("ray", then_start=ending == "restart")
    story.end("ray", CRASH)
    story.post(e.StartAsked(("ray",)))
    assert story["ray"].ready and story["ray"].spec == new[0] and not detail(story, "ray")


def test_a_heads_removal_waits_for_a_stop_and_so_does_that_of_what_it_needs():
    story = Story(ray(after=("redis",)), spec("redis"), spec("other"), spec("api"))
    found = compare(story, spec("api"))
    assert (found.removed, found.waiting) == (["other"], {"ray": [], "redis": []})
    assert "`nodectl stop ray`" in reloads.explain(found.waiting)
    story.reload(spec("api"))
    assert detail(story, "redis") == "its removal waits for `nodectl stop ray`"
    assert "ray" in health.of(story.node, {}, []).groups
    assert operations.refuse_restart(story.node, ["ray"])["code"] == 1
    story.stop("ray")
    for name in ("other", "ray", "redis"):
        assert story.steps[-1][2] != "redis" or name == "redis"
        story.end(name)
    assert list(story.node.services) == ["api"]


@pytest.mark.parametrize("new", [[spec("redis", umask=0)], []])
def test_a_change_of_what_may_be_a_heads_redis_waits(new):
    def waiting(uses_redis):
        head = ray(replace(HEAD, uses_redis=uses_redis), after=("redis",))
        story = Story(head, spec("redis"), spec("api"))
        return list(compare(story, head if new else replace(head, after=()), *new).waiting)

    assert (waiting(True), waiting(False)) == (["redis"], [])


@pytest.mark.parametrize("new", [[ray(BIGGER)], []])
def test_reverting_the_config_withdraws_what_waits(new):
    story = Story(ray(), spec("api"))
    before = story["ray"]
    story.reload(*new, spec("api"))
    assert compare(story, ray(), spec("api")) == reloads.Difference([], [], {}, {})
    story.reload(ray(), spec("api"))
    assert story["ray"] == before


@pytest.mark.parametrize("kind", ["simple", "oneshot"])
def test_a_change_that_would_reach_the_head_through_restart_with_waits_too(kind):
    def config(**changed):
        return (
            spec("disk", type=kind, **changed),
            spec("redis", after=("disk",), restart_with=("disk",)),
            spec("proxy", **changed),
            ray(after=("redis", "proxy"), restart_with=("redis",)),
        )

    story = Story(*config())
    if kind == "oneshot":
        story.end("disk")
    found = compare(story, *config(umask=0))
    assert (found.restarted, found.waiting) == ({"proxy": ["umask"]}, {"disk": ["umask"]})
    story.reload(*config(umask=0))
    story.end("proxy")
    assert {name for _, _, name in story.steps} == {"proxy", *["disk"] * (kind == "oneshot")}
    story.stop("ray", then_start=True)
    for name in ("ray", "redis", "disk"):
        story.end(name)
    assert story["ray"].number == 2
    assert all(service.ready for service in story.node.services.values())
    assert tuple(service.spec for service in story.node.services.values()) == config(umask=0)


def test_a_head_that_is_not_running_takes_its_change_at_once():
    story = Story(ray())
    story.end("ray", CRASH)
    assert not compare(story, ray(BIGGER)).waiting
    story.reload(ray(BIGGER))
    assert story["ray"].ready and story["ray"].spec.ray == BIGGER


# Real processes


def probe(script, **timing):
    return {"exec": ["sh", "-c", script], "interval": 0.1, "timeout": 60, "failures": 1} | timing


def test_a_running_probe_takes_up_its_new_settings(node):
    def reload(**probes):
        node.configure(one={"command": SLEEP, **probes})
        assert not node.json("reload")["changes"]["restarted"]

    node.start(one={"command": SLEEP, "live": probe("touch began; sleep 300")})
    pid = node.service("one")["pid"]
    wait_for((node.folder / "began").exists)
    reload(live=probe("echo >> probed"), ready=probe("false"))  # The old one is no failure.
    wait_for(lambda: (file := node.folder / "probed").exists() and len(file.read_text()) > 2)
    node.wait("one", ready=False)
    reload(live=probe("false", interval="1h"))
    node.wait("one", ready=True, pid=pid)
    reload(live=probe("false"))
    assert wait_for(lambda: node.service("one")["last_exit"])["kind"] == "unresponsive"


def test_a_start_that_waits_takes_up_a_new_ready_probe(node):
    node.configure(one={"command": SLEEP, "ready": {"after": "1h"}})
    node("start", "--no-wait")
    pid = wait_for(lambda: node.service("one")["pid"])
    node.configure(one={"command": SLEEP, "ready": probe("true")})
    node("reload")
    node.wait("one", ready=True, pid=pid)


def test_a_new_pid_file_is_followed(node):
    script = "sleep 300 & echo $! > a; sleep 301 & echo $! > b"
    node.start(one=shell(script) | {"type": "forking", "pid_file": "a"})
    node.configure(one=shell(script) | {"type": "forking", "pid_file": "b"})
    assert node.json("reload")["changes"]["updated"] == {"one": ["pid_file"]}
    node.wait("one", pid=int((node.folder / "b").read_text()), restarts=0)


def test_log_caps_apply_in_place_and_outlast_the_warden(node):
    def write_more():
        (node.folder / "go").touch()
        wait_for(lambda: not (node.folder / "go").exists())

    one = shell("while sleep 0.05; do [ -e go ] && seq 200000 && rm go; done")
    node.start(one=one)
    pid = node.service("one")["pid"]
    write_more()
    wait_for(lambda: len(node.log("one")) > 1 << 20)
    node.configure(node={"log": {"size": "128KiB", "total": "256KiB"}}, one=one)
    assert node.json("reload")["changes"]["updated"] == {"one": ["log"]}
    for _ in range(2):
        write_more()
        wait_for(lambda: node.log("one").endswith("200000\n"))
        assert len(node.log("one")) <= 256 << 10
        kill(*wait_for(lambda: node.pids(role="warden")))
    assert node.service("one")["pid"] == pid


def test_a_pattern_that_breaks_the_regex_library_is_a_fault(node):
    node.start(one=SLEEP)
    node.configure(one={"command": SLEEP, "live": {"process": r"a{e<=1:\1}"}})
    assert "not a regular expression" in node("reload", code=2).stderr


def test_an_unexpected_error_in_a_reload_leaves_the_daemon_alive(nodes, folder):
    (folder / "sitecustomize.py").write_text(
        "import tomllib\n"
        "loads = tomllib.loads\n"
        "tomllib.loads = lambda text, **how: 1 / 0 if 'two' in text else loads(text, **how)\n"
    )
    node = nodes(env={"PYTHONPATH": os.pathsep.join([str(folder), *sys.path[1:]])})
    node.start(one=SLEEP)
    pids = node.status()["pids"]
    node.configure(one=SLEEP, two=SLEEP)
    assert "ZeroDivisionError" in node("reload", code=1).stderr
    os.kill(pids["launcher"], signal.SIGHUP)
    wait_for(lambda: len(node.events("refused")) == 2)
    holds_for(lambda: node.status()["pids"] == pids, 0.5)
    node("stop")
    assert "Traceback" in node.own_log()
    (node.state / "nodectl.log").unlink()


@pytest.mark.ray
def test_no_reload_ends_a_heads_cluster(node):
    rays.private(node)("start")
    assert rays.counted(node) == 1
    pid = node.service("ray")["pid"]
    in_place = {"retention": "7d", "live": {"failures": 10}, "log": {"total": "100MiB"}}
    rays.private(node, **in_place)
    assert node.json("reload")["changes"]["updated"] == {"ray": ["log", "live", "retention"]}

    node.configure(api=SLEEP)
    assert "waits for `nodectl stop ray`" in node("reload", code=1).stderr
    assert node.service("api")["ready"]
    rays.private(node, **in_place, env={"ADDED": "1"})
    for words in (["--dry-run"], []):
        assert "waits for `nodectl restart ray`" in node("reload", *words, code=1).stderr
    os.kill(node.status()["pids"]["launcher"], signal.SIGHUP)
    wait_for(lambda: len(node.events("refused")) == 3)
    kill(node.status()["pids"]["daemon"])
    assert "waits for `nodectl restart ray`" in node("status").stdout
    assert rays.counted(node) == 2

    node("restart", "ray", "--force")
    assert not is_alive(pid)
    with open(f"/proc/{node.service('ray')['pid']}/environ") as environ:
        assert "ADDED=1" in environ.read().split("\0")
    assert "no difference" in node("reload").stdout

    node.configure(api=SLEEP)
    node("reload", code=1)
    node("stop", "ray", "--force")
    assert [service["name"] for service in node.status()["services"]] == ["api"]
