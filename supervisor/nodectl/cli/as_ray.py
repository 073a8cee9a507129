"""What nodectl does when it is called as `ray`, through the shim."""

import os
from collections.abc import Callable

from nodectl.cli.options import Preset
from nodectl.lifecycle import shim

Invoke = Callable[[list[str], Preset], int]


def answer(words: list[str], invoke: Invoke) -> int:
    """Run `ray WORDS`, and return its exit code. `invoke` runs a command of nodectl."""
    if (ours := shim.for_nodectl(words)) is None:
        shim.become_ray(words)
    ray = shim.real_ray()
    if os.environ.get("NODECTL_NAME") or any(w.partition("=")[0] == "--name" for w in ours):
        return invoke(ours, Preset(ray=ray, as_ray=True))
    if ours[0] == "stop":
        return max([invoke(ours, Preset(name)) for name in shim.nodes_to_stop()], default=0)
    with shim.vacant_node() as folder:
        name = folder.name
        # The config is the first node's. A second would clash with its ports and services.
        code = invoke(ours, Preset(name, ray, finds_config=name == "default", as_ray=True))
        if code == 1 and folder.is_locked():
            # It timed out. Were it to keep trying, a caller that tries again would get two nodes.
            invoke(["stop", "--reason=`ray start` failed"], Preset(name))
        return code
