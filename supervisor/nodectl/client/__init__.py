"""Controls a running node from Python. This is the only public module of nodectl.

    from nodectl.client import Client

    node = Client()
    if not node.status()["ready"]:
        node.restart("api", rolling=True)

Answers are the JSON of the control API, as typed dictionaries. Later releases may add keys.
"""

import os

from nodectl.lifecycle import answers as _answers
from nodectl.lifecycle import connection as _connection
from nodectl.lifecycle import locate as _locate
from nodectl.lifecycle import status as _status
from nodectl.lifecycle import stop as _stop
from nodectl.lifecycle.answers import Exit, Process, Result, Service, Status
from nodectl.lifecycle.errors import NodectlError, NotRunningError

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


class Client:
    """A node, found as the command finds it. Threads may share one: each call connects anew.

    A refused request raises `NodectlError`, and a node that is down `NotRunningError`. Times are
    in seconds.
    """

    def __init__(
        self, name: str | None = None, state_dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._daemon = _connection.Connection(_locate.locate(name, state_dir))

    def status(self) -> Status:
        """The node, each of its services, and Ray's health."""
        return _status.ask(self._daemon.folder)

    def processes(self, *, own: bool = False) -> list[Process]:
        """The services' processes, parents first. With `own`, nodectl's too."""
        return self._daemon.processes(own=own)

    def nodes(self) -> _answers.Cluster:
        """The Ray cluster: `{"nodes": [...], "totals": {...}}`."""
        return self._daemon.nodes()

    def start(self, *services: str, timeout: float = 120, wait: bool = True) -> Result:
        """Start services in a running node. With none named, wait for those that are starting."""
        return self._daemon.start(services, timeout, wait)

    def stop(
        self,
        *services: str,
        grace_period: float | None = None,
        force: bool = False,
        drain: bool = True,
        reason: str = "",
    ) -> Result:
        """Stop services. With none named, stop the node, and nodectl's own processes too.

        Like `nodectl stop`, this also stops a node whose launcher died or whose daemon does not
        answer, and the systemd unit that runs it. What the command would say about that on
        standard error is in the result's `warnings`.
        """
        options = _connection.StopOptions(grace_period, force, drain, reason)
        warnings: list[str] = []
        try:
            result = _stop.stop(self._daemon, services, options, warnings.append)
        except OSError as error:
            raise NodectlError(f"cannot stop {self._daemon.folder.name}: {error}") from error
        if warnings:
            result["warnings"] = warnings
        return result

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
        options = _connection.StopOptions(grace_period, force, drain, reason)
        return self._daemon.restart(services, options, rolling=rolling, timeout=timeout, wait=wait)

    def signal(self, signal: str | int, *services: str, all: bool = False) -> Result:
        """Send a signal, such as "HUP", to each service's leader, or to `all` of its processes."""
        return self._daemon.signal(signal, services, all)

    def sweep(
        self, *services: str, dry_run: bool = False, grace_period: float | None = None
    ) -> Result:
        """Stop the orphans whose owners are gone, and nothing else."""
        return self._daemon.sweep(services, dry_run, grace_period)

    def reload(self, *, dry_run: bool = False, timeout: float = 120, wait: bool = True) -> Result:
        """Read the node's config again, and apply the difference."""
        return self._daemon.reload(dry_run=dry_run, timeout=timeout, wait=wait)
