"""`report`."""

import os
import signal
import stat
import tarfile

import pytest

from harness import SLEEP, shell, taking, wait_for

PARTS = {"versions", "config", "status", "why", "ps", "stack", "doctor", "events", "contents"}


def unpacked(path):
    with tarfile.open(path) as archive:
        return {m.name.partition("/")[2]: archive.extractfile(m).read().decode() for m in archive}


def test_a_report_holds_what_it_lists_and_no_secret_whether_the_node_runs_or_not(nodes, folder):
    node = nodes(env={"INHERITED": "from-the-shell-1", "LONG": "cut-short-7" * 40})
    (folder / "app.env").write_text("FILED=from-the-file-2\n")
    app = shell('echo "up $INHERITED $FILED $PLAIN password=in-a-log-4"; sleep 300')
    env = {"PLAIN": "from-the-table-3", "METHOD": "password"}
    app |= {"env": env, "env_file": "app.env"}
    other = ["sh", "-c", "sleep 300", "sh", "--token", "on-a-flag-5", "${INHERITED}", "${LONG}"]
    node.configure("# key: in-a-comment-6\n", app=app, other=other)
    node("start")
    wait_for(lambda: "up" in node.log("app"))
    del node.env["INHERITED"], node.env["LONG"]  # As in another shell, where the config fails.
    for name, state in (("up.tgz", "READY"), ("down.tgz", "not running")):
        listed = node("report", name).stdout
        assert stat.S_IMODE((folder / name).stat().st_mode) == 0o600
        parts = unpacked(folder / name)
        assert {part.removesuffix(".txt") for part in parts} >= PARTS
        assert all(
            part in listed and part in parts["contents.txt"] for part in {*parts} - {"contents.txt"}
        )
        assert state in parts["status.txt"]
        assert "up ${INHERITED} ${FILED} ${PLAIN} ${METHOD}=***" in parts["logs/services.txt"]
        assert '"PLAIN": "***"' in parts["config.txt"]
        for secret in ("shell-1", "file-2", "table-3", "log-4", "flag-5", "comment-6", "short-7"):
            assert secret not in str(parts)
        node("stop")
    assert "shell-1" not in (node.state / "fingerprints.json").read_text()
    (node.state / "fingerprints.json").write_text("{")
    node("report", "unknown.tgz")
    assert "shell-1" not in str(unpacked(folder / "unknown.tgz"))


def test_a_report_overwrites_nothing(node):
    (node.folder / "mine").write_text("mine")
    (node.folder / "link").symlink_to("nowhere")
    for name in ("mine", "link", "no/such/folder", ".", ""):
        assert node("report", name, code=2).stderr.count("\n") == 1
    assert (node.folder / "mine").read_text() == "mine"
    assert not (node.folder / "nowhere").exists()
    node.configure("not TOML")
    node("report")
    [written] = node.folder.glob("nodectl-report-default-*.tar.gz")
    assert "it cannot be read" in unpacked(written)["config.txt"]


@pytest.mark.slow
def test_a_report_ends_although_the_node_hangs(node):
    node.start(one=SLEEP)
    frozen = node.status()["pids"].values()
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    try:
        with taking(at_most=40):
            assert "did not end in 20s" in node("report", "hung.tgz").stdout
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    parts = unpacked(node.folder / "hung.tgz")
    assert "`nodectl status` did not end in 20s" in parts["status.txt"]
    assert parts["processes.txt"].count("threads: 1 T") == 1
    assert "started as pid" in parts["events.txt"]
