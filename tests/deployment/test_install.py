"""Installed outside the checkout, and `make run`."""

import os
import shutil
import sys
import zipfile

import pytest

import rays
from harness import BIN, ROOT, Workload, strangers, wait_for
from installs import install, run

pytestmark = pytest.mark.slow


def checkout(folder):
    """A repository of the files as they are now, committed or not."""
    copy = folder / "checkout"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    run("git", "init", "--quiet", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m.", cwd=copy)
    return copy


def from_wheel(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, checkout(folder))
    [wheel] = folder.glob("*.whl")
    assert "nodectl/py.typed" in zipfile.ZipFile(wheel).namelist()
    return wheel


def from_git(folder):
    return f"git+file://{checkout(folder)}"


@pytest.mark.ray
@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_installation_does_its_job_and_has_nothing_named_supervisor(nodes, folder, source):
    site = install(folder, source(folder))
    shutil.rmtree(folder / "checkout")
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"nodectl", "libraries.pth"}

    node = nodes(program=folder / "venv/bin/nodectl", env={"PATH": os.defpath})
    said = node("start", code=2).stderr
    assert "Ray is not installed" in said
    assert "pip install 'ray[default]'" in said

    workload = Workload(folder, "double_fork")
    node.start(ray={"executable": [BIN / "ray"], "args": rays.SMALL_HEAD}, hard=workload.service)
    own = node.client.processes(own=True)[:2]
    assert all(process["command"].startswith(f"{folder}/venv/") for process in own)
    assert node.http("/metrics")[0] == 200
    wait_for(lambda: workload.reported("ready"))
    node("stop")
    assert not workload.is_alive()
    assert not strangers()


@pytest.mark.ray
def test_make_run_ends_with_a_node_that_ran_a_task(node):
    make = ["make", f"VENV={sys.prefix}", f"--old-file={sys.prefix}/installed"]
    said = run(*make, "run", cwd=ROOT, env=node.env)
    assert "A task ran on the node." in said
    assert "make stop" in said
    assert node.status()["ready"]
    assert "no process is left" in run(*make, "stop", cwd=ROOT, env=node.env)
