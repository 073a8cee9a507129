"""Rules for the source that import-linter cannot state."""

import ast
import re
from pathlib import Path

import nodectl

SOURCE = Path(nodectl.__file__).parent


def paths_in(file):
    """Yield each string of a file that begins with /proc, with "{}" for what is put into it."""
    for node in ast.walk(ast.parse(file.read_text())):
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        if isinstance(node, ast.JoinedStr | ast.Constant):
            text = "".join(str(p.value) if isinstance(p, ast.Constant) else "{}" for p in parts)
            if text.startswith("/proc"):
                yield text


def test_only_procfs_reads_the_files_of_a_process():
    found = {
        (str(file.relative_to(SOURCE)), path)
        for file in SOURCE.rglob("*.py")
        for path in paths_in(file)
        if re.match(r"/proc/(\{|\d|self|thread-self|net)", path) and file.name != "procfs.py"
    }
    # `procfs` is built on `syscalls`, which needs this in place of close_range(2).
    assert found == {("linux/syscalls.py", "/proc/self/fd")}
