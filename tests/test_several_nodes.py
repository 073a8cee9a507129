"""Several nodes on one machine, those of other users, and users with no home."""

import os

import pytest

from harness import SLEEP, kill, running, wait_for
from nodectl.host import procfs
from nodectl.host.folder import Folder
from nodectl.ray import leftovers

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
    leftovers.record_session(Folder(str(node.state)), str(kept.parent), {})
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
