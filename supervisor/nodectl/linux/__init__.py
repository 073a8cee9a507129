"""Access to Linux: system calls, /proc, cgroups and systemd, with the standard library alone."""

from collections.abc import Sequence

Identity = Sequence[int]
"""A PID and its start time in clock ticks. Within one boot, that names one process for good.

For a process that `hidepid` hides, the second number is minus its parent's PID.
"""
