"""`nodectl run` as the command of a locked-down container."""

import json

import pytest

from containers import SHARED, SMALL, write
from harness import holds_for

NO_SUCH_USER = 1000680000
CHATTY = '[services.api]\ncommand = "echo hello; exec sleep 300"\nshell = true\n'


@pytest.mark.parametrize("uid", [0, 1000, NO_SUCH_USER], ids=["root", "user", "no-passwd-entry"])
def test_with_a_read_only_root_exec_finds_the_node_and_stops_it(containers, folder, uid):
    write(folder / "nodectl.toml", CHATTY)
    words = ["run", "-c", f"{SHARED}/nodectl.toml", "--log-format=raw"]
    container = containers("nodectl", *words, uid=uid, read_only=True)
    container.await_ready()
    assert "Read-only" in container.exec("touch", "/var/lib/x", code=1).stderr
    status = container.status()
    assert (status["pids"]["launcher"], status["containment"]) == (1, "keeper")
    assert status["state_dir"] == f"/tmp/nodectl-{uid}/default"
    container.wait_for(lambda: container.stdout == "hello\n")
    assert container.exec("nodectl", "logs", "api").stdout == "hello\n"
    container.exec("nodectl", "stop", code=None)  # It may be killed with the container.
    container.ends_with(0)


def test_a_stop_from_outside_drains_the_task_of_a_user_with_no_home(containers, folder):
    ray = ["--head", "--include-dashboard=false", *SMALL]
    container = containers(
        *("nodectl", "run", "--log-format=json", *ray),
        env={"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0123456789abcdef"},
        uid=NO_SUCH_USER,
        read_only=True,
    )
    container.await_ready()
    container.begin_task()
    container.runc("kill", "test", "TERM")
    container.wait_for(lambda: container.status()["services"][0]["state"] == "draining")
    holds_for(lambda: container.process.poll() is None, 1)
    (folder / "go").touch()
    container.ends_with(0)
    assert (folder / "finished").exists()
    kinds = {json.loads(line)["kind"] for line in container.output().splitlines()}
    assert {"output", "drain", "stopped"} <= kinds
