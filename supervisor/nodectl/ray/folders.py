"""The folders that a Ray node fills."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence

from nodectl.config import flags
from nodectl.store.state import State


def in_use(state: State) -> dict[str, str]:
    """Return each by its name in metrics. Until a raylet runs, only the config tells of them."""
    if not ((service := state.node.services.get("ray")) and service.spec.ray):
        return {}
    args, env = service.spec.ray.args, state.launch.invocation.env | service.spec.env
    ray = run.ray if (run := state.runs.get(str(service.run))) else None
    argv = ray.components["raylet"].argv if ray and "raylet" in ray.components else ()
    found = {"temp": flags.value(argv, "--temp_dir") or flags.temp_dir(args, env)}
    # The raylet's flag has the first spill folder, even if the head chose it for a worker.
    first = flags.value(argv, "--fallback_directory")
    spills = dict.fromkeys(filter(None, [first, *configured_spills(args, env)]))
    found |= {f"spill.{index}" if index else "spill": path for index, path in enumerate(spills)}
    if (plasma := flags.value(argv, "--plasma_directory")) and plasma != "/dev/shm":
        found["plasma"] = plasma
    return {name: os.path.join(service.spec.directory, path) for name, path in found.items()}


def configured_spills(args: Sequence[str], env: Mapping[str, str]) -> list[str]:
    if one := flags.value(args, "--object-spilling-directory"):
        return [one]
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        system = json.loads(flags.value(args, "--system-config") or "{}")
        config = system.get("object_spilling_config") or env["RAY_object_spilling_config"]
        paths = json.loads(config)["params"]["directory_path"]
        return [path for path in ([paths] if isinstance(paths, str) else paths) if os.fspath(path)]
    return []
