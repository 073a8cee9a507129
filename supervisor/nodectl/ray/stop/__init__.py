"""Drains a Ray node, and then stops its processes in order."""
