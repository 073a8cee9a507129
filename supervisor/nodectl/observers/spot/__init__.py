"""Stops the node in time when a cloud takes a spot machine back."""
