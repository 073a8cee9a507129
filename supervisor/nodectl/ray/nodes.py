"""The cluster, one row a node."""

import asyncio

from msgspec import Struct

from nodectl.core import text
from nodectl.ray.rpc import Gcs, NodeInfo

_TIMEOUT = 3.0
_DEATHS = {1: "stopped", 2: "died", 3: "drained (preempted)", 4: "drained (idle)"}


class Amount(Struct, frozen=True):
    used: float = 0.0
    total: float = 0.0


class Row(Struct, frozen=True):
    node_id: str
    address: str
    hostname: str
    head: bool
    self: bool
    state: str
    cause: str | None
    resources: dict[str, Amount]


class Cluster(Struct, frozen=True):
    nodes: list[Row]
    totals: dict[str, Amount]


async def fetch(gcs: Gcs, own_id: str | None) -> Cluster:
    """Ask the GCS for every node and its resources. Raises `CallError`."""
    nodes, available = await asyncio.gather(gcs.nodes(_TIMEOUT), gcs.available(_TIMEOUT))
    ordered = sorted(
        nodes, key=lambda n: (n.state == "dead", not n.is_head, n.address, n.started_ms)
    )
    rows = [_row(node, available.get(node.id), own_id) for node in ordered]
    totals: dict[str, Amount] = {}
    for row in rows:
        for name, amount in row.resources.items() if row.state != "dead" else ():
            earlier = totals.get(name, Amount())
            totals[name] = Amount(earlier.used + amount.used, earlier.total + amount.total)
    return Cluster(rows, totals)


def _row(node: NodeInfo, available: dict[str, float] | None, own_id: str | None) -> Row:
    dead = node.state == "dead"
    cause = ": ".join(filter(None, [_DEATHS.get(node.death_reason, "unknown"), node.death_text]))

    def used(name: str, total: float) -> float:
        # Ray leaves out a resource of which none is free, and a node that has yet to report.
        return 0.0 if dead or available is None else max(total - available.get(name, 0.0), 0.0)

    return Row(
        node_id=node.id,
        address=text.printable(node.address),
        hostname=text.printable(node.hostname),
        head=node.is_head,
        self=node.id == own_id,
        state=node.state,
        cause=text.printable(cause) if dead else None,
        resources={
            text.printable(name): Amount(used(name, total), total)
            for name, total in sorted(node.totals.items())
            if not name.startswith("node:") and "_group_" not in name
        },
    )
