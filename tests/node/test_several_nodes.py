"""Several nodes on one machine, those of other users, and users with no home."""

import os
import pwd
import subprocess

import pytest

from harness import SLEEP, is_alive, kill, running, strangers, wait_for
from nodectl.control import users
from nodectl.core.records import Component
from nodectl.host.folder import Folder
from nodectl.linux import procfs
from nodectl.ray.session import files

# It is not Ray, but looks like one of its workers.
LIKE_RAY = ["bash", "-c", "exec -a ray::IDLE sleep 300"]
NO_SUCH_USER = 1000680000


def test_list_shows_each_node_in_its_state(nodes):
    first, second, third, fourth = map(nodes, ["default", "gpu", "old", "orphaned"])
    assert first("list").stdout == "there is no node\n"
    first.start(one=SLEEP)
    second.configure(one={"command": SLEEP, "ready": {"notify": True}}, two=SLEEP)
    second("start", "--no-wait")
    second.wait("two", ready=True)
    for node in (third, fourth):
        node.start(one=SLEEP)
    third("stop")
    kill(*fourth.status()["pids"].values())
    listed = first.json("list")
    assert [(one["name"], one["state"]) for one in listed] == [
        *(("default", "ready"), ("gpu", "not ready")),
        *(("old", "not running"), ("orphaned", "unsupervised")),
    ]
    assert listed[0]["status"]["pids"] == first.status()["pids"]
    assert listed[2]["state_dir"] == str(third.state)
    assert "1/2 ready" in first("list").stdout.splitlines()[2]


def test_a_node_that_is_down_names_those_that_run(nodes):
    absent = nodes()
    assert absent("stop").stderr == ""
    for name in ("head", "worker"):
        nodes(name).start(one=SLEEP)
    for command, code in (("stop", 0), ("status", 3)):
        done = absent(command, code=code)
        assert "not running" in done.stdout
        assert "2 other nodes are running: --name head, --name worker" in done.stderr


def test_a_users_node_is_found_in_any_state_folder(nodes, nobody, folder):
    usual, elsewhere = nodes(uid=nobody, env={"NODECTL_STATE_DIR": None}), nodes("far", uid=nobody)
    elsewhere.start(one=SLEEP)
    nodes("roots").start(one=SLEEP)
    assert [one["name"] for one in usual.json("list") if str(folder) in one["state_dir"]] == ["far"]
    assert f"--name far --state-dir {folder}/state" in usual("status", code=3).stderr


def test_doctor_knows_a_siblings_ray_from_a_leftover(nodes):
    node, sibling = nodes(), nodes("gpu")
    node.configure(one=SLEEP)
    sibling.start(one=LIKE_RAY)

    def other_ray():
        return next(f for f in node.json("doctor", code=None) if f["check"] == "other ray")

    finding = wait_for(lambda: "gpu" in (found := other_ray())["found"] and found)
    assert (finding["level"], finding["fix"]) == ("ok", None)
    with running(*LIKE_RAY) as leftover:
        finding = wait_for(lambda: (found := other_ray())["level"] == "warning" and found)
        assert finding["found"] == f"pid {leftover.pid}, ray::IDLE 300"


def test_each_command_says_once_whose_node_it_is(nodes, nobody):
    node, other = nodes(), nodes("other", uid=nobody)
    node.start(one=SLEEP)
    (node.state / "unit.json").write_text('{"format": 1, "name": "no.service", "user": false}')
    commands = "start run stop restart reload upgrade status ps nodes logs events why doctor prune"
    for child in [other.spawn(command, "--name=default") for command in commands.split()]:
        out, err = child.communicate(timeout=60)
        assert (child.returncode, out, err.count("\n")) == (1, "", 1), (child.args, err)
        assert f"default is another user's node: only root may use {node.state}" in err
    assert (node.state / "unit.json").exists()


def test_root_takes_no_process_of_another_user_from_a_users_lock(nodes, nobody):
    node = nodes(uid=nobody)
    node.start(one=SLEEP)
    folder, signed = Folder(str(node.state)), (node.state / "lock").read_text()
    launcher, daemon = folder.holders()
    with running(*SLEEP) as roots:
        theirs, other = ("{}:{}".format(*one) for one in (launcher, procfs.identify(roots.pid)))
        (node.state / "lock").write_text(signed.replace(theirs, other))
        assert folder.holders() == [daemon]


