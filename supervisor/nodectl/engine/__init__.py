"""The one owner of a node's mutable state: events in, effects out. It knows nothing of Ray."""
