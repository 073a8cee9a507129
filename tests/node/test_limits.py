"""Limits through cgroup v2, and the cgroups that a service makes."""

import json
from pathlib import Path

import pytest

from harness import SLEEP, cgroup_trouble, is_alive, kill, shell, wait_for
from nodectl.linux import cgroups

LIMITS = {"memory": "64MiB", "cpu": 0.5, "tasks": 20}

needs_cgroups = pytest.mark.skipif(bool(cgroup_trouble()), reason=str(cgroup_trouble()))


@needs_cgroups
def test_a_missing_controller_is_named(node):
    # A cgroup just below ours has no controller on any machine, since ours holds processes.
    bare = Path(cgroups.own()) / "bare"
    bare.mkdir()
    node.configure(api={"command": SLEEP, "replicas": 2, "limits": LIMITS})
    under = ["sh", "-c", f'echo 0 >{bare}/cgroup.procs && exec "$@"', "sh"]
    faults = node("start", under=under, code=2).stderr.splitlines()
    foreseen = json.loads(node("check", "--json", under=under).stdout)["warnings"]
    bare.rmdir()
    assert [f"nodectl: {warning}" for warning in foreseen] == faults
    assert len(faults) == 3
    for fault, key, name in zip(faults, LIMITS, ("memory", "cpu", "pids"), strict=True):
        assert f"services.api.limits.{key}: needs the {name} controller" in fault
        assert ("to cgroup v1" if cgroups.is_on_v1(name) else "is not given it") in fault


def test_a_limit_that_cannot_hold_is_refused_by_reload(node):
    keeper = {"containment": "keeper"}
    node.start(node=keeper, api=SLEEP)
    pid = node.service("api")["pid"]
    node.configure(node=keeper, api={"command": SLEEP, "limits": {"tasks": 20}})
    fault = 'containment is set to "keeper" (use "auto")'
    assert fault in node("check").stdout
    assert fault in node("reload", code=2).stderr
    assert node.service("api")["pid"] == pid


@needs_cgroups
@pytest.mark.parametrize("keeper", ["alive", "killed"])
def test_cgroups_made_by_a_service_are_tracked_and_removed(node, keeper):
    script = f"""
        below={cgroups.own()}/$(sed -n 's|^0::.*/nodectl-|nodectl-|p' /proc/self/cgroup)/a/b
        mkdir -p $below
        (setsid env -i sh -c "trap '' TERM; echo 0 >$below/cgroup.procs; exec sleep 300" \\
            >/dev/null 2>&1 &)
        exec sleep 301
    """
    node.start(api=shell(script) | {"restart": "never", "stop": {"timeout": 0.2}})
    (cgroup,) = node.cgroups()
    (below,) = wait_for(lambda: list(cgroup.glob("api@*/a/b")))
    (hidden,) = wait_for(lambda: cgroups.pids(str(below)))
    assert hidden in node.pids("api")
    if keeper == "killed":
        kill(node.keeper("api"))
        node.wait("api", state="failed")
    else:
        node("stop", "api")
    assert not is_alive(hidden)
    assert not list(cgroup.glob("api@*"))
