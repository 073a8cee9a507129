"""The observers that every node may have. `engine/observer.py` has their interface."""
