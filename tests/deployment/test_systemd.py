"""Nodes under a real systemd: a user's manager, in namespaces of its own."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import installs
from harness import (
    BIN,
    NODECTL,
    ROOT,
    SLEEP,
    TOOLS,
    Node,
    cgroup_trouble,
    holds_for,
    python,
    shell,
    strangers,
    wait_for,
)
from nodectl import __version__
from nodectl.client import NotRunningError
from nodectl.control import unit
from nodectl.linux import systemd

pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")

ODD = """é 50%n $HOME ${x} "a" 'b' \\c=;"""
ALWAYS = "Restart=always\nRestartSec=200ms"


def when_there(path):
    """A script that waits, for a minute at most, until the test makes this file."""
    return f"for i in $(seq 600); do test -e {path} && exit; sleep 0.1; done; exit 1"


class Managed(Node):
    """A node whose commands run beside the manager. The PIDs that it reports are from in there."""

    def __init__(self, folder, inside, uid):
        runtime = f"/run/user/{uid}"
        env = {"XDG_RUNTIME_DIR": runtime, "HOME": f"{runtime}/home"}
        super().__init__(folder, "default", env=env)
        self.unit = "nodectl.service"
        self.root = Path(f"/proc/{inside}/root")
        self.units = self.root / f"run/user/{uid}/units"
        self.as_root = ["nsenter", f"--target={inside}", "--pid", "--mount", "--net"]
        self.as_root += ["--uts", f"--wdns={folder}"]
        self.as_user = [*self.as_root, f"--setuid={uid}", f"--setgid={uid}"]
        self.journal = folder / "journal"
        self.amend(f"StandardOutput=append:{self.journal}", "service")

    def spawn(self, *words, under=None, **options):
        return super().spawn(*words, under=under or self.as_user, **options)

    def run(self, *argv, check=True):
        done = subprocess.run(
            [*self.as_user, *map(str, argv)],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=150,
            check=False,
        )
        assert not (check and done.returncode), f"{argv}: {done.stderr}{self.own_log()}"
        return done

    def amend(self, settings, unit=None):
        drop_ins = self.units / f"{unit or self.unit}.d"
        drop_ins.mkdir(exist_ok=True)
        (drop_ins / "test.conf").write_text(f"[Service]\n{settings}\n")

    def install(self, settings="", **tables):
        self.configure(**tables)
        self.amend(settings)
        self("systemd", "install", "--user")

    def systemctl(self, *words, check=True):
        return self.run("systemctl", "--user", *words, self.unit, check=check)

    def show(self, name):
        return self.systemctl("show", "--value", f"--property={name}").stdout.strip()

    def await_unit(self, name, value):
        wait_for(lambda: self.show(name) == value, 60, lambda: (self.show(name), self.own_log()))

    def is_up(self):
        try:
            return self.status()["running"]
        except NotRunningError:
            return False

    def starts(self):
        return sum("started the node" in event["message"] for event in self.events("node"))

    def assert_stopped(self, result="success"):
        assert (self.show("SubState"), self.show("Result")) == ("dead", result), self.own_log()
        assert not list((self.root / "sys/fs/cgroup/manager").rglob("nodectl*.service"))
        assert not self.is_up()

    def own_log(self):
        return self.journal.read_text(errors="replace") if self.journal.exists() else ""


def running(command):
    return [pid for pid, argv in strangers().items() if argv == command]


@pytest.fixture
def managed(folder, nobody):
    if trouble := cgroup_trouble():
        pytest.skip(trouble)
    before = set(strangers())
    argv = [TOOLS / "with-systemd", "sh", "-c", "echo up; exec cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/") as manager:
        assert manager.stdout.readline() == b"up\n"
        below = psutil.Process(manager.pid).children(recursive=True)
        node = Managed(folder, next(p.pid for p in below if p.name() == "systemd"), nobody)
        yield node
        for child in node._children:
            with child:
                child.kill()
    wait_for(lambda: set(strangers()) <= before, describe=strangers)
    assert "Traceback" not in node.own_log(), node.own_log()


# Running


def test_a_unit_from_start_to_stop(managed, folder):
    node, gate = managed, folder / "gate"
    api = {"command": SLEEP, "ready": {"exec": ["test", "-e", gate], "interval": 0.1}}
    node.install(api=api)
    node.systemctl("start", "--no-block")
    wait_for(lambda: node.show("StatusText").startswith("api"), 60, node.own_log)
    assert node.show("ActiveState") == "activating"
    gate.touch()
    node.systemctl("start")
    node.await_unit("StatusText", "ready")
    status, pid = node.status(), node.service("api")["pid"]
    assert status["containment"] == "cgroup"
    assert status["pids"]["launcher"] == int(node.show("MainPID"))
    assert "NOTIFY_SOCKET" not in psutil.Process(*running(SLEEP)).environ()

    node.configure(api=api, extra={"command": ["false"], "required": False, "restart": "never"})
    node.systemctl("reload")
    wait_for(lambda: node.show("StatusText").startswith("degraded: extra"))
    node.configure("not toml")
    assert node.systemctl("reload", check=False).returncode
    assert node.show("ActiveState") == "active"

    node.run("kill", "-KILL", status["pids"]["daemon"])
    wait_for(lambda: node.status()["pids"]["daemon"] != status["pids"]["daemon"])
    assert node.wait("api", ready=True, restarts=0)["pid"] == pid
    assert node.show("NRestarts") == "0"

    node.systemctl("stop")
    node.assert_stopped()


@pytest.mark.slow
def test_an_upgrade_from_the_last_release_keeps_the_unit_running(release, managed):
    node = managed
    node.program = release
    node.install("WatchdogSec=5", api=SLEEP)
    node.systemctl("start")
    main, leaders = node.show("MainPID"), running(SLEEP)
    assert node.status()["version"] == installs.TAKEN_OVER
    node.program = NODECTL
    node("upgrade")
    assert node.status()["version"] == __version__
    fed = node.show("WatchdogTimestampMonotonic")
    wait_for(lambda: node.show("WatchdogTimestampMonotonic") != fed)
    node.configure(api=SLEEP, extra={"command": ["false"], "required": False, "restart": "never"})
    node.systemctl("reload")  # The unit still names the release's command.
    wait_for(lambda: node.show("StatusText").startswith("degraded: extra"))
    assert (node.show("MainPID"), node.show("NRestarts"), running(SLEEP)) == (main, "0", leaders)
    node.systemctl("stop")
    node.assert_stopped()


def test_any_status_is_one_line_of_utf_8(monkeypatch):
    listener, address = systemd.listen(os.geteuid())
    with listener:
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        systemd.tell_systemd("STATUS=api: \udcff\0\nREADY=1")
        assert listener.recv(100) == b"STATUS=api: ? READY=1"


@pytest.mark.slow
def test_the_watchdog_is_fed_and_timeouts_are_extended(managed, folder):
    node = managed
    node.install(
        "TimeoutStartSec=6\nTimeoutStopSec=2\nWatchdogSec=2\nRestart=no",
        setup={**shell(when_there(folder / "started")), "type": "oneshot"},
        api={"command": SLEEP, "stop": {"drain": ["sh", "-c", when_there(folder / "drained")]}},
    )
    node.systemctl("start", "--no-block")
    node.await_unit("SubState", "start")
    holds_for(lambda: node.show("SubState") == "start", 6.5)
    (folder / "started").touch()
    node.await_unit("SubState", "running")
    fed = set()
    wait_for(lambda: fed.add(node.show("WatchdogTimestampMonotonic")) or len(fed) > 2)
    node.systemctl("stop", "--no-block")
    node.wait("api", state="draining")
    holds_for(lambda: node.service("api")["state"] == "draining", 3)
    (folder / "drained").touch()
    node.systemctl("stop")
    node.assert_stopped()


def test_waiting_for_a_head_does_not_hold_up_the_boot(managed):
    node = managed
    node.install(ray={"address": "127.0.0.1:9"}, api={"command": SLEEP, "after": ["ray"]})
    node.systemctl("start")
    assert not node.status()["ready"]
    wait_for(lambda: "127.0.0.1:9" in node.service("ray")["detail"])
    wait_for(lambda: node.show("StatusText").startswith("ray is not ready"))
    node.systemctl("stop")
    node.assert_stopped()


def test_a_killed_launcher_is_restarted_with_no_duplicate(managed):
    node = managed
    node.install("RestartSec=200ms", api=shell("setsid sleep 300 & exec sleep 301"))
    node.systemctl("start")
    old = wait_for(lambda: running(SLEEP))
    node.systemctl("kill", "--kill-who=main", "--signal=KILL")
    node.await_unit("NRestarts", "1")
    node.await_unit("SubState", "running")
    new = wait_for(lambda: running(SLEEP))
    assert len(new) == 1
    assert new != old
    assert node.status()["containment"] == "cgroup"
    node("stop")
    node.assert_stopped()


@pytest.mark.ray
def test_ray_is_ready_reloaded_and_drained(managed, folder):
    node = managed
    quiet = {key: value for key, value in os.environ.items() if key.startswith("RAY_")}
    ray = {
        "head": True,
        "args": ["--num-cpus=1", "--include-dashboard=false", "--object-store-memory=100000000"],
        "env": quiet | {"RAY_TMPDIR": str(folder)},
        "stop": {"drain_timeout": 120},
    }
    node.install(ray=ray)
    node.systemctl("start")
    status, raylet = node.status(), node.service("ray")["pid"]
    assert status["ready"]
    task = f"touch {folder}/began; ({when_there(folder / 'go')}) && touch {folder}/finished"
    code = (
        f"import os, ray; ray.init({status['ray']['address']!r});"
        f" ray.get(ray.remote(lambda: os.system({task!r})).remote())"
    )
    node._children.append(
        driver := subprocess.Popen([*node.as_user, sys.executable, "-c", code], env=node.env)
    )
    node.configure(ray=ray, api=SLEEP)
    node.systemctl("reload")
    assert node.service("api")["ready"]
    node.run("kill", "-KILL", status["pids"]["daemon"])
    wait_for(lambda: node.status()["pids"]["daemon"] != status["pids"]["daemon"])
    assert node.wait("ray", ready=True, restarts=0)["pid"] == raylet

    wait_for(lambda: (folder / "began").exists() or driver.poll() is not None, 90)
    node.systemctl("stop", "--no-block")
    node.wait("ray", state="draining")
    holds_for(lambda: node.service("ray")["state"] == "draining", 1)
    (folder / "go").touch()
    node.systemctl("stop")
    assert (folder / "finished").exists()
    node.assert_stopped()


# `nodectl start` and `nodectl stop`


def test_start_and_stop_go_through_systemd(managed, folder):
    node = managed
    node.install(ALWAYS, api=SLEEP)
    node("start")
    assert node.show("ActiveState") == "active"
    assert node.status()["pids"]["launcher"] == int(node.show("MainPID"))
    node("start")
    assert "already running" in node("run", code=2).stderr
    assert len(running(SLEEP)) == 1

    node("stop", "--reason", "repairs")
    node.assert_stopped()
    assert "repairs" in node("why").stdout

    assert "takes no flags" in node("start", "--head", code=2).stderr
    other = shutil.copy(node.config, folder / "other.toml")
    assert str(node.config) in node("start", "-c", other, code=2).stderr
    node("start", "--no-wait")
    node.await_unit("SubState", "running")
    node("stop", "--force")
    node.assert_stopped()
    assert node.starts() == 2


@pytest.mark.parametrize("caller", ["cron", "root"])
def test_stop_finds_a_users_systemd_from_outside_a_login(managed, caller):
    node = managed
    node.install(ALWAYS, api=SLEEP)
    node.systemctl("start")
    env = {key: value for key, value in node.env.items() if key != "XDG_RUNTIME_DIR"}
    node("stop", env=env, under=node.as_root if caller == "root" else None)
    node.assert_stopped()


def test_a_longer_grace_period_outlasts_systemds_signal(managed, folder):
    node = managed
    drain = ["sh", "-c", when_there(folder / "drained")]
    node.install(ALWAYS, api={"command": SLEEP, "stop": {"drain": drain, "drain_timeout": 0.2}})
    node.systemctl("start")
    stop = node.spawn("stop", "--grace-period=90s")
    node.await_unit("ActiveState", "deactivating")
    holds_for(lambda: node.service("api")["state"] == "draining", 1)
    (folder / "drained").touch()
    assert stop.wait(60) == 0
    node.assert_stopped()


def test_stop_cancels_a_pending_restart(managed):
    node = managed
    node.install("RestartSec=100", api=SLEEP)
    node.systemctl("start")
    node.systemctl("kill", "--kill-who=main", "--signal=KILL")
    node.await_unit("SubState", "auto-restart")
    node("stop")
    assert node.show("SubState") in ("dead", "failed")
    assert not running(SLEEP)


CLIENT_STOP = """
from nodectl.client import Client, NotRunningError
try:
    print(Client().stop(reason="repairs")["message"])
