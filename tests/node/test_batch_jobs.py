"""`run -- COMMAND` as a job: of a shell in a terminal, and of a batch system."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

import rays
from harness import ROOT, SLEEP, holds_for, is_alive, kill, running, strangers, wait_for
from nodectl.cli import status
from nodectl.client import NodectlError
from nodectl.host import signals

# Notes each signal, and echoes lines from the terminal until one says "end".
JOB = """
import os, signal, sys, threading
def note(numbers):  # Not a handler: Python misses a signal that comes just before a read.
    while number := signal.sigwait(numbers):
        with open("signals", "a") as file:
            print(int(number), file=file)
signal.pthread_sigmask(signal.SIG_BLOCK, noted := list(map(int, sys.argv[1:])))
threading.Thread(target=note, args=[noted], daemon=True).start()
lines = open("/dev/tty") if os.isatty(0) else sys.stdin
with open("pid", "w") as file:
    print(os.getpid(), file=file)
while (line := lines.readline().strip()) != "end":
    print("job read", line, flush=True)
"""


def numbers(path):
    return [int(word) for word in path.read_text().split()] if path.exists() else []


def job_pid(node):
    return wait_for(lambda: numbers(node.folder / "pid"), 60)[0]


class Terminal:
    """A program that leads the session of a new terminal."""

    def __init__(self, node, *argv):
        self._fd, theirs = pty.openpty()
        os.set_blocking(self._fd, False)
        self._seen = ""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        argv = ["setsid", "--ctty", *argv]
        self.leader = subprocess.Popen(argv, env=node.env, cwd=node.folder, **streams)
        os.close(theirs)

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def shows(self, text):
        """Wait for this text, and forget all up to it."""

        def showing():
            with contextlib.suppress(OSError):
                self._seen += os.read(self._fd, 1 << 16).decode(errors="replace")
            return text in self._seen

        wait_for(showing, 60, lambda: self._seen)
        self._seen = self._seen.partition(text)[2]

    def hang_up(self):
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None
        self.leader.wait(60)


@pytest.fixture
def job(node):
    """A node with one service, and `JOB` in its folder."""
    node.configure(api=SLEEP)
    (node.folder / "job.py").write_text(JOB)
    return node


@pytest.fixture
def bash(job):
    terminal = Terminal(job, "bash", "--norc", "-i", "-b")
    yield terminal
    terminal.hang_up()


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def test_keys_and_job_control_act_on_the_command(job, bash):
    bash.type(f"nodectl run -- python job.py {signal.SIGINT:d} &\n")
    pid = job_pid(job)
    bash.shows("Stopped")  # For reading the terminal from the background.
    bash.type("fg\n")
    wait_for(lambda: not is_stopped(pid))
    for count in (1, 2):
        bash.type("\x03")
        wait_for(lambda n=count: numbers(job.folder / "signals") == [signal.SIGINT] * n)

    bash.type("\x1a")
    bash.shows("Stopped")
    wait_for(lambda: is_stopped(pid))
    bash.type("echo shell read $((6 * 7))\n")
    bash.shows("shell read 42")
    assert job.status()["ready"]
    bash.type("fg; echo left with $?\n")
    wait_for(lambda: not is_stopped(pid))
    bash.type("this\nend\n")
    bash.shows("job read this")
    bash.shows("left with 0")


def test_ctrl_c_ends_the_command_and_its_script_and_a_second_forces_the_stop(job, bash):
    job.configure(api={"command": SLEEP, "stop": {"drain": SLEEP, "drain_timeout": 200}})
    bash.type("bash -c 'nodectl run -- python job.py; touch carried-on'\n")
    job_pid(job)
    bash.type("\x03")
    bash.shows("KeyboardInterrupt")
    job.wait("api", state="draining")
    bash.type("\x03")
    wait_for(lambda: list(strangers()) == [bash.leader.pid], describe=strangers)
    bash.type("echo left with $?\n")
    bash.shows("left with 130")
    assert not (job.folder / "carried-on").exists()


def test_a_sigint_that_is_sent_stops_the_node_also_at_a_terminal(job, bash):
    bash.type(f"nodectl run -- python job.py {signal.SIGINT:d}; echo left with $?\n")
    job_pid(job)
    os.kill(job.status()["pids"]["launcher"], signal.SIGINT)
    bash.shows(f"left with {128 + signal.SIGTERM}")
    assert not numbers(job.folder / "signals")


def test_stop_drains_a_suspended_job(job, bash):
    job.configure(api={"command": SLEEP, "stop": {"drain": ["touch", "drained"]}})
    bash.type("nodectl run -- python job.py\n")
    job_pid(job)
    bash.type("\x1a")
    bash.shows("Stopped")
    job("stop")
    assert (job.folder / "drained").exists()


def test_ctrl_z_does_nothing_where_no_shell_could_undo_it(job):
    terminal = Terminal(job, "nodectl", "run", "--", "python", "job.py")
    job_pid(job)
    terminal.type("\x1aend\n")
    assert terminal.leader.wait(60) == 0
    terminal.hang_up()


@pytest.mark.parametrize("prefix", ["nohup", ""])
def test_only_nohup_outlasts_the_terminal(job, bash, prefix):
    bash.type(f"{prefix} nodectl run -- sh -c 'echo $$ >pid; exec sleep 300' >out 2>&1 &\n")
    pid = job_pid(job)
    bash.hang_up()
    if prefix:
        holds_for(lambda: is_alive(pid) and not job.status()["stopping"], 0.5)
        assert not job.events("request")
    else:
        wait_for(lambda: not strangers(), describe=strangers)


@pytest.mark.parametrize("victims", [["keeper"], ["keeper", "launcher", "daemon"]])
def test_the_sweep_of_a_command_spares_the_shell_whose_session_it_shares(job, bash, victims):
    bash.type("export NODECTL_CONTAINMENT=keeper; sleep 301 & echo $! >bystander\n")
    bash.type("nodectl run -- sh -c '(sleep 302 &); echo $$ >pid; exec sleep 303' &\n")
    pids = {"keeper": psutil.Process(job_pid(job)).ppid(), **job.status()["pids"]}
    kill(*(pids[role] for role in victims))
    job("stop", code=None)
    ours = {bash.leader.pid, *numbers(job.folder / "bystander")}
    wait_for(lambda: set(strangers()) == ours, describe=strangers)


# Batch systems

OURS = {*signals.STOPS, signals.NUDGE, signal.SIGHUP, signal.SIGCHLD}
WARNINGS = sorted(map(int, signals.TAKEN - OURS))


def test_every_other_signal_reaches_the_command_once_and_ends_nothing_of_ours(job):
    assert {signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGRTMAX} < set(WARNINGS)
    run = job.spawn("run", "--", sys.executable, "job.py", *WARNINGS, stdin=subprocess.PIPE)
    job_pid(job)
    own = [job.keeper("api"), job.keeper("command"), *job.status()["pids"].values()]
    for number in [*WARNINGS, signal.SIGPIPE, signal.SIGXFSZ]:
        for pid in own:
            os.kill(pid, number)
    wait_for(lambda: len(job.events("notice")) == len(WARNINGS))
    assert all(map(is_alive, own))
    run.communicate("end\n", 60)
    assert run.returncode == 0
    assert sorted(numbers(job.folder / "signals")) == WARNINGS


def test_a_warning_waits_for_the_next_daemon(job):
    run = job.spawn("run", "--", "sh", "-c", "echo $$ >pid; exec sleep 300")
    job_pid(job)
    daemon = job.status()["pids"]["daemon"]
    kill(daemon)
    wait_for(lambda: not psutil.pid_exists(daemon))
    run.send_signal(signal.SIGUSR2)
    assert run.wait(60) == 128 + signal.SIGUSR2


def test_without_a_command_a_warning_is_only_recorded(node):
    node.start(api=SLEEP)
    before = node.status()
    os.kill(before["pids"]["launcher"], signal.SIGUSR2)
    [notice] = wait_for(lambda: node.events("notice"))
    assert notice["message"].startswith("SIGUSR2 was ignored")
    assert node.service("api")["pid"] == before["services"][0]["pid"]
    assert "runs no Ray" in node("nodes", "--wait=1", code=1).stderr
    assert "--timeout needs --wait" in node("nodes", "--timeout=1", code=2).stderr


class Head:
    """In place of a daemon and of the clock. The last of `answers` is repeated."""

    def __init__(self, answer_takes, *answers):
        self._answer_takes, self._answers = answer_takes, list(answers)
        self.now = self.asked = 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def status(self):
        return {"ray": {"head": True}}

    def nodes(self):
        self.now += self._answer_takes
        states = self._answers[min(self.asked, len(self._answers) - 1)]
        self.asked += 1
        if states is None:
            raise NodectlError("the head does not answer")
        return {"nodes": [{"state": state} for state in states]}


def test_waiting_for_nodes_outlasts_a_silent_head_and_counts_only_those_alive(monkeypatch):
    head = Head(0.01, None, ["alive", "dead", "draining"], ["alive", "dead", "alive"])
    monkeypatch.setattr(status, "time", head)
    assert len(status.await_nodes(head, 2, 60)["nodes"]) == head.asked == 3


@pytest.mark.parametrize(("answer_takes", "most_asked"), [(0.01, 85), (2, 17)])
def test_waiting_for_nodes_backs_off_and_ends_on_time(monkeypatch, answer_takes, most_asked):
    monkeypatch.setattr(status, "time", head := Head(answer_takes, ["alive"]))
    with pytest.raises(NodectlError, match="after 5m: 1 of 2 alive"):
        status.await_nodes(head, 2, 300)
    assert head.asked <= most_asked
    assert 300 <= head.now <= 300.001 + answer_takes


@pytest.mark.ray
@pytest.mark.slow
def test_the_slurm_script_runs_its_command_once_all_nodes_have_joined(node, folder):
    # In place of Slurm: the second machine is a second name on this one.
    srun = folder / "srun"
    srun.write_text(
        '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nNODECTL_NAME=w exec "$@"\n'
    )
    srun.chmod(0o755)
    args = [rays.SMALL[0], "--node-ip-address=127.0.0.2"]
    node.configure(ray={"executable": [rays.RAY_BIN / "ray"], "args": args})
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "0"}
    env = node.env | rays.CLUSTER | slurm | {"SLURMD_NODENAME": "127.0.0.2"}
    env["PATH"] = f"{folder}:{env['PATH']}"
    command = "nodectl nodes; nodectl nodes --wait 3 --timeout 0; exit 1$?"
    argv = ["bash", ROOT / "config/slurm.sbatch", "sh", "-c", command]
    with running(*argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as script:
        said = script.communicate(timeout=200)[0]
    assert script.returncode == 11, said
    assert " 2 alive " in said
    assert "2 of 3 alive" in said
