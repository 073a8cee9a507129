"""A node does what its config seems to say, or tells its user that it does not."""

import asyncio
import resource
import sys
import threading
import types
from pathlib import Path

import pytest

from harness import SLEEP, kill, shell, wait_for
from nodectl.config import files, load
from nodectl.core.spec import Invocation, Sources
from nodectl.engine import views


def test_check_start_and_reload_give_a_warning_once(node):
    node.configure(web={"command": "true", "type": "oneshot", "orphan_grace": 1})
    [warning] = node.json("check")["warnings"]
    assert warning.startswith("services.web.orphan_grace: has no effect")
    for command in (["start"], ["reload", "--dry-run"], ["reload"]):
        assert node(*command).stderr.count(f"warning: {warning}") == 1
    assert [event["message"] for event in node.events("warning")] == [warning]


def test_check_warns_of_just_those_limits_that_a_launch_fails_to_set(node):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    most = int(Path("/proc/sys/fs/nr_open").read_text())
    values = {"hard": hard, "max": "max", "above": hard + 1, "impossible": most + 1}
    once = {"command": "true", "type": "oneshot", "required": False, "restart": "never"}
    node.configure(**{name: once | {"limits": {"nofile": n}} for name, n in values.items()})
    warnings = node.json("check")["warnings"]
    assert f"Linux allows {most}" in warnings[-1]
    assert warnings[-1] in node("start").stderr
    wait_for(lambda: all(service["last_exit"] for service in node.status()["services"]))
    failed = [s["name"] for s in node.status()["services"] if s["state"] == "failed"]
    assert [warning.split(".")[1] for warning in warnings] == failed
    assert node.client.reload(dry_run=True)["warnings"] == warnings


def test_what_python_prints_reaches_the_log_unless_the_user_wants_a_buffer(nodes):
    node = nodes(env={"PYTHONUNBUFFERED": None})
    code = "import os, time; print('loaded'); os.write(1, b'end'); time.sleep(300)"
    command = [sys.executable, "-c", code]
    node.start(plain=command, buffered={"command": command, "env": {"PYTHONUNBUFFERED": ""}})
    wait_for(lambda: node.log("plain").endswith("end") and node.log("buffered").endswith("end"))
    assert (node.log("plain"), node.log("buffered")) == ("loaded\nend", "end")


@pytest.mark.slow
def test_status_and_restart_name_the_files_that_have_changed(node):
    env, local = node.folder / "app.env", node.folder / "local.env"
    env.write_text("MODEL=old\n")
    env_files = [env, {"path": local, "optional": True}]
    node.start(app=shell("echo $MODEL; exec sleep 300") | {"env_file": env_files})
    env.write_text("MODEL=old\n")
    assert node.status()["changed_files"] == []

    env.write_text("MODEL=new\n")
    hint = f"{env} has changed; the old settings hold until `nodectl reload`"
    assert hint in node("restart").stderr
    kill(node.status()["pids"]["daemon"])
    assert hint in node("status").stdout
    assert node.client.start("app")["changed_files"] == [str(env)]
    assert not node.status()["degraded"]

    local.write_text("not a variable")
    node.config.write_text(node.config.read_text() + "required = true\n")
    assert node.client.reload()["code"] == 2
    assert node.status()["changed_files"] == [str(node.config), str(env), str(local)]
    local.unlink()
    assert node.client.reload()["code"] == 0
    assert node.status()["changed_files"] == []
    assert node.log("app").split() == ["old", "old", "new"]


