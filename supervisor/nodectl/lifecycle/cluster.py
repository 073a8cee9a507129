"""Waits for nodes to join the Ray cluster."""

import time

from nodectl.core import text
from nodectl.lifecycle.answers import Cluster
from nodectl.lifecycle.connection import Connection
from nodectl.lifecycle.errors import NodectlError, NotRunningError

_SHORTEST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0


def pause(waited: float, answer_took: float) -> float:
    """Return the time until the next look. Each has the head list every node, so they thin out.

    However large the cluster, at most a tenth of the time goes into answering.
    """
    return max(min(waited / 5, _LONGEST_PAUSE), _SHORTEST_PAUSE, 9 * answer_took)


def await_nodes(daemon: Connection, count: int, timeout: float) -> Cluster:
    """Return the cluster once `count` nodes are alive and not draining.

    A head that does not answer is waited for too.
    """
    began = time.monotonic()
    if not daemon.status()["ray"]:
        raise NodectlError("this node runs no Ray")
    while True:
        asked_at = time.monotonic()
        try:
            cluster = daemon.nodes()
        except NotRunningError:
            raise
        except NodectlError as error:
            fault = str(error)
        else:
            alive = sum(node["state"] == "alive" for node in cluster["nodes"])
            if alive >= count:
                return cluster
            fault = f"{alive} of {count} alive"
        now = time.monotonic()
        if (left := began + timeout - now) <= 0:
            raise NodectlError(f"gave up waiting for nodes after {text.duration(timeout)}: {fault}")
        time.sleep(min(pause(now - began, now - asked_at), left))
