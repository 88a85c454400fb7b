"""How many CPU cores this process can use."""

import math
import os
from pathlib import Path


def cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores in this process's CPU affinity, limited by its cgroup's quota.

    In a container, all of the host's cores are visible, but only the quota can be used.
    `joblib.cpu_count` takes both into account too, but importing joblib costs about 80 ms of CPU
    time even after numpy, and this runs before the first training step and the first prediction.
    """
    visible = _visible_cores()
    try:
        quota, period = map(int, quota_file.read_text().split())
    except (OSError, ValueError):  # There is no such file, or the quota is "max".
        return visible
    return min(visible, math.ceil(quota / period))


def _visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
