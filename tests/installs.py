"""Installs nodectl into a new environment: this checkout, or a release from its history.

There is no network here, so a new environment is given this one's libraries through a link
to each, which leaves out nodectl itself. A library that only a release still needs therefore
belongs in the `test` extra.
"""

import subprocess
import sysconfig
import venv
from pathlib import Path

from harness import ROOT

# The commit of each release that today's code must stay compatible with.
RELEASES = {
    "0.1.0": "3f9e0fe",
}
LIBRARIES = Path(sysconfig.get_path("purelib"))


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, source):
    """Return the new environment's site-packages. It has no `ray` command."""
    venv.create(folder / "venv", symlinks=True)
    [site] = folder.glob("venv/lib/*/site-packages")
    (links := folder / "libraries").mkdir()
    for entry in LIBRARIES.iterdir():
        if "nodectl" not in entry.name and entry.suffix != ".pth":
            (links / entry.name).symlink_to(entry)
    (site / "libraries.pth").write_text(f"{links}\n")
    pip = [folder / "venv/bin/python", "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    run(*pip, source)
    return site


def is_in_history(version):
    """Return whether this checkout has the release's commit. A shallow clone may not."""
    argv = ["git", "cat-file", "-e", RELEASES[version]]
    return subprocess.run(argv, cwd=ROOT, capture_output=True, check=False).returncode == 0


def install_release(folder, version):
    """Install a release under `folder`, and return the path of its command."""
    archive = folder / "release.tar"
    run("git", "archive", "--prefix=nodectl/", f"--output={archive}", RELEASES[version], cwd=ROOT)
    install(folder, archive)
    program = folder / "venv/bin/nodectl"
    assert run(program, "--version") == f"nodectl {version}\n"
    return program
