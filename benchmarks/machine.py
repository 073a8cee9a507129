"""What the figures were measured on."""

import os
import platform
import re
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil
from nodectl.linux import cgroups


def has_cgroups() -> bool:
    try:
        cgroups.own()
    except cgroups.CgroupError:
        return False
    return True


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    kernel = re.split(r"[^\d.]", platform.release())[0]
    hardware = [
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        f"Linux {kernel}",
        f"{'cgroup' if has_cgroups() else 'keeper'} containment",
    ]
    software = [
        f"Python {platform.python_version()}",
        *(f"{name} {version(name)}" for name in ("nodectl", "ray", "supervisor", "circus")),
        *([f"s6 {_s6_version()}"] if shutil.which("s6-svscan") else []),
    ]
    return f"{', '.join(hardware)}; {', '.join(software)}"


def _s6_version() -> str:
    """Its programs do not tell."""
    query = ["dpkg-query", "--show", "--showformat=${source:Upstream-Version}", "s6"]
    known = (
        shutil.which(query[0]) and subprocess.run(query, capture_output=True, check=False).stdout
    )
    return known.decode() if known else "(version unknown)"
