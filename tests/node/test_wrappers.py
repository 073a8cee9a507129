"""By default the program gets the stop signal once, whatever wraps it, and then its children."""

import os
import shlex
import signal
import sys

import psutil
import pytest

from harness import kill, wait_for

SERVER = """
import os, signal, subprocess, sys, time
name = sys.argv[1]
def note(text):
    with open(name + ".notes", "a") as file:
        print(text, file=file)
def work():
    open(name + ".up", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.05)
    print("output that needs a reader", flush=True)
    note("finished")
signal.signal(signal.SIGTERM, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
if sys.argv[2:] == ["worker"]:
    sys.exit(work())
signal.signal(signal.SIGTERM, lambda *_: note("signal"))
if sys.argv[2:] == ["spawn"]:
    subprocess.run([sys.executable, "-S", sys.argv[0], name, "worker"])
elif os.fork():
    os.wait()
else:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    work()
"""
PYTHON = f"{shlex.quote(sys.executable)} -S"
SCRIPTS = {
    "plain": "{}; true",
    "background": "{} & wait",
    "ignores": "trap '' TERM; {}; true",
    "defers": "trap exit TERM; {}; true",
    "defers-subshell": "trap exit TERM; ({}; true); true",
    "forwards": "trap 'kill $!; wait' TERM; {} & wait",
    "forwards-twice-waits": "trap 'kill $!' TERM; {} & wait; wait",
    "forwards-exits": "trap 'kill $!' TERM; {} & wait",
    "forwards-late": "{} & p=$!; trap 'sleep 0.6; kill $p; wait' TERM; wait",
    "forwards-from-loop": "{} & p=$!; trap 'kill $p; wait; exit' TERM; sleep 300; true",
    "exits": "trap exit TERM; {} & wait",
    "tee": "{} | tee /dev/null",
    "defers-tee": "trap exit TERM; {} | tee /dev/null",
}
POPEN = "import signal as s, subprocess, sys; {}; p = subprocess.Popen(sys.argv[1:]); p.wait()"
PROGRAMS = {
    "forwards": POPEN.format("s.signal(15, lambda *_: p.terminate())"),
    "forwards-exits": POPEN.format("s.signal(15, lambda *_: sys.exit(p.terminate()))"),
    "stops-with-its-child": (  # As `su` does.
        "import os, signal as s, subprocess, sys; p = subprocess.Popen(sys.argv[1:])\n"
        "while s.signal(15, lambda *_: p.terminate()) or True:\n"
        "    if not os.WIFSTOPPED(os.waitpid(p.pid, os.WUNTRACED)[1]): break\n"
        "    s.signal(15, s.SIG_IGN); os.kill(os.getpid(), s.SIGSTOP); os.kill(p.pid, s.SIGCONT)"
    ),
    "blocks": POPEN.format("s.pthread_sigmask(s.SIG_BLOCK, [15])"),
}


def script(shell, kind):
    return lambda inner: shlex.join([shell, "-c", SCRIPTS[kind].format(inner)])


def program(kind):
    return lambda inner: f"{PYTHON} -c {shlex.quote(PROGRAMS[kind])} {inner}"


def nested(outer, inner):
    return lambda command: outer(inner(command))


def in_shell(shell):
    return {kind: script(shell, kind) for kind in SCRIPTS}


WRAPPERS = {
    "sh": in_shell("sh"),
    "bash": in_shell("bash"),
    "programs": {kind: program(kind) for kind in PROGRAMS}
    | {
        "none": lambda inner: inner,
        "spawns": lambda inner: f"{inner} spawn",
        "job-control": lambda inner: shlex.join(
            ["bash", "-c", "set -m; " + SCRIPTS["defers"].format(inner)]
        ),
    },
    "in a program": {
        kind: nested(program("forwards"), inner) for kind, inner in in_shell("bash").items()
    },
    "in a script": {
        kind: nested(script("bash", "defers"), inner) for kind, inner in in_shell("sh").items()
    },
}


def serving(node, wrappers):
    (node.folder / "server.py").write_text(SERVER)
    node.start(
        **{
            name: {
                "command": ["sh", "-c", "exec " + wrap(f"{PYTHON} server.py {name}")],
                "stop": {"timeout": 60},
            }
            for name, wrap in wrappers.items()
        }
    )
    wait_for(lambda: all((node.folder / f"{name}.up").exists() for name in wrappers), 60)
    return lambda: {path.stem: path.read_text().split() for path in node.folder.glob("*.notes")}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_server_hears_of_the_stop_once_and_its_worker_finishes(node, kind):
    wrappers = WRAPPERS[kind]
    notes, stop = serving(node, wrappers), node.spawn("stop")
    wait_for(lambda: notes().keys() == wrappers.keys(), describe=lambda: {*wrappers} - {*notes()})
    (node.folder / "go").touch()
    assert stop.wait(30) == 0
    assert notes() == {name: ["signal", "finished"] for name in wrappers}


def test_a_process_that_a_dead_warden_had_stopped_is_continued(node):
    notes = serving(node, {"one": WRAPPERS["programs"]["none"]})
    worker, stop = node.pids("one", "child")[0], node.spawn("stop")
    wait_for(notes)
    os.kill(worker, signal.SIGSTOP)
    wait_for(lambda: psutil.Process(worker).status() == psutil.STATUS_STOPPED)
    kill(*node.pids(role="warden"))
    (node.folder / "go").touch()
    assert stop.wait(30) == 0
    assert notes() == {"one": ["signal", "finished"]}


SLEEPER = """
import signal, sys, threading, time
for _ in range(20):
    threading.Thread(target=time.sleep, args=[300], daemon=True).start()
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
try:
    print("up", flush=True)
    time.sleep(300)
finally:
    time.sleep(0.5)
    print("tidied", flush=True)
"""
FORWARDS = """
import signal, subprocess, sys
child = subprocess.Popen(sys.argv[1:])
signal.signal(signal.SIGTERM, lambda *_: child.terminate())
child.wait()
"""
FORWARDS_AND_EXITS = FORWARDS.replace("child.terminate()", "sys.exit(child.terminate())")


@pytest.mark.parametrize(
    "wrapper",
    [
        ["bash", "-c", 'trap : EXIT; "$$@"', "bash"],
        ["bash", "-c", """trap 'kill $$!' TERM; "$$@" & wait""", "bash"],
        [sys.executable, "-c", FORWARDS],
        [sys.executable, "-c", FORWARDS_AND_EXITS],
        ["timeout", "300"],
    ],
    ids=[
        "a shell that dies",
        "a shell that forwards",
        "a program that forwards",
        "one that forwards and exits",
        "timeout",
    ],
)
def test_the_signal_reaches_the_main_thread_of_a_python_with_threads(node, wrapper):
    command = [*wrapper, sys.executable, "-c", SLEEPER]
    node.start(app={"command": command, "replicas": 4})
    wait_for(lambda: all(node.log(f"app.{n}") for n in range(4)), 60)
    node("stop")
    assert [node.log(f"app.{n}") for n in range(4)] == ["up\ntidied\n"] * 4, node("why").stdout
