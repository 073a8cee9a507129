"""`nodectl shim`, with a stand-in for Ray. `booted/` has Ray's own tools."""

import os
import signal
import subprocess

import pytest

from harness import SLEEP, running
from nodectl.config import load
from nodectl.config.table import ConfigError
from nodectl.core.spec import Invocation

AWAY = "--address=127.0.0.1:9"


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def ray(nodes, folder):
    """Calls `ray`, with the shim first on PATH and a stand-in behind it."""
    shim = folder / "the shim's $HOME"
    nodes()("shim", shim)
    script(folder / "real/ray", 'printf "[%s]" "$@"; cat; echo aside >&2; exit 7')
    path = f"{shim}:{shim}:{folder}/real:/usr/bin:/bin"
    return nodes(program="ray", env={"PATH": path, "NODECTL_NAME": None})


def names_running(node):
    return [one["name"] for one in node.json("list") if one["status"]]


@pytest.mark.parametrize(
    "words", [(), ("job", "submit", "--", "a b", "", "$x", "start"), ("start", "--help")], ids=str
)
def test_all_else_is_the_real_ray(ray, words):
    done = ray(*words, input="text", code=7)
    assert done.stdout == "".join(f"[{word}]" for word in words or [""]) + "text"
    assert done.stderr == "aside\n"


def test_a_signal_reaches_the_real_ray(ray, folder):
    script(folder / "real/ray", "echo up; exec sleep 300")
    child = ray.spawn("status")
    assert child.stdout.readline() == "up\n"
    child.terminate()
    assert child.wait(20) == -signal.SIGTERM


def test_a_wrapper_that_finds_the_shim_again_does_not_loop(ray, folder):
    script(
        folder / "wrapper/ray",
        f'echo >>{folder}/calls; test "$(wc -l <{folder}/calls)" -lt 5 && ray "$@"',
    )
    ray.env["PATH"] = ray.env["PATH"].replace(f"{folder}/real", f"{folder}/wrapper:{folder}/real")
    assert ray("status", code=7).stdout == "[status]"
    assert (folder / "calls").read_text() == "\n"


def test_only_a_shim_is_overwritten(node, folder):
    assert "export PATH=" in node("shim", "bin").stdout
    node("shim", "bin")
    assert "DIR is empty" in node("shim", "", code=2).stderr
    script(folder / "real/ray", "mine")
    (folder / "link").mkdir()
    (folder / "link/ray").symlink_to(folder / "nowhere")
    for taken in ("real", "link"):
        assert "did not write it" in node("shim", taken, code=1).stderr
    assert (folder / "real/ray").read_text().endswith("mine\n")
    assert not (folder / "nowhere").exists()
    assert [path.name for path in (folder / "bin").iterdir()] == ["ray"]


@pytest.mark.parametrize("config", ["", 'ray.executable = ["env", "ray"]'], ids=["found", "shim"])
def test_the_node_runs_the_ray_behind_the_shim(ray, folder, config):
    script(folder / "real/ray", f'echo "$@" >>{folder}/calls; exit 1')
    if config:
        ray.configure(config)
    ray.env["RAY_AUTH_MODE"] = "disabled"
    assert "`ray start`" in ray("--logging-level", "info", "start", "--head", code=1).stderr
    (call,) = (folder / "calls").read_text().splitlines()
    assert call.startswith("start --head")


def test_starts_at_one_moment_each_add_a_node_and_stop_takes_only_those(ray, node, nodes, folder):
    nodes("mine").start(one=SLEEP)
    ray.configure(one=SLEEP)
    for starting in [ray.spawn("start", AWAY, "--no-wait") for _ in range(3)]:
        assert starting.wait(60) == 0, starting.communicate()
    assert names_running(node) == ["default", "mine", "ray-2", "ray-3"]
    services = {one["name"]: len(one["status"]["services"]) for one in node.json("list")}
    assert (services["default"], services["ray-2"]) == (2, 1)
    ray("stop", "--grace-period", "16", "--log-style=record")
    assert names_running(node) == ["mine"]


def test_a_start_that_times_out_leaves_no_node(ray, node):
    ray("start", AWAY, "--timeout=0.2", code=1)
    assert names_running(node) == []


@pytest.mark.parametrize("name", ["", "mine"])
def test_ray_start_does_not_run_a_config_that_another_user_left(ray, node, nobody, folder, name):
    config = folder / "nodectl.toml"
    config.write_text('services.one.command = ["sleep", "300"]')
    os.chown(config, nobody, nobody)
    ray.env |= {"NODECTL_NAME": name, "NODECTL_CONFIG": ""}
    assert f"{config} is nobody's" in ray("start", AWAY, "--no-wait", code=2).stderr
    assert names_running(node) == []
    ray.env["NODECTL_CONFIG"] = str(config)
    ray("start", AWAY, "--no-wait")
    ray("stop")


# --address=auto


def joined(folder, **env):
    env |= {"RAY_TMPDIR": str(folder)}
    typed = Invocation("n", None, "/", env, ray_words=("--address", "auto"))
    spec = load.load(typed).spec.services[0]
    assert spec.ray.args == (f"--address={spec.ray.address}",)
    return spec.ray.address


def test_auto_takes_the_address_that_ray_would(folder):
    with pytest.raises(ConfigError, match='"auto" finds no cluster'):
        joined(folder)
    (folder / "ray").mkdir()
    (folder / "ray/ray_current_cluster").write_text("latest:1")
    assert joined(folder) == joined(folder, RAY_ADDRESS="auto") == "latest:1"
    assert joined(folder, RAY_ADDRESS="given:2") == "given:2"

    script(folder / "raylet", "echo up; read line")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(folder / "raylet", "--gcs-address=only:3", **pipes) as first:
        first.stdout.readline()
        assert joined(folder) == "only:3"
        with running(folder / "raylet", "--gcs-address=second:4", **pipes) as second:
            second.stdout.readline()
            assert joined(folder) == "latest:1"
