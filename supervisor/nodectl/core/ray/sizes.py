"""Turns the limits of Ray's cgroup into flags, since Ray reads only those at the mount's root."""

from collections.abc import Mapping

STORE_SHARE = 0.3
"""Ray's default for the object store's share of the memory."""
_SMALLEST_STORE = 75 << 20
_STORE_WITHOUT_SHM = 10**10
"""Up to this size, Ray accepts a store that does not fit into /dev/shm."""


def flags(
    limits: Mapping[str, str], given: Mapping[str, str], cores: int, memory: int, shm: int
) -> list[str]:
    """Return the flags of `ray start` that follow from `limits`, less those that are `given`.

    `limits` has the content of cgroup files, and the last three are what the machine has.
    """
    sizes: dict[str, int] = {}
    if cpu := limits.get("cpu.max"):
        quota, period = map(int, cpu.split())
        if quota < cores * period:
            sizes["--num-cpus"] = max(quota // period, 1)
    if (limit := int(limits.get("memory.max", memory))) < memory:
        share = min(limit * STORE_SHARE, max(shm * 0.95, _STORE_WITHOUT_SHM))
        typed = given.get("--object-store-memory", "")
        store = int(typed) if typed.isdecimal() else max(int(share), _SMALLEST_STORE)
        sizes |= {"--object-store-memory": store, "--memory": max(limit - store, limit // 10)}
    return [f"{name}={value}" for name, value in sizes.items() if name not in given]
