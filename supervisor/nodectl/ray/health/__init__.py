"""Checks Ray's components, and restarts one that has ended."""
