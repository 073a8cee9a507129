"""Installed outside the checkout, and `make run`.

There is no network here, so a new environment is given this one's libraries through a link
to each, which leaves out nodectl itself and whatever else a test wants absent.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import rays
from harness import BIN, ROOT, Workload, strangers, wait_for

pytestmark = pytest.mark.slow
LIBRARIES = Path(sysconfig.get_path("purelib"))


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def checkout(folder):
    """A repository of the files as they are now, committed or not."""
    copy = folder / "checkout"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    run("git", "init", "--quiet", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m.", cwd=copy)
    return copy


def install(folder, source):
    """Return the new environment's site-packages. It has no `ray` command."""
    venv.create(folder / "venv", symlinks=True)
    [site] = folder.glob("venv/lib/*/site-packages")
    (links := folder / "libraries").mkdir()
    for entry in LIBRARIES.iterdir():
        if "nodectl" not in entry.name and entry.suffix != ".pth":
            (links / entry.name).symlink_to(entry)
    (site / "libraries.pth").write_text(f"{links}\n")
    pip = [folder / "venv/bin/python", "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    run(*pip, source)
    return site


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