except NotRunningError as error:
    print(type(error).__name__)
"""


@pytest.mark.parametrize("caller", ["owner", "root"])
def test_the_client_stops_through_systemd(managed, caller):
    node = managed
    node.install(ALWAYS, api=SLEEP)
    node.systemctl("start")
    argv = [*(node.as_root if caller == "root" else node.as_user), *python(CLIENT_STOP)]
    done = subprocess.run(argv, env=node.env, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("stopped: no process is left\n", "")
    node.assert_stopped()
    assert "repairs" in node("why").stdout
    assert node.starts() == 1


def test_the_client_cancels_the_pending_restart_of_a_node_that_is_down(managed):
    node = managed
    node.install("Restart=always\nRestartSec=100", api=SLEEP)
    node.systemctl("start")
    node.systemctl("kill", "--kill-who=main", "--signal=TERM")
    node.await_unit("SubState", "auto-restart")
    assert node.run(*python(CLIENT_STOP)).stdout == "NotRunningError\n"
    assert node.show("SubState") == "dead"


def test_a_failed_start_says_why_and_is_not_retried(managed):
    node = managed
    node.install(api=shell("echo no database; exit 3") | {"ready": {"notify": True}})
    assert "no database" in node("start", code=1).stderr
    assert node.show("SubState") in ("dead", "failed")
    node.configure("not toml")
    assert "journalctl --user -eu nodectl.service" in node("start", code=2).stderr
    assert node.show("SubState") in ("dead", "failed")


def test_a_start_that_times_out_keeps_trying(managed):
    node = managed
    node.install(api={"command": SLEEP, "ready": {"notify": True}})
    assert "still trying" in node("start", "--timeout=0.2", code=1).stderr
    assert node.show("SubState") == "start"
    node("stop")
    node.assert_stopped()


def test_a_stop_that_systemd_does_not_hear_of_is_not_undone_though_the_node_was_never_ready(
    managed,
):
    node = managed
    node.install(api={"command": SLEEP, "ready": {"notify": True}})
    node("start", "--no-wait")
    node.systemctl("kill", "--kill-who=main")
    node.await_unit("SubState", "dead")
    node.assert_stopped()


def test_a_unit_written_by_hand(managed):
    """Of Type=simple, and with `nodectl stop` where `ray stop` used to be."""
    node = managed
    node.configure(api=SLEEP)
    node.unit = "nodectl-mine.service"
    (node.units / node.unit).write_text(
        f"[Service]\nEnvironment=NODECTL_STATE_DIR={node.state.parent}\n{ALWAYS}\n"
        f"ExecStartPre={NODECTL} stop\nExecStart={NODECTL} run -c {node.config}\n"
        f"ExecStop={NODECTL} stop\nKillMode=mixed\nTimeoutSec=30\n"
    )
    node.systemctl("start")
    wait_for(node.is_up, 60)
    node.systemctl("stop")
    node.assert_stopped()
    node("start")
    assert node.status()["pids"]["launcher"] == int(node.show("MainPID"))
    node("stop")
    node.assert_stopped()


def test_a_unit_that_now_runs_another_node_is_left_alone(managed, folder):
    node, former = managed, ["--state-dir", folder / "former"]
    node.configure(api=SLEEP)
    node("systemd", "install", "--user", *former)
    assert "--force" in node("systemd", "install", "--user", code=1).stderr
    node("systemd", "install", "--user", "--force")
    node.systemctl("start")
    node("stop", *former)
    assert node.show("SubState") == "running"


# The units


def installation_in(path):
    """A virtual environment there that sees our packages. Return its interpreter."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    (packages,) = path.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    return path / "bin" / "python"


