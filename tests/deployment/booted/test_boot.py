"""The machine's units under a system's systemd, from boot to power-off."""

import json
import subprocess

import pytest

from containers import IMAGE, SHARED, SMALL, write
from harness import BIN, NOBODY, NODECTL, holds_for, toml

RAY_USER = 1000
SECRET = "hunter2"


@pytest.fixture
def boot(containers, folder):
    """Boots a machine. /etc, /var/lib and the journal last from one boot to the next."""
    subprocess.run(["cp", "-a", IMAGE / "etc", folder], check=True)
    binds = [(folder / "etc", "/etc"), (folder / "lib", "/var/lib")]
    binds += [(folder / "journal", "/var/log/journal")]
    for name in ("lib", "journal"):
        (folder / name).mkdir()

    def boot():
        machine = containers("/sbin/init", cgroupfs="rw", binds=binds)
        machine.wait_for(
            lambda: not machine.exec("systemctl", "is-active", "dbus", code=None).returncode
        )
        return machine

    return boot


def power_off(machine):
    machine.exec("systemctl", "poweroff", "--no-block", code=None)


def journal(folder, *options):
    argv = ["journalctl", f"--directory={folder}/journal", "--identifier=nodectl", "--output=cat"]
    done = subprocess.run([*argv, *options], capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


def unit_state(machine):
    return machine.exec("systemctl", "is-active", "nodectl", code=None).stdout.strip()


def test_an_enabled_node_starts_at_boot_and_a_power_off_drains_its_task(boot, folder):
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    ray = {"head": True, "args": [*SMALL, "--include-dashboard=false"], "env": env}
    ray["stop"] = {"drain_timeout": 120}
    write(folder / "etc/nodectl/nodectl.toml", f"ray = {toml(ray)}")
    machine = boot()
    machine.exec("nodectl", "systemd", "install", "--run-as", "ray")
    machine.exec("systemctl", "enable", "nodectl")
    assert unit_state(machine) == "inactive"
    power_off(machine)
    machine.ends_with(0)

    machine = boot()
    machine.wait_for(lambda: unit_state(machine) == "active")
    assert machine.status()["containment"] == "cgroup"
    assert machine.exec("ps", "-C", "raylet", "-o", "user=").stdout == "ray\n"
    seen = machine.exec("nodectl", "status", uid=NOBODY).stdout
    assert "head 127.0.0.1:6379 · raylet ok" in seen
    machine.begin_task(uid=RAY_USER)
    power_off(machine)
    machine.wait_for(lambda: "ray: draining" in journal(folder))
    holds_for(lambda: machine.process.poll() is None, 1)
    (folder / "go").touch()
    machine.ends_with(0)
    assert (folder / "finished").exists()
    assert "no process is left" in journal(folder)[-1]


CONFIG = f"""
[services.api]
command = ["sh", "-c", "echo serving; sleep 300", "{SECRET}"]

[services.extra]
command = ["/no/{SECRET}"]
required = false
restart = "never"
"""


def test_other_users_may_read_the_status_and_are_told_whose_node_it_is(boot, folder):
    write(folder / "etc/nodectl/nodectl.toml", CONFIG)
    machine = boot()
    machine.exec("nodectl", "systemd", "install")
    machine.exec("nodectl", "start")
    machine.wait_for(lambda: SECRET in str(machine.status()))

    full, public = machine.status(), machine.status(uid=NOBODY)
    assert public.keys() == full.keys()
    assert (public["ready"], public["degraded"]) == (True, True)
    assert [service["state"] for service in public["services"]] == ["running", "failed"]
    assert SECRET not in str(public)
    assert "This node is root's" in machine.exec("nodectl", "status", uid=NOBODY).stdout
    client = "from nodectl.client import Client; print(Client().status()['ready'])"
    assert machine.exec(BIN / "python", "-c", client, uid=NOBODY).stdout == "True\n"
    (listed,) = json.loads(machine.exec("nodectl", "list", "--json", uid=NOBODY).stdout)
    assert (listed["name"], listed["state"], listed["owner"]) == ("default", "degraded", "root")

    for command in ("stop", "why"):
        (line,) = machine.exec("nodectl", command, uid=NOBODY, code=1).stderr.splitlines()
        assert "only root may use /var/lib/nodectl/default" in line
    assert unit_state(machine) == "active"

    machine.wait_for(lambda: "api | serving" in journal(folder))
    assert "api: ready" in journal(folder)
    warnings = journal(folder, "--priority=warning")
    assert warnings
    assert all(line.startswith("extra: ") for line in warnings), warnings
    assert journal(folder, "--priority=err") == ["extra: will not be restarted"]

    machine.exec("nodectl", "stop")
    machine.exec("nodectl", "status", uid=NOBODY, code=3)
    write(folder / "etc/nodectl/nodectl.toml", "not toml")
    machine.exec("nodectl", "start", code=2)
    machine.wait_for(lambda: "is not valid TOML" in journal(folder, "--priority=err")[-1])


def test_a_node_that_runs_as_a_user_is_theirs_and_roots(boot, folder):
    config = folder / "etc/nodectl/nodectl.toml"
    # doctor runs Ray's `executable`, which here says who ran it.
    write(folder / "whoami", f"#!/bin/sh\nid -un >>{SHARED}/ran-as\nexit 1\n", 0o755)
    ray = {"address": "127.0.0.1:9", "executable": [f"{SHARED}/whoami"], "required": False}
    write(config, f"ray = {toml(ray)}\n{CONFIG}", 0o600)
    machine = boot()
    install = ["nodectl", "systemd", "install", "--force"]
    assert "ray cannot read /etc/nodectl" in machine.exec(*install, "--run-as=ray", code=2).stderr
    config.chmod(0o644)
    machine.exec(*install, "--run-as=ray")
    assert "is ray's, and the node is to run as root" in machine.exec(*install, code=1).stderr

    assert "use sudo" in machine.exec("nodectl", "start", uid=RAY_USER, code=1).stderr
    machine.exec("nodectl", "start")
    assert machine.exec("ps", "-C", "sleep", "-o", "user=").stdout == "ray\n"
    machine.exec("systemctl", "reload", "nodectl")
    machine.exec("nodectl", "restart", "api", uid=RAY_USER)
    assert "only ray and root" in machine.exec("nodectl", "logs", uid=NOBODY, code=1).stderr
    machine.exec("nodectl", "doctor", code=1)
    assert (folder / "ran-as").read_text() == "ray\n"

    assert machine.exec("nodectl", "stop", uid=RAY_USER).stderr == ""
    assert unit_state(machine) == "inactive"
    machine.exec("nodectl", "start")
    machine.exec("nodectl", "stop")
    assert unit_state(machine) == "inactive"

    # The record of its unit is the user's to write, so root does not act on one of another user.
    record = folder / "lib/nodectl/default/unit.json"
    record.write_text(json.dumps({"format": 1, "name": "dbus.service", "user": False}))
    machine.exec(NODECTL, "stop")
    machine.exec("systemctl", "is-active", "dbus")
