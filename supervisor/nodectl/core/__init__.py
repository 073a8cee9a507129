"""Specs, states and transitions. Nothing here reads a clock or touches the machine."""
