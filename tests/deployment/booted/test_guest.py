"""Limits on memory, CPU and tasks, under User-Mode Linux."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, TOOLS

GUEST = Path(__file__).with_name("limits_guest.py")


@pytest.fixture(scope="module")
def guest_report(nobody):
    """One boot for all: a kernel of our own has the controllers, whatever this machine has."""
    if not shutil.which("linux.uml"):
        pytest.skip("needs Debian's user-mode-linux")
    env = ["env", "ISOLATED=1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"]
    options = ["-q", "-rA", "--color=no", "--assert=plain", "--tb=short", "-pno:cacheprovider"]
    argv = [TOOLS / "with-uml", *env, sys.executable, "-m", "pytest", *options, GUEST]
    return subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=False).stdout


@pytest.mark.parametrize("name", re.findall(r"(?m)^def (test_\w+)", GUEST.read_text()))
def test_in_a_guest(guest_report, name):
    outcomes = re.findall(rf"(?m)^([A-Z]+) \S+::{name}\b", guest_report)
    assert outcomes == ["PASSED"], guest_report
