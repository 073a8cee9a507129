"""Output: kept as it was written, capped, followed and mirrored. And the event history."""

import contextlib
import json
import os
import pty
import re
import signal
import sys
import time

import pytest

from harness import SLEEP, python, shell, strangers, taking, wait_for
from nodectl.store import history

WAIT_FOR_GO = "until [ -e go ]; do sleep 0.02; done"


def oneshot(code, **table):
    return {"command": python(code), "type": "oneshot", **table}


def test_a_log_is_the_bytes_that_were_written(node):
    written = "bytes(range(256)) * 100 + b'x' * (3 << 20)"
    node.start(one=oneshot(f"import sys; sys.stdout.buffer.write({written})"))
    node("stop")
    expected = bytes(range(256)) * 100 + b"x" * (3 << 20)
    assert node("logs", "one", text=False).stdout == expected
    assert (node.state / "logs" / "one.log").read_bytes() == expected
    assert node("logs", text=False).stdout.count(b"x") == expected.count(b"x")


def test_logs_rotate_under_their_cap_and_keep_the_newest(node):
    cap = {"size": "10KiB", "total": "30KiB"}
    node.start(one=oneshot("for n in range(50000): print(n)", log=cap))
    assert sum(path.stat().st_size for path in (node.state / "logs" / "one").iterdir()) <= 30 << 10
    kept = node("logs", "one").stdout.split()[1:]
    assert len(kept) > 3000
    assert kept == [str(n) for n in range(50000 - len(kept), 50000)]
    assert node("logs", "one", "-n", "2500").stdout.split() == kept[-2500:]
    assert node("logs", "one", "-n", "0").stdout == ""


def test_follow_crosses_rotations_and_restarts(node):
    count = "n=$(cat n || echo 0); echo $((n + 1000)) > n; seq $n $((n + 999)); exec sleep 300"
    (node.folder / "n").write_text("0")
    node.start(one=shell(count) | {"log": {"size": "1KiB", "total": "1MiB"}})
    follower = node.spawn("logs", "one", "-f")
    for run in range(3):
        assert [int(follower.stdout.readline()) for _ in range(1000)] == list(
            range(run * 1000, run * 1000 + 1000)
        )
        node.client.restart("one")
    follower.send_signal(signal.SIGINT)
    assert follower.wait(10) == 130


def test_logs_merge_by_time_and_take_since_and_timestamps(node):
    node.start(
        a=shell(f"echo early; {WAIT_FOR_GO}; echo late; exec sleep 300"),
        b=shell("echo middle; exec sleep 300") | {"after": ["a"]},
    )
    between = (
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(now := time.time()))
        + f"{now % 1:.6f}"[1:]
    )
    (node.folder / "go").touch()
    wait_for(lambda: "late" in node.log("a"))
    assert node("logs").stdout == "a | early\nb | middle\na | late\n"
    assert node("logs", "--since", between).stdout == "a | late\n"
    assert re.fullmatch(r"[\d-]{10} [\d:.]{12} middle\n", node("logs", "b", "-t").stdout)
    assert 'no service is named "c"' in node("logs", "c", code=2).stderr


def test_a_line_has_the_time_of_its_beginning_and_is_shown_unfinished(node):
    node.start(a=shell(f"printf 'loading '; {WAIT_FOR_GO}; echo done; exec sleep 300"), b=SLEEP)
    follower = node.spawn("logs", "-f", "-t")
    stamp, _, line = follower.stdout.readline().partition(" a | ")
    assert line == "loading \n"
    (node.folder / "go").touch()
    wait_for(lambda: "done" in node.log("a"))
    assert node("logs", "a", "-t", "--since", "1h ago").stdout == f"{stamp} loading done\n"
    follower.kill()


def test_run_mirrors_output_with_names_and_logs_json_to_a_pipe(node):
    node.configure(
        a=oneshot("print('one'); print('two', end='')"),
        b=shell("echo three >&2") | {"after": ["a"], "essential": True},
    )
    ran = node("run")
    assert sorted(ran.stdout.splitlines()) == ["a | one", "a | two", "b | three"]
    lines = [json.loads(line) for line in ran.stderr.splitlines()]
    assert [line["service"] for line in lines if line["kind"] == "exit"] == ["a", "b"]


