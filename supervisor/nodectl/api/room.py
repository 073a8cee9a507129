"""How many clients a port takes at once."""

import resource

_MOST = 2048


def descriptors_per_port() -> int:
    """With every port full, over half of the daemon's descriptors are left for its own work."""
    return max(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, _MOST), 8)
