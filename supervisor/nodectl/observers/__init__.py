"""The observers that every node may have. `engine/observers.py` has their interface."""
