"""The part of Ray's protocol that nodectl uses, and its replies once they are decoded.

The protobuf field numbers are valid from Ray 2.9 on.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from nodectl.core import text
from nodectl.core.answers import Amount, Cluster, ClusterNode
from nodectl.core.records import RayletFlags
from nodectl.ray import exits

SCHEMA: dict[str, dict[int, str]] = {
    "Empty": {},
    "Status": {1: "int32 code", 2: "string message"},
    "Amount": {1: "string name", 2: "double value"},  # On the wire, a map is a list of these.
    "Snapshot": {1: "int32 state"},
    "Death": {1: "int32 reason", 2: "string text"},
    "Node": {
        1: "bytes id",
        2: "string address",
        3: "string raylet_socket",
        5: "int32 port",
        7: "int32 state",
        8: "string hostname",
        11: "repeated Amount totals",
        23: "uint64 started_ms",
        25: "bool is_head",
        27: "int32 runtime_env_agent_port",
        28: "Snapshot snapshot",
        29: "Death death",
        31: "int32 dashboard_agent_port",
    },
    "Nodes": {1: "Status status", 2: "repeated Node nodes", 3: "int64 total"},
    # Ray 2.61 reads the first two fields, 2.40 the last, and 2.9 none.
    "NodeQuery": {1: "int64 limit", 2: "repeated NodeId ids", 4: "NodeId old_id"},
    "NodeId": {1: "bytes id"},
    "Addresses": {1: "repeated string addresses"},
    "Liveness": {1: "Status status", 3: "repeated bool alive"},
    "Available": {1: "bytes id", 2: "repeated Amount amounts"},
    "AllAvailable": {1: "Status status", 2: "repeated Available nodes"},
    "DrainRequest": {1: "bytes id", 2: "int32 reason", 3: "string text", 4: "int64 deadline_ms"},
    "DrainReply": {1: "bool accepted", 2: "string text"},
    "UnregisterRequest": {1: "bytes id", 2: "Death death"},
    "Id": {1: "bytes id"},
    "PythonClass": {1: "string module"},
    "Descriptor": {2: "PythonClass python"},
    "Actor": {
        7: "int64 max_restarts",
        9: "Address address",
        17: "Descriptor descriptor",
        23: "string cls",
    },
    "ActorReply": {1: "Status status", 2: "Actor actor"},
    "ActorFilter": {3: "int32 state"},
    "ActorQuery": {3: "ActorFilter filter"},
    "Actors": {1: "Status status", 2: "repeated Actor actors"},
    "Store": {7: "int64 used", 8: "int64 capacity"},
    "Stats": {6: "Store store"},
    "StatsRequest": {1: "bool with_references"},
    "Reference": {1: "bytes id", 3: "int64 size", 4: "int64 variables", 5: "int64 tasks"},
    # Ray renumbered the fields of "Worker" and "Objects" after 2.40. `Raylet.work` detects which.
    "Worker": {
        1: "int32 pending",
        5: "bytes actor_id",
        11: "int32 queued",
        12: "int32 executed",
        13: "repeated Reference references",
        15: "bytes id",
        17: "uint32 pid",
        22: "int64 running",
    },
    "OldWorker": {
        2: "int32 pending",
        9: "bytes actor_id",
        15: "int32 queued",
        16: "int32 executed",
        18: "repeated Reference references",
        20: "bytes id",
        22: "uint32 pid",
        27: "int64 running",
    },
    "Objects": {9: "int64 size", 13: "int64 count", 14: "int64 old_count", 16: "int64 old_mark"},
    "Work": {1: "repeated bytes workers", 6: "Objects objects"},
    "Key": {1: "bytes key", 2: "bytes namespace"},
    "Keys": {1: "Status status", 2: "repeated bytes keys"},
    "ManyKeys": {1: "repeated bytes keys", 2: "bytes namespace"},
    "Pair": {1: "bytes key", 2: "bytes value"},
    "Pairs": {1: "Status status", 2: "repeated Pair pairs"},
    "Put": {1: "bytes key", 2: "bytes value", 3: "bool overwrite", 4: "bytes namespace"},
    "Config": {1: "string json"},
    # Releases that do not know these fields answer with every job.
    "JobQuery": {2: "string id", 3: "bool skip_submission", 4: "bool skip_tasks"},
    "Text": {1: "string name", 2: "string value"},
    "JobConfig": {6: "repeated Text metadata"},
    "Job": {1: "bytes id", 2: "bool ended", 6: "JobConfig config"},
    "Jobs": {1: "Status status", 2: "repeated Job jobs"},
    "Address": {1: "bytes node_id", 4: "bytes worker_id"},
    "WorkerEntry": {1: "bool alive", 2: "Address address", 19: "int32 exit", 20: "string detail"},
    "WorkerReply": {1: "Status status", 2: "WorkerEntry worker"},
    "Outcome": {1: "Status status"},
}

ACTOR_STARTING = (1, 3)
"""The actor states PENDING_CREATION and RESTARTING."""
NODE_DEAD = 1
SNAPSHOT_DRAINING = 3
DEATH_UNEXPECTED = 2
DEATH_PREEMPTED = 3
DEATH_DRAINED = (DEATH_PREEMPTED, 4)
DRAIN_PREEMPTION = 2
"""The only reason for a drain that Ray cannot refuse."""
_DEATHS = {1: "stopped", 2: "died", 3: "drained (preempted)", 4: "drained (idle)"}


class NodeInfo(Struct, frozen=True):
    """One entry of the GCS's list of nodes."""

    id: str
    state: Literal["alive", "draining", "dead"]
    address: str = ""
    hostname: str = ""
    port: int = 0
    raylet_socket: str = ""
    started_ms: int = 0
    is_head: bool = False
    totals: dict[str, float] = {}
    death_reason: int = 0
    death_text: str = ""
    agent_ports: dict[str, int] = {}

    @classmethod
    def of(cls, node: Any) -> "NodeInfo":
        draining = node.snapshot.state == SNAPSHOT_DRAINING
        agents = {
            "dashboard-agent": node.dashboard_agent_port,
            "runtime-env-agent": node.runtime_env_agent_port,
        }
        return cls(
            id=node.id.hex(),
            state="dead" if node.state == NODE_DEAD else "draining" if draining else "alive",
            address=node.address,
            hostname=node.hostname,
            port=node.port,
            raylet_socket=node.raylet_socket,
            started_ms=node.started_ms,
            is_head=node.is_head,
            totals={amount.name: amount.value for amount in node.totals},
            death_reason=node.death.reason,
            death_text=node.death.text,
            agent_ports={name: port for name, port in agents.items() if port > 0},
        )

    def is_of(self, raylet: RayletFlags) -> bool:
        """Return whether this is the entry of that raylet, or of one that it has replaced."""
        return (self.raylet_socket, self.address) == (raylet.socket, raylet.node_ip)

    @property
    def was_drained(self) -> bool:
        return self.death_reason in DEATH_DRAINED or exits.REMOVED in self.death_text


