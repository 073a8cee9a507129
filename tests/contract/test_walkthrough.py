"""The commands of the walkthrough print what it shows, apart from the numbers."""

import re
import subprocess

import pytest

from harness import wait_for
from manual import DOCS

pytestmark = pytest.mark.ray

ONLY_READS = ("nodectl why", "nodectl ps", "nodectl logs")


def plain(line):
    return " ".join(re.sub(r"\d[\d.:-]*(m?s\b| [KMG]?i?B\b)?", "0", line).split())


def missing(shown, output):
    lines = [plain(line) for line in output.splitlines()]
    patterns = (".*".join(re.escape(part.strip()) for part in plain(s).split("…")) for s in shown)
    return [p for p in patterns if p and not any(re.fullmatch(p, line) for line in lines)]


def test_the_walkthrough(nodes, outside_address):
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": None, "COLUMNS": "120"}
    head, _ = nodes(env=env), nodes("worker", env=env)
    page = (DOCS / "walkthrough.md").read_text()
    (head.folder / "job.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    session = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    steps = [step.splitlines() for step in re.split(r"(?m)^\$ ", session)[1:]]
    assert len(steps) > 10

    def run(command):
        both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command.split(), env=head.env, cwd=head.folder, check=True, **both)

    for command, *shown in steps:
        if command.startswith(ONLY_READS):  # A reader takes longer to type it than we do.
            wait_for(
                lambda c=command, s=shown: not missing(s, run(c).stdout),
                60,
                lambda c=command: run(c),
            )
        else:
            output = run(command).stdout
            assert not missing(shown, output), output