def verify(*units, user=False):
    argv = ["systemd-analyze", "verify", "--man=no", *(["--user"] if user else []), *units]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("venv", "data"), [("é 50%n", ODD), (ODD, "a\tb")], ids=["spaces", "quotes"]
)
def test_odd_paths_run(managed, folder, venv, data):
    node, place = managed, folder / data
    place.mkdir()
    place.chmod(0o777)
    program = installation_in(folder / venv)
    node.config = place / "my.toml"
    node.env |= {"NODECTL_STATE_DIR": str(place / "state"), "NODECTL_NAME": "gpu-1"}
    node.name, node.unit = "gpu-1", "nodectl@gpu-1.service"
    node.configure(api=SLEEP)
    printed = node.run(program, "-m", "nodectl", "systemd", "print", "--user").stdout
    node.run(program, "-m", "nodectl", "systemd", "install", "--user")
    installed = node.root / node.env["HOME"][1:] / ".config/systemd/user" / node.unit
    assert installed.read_text() == printed
    verify(shutil.copy(installed, folder), user=True)
    node("start", "--no-wait")
    node.await_unit("SubState", "running")
    assert node.status()["config"] == str(node.config)
    assert psutil.Process(*running(SLEEP)).environ()["PATH"].startswith(f"{program.parent}:")
    node.systemctl("reload")
    node.systemctl("stop")
    node.assert_stopped()


