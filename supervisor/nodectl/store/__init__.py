"""Reads and writes what a node keeps in its state folder: state, history, journals and logs."""
