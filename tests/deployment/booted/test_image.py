"""What config/Dockerfile makes of a Python like that of rayproject/ray. See tools/make-image."""

import json
import subprocess

import rays
from harness import ROOT, open_up

HOME = ROOT / ".venv-image"
TASK = """
import ray, sys
ray.init("auto", logging_level="ERROR")
print(*ray.get(ray.remote(lambda: sys.version_info[:2]).remote()))
"""


def test_ray_start_runs_the_images_own_ray_under_nodectl(nodes, folder):
    open_up(HOME)
    image = json.loads((HOME / "environment.json").read_text())
    node = nodes(env={"PATH": image["PATH"]}, uid=1000, program=f"{HOME}/nodectl/bin/nodectl")

    def in_image(*argv, env=node.env):
        user = {"user": 1000, "group": 1000, "extra_groups": []}
        return subprocess.check_output(argv, env=env, cwd=folder, text=True, timeout=150, **user)

    for shell in ("-c", "-lc"):
        found = in_image("bash", shell, "type -p ray python", env=image).split()
        assert found == [f"{HOME}/nodectl/bin/ray", f"{HOME}/anaconda3/bin/python"]
    in_image("ray", "start", "--head", *rays.SMALL_HEAD)
    assert "READY" in in_image("nodectl", "status")
    assert in_image("python", "-c", TASK).split() == ["3", "10"]
    monitor = next(p["pid"] for p in node.json("ps") if p["role"] == "log-monitor")
    assert "log_monitor.py" in str(node.json("stack", "--pid", monitor)[0]["stacks"])
    assert "no process is left" in in_image("ray", "stop")
