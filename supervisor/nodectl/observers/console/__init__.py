"""What the daemon writes to its standard streams."""
