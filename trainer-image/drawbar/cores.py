"""How many cores this process may use. Standard library only."""

import os
import sys


def usable_cores() -> int:
    """A rank that is pinned, as by the kubelet's CPU manager, has fewer than the machine."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
