"""How many clients a port takes at once."""

import resource

_MOST = 2048


def descriptors_per_port() -> int:
    """Return one port's share. With all ports full, the daemon still has half for its own work."""
    return max(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, _MOST), 8)
