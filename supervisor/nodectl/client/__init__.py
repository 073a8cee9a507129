"""Controls a running node from Python. This is the only public module of nodectl.

    from nodectl.client import Client

    node = Client()
    if not node.status()["ready"]:
        node.restart("api", rolling=True)

Answers are the JSON of the control API, as typed dictionaries. Later releases may add keys.
"""

import contextlib
import os
from collections.abc import Iterator

from nodectl.control import connection, locate, stop
from nodectl.control.errors import NodectlError, NotRunningError
from nodectl.core import answers
from nodectl.core.answers import Exit, Process, Result, Service, Status
from nodectl.linux import fs

__all__ = [
    "Client",
    "Exit",
    "NodectlError",
    "NotRunningError",
    "Process",
    "Result",
    "Service",
    "Status",
]


@contextlib.contextmanager
def _public_errors() -> Iterator[None]:
    try:
        yield
    except fs.OutOfResourcesError as error:
        raise NodectlError(str(error)) from None


class Client:
    """A node, found as the command finds it. Threads may share one: each call connects anew.

    A refused request raises `NodectlError`, and a node that is down `NotRunningError`. Times are
    in seconds.
    """

    @_public_errors()
    def __init__(
        self, name: str | None = None, state_dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._daemon = connection.Connection(locate.locate(name, state_dir))

    @_public_errors()
    def status(self) -> Status:
        """The node, each of its services, and Ray's health."""
        return connection.status_of(self._daemon.folder)

    @_public_errors()
    def processes(self, *, own: bool = False) -> list[Process]:
        """The services' processes, parents first. With `own`, nodectl's too."""
        return self._daemon.processes(own=own)

    @_public_errors()
    def nodes(self) -> answers.Cluster:
        """The Ray cluster: `{"nodes": [...], "totals": {...}}`."""
        return self._daemon.nodes()

    @_public_errors()
    def start(self, *services: str, timeout: float = 120, wait: bool = True) -> Result:
        """Start services in a running node. With none named, wait for those that are starting."""
        return self._daemon.start(services, timeout, wait)

    @_public_errors()
    def stop(
        self,
        *services: str,
        grace_period: float | None = None,
        force: bool = False,
        drain: bool = True,
        reason: str = "",
        wait: bool = True,
    ) -> Result:
        """Stop services. With none named, stop the node, and nodectl's own processes too.

        Like `nodectl stop`, this also stops a node whose launcher died or whose daemon does not
        answer, and the systemd unit that runs it. What the command would say about that on
        standard error is in the result's `warnings`.
        """
        options = connection.StopOptions(grace_period, force, drain, reason)
        warnings: list[str] = []
        try:
            result = stop.stop(self._daemon, services, options, warnings.append, wait)
        except OSError as error:
            raise NodectlError(f"cannot stop {self._daemon.folder.name}: {error}") from error
        if warnings:
            result["warnings"] = warnings
        return result

    @_public_errors()
    def restart(
        self,
        *services: str,
        rolling: bool = False,
        grace_period: float | None = None,
        force: bool = False,
        drain: bool = True,
        reason: str = "",
        timeout: float = 120,
        wait: bool = True,
    ) -> Result:
        """Restart services. With none named, all that were not stopped by name."""
        options = connection.StopOptions(grace_period, force, drain, reason)
        return self._daemon.restart(services, options, rolling=rolling, timeout=timeout, wait=wait)

    @_public_errors()
    def signal(self, signal: str | int, *services: str, all: bool = False) -> Result:
        """Send a signal, such as "HUP", to each service's leader, or to `all` of its processes."""
        return self._daemon.signal(signal, services, all)

    @_public_errors()
    def sweep(
        self, *services: str, dry_run: bool = False, grace_period: float | None = None
    ) -> Result:
        """Stop the orphans whose owners are gone, and nothing else."""
        return self._daemon.sweep(services, dry_run, grace_period)

    @_public_errors()
    def reload(self, *, dry_run: bool = False, timeout: float = 120, wait: bool = True) -> Result:
        """Read the node's config again, and apply the difference."""
        return self._daemon.reload(dry_run=dry_run, timeout=timeout, wait=wait)