def test_run_can_print_output_raw_or_as_json(node):
    script = r"import os; os.write(1, b'{\"a\": 1}\n\n\xff\r\x0b\nlast')"
    node.configure(a=oneshot(script) | {"essential": True})
    assert node("run", "--log-format=raw", text=False).stdout == b'{"a": 1}\n\n\xff\r\x0b\nlast\n'
    ran = node("run", "--log-format=json")
    lines = [json.loads(line) for line in ran.stdout.splitlines()]
    assert [line["event"] for line in lines] == ['{"a": 1}', "", "\ufffd\r\x0b", "last"]
    assert {(line["kind"], line["service"]) for line in lines} == {("output", "a")}
    assert lines[0].keys() <= json.loads(ran.stderr.splitlines()[0]).keys()


def test_events_have_a_priority_only_if_the_journal_is_standard_error(node, folder):
    node.configure(a=shell("exit 3") | {"essential": True, "restart": "never"})
    with open(folder / "journal", "w+") as journal:
        found = os.fstat(journal.fileno())
        node.env["JOURNAL_STREAM"] = f"{found.st_dev}:{found.st_ino}"
        node("run", stderr=journal, code=None)
    lines = (folder / "journal").read_text().splitlines()
    assert all(re.match(r"<[346]>\w", line) for line in lines)
    assert any(line.startswith("<4>a: exited") for line in lines)
    assert json.loads(node("run", code=None).stderr.splitlines()[0])["level"] == "info"


ERROR = r"nodectl: the reload failed\nTraceback .*\n( .*\n)+ZeroDivisionError: division by zero\n"
STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
JSON_EVENT = (
    r'\{"kind": "%s", "service": %s, "event": "%s", "level": "%s",'
    r' "timestamp": "\d{4}-\d\d-\d\dT[\d:.]+Z"\}\n'
)
OWN_LOG = {
    "background": [STAMP + ERROR],
    "journal": ["<6>one: ready\n", "<4>.*ZeroDivisionError.*\n", "<3>" + ERROR],
    "terminal": [
        r"\d\d:\d\d:\d\d \[info +\] one: ready *\n",
        r"\d\d:\d\d:\d\d \[warning +\] .*ZeroDivisionError.*\n",
        r"\d\d:\d\d:\d\d \[error +\] " + ERROR.replace(r"failed\n", r"failed *\n"),
    ],
    "file": [
        JSON_EVENT % ("ready", '"one"', "ready", "info"),
        JSON_EVENT % ("refused", "null", ".*ZeroDivisionError.*", "warning"),
        r'\{"event": "nodectl: the reload failed", "level": "error", "exception": "Traceback.*}\n',
    ],
}


@pytest.mark.parametrize("where", OWN_LOG)
def test_the_format_of_the_daemons_events_and_errors(nodes, folder, where):
    (folder / "sitecustomize.py").write_text(
        "import tomllib\n"
        "loads = tomllib.loads\n"
        "tomllib.loads = lambda text, **how: 1 / 0 if 'two' in text else loads(text, **how)\n"
    )
    node = nodes(env={"PYTHONPATH": os.pathsep.join([str(folder), *sys.path[1:]]), "NO_COLOR": "1"})
    node.configure(one=SLEEP)
    reader, writer = pty.openpty() if where == "terminal" else os.pipe()
    if where == "journal":
        node.env["JOURNAL_STREAM"] = f"{os.fstat(writer).st_dev}:{os.fstat(writer).st_ino}"
    node.spawn("start" if where == "background" else "run", stderr=writer)
    os.close(writer)
    wait_for(lambda: node("status", code=None).returncode == 0)
    node.configure(one=SLEEP, two=SLEEP)
    node("reload", code=1)
    node("stop")
    said = node.own_log()
    (node.state / "nodectl.log").unlink(missing_ok=True)
    with open(reader) as stream, contextlib.suppress(OSError):  # A terminal ends with EIO.
        for line in stream:
            said += line
    for pattern in OWN_LOG[where]:
        assert re.search(f"^{pattern}", said, re.MULTILINE), said


def test_a_stalled_reader_blocks_nothing_and_the_loss_is_counted(node):
    flood = "seq 3000000; touch done; exec sleep 300"
    node.configure(one=shell(flood) | {"log": {"size": "100KiB", "total": "200KiB"}})
    running = node.spawn("run")
    wait_for((node.folder / "done").exists)
    wait_for(lambda: node.service("one")["dropped_bytes"] > 20_000_000, describe=node.status)
    with taking(at_most=8):
        node("stop", "-g", "1")
        assert running.wait(5) == 1
    assert "output was dropped" in running.stderr.read()
    assert not strangers()


