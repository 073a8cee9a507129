"""Installs nodectl into a new environment: this checkout, or a release.

A clone may be shallow, so each release's source is kept in `tests/contract/releases/`:

    git archive --prefix=nodectl/ COMMIT pyproject.toml README.md supervisor | xz >VERSION.tar.xz

There is no network here, so a new environment is given this one's libraries through a link
to each, which leaves out nodectl itself. A library that only a release still needs therefore
belongs in the `test` extra.
"""

import subprocess
import venv
from pathlib import Path

import psutil

from harness import ROOT

# The commit of each release that today's code must stay compatible with.
RELEASES = {
    "0.1.0": "3f9e0fe",
    "0.2.0": "c09a555",
}
# The release whose running nodes today's code must take over.
TAKEN_OVER = "0.2.0"
LIBRARIES = Path(psutil.__file__).parents[1]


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


def install_release(folder, version):
    """Install a release under `folder`, and return the path of its command."""
    install(folder, ROOT / f"tests/contract/releases/{version}.tar.xz")
    program = folder / "venv/bin/nodectl"
    assert run(program, "--version") == f"nodectl {version}\n"
    return program
