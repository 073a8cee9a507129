"""Holds a node's mutable state, feeds events to the core, and carries out the core's effects."""
