"""The command as a person meets it: in a real terminal, with completion, and `doctor`."""

import shutil
import socket
import subprocess

import pytest

from harness import SLEEP, running, shell, wait_for
from nodectl import __version__

SIZES = {"narrow": (48, 14), "wide": (160, 40)}


class Terminal:
    """A shell in tmux, with a server of its own."""

    def __init__(self, node, width, height):
        self.tmux = ["tmux", "-u", "-S", node.folder / "tmux", "-f", "/dev/null"]
        env = node.env | {"PS1": "$ ", "LANG": "C.UTF-8"}
        env.pop("NO_COLOR", None)
        session = ["new-session", "-d", "-x", str(width), "-y", str(height), "bash", "--norc"]
        subprocess.run([*self.tmux, *session], env=env, cwd=node.folder, check=True)
        self.shows("$")

    def press(self, *keys):
        subprocess.run([*self.tmux, "send-keys", *keys], check=True)

    def screen(self, *options):
        return subprocess.check_output([*self.tmux, "capture-pane", "-p", *options], text=True)

    def shows(self, text):
        """The screen, once it has this text, however the lines are broken."""

        def showing():
            screen = self.screen()
            return "".join(text.split()) in "".join(screen.split()) and screen

        return wait_for(showing, describe=self.screen)


@pytest.fixture(params=SIZES)
def terminal(request, node):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    node.configure(one=SLEEP)
    made = Terminal(node, *SIZES[request.param])
    yield made
    subprocess.run([*made.tmux, "kill-server"], check=True)


def test_start_and_stop_show_what_they_wait_for_and_leave_only_the_result(node, terminal):
    drain = ["sh", "-c", "until [ -e drained ]; do sleep 0.05; done"]
    ready = {"exec": ["test", "-e", "go"], "interval": 0.1}
    node.configure(api={"command": SLEEP, "ready": ready, "stop": {"drain": drain}})
    terminal.press("nodectl start", "Enter")
    terminal.shows("exec probe: exited")
    (node.folder / "go").touch()
    assert "starting" not in terminal.shows("READY")

    terminal.press("clear; nodectl stop", "Enter")
    assert "draining" in terminal.shows("signal in 2")
    (node.folder / "drained").touch()
    screen = terminal.shows("stopped: no process is left")
    assert "drained in" in screen
    assert "draining" not in screen


def test_top_shows_trees_and_events_and_gives_the_terminal_back(node, terminal):
    node.start(tree=shell("sleep 301 & exec sleep 302"), many={"command": SLEEP, "replicas": 2})
    terminal.press("nodectl top -d 0.2; echo left with $?", "Enter")
    screen = terminal.shows("└─ sleep 301")
    assert screen.startswith("default  READY")
    assert all(word in screen for word in ("MEMORY", "many.0", "many.1", "MiB"))
    node("stop", "tree")
    assert "NOT READY" in terminal.shows("stopped by root")
    terminal.press("q")
    assert "MEMORY" not in terminal.shows("left with 0")


def test_no_color_turns_colour_off(node, terminal):
    node("start")
    for prefix, coloured in (("", True), ("NO_COLOR=1 ", False)):
        terminal.press(f"clear; {prefix}nodectl status; echo shown-$((0 + {+coloured}))", "Enter")
        terminal.shows(f"shown-{+coloured}")
        assert ("\x1b[" in terminal.screen("-e")) == coloured


def test_ctrl_c_stops_a_run_and_a_second_forces_it(node, terminal):
    node.configure(api={"command": SLEEP, "stop": {"drain": SLEEP, "drain_timeout": 200}})
    terminal.press("nodectl run; echo left with $?", "Enter")
    terminal.shows("api: ready")
    terminal.press("C-c")
    terminal.shows("api: draining")
    terminal.press("C-c")
    terminal.shows("left with 0")


def test_tab_completes_services_whether_or_not_the_node_runs(node, terminal):
    node.configure(exporter=SLEEP, workers={"command": SLEEP, "replicas": 2})
    terminal.press('eval "$(_NODECTL_COMPLETE=bash_source nodectl)"', "Enter")
    terminal.press("nodectl start exp", "Tab")
    terminal.shows("nodectl start exporter")
    terminal.press("Enter")
    terminal.shows("health:")
    node.config.write_text("")
    terminal.press("nodectl logs workers.", "Tab", "Tab", "Tab")
    terminal.shows("workers.0 workers.1")


def test_version(node):
    assert node("--version").stdout == f"nodectl {__version__}\n"


def test_top_without_a_terminal_says_what_to_use(node):
    assert "top needs a terminal" in node("top", code=2).stderr


def test_doctor_gives_a_fix_for_each_fault_and_touches_nothing(node):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        args = [f"--temp-dir=/tmp/{'x' * 60}", f"--object-store-memory={1 << 50}"]
        node.configure(
            node={"http": f"127.0.0.1:{port}", "containment": "keeper"},
            ray={"address": "127.0.0.1:9", "args": args, "limits": {"nofile": 1024}},
        )
        with running("bash", "-c", "exec -a ray::IDLE sleep 300") as stranger:
            findings = {finding["check"]: finding for finding in node.json("doctor", code=1)}
            assert stranger.poll() is None
    faults = {name: found["level"] for name, found in findings.items() if found["fix"]}
    assert faults.items() >= {
        ("containment", "warning"),
        ("ports", "failed"),
        ("token", "warning"),
        ("head", "failed"),
        ("file limit", "warning"),
        ("shared memory", "warning"),
        ("socket path", "failed"),
        ("other ray", "warning"),
    }
    assert f"pid {stranger.pid}" in findings["other ray"]["found"]
    assert (findings["ray"]["level"], findings["ray"]["found"][:2]) == ("ok", "2.")
    assert not node.state.exists()
