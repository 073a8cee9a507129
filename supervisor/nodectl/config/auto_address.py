"""Resolves `--address=auto` by Ray's own rules."""

from collections.abc import Mapping, Sequence

from nodectl.config import flags
from nodectl.host import procfs


def resolve(env: Mapping[str, str], args: Sequence[str]) -> str:
    """Return the address of the head to join. Raises ValueError if there is none to be found."""
    if (given := env.get("RAY_ADDRESS", "")) not in ("", "auto"):
        return given
    path = f"{flags.temp_dir(args, env)}/ray_current_cluster"
    latest = procfs.read_file(path).decode(errors="replace").strip()
    running = _heads_of_local_raylets()
    if len(running) == 1 or (running and not latest):
        return min(running)
    if not latest:
        raise ValueError(
            f'"auto" finds no cluster: RAY_ADDRESS is not set, no raylet runs here, and there is'
            f' no {path} (write "HOST:PORT")'
        )
    return latest


def _heads_of_local_raylets() -> set[str]:
    raylets = [process for process in procfs.scan() if process.name == "raylet"]
    return {head for p in raylets if (head := flags.value(procfs.argv(p)[1:], "--gcs-address"))}
