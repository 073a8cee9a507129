"""Recognises Python's resource trackers, which every stop spares for a while.

A tracker waits until the processes that use it are gone, however they end. It then removes their
shared memory and semaphores, and exits.
"""

import re
from collections.abc import Sequence

GRACE = 2.0
"""The time from the SIGKILL of the other processes to a tracker's."""
_SCRIPT = re.compile(r"from [\w.]+\.resource_tracker import main;")
"""What `multiprocessing` and loky give to `python -c`."""


def is_tracker(argv: Sequence[str]) -> bool:
    return len(argv) > 2 and argv[-2] == "-c" and bool(_SCRIPT.match(argv[-1]))
