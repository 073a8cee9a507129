import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import installs
from harness import NOBODY, TOOLS, Node, cgroup_trouble, is_real_root, open_up, strangers, wait_for


def pytest_configure(config):
    """Start again in namespaces of our own, where every process is one that a test began."""
    if not os.environ.get("ISOLATED"):
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        isolate = str(TOOLS / "isolate")
        os.execv(isolate, [isolate, sys.executable, "-m", "pytest", *config.invocation_params.args])


def pytest_runtestloop(session):
    """Share the test files with the other runs that `tools/side-by-side` has started.

    pytest-xdist cannot do this, since each run needs namespaces of its own.
    """
    if not (claims := os.environ.get("TEST_CLAIMS")) or session.testsfailed:
        return None
    for path, group in itertools.groupby(session.items, lambda item: item.path):
        try:
            Path(claims, path.name).touch(exist_ok=False)
        except FileExistsError:
            continue
        for item, following in itertools.pairwise([*group, None]):
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI skips nothing: {report.longrepr[2]}"
    return report


@pytest.fixture
def folder():
    """Not tmp_path: other users must get in, and Ray's socket paths must stay short."""
    path = Path(tempfile.mkdtemp(prefix="t", dir="/tmp"))
    path.chmod(0o777)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def nodes(folder):
    """Makes nodes. Afterwards each must stop, and leave no process, cgroup or traceback."""
    made = []
    before, descriptors = set(strangers()), set(os.listdir("/proc/self/fd"))

    def make(name="default", **options):
        made.append(Node(folder, name, **options))
        return made[-1]

    yield make
    try:
        for node in reversed(made):
            node.tear_down()
        wait_for(lambda: set(strangers()) <= before, 5, strangers)
    finally:
        for pid in set(strangers()) - before:
            os.kill(pid, signal.SIGKILL)
    for node in made:
        assert "Traceback" not in node.own_log(), node.own_log()
        assert not node.cgroups()
    leaked = set(os.listdir("/proc/self/fd")) - descriptors
    assert not [fd for fd in leaked if str(folder) in os.path.realpath(f"/proc/self/fd/{fd}")]


@pytest.fixture
def node(nodes):
    return nodes()


@pytest.fixture(params=["keeper", "cgroup"])
def contained(request, nodes):
    """A node in each kind of containment."""
    if request.param == "cgroup" and (trouble := cgroup_trouble()):
        pytest.skip(trouble)
    return nodes(env={"NODECTL_CONTAINMENT": request.param})


@pytest.fixture(scope="session")
def installed():
    """Returns the path of a release's command, given its version."""

    @functools.cache
    def install(version):
        (folder := Path(scratch, version)).mkdir()
        return installs.install_release(folder, version)

    with tempfile.TemporaryDirectory(prefix="release", dir="/tmp") as scratch:
        os.chmod(scratch, 0o755)  # Other users run it too.
        yield install


@pytest.fixture(scope="session")
def release(installed):
    """The command of the release whose running nodes can be taken over."""
    return installed(installs.TAKEN_OVER)


@pytest.fixture(scope="session")
def nobody():
    """The id of an unprivileged user who can run this installation."""
    if not is_real_root():
        pytest.skip("only root can become another user")
    open_up(TOOLS, Path(sys.prefix), Path(sys.base_prefix))
    return NOBODY


@pytest.fixture
def outside_address():
    """Ray takes the source of the route to 8.8.8.8 for the machine's address. It sends nothing."""
    if not shutil.which("ip"):
        pytest.skip("ip is not installed")
    subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
    subprocess.run(["ip", "route", "add", "8.8.8.8", "dev", "lo", "src", "192.0.2.1"], check=True)
    yield
    subprocess.run(["ip", "address", "delete", "192.0.2.1/32", "dev", "lo"], check=True)