def test_root_follows_no_link_from_a_users_node_to_its_own(nodes, nobody):
    users, roots = nodes(uid=nobody), nodes("roots")
    users.start(one=SLEEP)
    assert roots("stop", "--name=default").stderr == ""
    roots.start(one=SLEEP)
    (link := users.state / "control.sock").symlink_to(roots.state / "control.sock")
    assert "leads to a process of root" in roots("stop", "--name=default", code=1).stderr
    link.unlink()
    assert roots.status()["ready"]


def test_root_prunes_only_what_the_nodes_user_could(nodes, nobody, folder):
    node = nodes(uid=nobody)
    node.start(one=SLEEP)
    (folder / "roots/session_1").mkdir(parents=True)
    (kept := folder / "roots/session_1/file").touch()
    files.record_session(Folder(str(node.state)), str(kept.parent), {})
    for path in (node.state / "ray-sessions", *node.state.glob("ray-sessions/*")):
        os.chown(path, nobody, nobody)
    (told,) = nodes("roots").json("prune", "--name=default")
    assert "Permission denied" in told["why"]
    assert kept.exists()


@pytest.mark.parametrize("home", [None, "/"], ids=["unset", "unwritable"])
def test_a_user_with_no_home_keeps_state_in_the_temporary_folder(nodes, nobody, folder, home):
    env = {"HOME": home, "NODECTL_STATE_DIR": None, "TMPDIR": str(folder)}
    node, state = nodes(uid=NO_SUCH_USER, env=env), folder / f"nodectl-{NO_SUCH_USER}"
    node.configure(one=SLEEP)
    state.mkdir(0o777)
    assert "is not a folder of yours" in node("start", code=1).stderr
    state.rmdir()
    assert node.json("start")["state_dir"] == f"{state}/default"
    assert not (folder / "~").exists()


@pytest.mark.parametrize("trap", ["fifo", "link to a secret", "link to a device"])
def test_root_waits_for_and_reads_no_special_file_in_a_users_node(nodes, nobody, folder, trap):
    theirs, root = nodes("theirs", uid=nobody), nodes("theirs")
    theirs.start(one=["sh", "-c", "echo up; sleep 300"])
    theirs("stop")
    (secret := folder / "secret").write_text("made-up-secret\n")
    paths = [path for path in theirs.state.rglob("*") if path.is_file()]
    paths += [theirs.state / name for name in ("node.json", "unit.json")]
    for path in paths:
        path.unlink(missing_ok=True)
        if trap == "fifo":
            os.mkfifo(path)
        else:
            path.symlink_to(secret if "secret" in trap else "/dev/zero")
        os.lchown(path, nobody, nobody)
    for command in ("list", "status", "logs", "events", "why", "ps", "stop", "upgrade", "start"):
        done = root.spawn(command)
        said = "".join(done.communicate(timeout=30))
        assert "made-up-secret" not in said and "Traceback" not in said, said
    assert secret.read_text() == "made-up-secret\n"
    for path in paths:
        path.unlink()


def test_root_shows_only_such_logs_of_ray_as_the_nodes_user_could_read(nodes, nobody, folder):
    theirs, root = nodes("theirs", uid=nobody), nodes("theirs")
    theirs.start(one=SLEEP)
    (secret := folder / "secret").write_text("made-up-secret\n")
    secret.chmod(0o600)
    (logs := folder / "session/logs").mkdir(parents=True)
    (logs / "raylet.out").symlink_to(secret)
    raylet = Component((1, 1), (str(logs / "raylet.out"),))
    with users.acting_as(pwd.getpwuid(nobody)):
        files.record_session(Folder(str(theirs.state)), str(logs.parent), {}, {"raylet": raylet})
    assert "made-up-secret" not in root("logs", "ray.raylet", code=None).stdout
    secret.chmod(0o644)
    assert "made-up-secret" in root("logs", "ray.raylet").stdout


def test_what_root_runs_for_a_users_unit_has_that_users_groups(nodes, nobody, folder):
    root = nodes(env={"PATH": f"{folder}:{os.defpath}"})
    (folder / "systemctl").write_text(f"#!/bin/sh\nid -G >{folder}/groups")
    (folder / "systemctl").chmod(0o755)
    root.state.mkdir(parents=True)
    (root.state / "unit.json").write_text('{"format": 1, "name": "a.service", "user": true}')
    for path in (root.state, root.state / "unit.json"):
        os.chown(path, nobody, nobody)
    root("stop", extra_groups=[0, 4])
    assert (folder / "groups").read_text().split() == [str(nobody)]


# The config and the node that were meant


