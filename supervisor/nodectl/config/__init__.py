"""From a config file and flags to specs, or to a list of every fault in them."""
