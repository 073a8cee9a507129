"""Turns a config file and flags into specs, or into a list of every fault in them."""
