"""`nodectl signal`."""

import signal

import pytest

from harness import SLEEP, python, wait_for
from nodectl.client import NodectlError

PARENT_AND_CHILD = python("""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGUSR1])
who = "parent" if os.fork() else "child"
os.write(1, f"{who} listens\\n".encode())
while True:
    os.write(1, f"{who} {signal.sigwait([signal.SIGHUP, signal.SIGUSR1]).name}\\n".encode())
""")


def test_a_signal_reaches_the_leaders_or_the_whole_tree_and_no_other_service(node):
    node.start(web={"command": PARENT_AND_CHILD, "replicas": 2}, other=SLEEP, off=SLEEP)

    def heard(name, *lines):
        expected = sorted(["parent listens", "child listens", *lines])
        wait_for(
            lambda: sorted(node.log(name).splitlines()) == expected, 20, lambda: node.log(name)
        )

    heard("web.0")
    heard("web.1")
    first, second = (node.service(name)["pid"] for name in ("web.0", "web.1"))
    said = node("signal", "hup", "web").stdout
    assert said == f"sent SIGHUP to web.0 (pid {first}), web.1 (pid {second})\n"
    heard("web.0", "parent SIGHUP")
    whole = node.client.signal(signal.SIGUSR1, "web.1", all=True)["signalled"]
    assert whole == {"web.1": [second, *node.pids("web.1", "child")]}
    heard("web.1", "parent SIGHUP", "parent SIGUSR1", "child SIGUSR1")
    [request] = node.events("request", "web.0")
    assert request["message"].endswith(f" sent SIGHUP to {first}")

    for words, fault in [
        (("HUPP", "other"), '"HUPP" is not a signal'),
        ((0, "other"), "0 is not a signal"),
        (("KILL", "other", "webb"), 'did you mean "web"'),
        (("KILL",), "name the services"),
    ]:
        with pytest.raises(NodectlError, match=fault):
            node.client.signal(*words)
    assert node.service("other")["last_exit"] is None

    node.client.stop("off")
    said = node("signal", "TERM", "off", "other", code=1).stderr
    assert "sent SIGTERM to other" in said
    assert "SIGTERM was not sent to off" in said
    assert node.wait("other", restarts=1)["last_exit"]["kind"] == "signalled"
    assert node.service("other")["last_exit"]["cause"] == "killed by SIGTERM, sent by nodectl"
