"""The same disturbances under nodectl and under plain Ray. `__main__.py` runs them."""
