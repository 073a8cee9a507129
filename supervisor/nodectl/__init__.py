"""A process supervisor for a Ray node. `nodectl.client` is the only public module."""

__version__ = "0.3.0"
