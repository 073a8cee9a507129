"""Tracks which processes hold GPUs and other accelerators."""