class Job(Struct, frozen=True):
    ended: bool
    submission: str | None


class Actor(Struct, frozen=True):
    """An actor's entry in the GCS. All fields are empty if that could not be read."""

    module: str = ""
    cls: str = ""
    restarts: bool = False

    def is_rays(self, package: str, *classes: str) -> bool:
        return self.module.startswith(package) and self.cls.startswith(classes or "")

    @property
    def is_proxy(self) -> bool:
        return self.is_rays("ray.serve.", "ProxyActor", "HAProxyManager", "HTTPProxyActor")

    @property
    def is_controller(self) -> bool:
        return self.is_rays("ray.serve.") and self.cls == "ServeController"

    @property
    def is_replica(self) -> bool:
        return self.is_rays("ray.serve.", "ServeReplica")


class Worker(Struct, frozen=True):
    pid: int
    busy: bool = False
    """A task, or a call to its actor, is running or queued."""
    executed: int = 0
    actor: Actor | None = None
    awaits_tasks: bool = False
    """The worker has submitted tasks that have not finished."""


class Work(Struct, frozen=True):
    """A snapshot of the workers and objects on this node."""

    workers: tuple[Worker, ...] = ()
    complete: bool = True
    """Every worker gave an answer that could be read."""
    objects: int = 0
    """How many objects have their primary copy here, in memory or spilled."""
    object_bytes: int = 0

    @property
    def actors(self) -> list[Actor]:
        return [worker.actor for worker in self.workers if worker.actor]


class WorkerEntry(NamedTuple):
    """A worker's entry in the GCS."""

    node_id: str
    alive: bool
    exit_type: int
    detail: str


def cluster(
    nodes: Sequence[NodeInfo], available: Mapping[str, dict[str, float]], own_id: str | None
) -> Cluster:
    """Return the answer of `nodectl nodes`. `available` has the free resources, by node id."""
    ordered = sorted(
        nodes, key=lambda n: (n.state == "dead", not n.is_head, n.address, n.started_ms)
    )
    rows = [_row(node, available.get(node.id), own_id) for node in ordered]
    totals: dict[str, Amount] = {}
    for row in rows:
        for name, amount in row["resources"].items() if row["state"] != "dead" else ():
            summed = totals.setdefault(name, Amount(used=0.0, total=0.0))
            summed["used"] += amount["used"]
            summed["total"] += amount["total"]
    return Cluster(nodes=rows, totals=totals)


def _row(node: NodeInfo, available: dict[str, float] | None, own_id: str | None) -> ClusterNode:
    dead = node.state == "dead"
    cause = ": ".join(filter(None, [_DEATHS.get(node.death_reason, "unknown"), node.death_text]))

    def used(name: str, total: float) -> float:
        # Ray omits a resource that is fully used, and omits a node that has not reported yet.
        return 0.0 if dead or available is None else max(total - available.get(name, 0.0), 0.0)

    return ClusterNode(
        node_id=node.id,
        address=text.printable(node.address),
        hostname=text.printable(node.hostname),
        head=node.is_head,
        self=node.id == own_id,
        state=node.state,
        cause=text.printable(cause) if dead else None,
        resources={
            text.printable(name): Amount(used=used(name, total), total=total)
            for name, total in sorted(node.totals.items())
            if not name.startswith("node:") and "_group_" not in name
        },
    )
