"""`start`: what a service is given, what a second start does, and bad input."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from harness import SLEEP, free_port, is_real_root, python, shell, strangers, wait_for
from nodectl.linux import fs


def test_a_service_gets_its_settings_and_nothing_of_ours(nodes, folder):
    (folder / "wörk dir").mkdir()
    node = nodes(env={"A.B": "kept", "RAW": os.fsdecode(b"\xff"), "NOTIFY_SOCKET": "/nowhere"})
    node.configure(
        one={
            "command": SLEEP,
            "env": {"PORT": "800${NODECTL_REPLICA}"},
            "directory": "wörk dir",
            "umask": "027",
            "limits": {"nofile": 777, "core": 0},
        }
    )
    with open(os.devnull) as stray:
        node("start", pass_fds=[stray.fileno()], under=["env", "--ignore-signal=USR2,HUP"])
    pid = node.service("one")["pid"]
    process = psutil.Process(pid)
    env = fs.read(f"/proc/{pid}/environ").split(b"\0")
    assert {b"PORT=8000", b"A.B=kept", b"RAW=\xff"} <= set(env)
    assert not [entry for entry in env if entry.startswith((b"NOTIFY_", b"NODECTL_HANDOVER"))]
    assert process.cwd() == str(folder / "wörk dir")
    assert process.rlimit(psutil.RLIMIT_NOFILE) == (777, 777)
    assert sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"]
    assert os.getsid(pid) == pid
    status = dict(
        line.split(":\t") for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    ignored = int(status["SigIgn"], 16) & ~(0b11 << 31)  # 32 and 33 are the C library's own.
    assert (status["Umask"], ignored, int(status["SigBlk"], 16)) == ("0027", 0, 0)
    assert node.state.stat().st_mode & 0o777 == 0o700


def test_a_service_runs_as_its_user_and_can_open_its_own_output(node, nobody):
    node.start(one=shell('echo "$(id -u) $USER" > /dev/stdout; exec sleep 300') | {"user": nobody})
    wait_for(lambda: node.log("one") == f"{nobody} nobody\n")


def test_a_service_with_a_user_gets_only_the_variables_that_its_config_names(node, nobody):
    node.env |= {"AWS_SECRET_ACCESS_KEY": "s3cr3t", "RAY_AUTH_TOKEN": "s3cr3t", "TZ": "UTC"}
    node.env |= {"CUDA_VISIBLE_DEVICES": "1", "PASSED": "yes", "IN_SCRIPT": "too"}
    out = node.folder / "out"
    out.mkdir()
    out.chmod(0o777)
    service = shell('env >command; test "$IN_SCRIPT" && exec sleep 300') | {
        "user": nobody,
        "directory": out,
        "env": {"PASSED": "${PASSED}"},
        "ready": {"exec": "env >probe"},
        "stop": {"drain": "env >drain"},
        "hooks": {"before_start": "env >before", "after_stop": "env >after"},
    }
    node.start(one=service, as_root=shell("echo $AWS_SECRET_ACCESS_KEY; exec sleep 300"))
    node("stop")
    expected = {"USER=nobody", "TZ=UTC", "CUDA_VISIBLE_DEVICES=1", "PASSED=yes", "IN_SCRIPT=too"}
    for name in ("command", "probe", "drain", "before", "after"):
        seen = (out / name).read_text()
        assert "s3cr3t" not in seen and expected <= set(seen.splitlines()), name
    assert node.log("as_root") == "s3cr3t\n"


def test_a_running_node_keeps_its_own_environment(node):
    node.env["FLAVOUR"] = "first"
    node.start(one=shell("echo $FLAVOUR; exec sleep 300"))
    node.env["FLAVOUR"] = "second"
    del node.env["NODECTL_CONFIG"]
    node("restart", cwd="/")
    node("reload", cwd="/")
    assert node.log("one") == "first\nfirst\n"


def test_a_second_start_changes_nothing_and_says_if_its_flags_differ(node):
    node.start(one=SLEEP)
    pids = node.pids()
    assert "differ" not in node("start").stderr
    assert "flags differ" in node("start", "--http", f"127.0.0.1:{free_port()}").stderr
    assert "already running" in node("run", code=2).stderr
    assert node.pids() == pids


def test_starts_at_once_give_one_node(node):
    node.configure(one=shell("echo ran; exec sleep 300"))
    assert [start.wait(60) for start in [node.spawn("start") for _ in range(4)]] == [0] * 4
    assert node.log("one") == "ran\n"
    assert set(strangers()) == set(node.pids())


def test_naming_a_service_starts_it_and_what_it_needs(node):
    node.configure(db=SLEEP, api={"command": SLEEP, "after": ["db"]}, other=SLEEP)
    node("start", "api")
    assert [s["state"] for s in node.status()["services"]] == ["running", "running", "stopped"]
    assert 'did you mean "other"' in node("start", "othr", code=2).stderr


def test_a_failed_first_launch_is_shown_and_leaves_nothing(node):
    node.configure(db=SLEEP, api=shell("echo bad key; exit 5") | {"after": ["db"]})
    said = node("start", code=1).stderr
    assert "api: exited with code 5\n  | bad key\n" in said
    assert not strangers()
    node("status", code=3)


def test_a_failed_start_of_a_named_service_stops_only_that(node):
    node.configure(db=SLEEP, api=shell("exit 5"))
    node("start", "db")
    assert "exited with code 5" in node("start", "api", code=1).stderr
    assert [s["state"] for s in node.status()["services"]] == ["running", "stopped"]


def test_after_its_timeout_start_fails_and_the_node_keeps_trying(node):
    node.configure(one={"command": SLEEP, "ready": {"exec": ["test", "-e", "go"]}})
    assert "exec probe: exited with code 1" in node("start", "--timeout", "1s", code=1).stderr
    (node.folder / "go").touch()
    node.wait("one", ready=True)


def test_ctrl_c_leaves_the_start_to_go_on(node):
    node.configure(one={"command": SLEEP, "ready": {"exec": ["false"]}})
    starting = node.spawn("start")
    wait_for(lambda: node("status", code=None).returncode == 1)
    starting.send_signal(signal.SIGINT)
    assert starting.wait(10) == 130
    assert "Traceback" not in starting.stderr.read()
    assert node.service("one")["state"] == "starting"


@pytest.mark.parametrize(
    ("service", "words", "code", "message"),
    [
        ({"command": ["no-such-program"]}, [], 2, 'no program "no-such-program"'),
        ({"command": SLEEP, "comand": 1}, [], 2, 'unknown key "comand" (did you mean "command"?)'),
        ({"command": SLEEP, "limits": {"nofile": 1 << 40}}, [], 1, "cannot set the limit nofile"),
        ({"command": SLEEP}, ["--state-dir", "/proc/nowhere"], 1, "cannot use the state folder"),
        ({"command": SLEEP}, ["--name", "../up"], 2, "is not a valid name"),
        ({"command": SLEEP}, ["--timeout", "soon"], 2, "is not a duration"),
        ({"command": SLEEP}, ["--timout=3"], 2, "--timout is not nodectl's"),
        ({"command": SLEEP}, ["one", "--head"], 2, "cannot go with a SERVICE"),
        ({"command": SLEEP}, ["-c", "absent.toml"], 2, "No such file"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(node, service, words, code, message):
    node.configure(one=service)
    said = node("start", *words, code=code).stderr
    assert message in said
    assert "Traceback" not in said
    assert not strangers()


@pytest.mark.parametrize("flag", ["--http", "--grpc"])
def test_a_taken_health_port_is_named_with_its_holder(node, flag):
    node.configure(one=SLEEP)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = node("start", flag, f"127.0.0.1:{taken.getsockname()[1]}", code=1).stderr
    assert f"Address already in use by pid {os.getpid()}" in said


def test_a_broken_config_does_not_stand_in_the_way_of_status_or_stop(node):
    node.start(one=SLEEP)
    node.config.write_text("[[[")
    node("status")
    node("stop")
    assert not strangers()


def test_a_state_folder_may_have_any_length(nodes, folder):
    node = nodes("n" * 48, env={"NODECTL_STATE_DIR": str(folder / ("é" * 100) / ("x" * 200))})
    node.start(**{"s" * 48: {"command": SLEEP, "replicas": 2, "ready": {"exec": ["true"]}}})
    assert node.status()["ready"]


def test_a_users_state_folder_has_the_host_name_in_it(nodes, nobody):
    node = nodes(uid=nobody, env={"NODECTL_STATE_DIR": None})
    node.configure(one=python("import time; time.sleep(300)"))
    expected = node.folder / ".local/state/nodectl" / socket.gethostname() / "default"
    assert node.json("start")["state_dir"] == str(expected)


def test_another_user_cannot_use_the_control_socket(nodes, nobody):
    node = nodes()
    node.start(one=SLEEP)
    other = nodes("other", uid=nobody)
    assert "another user's" in other("stop", "--name", "default", code=1).stderr
    node.state.chmod(0o755)  # Even so, the socket itself is closed to them.
    curl = ["curl", "-s", "--unix-socket", node.state / "control.sock", "http://node/v1/status"]
    assert subprocess.run(curl, user=nobody, check=False).returncode == 7
    assert subprocess.run(curl, capture_output=True, check=False).returncode == 0


@pytest.mark.skipif(not is_real_root(), reason="only root can raise a priority")
def test_nodectl_gets_a_larger_share_of_a_busy_machine_and_its_services_do_not(node):
    if not os.path.exists("/proc/self/autogroup"):
        pytest.skip("this kernel does not share the CPU out by session")
    node.start(one=SLEEP)
    pids = node.status()["pids"]["daemon"], node.service("one")["pid"]
    daemon, service = (int(Path(f"/proc/{pid}/autogroup").read_text().split()[-1]) for pid in pids)
    assert daemon < service == 0