@pytest.mark.parametrize("trouble", ["owner", "link", "target", "others", "group"])
@pytest.mark.parametrize("place", ["nodectl.toml", ".config/nodectl/nodectl.toml"])
def test_a_found_config_that_another_user_could_have_written_is_refused(
    node, nobody, trouble, place
):
    node.env.pop("XDG_CONFIG_HOME", None)
    real, config = node.folder / "real.toml", node.folder / place
    real.write_text('[services.one]\ncommand = "touch ran"\ntype = "oneshot"')
    config.parent.mkdir(parents=True, exist_ok=True)
    config.symlink_to(real) if trouble in ("link", "target") else real.rename(config)
    if trouble in ("others", "group"):
        os.chown(config, 0, nobody)
        config.chmod(0o646 if trouble == "others" else 0o664)
    else:
        os.chown(config, nobody, nobody, follow_symlinks=trouble != "link")
    for command in ("start", "run", "check", "systemd print", "systemd install --user", "doctor"):
        done = node(*command.split(), code=None)
        assert done.returncode and "unless it is named" in done.stdout + done.stderr
    assert "unless it is named" in node.json("check", code=2)["faults"][0]
    assert not (config.parent / "ran").exists()
    node("start", "-c", config)
    assert (config.parent / "ran").exists()


def test_a_found_config_is_checked_again_at_each_reload(node, nobody):
    (config := node.folder / "nodectl.toml").write_text(f"services.one.command = {SLEEP}")
    config.chmod(0o664)  # As with a group for each user.
    node("start")
    os.chown(config, nobody, nobody)
    assert "is nobody's" in node("reload", code=2).stderr


def test_a_command_that_names_another_config_leaves_the_node_alone(node):
    node.start(one=SLEEP)
    pid, other = node.service("one")["pid"], node.folder / "other.toml"
    other.write_text(f"services.one.command = {SLEEP}")
    for command in ("start", "stop", "restart", "status", "reload", "signal KILL one"):
        assert f"runs with {node.config}" in node(*command.split(), "-c", other, code=2).stderr
    node("stop", code=2, env=node.env | {"NODECTL_CONFIG": str(other)})
    node("doctor", "-c", other, code=2)
    (node.folder / "nodectl.toml").write_text(other.read_text())
    node("start", code=2, env=node.env | {"NODECTL_CONFIG": ""})
    kill(*node.status()["pids"].values())
    node("stop", "-c", other, code=2)
    assert is_alive(pid)
    (node.folder / "link.toml").symlink_to(node.config)
    node("stop", "-c", "link.toml")
    node("start", "-c", other)
    node("stop", "-c", other)


def test_a_former_worker_node_does_not_become_a_private_head_by_default(node):
    flags = ["--address=127.0.0.1:1", "--redis-password", "made-up-secret", "--resources={}"]
    node("start", "--no-wait", *flags)
    node("stop")
    for command in (["start"], ["start", "--num-cpus=1"], ["run"]):
        said = node(*command, code=2).stderr
        assert (
            "to rejoin: nodectl start --address=127.0.0.1:1 --redis-password YOUR_SECRET '" in said
        )
        assert "to start a head: nodectl start --head" in said
    node.configure(ray={"executable": ["sh", "-c", "sleep 300"]})
    node("start", code=2)
    node("start", "--head", "--no-wait")
    wait_for(lambda: not (node.state / "joined.json").exists())


def test_a_variable_that_the_node_was_not_started_with_is_named(nodes):
    node = nodes(env={"HF_TOKEN": "old"})
    node.start(one=SLEEP)
    assert "environment" not in node("restart", env=node.env | {"SSH_TTY": "/dev/pts/9"}).stderr
    for command in ("restart", "reload", "start"):
        said = node(command, env=node.env | {"HF_TOKEN": "made-up-new"}).stderr
        assert "lacks your HF_TOKEN (" in said and "made-up-new" not in said


def test_a_node_is_found_after_its_host_is_renamed_but_not_from_another_host(nodes, nobody):
    node = nodes(env={"NODECTL_STATE_DIR": None, "XDG_STATE_HOME": None})
    node.configure(one=SLEEP)
    script = f"""
        set -e
        as_user="setpriv --reuid={nobody} --regid={nobody} --clear-groups {node.program}"
        hostname first; $as_user start
        unshare --uts sh -c "hostname other; ! $as_user status"
        hostname second; $as_user status; $as_user start
        test ! -e {node.folder}/.local/state/nodectl/second
        $as_user stop
    """
    subprocess.run(["unshare", "--uts", "sh", "-c", script], env=node.env, cwd="/", check=True)
    assert SLEEP not in strangers().values()
    node.env["NODECTL_STATE_DIR"] = str(node.folder / ".local/state/nodectl/first")