def job_with_output(node, lines):
    node.configure(job=shell(f"seq {lines}") | {"type": "oneshot", "essential": True})
    return node.spawn("run", "--log-format", "raw")


def test_a_slow_reader_gets_every_line_of_a_finished_job(node):
    running, read = job_with_output(node, 300_000), b""
    while block := os.read(running.stdout.fileno(), 16384):
        read += block
        time.sleep(0.1)  # 12 s in all, which is longer than the launcher waits for a daemon.
    assert read.split() == [b"%d" % number for number in range(1, 300_001)]
    assert running.wait(20) == 0


@pytest.mark.slow
def test_a_reader_that_frees_less_than_a_page_in_10s_is_not_stalled(node):
    running, read = job_with_output(node, 20_000), b""
    for _ in range(120):
        read += os.read(running.stdout.fileno(), 10)
        time.sleep(0.1)
    while block := os.read(running.stdout.fileno(), 16384):
        read += block
    assert (len(read.split()), running.wait(20)) == (20_000, 0)


@pytest.mark.parametrize(
    ("then", "why"),
    [("stall", "its reader took nothing for 10s"), ("quit", "time was up"), ("close", "had gone")],
)
def test_run_says_what_it_dropped_at_its_end_and_fails(node, then, why):
    running = job_with_output(node, 100_000)
    assert running.stdout.readline() == "1\n"
    wait_for(lambda: node.events("exit"))
    if then == "quit":
        running.send_signal(signal.SIGQUIT)
    elif then == "close":
        running.stdout.close()
    assert running.wait(30) == 1
    assert re.search(
        rf"output was dropped, since .*{why}.*: up to \d+ KiB of job", running.stderr.read()
    )


def test_stop_waits_for_the_slow_reader_of_run(node):
    node.configure(one=shell("seq 200000; touch done; exec sleep 300"))
    running, read = node.spawn("run", "--log-format", "raw"), b""
    wait_for((node.folder / "done").exists)
    stop = node.spawn("stop", "-g", "60")
    while block := os.read(running.stdout.fileno(), 16384):
        read += block
        time.sleep(0.1)  # 8 s in all, which is longer than `stop` waits for a launcher to exit.
    assert (len(read.split()), running.wait(20), stop.wait(20)) == (200_000, 0, 0)


def test_output_into_a_closed_pipe_ends_quietly(node):
    node.start(one=oneshot("for n in range(200000): print(n)"))
    reader = node.spawn("logs")
    reader.stdout.close()
    assert reader.wait(20) == -signal.SIGPIPE
    assert reader.stderr.read() == ""


def test_events_tell_who_asked_each_signal_and_each_exit(node):
    node.start(one=SLEEP)
    follower = node.spawn("events", "-f", "-n", "1", "--json")
    assert json.loads(follower.stdout.readline())["kind"] == "ready"
    node("stop", "--reason", "moving house")
    told = [json.loads(follower.stdout.readline()) for _ in range(4)]
    assert [event["kind"] for event in told] == ["request", "signal", "exit", "stopped"]
    assert (told[0]["by"], told[0]["reason"]) == ("root", "moving house")
    follower.kill()
    assert "root asked to stop the node: moving house" in node("events", "--since", "1h").stdout
    assert node("events", "--since", "0s").stdout == ""


def test_the_history_is_bounded_and_survives_a_torn_line(folder):
    path = str(folder / "events.jsonl")
    writer, follower = history.Writer(path), history.Reader(path)
    followed = []
    for number in range(3000):
        writer.add(history.Event("test", None, "x" * 5000, run=number))
        followed += [event.run for event in follower.read()] if number % 100 == 99 else []
    assert followed == list(range(3000))
    assert sum(file.stat().st_size for file in folder.iterdir()) < 9 << 20
    os.truncate(path, os.path.getsize(path) - 10)
    history.Writer(path).add(history.Event("test", None, "after the cut", run=3000))
    reader = history.Reader(path)
    assert [event.run for event in reader.read()][-3:] == [2997, 2998, 3000]
    assert reader.skipped == 1


def test_a_place_in_the_history_that_was_rotated_away_gives_all_that_is_left(tmp_path):
    path = str(tmp_path / "events.jsonl")
    with contextlib.closing(history.Writer(path)) as writer:
        writer.add(history.Event("test", None, "first"))
        place = writer.position()
        with open(path):  # So that no later file gets its inode.
            for number in range(10):
                writer.add(history.Event("test", None, "x" * 2**20, run=number))
    assert [event.run for event in history.read(path, place)] == [4, 5, 6, 7, 8, 9]
