"""The part of Ray's protocol that nodectl uses. The numbers hold from Ray 2.9 on."""

from nodectl.engine import protobuf

_SCHEMA: dict[str, dict[int, str]] = {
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
        17: "Descriptor descriptor",
        23: "string cls",
        28: "repeated Amount needs",
        30: "bytes group",
    },
    "ActorReply": {1: "Status status", 2: "Actor actor"},
    "Store": {7: "int64 used", 8: "int64 capacity"},
    "Stats": {6: "Store store"},
    "StatsRequest": {1: "bool with_references"},
    "Reference": {1: "bytes id", 3: "int64 size", 4: "int64 variables", 5: "int64 tasks"},
    # Ray renumbered these two after 2.40. `Raylet.work` tells which numbers a reply has.
    "Worker": {
        5: "bytes actor_id",
        11: "int32 queued",
        12: "int32 executed",
        13: "repeated Reference references",
        15: "bytes id",
        17: "uint32 pid",
        22: "int64 running",
    },
    "OldWorker": {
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
    "Exists": {1: "Status status", 2: "bool exists"},
    "Value": {1: "Status status", 2: "bytes value"},
    # Releases that do not know these fields answer with every job.
    "JobQuery": {2: "string id", 3: "bool skip_submission", 4: "bool skip_tasks"},
    "Text": {1: "string name", 2: "string value"},
    "JobConfig": {6: "repeated Text metadata"},
    "Job": {1: "bytes id", 2: "bool ended", 6: "JobConfig config"},
    "Jobs": {1: "Status status", 2: "repeated Job jobs"},
    "Address": {1: "bytes node_id"},
    "WorkerEntry": {1: "bool alive", 2: "Address address", 19: "int32 exit", 20: "string detail"},
    "WorkerReply": {1: "Status status", 2: "WorkerEntry worker"},
    "Outcome": {1: "Status status"},
}

NODE_DEAD = 1
SNAPSHOT_DRAINING = 3
DEATH_UNEXPECTED = 2
DEATH_PREEMPTED = 3
DEATH_DRAINED = (DEATH_PREEMPTED, 4)
DRAIN_PREEMPTION = 2
"""The only reason for a drain that Ray cannot refuse."""


CLASSES = protobuf.classes(_SCHEMA)
