"""How many cores this process may really use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """In a container, all of the host's cores are visible, but only its quota can be used."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):
        quota, period = map(int, quota_file.read_text().split())
        return min(visible or 1, math.ceil(quota / period))
    return visible or 1
