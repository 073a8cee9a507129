"""Checks the parts of Ray that are written in Python: the dashboard, the agents and the rest."""

import asyncio
import glob
import os
from collections.abc import Sequence

from nodectl.config import flags
from nodectl.core import text, units
from nodectl.core.ray_state import RayState
from nodectl.core.run import Member
from nodectl.engine import network_probes
from nodectl.engine.shortage import HinderedError
from nodectl.host import procfs

_CONNECTED = b"03"
_PATH = "/api/healthz"
"""Needs no token. Any answer will do: it shows that the server's event loop turns."""


async def ask(ray: RayState, name: str, timeout: float) -> str | None:
    """Return why a component or an agent seems frozen, or None if it does not."""
    component = ray.components.get(name)
    if component and (process := procfs.find(component.identity)) and process.state in "Tt":
        return "it is stopped by a signal or a debugger"
    if address := _address(ray, name):
        try:
            async with asyncio.timeout(timeout):
                await network_probes.http_status(f"http://{address}{_PATH}")
        except (network_probes.ProbeError, HinderedError) as error:
            return str(error)
        except TimeoutError:
            return f"no answer in {text.duration(timeout)}"
    return None


def _address(ray: RayState, name: str) -> str | None:
    """Return where it serves HTTP, if it does."""
    if ray.joined and ray.raylet and name in ray.joined.agent_ports:
        return units.join_address(ray.raylet.node_ip, ray.joined.agent_ports[name])
    argv = ray.components[name].argv if name == "dashboard" else ()
    port, host = flags.value(argv, "--port") or "", flags.value(argv, "--host") or ""
    if not port.isdecimal() or not int(port) or {"--disable-frontend", "--minimal"} & {*argv}:
        return None
    return units.join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), int(port))


def outside_clients(ray: RayState, members: Sequence[Member]) -> int:
    """Return how many of the raylet's clients are not ours, such as a user's `python train.py`.

    The raylet cannot be asked: for its answer it would wait for a frozen agent that is a client.
    """
    path = os.fsencode(ray.raylet.socket) if ray.raylet else b""
    rows = (line.split(None, 7) for line in procfs.read_file("/proc/net/unix").splitlines())
    connected = sum(row[7:] == [path] and row[5] == _CONNECTED for row in rows)
    return max(connected - sum(_is_client(process.pid) for process in members), 0)


def _is_client(pid: int) -> bool:
    """Return whether a process is a worker or a driver, each of which has this thread."""
    names = (procfs.read_file(path) for path in glob.glob(f"/proc/{pid}/task/*/comm"))
    return b"worker.io\n" in names
