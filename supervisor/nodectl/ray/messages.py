"""The part of Ray's protocol that nodectl uses. The numbers hold from Ray 2.9 on."""

from nodectl.engine import protobuf

_SCHEMA: dict[str, dict[int, str]] = {
    "Empty": {},
    "Status": {1: "int32 code", 2: "string message"},
    "Amount": {1: "string name", 2: "double value"},  # On the wire, a map is a list of these.
    "Snapshot": {1: "int32 state", 3: "repeated string activity"},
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
        28: "Snapshot snapshot",
        29: "Death death",
    },
    "Nodes": {1: "Status status", 2: "repeated Node nodes"},
    "Available": {1: "bytes id", 2: "repeated Amount amounts"},
    "AllAvailable": {1: "Status status", 2: "repeated Available nodes"},
    "DrainRequest": {1: "bytes id", 2: "int32 reason", 3: "string text", 4: "int64 deadline_ms"},
    "DrainReply": {1: "bool accepted", 2: "string text"},
    "UnregisterRequest": {1: "bytes id", 2: "Death death"},
    "Place": {1: "bytes node_id"},
    "Actor": {6: "int32 state", 9: "Place place", 16: "uint32 pid"},
    "Actors": {1: "Status status", 2: "repeated Actor actors"},
    "Store": {7: "int64 used", 8: "int64 capacity"},
    "Stats": {6: "Store store"},
    "Key": {1: "bytes key"},
    "Outcome": {1: "Status status"},
}

NODE_DEAD = 1
ACTOR_ALIVE = 2
SNAPSHOT_DRAINING = 3
DEATH_EXPECTED = 1
DEATH_UNEXPECTED = 2
DEATH_DRAINED = (3, 4)
DRAIN_PREEMPTION = 2
"""The only reason for a drain that Ray cannot refuse."""


CLASSES = protobuf.classes(_SCHEMA)
