"""Keeps the Ray nodes of one machine off each other's ports.

Ray binds a port seconds after nodectl has chosen it. So a node first claims the port, by binding an
abstract Unix socket. The nodes of all users can see such a claim, and it ends with its holder.
"""

import asyncio
import errno
import random
import socket
from collections.abc import Iterable, Iterator, Sequence

from nodectl.config import ray_command
from nodectl.engine.ports import bind_error, describe, holders, is_free
from nodectl.host.folder import peer

GCS_PORT = 6379
_PINNABLE = (
    "--object-manager-port",
    "--node-manager-port",
    "--dashboard-agent-listen-port",
    "--dashboard-agent-grpc-port",
    "--runtime-env-agent-port",
    "--metrics-export-port",
)
_HEAD_DEFAULTS = {"--dashboard-port": 8265, "--ray-client-server-port": 10001}
_HEAD_VARIABLES = {"AUTOSCALER_METRIC_PORT": 44217, "DASHBOARD_METRIC_PORT": 44227}
_DEFAULTS = {"--dashboard-agent-listen-port": 52365}
_WORKER_FLAGS = ("--min-worker-port", "--max-worker-port", "--worker-port-list")
_WORKER_PORTS = range(10002, 20000)
_SPARE_PORTS = range(20000, 32768)  # Above Ray's worker ports, below the ephemeral ports.


class PortTakenError(Exception):
    pass


class Claims:
    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}

    @property
    def names(self) -> list[str]:
        return list(self._held)

    def take(self, name: str) -> bool:
        if name not in self._held:
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0nodectl/{name}")
            except OSError:
                claim.close()
                return False
            claim.listen(64)
            self._held[name] = claim
        return True

    async def wait_for(self, name: str, timeout: float) -> None:
        """Take a claim as soon as it is free. After `timeout` seconds, go on without it."""
        deadline = asyncio.get_running_loop().time() + timeout
        while not self.take(name) and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.05)

    def release(self, *names: str) -> None:
        for name in names:
            if claim := self._held.pop(name, None):
                claim.close()


def holder(port: int) -> str:
    """Describe the process that has bound or claimed a port."""
    if not (pids := holders(port)) and (pid := _claimant(port)):
        return f"{describe(pid)}, which has reserved it for its Ray"
    return describe(next(iter(pids), None))


def node_ip_warning(args: Sequence[str]) -> str | None:
    """Return a warning if `--node-ip-address` is not this machine's. Behind NAT that can work."""
    address = ray_command.value(args, "--node-ip-address") or ""
    if bind_error(0, address) != errno.EADDRNOTAVAIL:
        return None
    return f"--node-ip-address={address} is no address of this machine"


def _claimant(port: int) -> int | None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as asker:
        if asker.connect_ex(f"\0nodectl/port/{port}"):
            return None
        return peer(asker)[0]


def pinned(args: Sequence[str], head: bool, private: bool) -> dict[str, int]:
    """Return the ports that must not be moved, by flag."""
    names = [*_PINNABLE, *(["--port", *_HEAD_DEFAULTS] if head else [])]
    given = {name: ray_command.value(args, name) for name in names}
    if head and not private and given["--port"] is None:
        given["--port"] = str(GCS_PORT)
    numbers = {name: int(port) for name, port in given.items() if port and port.isdecimal()}
    return {name: port for name, port in numbers.items() if 0 < port < 65536}


def worker_ports(args: Sequence[str]) -> Sequence[int]:
    """Return the worker ports that the flags allow. Empty if they are unset or allow any port."""
    low, high, listed = (ray_command.value(args, name) or "" for name in _WORKER_FLAGS)
    if listed:
        numbers = (int(word) for word in listed.split(",") if word.strip().isdecimal())
        return [port for port in numbers if 0 < port < 65536]
    if not (low.isdecimal() or high.isdecimal()):
        return ()
    first = int(low) if low.isdecimal() else _WORKER_PORTS[0]
    last = int(high) if high.isdecimal() else _WORKER_PORTS[-1]
    return range(first, min(last or 65535, 65535) + 1) if first else ()


def assign(
    args: Sequence[str], env: Iterable[str], head: bool, private: bool, claims: Claims, seed: str
) -> tuple[list[str], dict[str, str]]:
    """Claim a node's ports. Return the flags and variables that replace taken default ports."""
    host = ray_command.value(args, "--node-ip-address") or ""
    for name, port in pinned(args, head, private).items():
        if not (claims.take(f"port/{port}") and is_free(port, host)):
            raise PortTakenError(
                f"port {port} ({name}): Address already in use by {holder(port)};"
                " choose another, or stop its holder"
            )
    if (workers := worker_ports(args)) and not any(is_free(port, host) for port in workers):
        raise PortTakenError(
            f"every port for Ray's workers is taken, {workers[0]} by {holder(workers[0])};"
            " choose others with --min-worker-port and --max-worker-port, or --worker-port-list"
        )
    spare = _spare_ports(args, claims, seed)

    def moved(default: int) -> int | None:
        return None if is_free(default) and claims.take(f"port/{default}") else next(spare)

    added = []
    if private and ray_command.value(args, "--port") is None:
        added.append(f"--port={next(spare)}")  # Never 6379, which a `--head` may yet want.
    defaults = _DEFAULTS | (_HEAD_DEFAULTS if head else {})
    if (ray_command.value(args, "--include-dashboard") or "").lower() in (
        "false",
        "0",
        "no",
        "off",
    ):
        defaults.pop("--dashboard-port", None)
    for name, default in defaults.items():
        if ray_command.value(args, name) is None and (other := moved(default)):
            added.append(f"{name}={other}")
    if all(ray_command.value(args, name) is None for name in _WORKER_FLAGS) and not claims.take(
        "workers"
    ):
        added += ["--min-worker-port=0", "--max-worker-port=0"]  # The kernel chooses.
    variables = {
        name: str(other)
        for name, default in (_HEAD_VARIABLES if head else {}).items()
        if name not in env and (other := moved(default))
    }
    return added, variables


def _spare_ports(args: Sequence[str], claims: Claims, seed: str) -> Iterator[int]:
    """Yield free ports, the same for the same seed, so that a restarted head keeps its address."""
    workers = set(worker_ports(args))
    ports = [port for port in _SPARE_PORTS if port not in workers]
    for port in random.Random(seed).sample(ports or _SPARE_PORTS, min(len(ports) or 500, 500)):
        if f"port/{port}" not in claims.names and is_free(port) and claims.take(f"port/{port}"):
            yield port
    raise PortTakenError("there is no free port from 20000 to 32767")