def test_a_path_that_systemd_cannot_show_is_refused(node):
    assert "not UTF-8" in node("systemd", "print", "--state-dir=/\udcff", code=2).stderr


@pytest.mark.parametrize(("host", "written"), [("a.example", "%H"), ("(none)", '(none)"')])
def test_a_users_unit_keeps_state_by_host(managed, host, written):
    node = managed
    rename = python(f"import socket; socket.sethostname({host!r})")
    subprocess.run([*node.as_root, *rename], check=True)
    del node.env["NODECTL_STATE_DIR"]
    node.install(api=SLEEP)
    assert f"/.local/state/nodectl/{written}\n" in node("systemd", "print", "--user").stdout
    assert node.json("start")["pids"]["launcher"] == int(node.show("MainPID"))


def test_install_for_the_machine(node, folder, nobody):
    etc = folder / "etc"
    etc.mkdir()
    private = f'mount -t tmpfs tmpfs /run && mount --bind {etc} /etc && exec "$@"'
    under = ["unshare", "--mount", "sh", "-c", private, "sh"]
    assert "enable --now nodectl.service" in node("systemd", "install", under=under).stdout
    node("systemd", "install", "--name=gpu", under=under)
    assert (etc / "nodectl/nodectl.toml").read_text() == unit.CONFIG
    units = etc / "systemd/system"
    assert "--config /etc/nodectl/gpu.toml" in (units / "nodectl@gpu.service").read_text()
    verify(*units.iterdir())

    (etc / "nodectl/gpu.toml").write_text("not toml")
    assert "gpu.toml" in node("systemd", "install", "--name=gpu", under=under, code=2).stderr
    under += ["setpriv", f"--reuid={nobody}"]
    assert "only root" in node("systemd", "install", "--name=x", under=under, code=1).stderr


def test_run_as_takes_a_user_who_exists_and_a_unit_of_the_machine(node):
    assert "\nUser=nobody\n" in node("systemd", "print", "--run-as=65534").stdout
    assert "no user" in node("systemd", "print", "--run-as=x\nUser=root", code=2).stderr
    assert "--user" in node("systemd", "print", "--run-as=nobody", "--user", code=2).stderr


def test_the_shipped_units_are_generated_and_valid(node, folder):
    shipped = ROOT / "systemd"
    assert {file.name: file.read_text() for file in shipped.iterdir()} == unit.shipped()
    node("check", "-c", shipped / "nodectl.toml")
    (folder / "bin").mkdir()
    (folder / "bin/nodectl").symlink_to(BIN / "nodectl")
    script = 'mount --bind "$0" /usr/local/bin && exec systemd-analyze verify --man=no "$@"'
    argv = ["unshare", "--mount", "sh", "-c", script, folder / "bin", *shipped.glob("*.service")]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
