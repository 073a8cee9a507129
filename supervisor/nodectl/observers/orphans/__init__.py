"""Finds the processes that have outlived their owners, and stops them."""
