"""Launches `ray start`, and follows it until the node has joined its cluster."""