def test_a_disk_that_hangs_holds_one_thread_and_no_status(monkeypatch):
    answers, looks = threading.Event(), []

    def changed(config, then):
        looks.append(config)
        answers.wait(20)
        return [config]

    async def ask():
        launch = types.SimpleNamespace(invocation=Invocation("n", "/c", "/", {}))
        state = types.SimpleNamespace(launch=launch, sources=Sources("/", {}))
        node = types.SimpleNamespace(engine=types.SimpleNamespace(state=state))
        found = [await views.Views.changed_files(node) for _ in range(10)]
        answers.set()
        return found

    monkeypatch.setattr(files, "changed", changed)
    monkeypatch.setattr(views, "_CONFIG_TIMEOUT", 0.05)
    assert (asyncio.run(ask()), looks) == ([[]] * 10, ["/c"])


# A config behind a symlink


@pytest.fixture
def deploy(folder):
    """Writes a release, and points `current` at it."""

    def deploy(number, more=""):
        release = folder / "releases" / str(number)
        release.mkdir(parents=True)
        (release / "app.sh").write_text(f"echo {number}; exec sleep 300")
        (release / "nodectl.toml").write_text(f'[services.app]\ncommand = "sh app.sh"\n{more}')
        (folder / "next").symlink_to(release)
        return (folder / "next").rename(folder / "current")

    return deploy


@pytest.mark.slow
def test_a_node_that_was_started_inside_a_link_follows_it_on_reload(node, deploy):
    current = deploy(1)
    inside = {"cwd": current, "env": node.env | {"PWD": str(current)}}
    node("start", **inside)
    deploy(2)
    assert node.client.restart()["changed_files"] == [f"{current}/nodectl.toml"]
    assert node("start", **inside).stderr == "nodectl: default is already running\n"
    said = node("reload", "-c", "nodectl.toml", **inside)
    assert (said.stdout.split(), said.stderr) == (["restart", "app", "directory", "reloaded"], "")
    assert node.log("app").split() == ["1", "1", "2"]
    assert node.status()["changed_files"] == []


def test_reload_names_what_still_runs_where_a_link_used_to_lead(node, deploy):
    elsewhere = f"[services.other]\ncommand = {SLEEP}\ndirectory = '/'"
    node("start", "-c", deploy(1, elsewhere) / "nodectl.toml")
    deploy(2, elsewhere)
    [warning] = node.client.reload()["warnings"]
    assert warning.endswith("still running in the old folder: app (`nodectl restart app`)")
    assert "changed_files" not in node.client.restart("app")
    assert node.log("app").split() == ["1", "2"]
    deploy(3, elsewhere)
    node.client.restart("app")
    assert "warnings" not in node.client.reload()


@pytest.mark.parametrize("typed", [(), ("--head",)])
def test_a_moved_link_leaves_ray_as_it_is_and_paths_count_from_the_real_folder(deploy, typed):
    more = 'env_file = "../shared.env"\n[ray]'
    current = deploy(1, more)
    (current.resolve().parent / "shared.env").write_text("A=1")
    cwd, env = str(current.resolve()), {"PWD": str(current)}
    config, link = files.as_reached(f"{cwd}/nodectl.toml", cwd, env)
    invocation = Invocation("n", config, cwd, env, typed, link=link)
    ray, app = load.load(invocation).spec.services
    assert (ray.directory, app.directory, app.env["A"]) == (str(current), cwd, "1")
    deploy(2, more)
    new_ray, new_app = load.load(invocation).spec.services
    assert (new_ray, new_app.directory) == (ray, str(current.resolve()))


def test_only_a_true_pwd_is_followed(folder, deploy, monkeypatch):
    current = deploy(1)
    real = current.resolve()
    (real / "sub").mkdir()
    monkeypatch.chdir(real)
    config, beside = f"{real}/nodectl.toml", f"{real.parent}/nodectl.toml"
    followed = f"{current}/nodectl.toml", str(current)
    assert files.as_reached(config, f"{real}/sub", {"PWD": f"{current}/sub"}) == followed
    assert files.as_reached(beside, str(real), {"PWD": str(current)}) == (beside, None)
    for pwd in ("", ".", str(folder), str(real), "/proc/self/cwd"):
        assert files.as_reached(config, str(real), {"PWD": pwd}) == (config, None)
