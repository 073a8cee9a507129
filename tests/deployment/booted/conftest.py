import shutil

import pytest

from containers import IMAGE, Container
from harness import cgroup_trouble, is_real_root


@pytest.fixture
def containers(folder):
    """Makes containers, which have `folder` at /mnt. Afterwards they are killed."""
    if not (is_real_root() and shutil.which("runc") and (IMAGE / ".built").exists()):
        pytest.skip("needs root, runc and `make .container-root/.built`")
    if trouble := cgroup_trouble():
        pytest.skip(trouble)
    made = []

    def make(*args, **settings):
        made.append(Container(folder, *args, name=f"container{len(made)}", **settings))
        return made[-1]

    yield make
    for container in made:
        container.close()
