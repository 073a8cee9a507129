"""Logs that are changed from outside: later output is still logged, readable and clean."""

import os
import shutil
import signal
import subprocess

import pytest

from harness import kill, shell, wait_for

# `LINK` is the name that people and logrotate use, and `FILE` is what it points to.
CHANGES = {
    "removed": "rm $FILE",
    "link removed": "rm $LINK",
    "index removed": "rm ${FILE%log}idx",
    "folder removed": "rm -r ${FILE%/*}",
    "all removed": "rm -r ${LINK%/*}",
    "emptied": ": > $LINK",
    "cut": "truncate --size=3 $FILE",
    "added to": "echo a note of ours >> $LINK",
    "moved": "mv $FILE $FILE.old",
    "compressed": "gzip $FILE",
    "edited": "sed -i s/./longer/ $FILE",
    "logrotate": 'echo "$FILE {\n rotate 1\n create\n}" > c; logrotate -f -s s c',
    "copytruncate": 'echo "$FILE {\n rotate 1\n copytruncate\n}" > c; logrotate -f -s s c',
}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("logrotate"), reason="needs logrotate")
def test_output_after_any_change_is_read_whole_by_a_follower_and_afterwards(node):
    os.mkfifo(node.folder / "words")
    node.start(one=shell("exec cat 0<> words"))
    follower = node.spawn("logs", "one", "-f")
    link = node.state / "logs" / "one.log"

    def say(word):
        (node.folder / "words").write_text(f"{word}\n")
        lines = iter(follower.stdout.readline, "")
        assert any(line.endswith(f"{word}\n") for line in lines)

    say("first")
    for name, change in CHANGES.items():
        names = {"LINK": str(link), "FILE": str(link.resolve())}
        subprocess.run(change, shell=True, check=True, cwd=node.folder, env=node.env | names)
        say(f"after it was {name}")
        say(last := f"and more after it was {name}")
        whole = node("logs", "one").stdout
        assert whole.endswith(f"after it was {name}\n{last}\n"), name
        assert "\0" not in whole, name
        assert node("logs", "one", "-n", "1").stdout == f"{last}\n", name
        say(".")  # The link is made again with the next mark in the index.
        assert link.read_text().endswith(f"{last}\n.\n"), name

    shutil.rmtree(link.parent)
    kill(*node.pids(role="warden"))  # The next one begins again at offset 0.
    say("after a new warden")
    follower.send_signal(signal.SIGINT)
    assert follower.wait(10) == 130
    assert node.service("one")["dropped_bytes"] == 0


def test_a_log_that_is_emptied_again_and_again_gets_no_zeros(node):
    node.start(one=shell("timeout 20 yes"))
    link = node.state / "logs" / "one.log"
    wait_for(link.exists)
    for _ in range(100):
        subprocess.run(["truncate", "--no-create", "--size=0", link], check=True)
    node("stop")
    assert "\0" not in node.log("one")
