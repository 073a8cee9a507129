"""The cluster, one row a node."""

import asyncio
from typing import Any

from nodectl.core import text
from nodectl.ray import messages
from nodectl.ray.errors import CallError
from nodectl.ray.rpc import Gcs

_TIMEOUT = 3.0
_DEATHS = {1: "stopped", 2: "died", 3: "drained (preempted)", 4: "drained (idle)"}


async def table(gcs: Gcs, own_id: str | None) -> dict[str, Any]:
    try:
        nodes, available = await asyncio.gather(gcs.nodes(_TIMEOUT), gcs.available(_TIMEOUT))
    except CallError as error:
        return {"error": f"the head at {gcs.address} does not answer: {error}"}
    ordered = sorted(nodes, key=lambda n: (n.state, not n.is_head, n.address, n.started_ms))
    rows = [_row(node, available.get(node.id), own_id) for node in ordered]
    totals: dict[str, dict[str, float]] = {}
    for row in rows:
        for name, amounts in row["resources"].items() if row["state"] != "dead" else ():
            total = totals.setdefault(name, {"used": 0.0, "total": 0.0})
            total["used"] += amounts["used"]
            total["total"] += amounts["total"]
    return {"nodes": rows, "totals": totals}


def _row(node: Any, available: dict[str, float] | None, own_id: str | None) -> dict[str, Any]:
    dead = node.state == messages.NODE_DEAD
    draining = node.snapshot.state == messages.SNAPSHOT_DRAINING
    cause = ": ".join(filter(None, [_DEATHS.get(node.death.reason, "unknown"), node.death.text]))

    def used(name: str, total: float) -> float:
        # Ray leaves out a resource of which none is free, and a node that has yet to report.
        return 0.0 if dead or available is None else max(total - available.get(name, 0.0), 0.0)

    return {
        "node_id": node.id.hex(),
        "address": text.printable(node.address),
        "hostname": text.printable(node.hostname),
        "head": node.is_head,
        "self": node.id.hex() == own_id,
        "state": "dead" if dead else "draining" if draining else "alive",
        "cause": text.printable(cause) if dead else None,
        "resources": {
            text.printable(amount.name): {
                "used": used(amount.name, amount.value),
                "total": amount.value,
            }
            for amount in sorted(node.totals, key=lambda amount: amount.name)
            if not amount.name.startswith("node:") and "_group_" not in amount.name
        },
    }
