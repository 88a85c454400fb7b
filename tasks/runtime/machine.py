"""This process and its machine: CPU cores, GPUs and the garbage collector."""

import atexit
import gc
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path

from pixkiln.model_zoo.node import gpus

log = logging.getLogger(__name__)

_DRIVER_DEVICES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")  # On Linux, and in WSL.

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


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


def has_gpu_driver() -> bool:
    """This does not import torch, which is slow."""
    return any(Path(device).exists() for device in _DRIVER_DEVICES)


def may_have_gpu() -> bool:
    """Whether there is a driver, and this process's environment does not hide all GPUs."""
    return has_gpu_driver() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def visible_gpus(variables: Mapping[str, str]) -> list[str]:
    """The UUIDs of the GPUs that can run a kernel. A GPU that cannot gets a warning."""
    if not has_gpu_driver():
        return []
    try:
        errors = gpus.errors_in_subprocess(variables)
    except RuntimeError as failure:
        warn_of_unusable_gpu(str(failure))
        return []
    for error in filter(None, errors.values()):
        warn_of_unusable_gpu(error)
    return [uuid for uuid, error in errors.items() if not error]


def warn_of_unusable_gpu(error: str) -> None:
    log.warning(
        f"torch cannot use a GPU of this machine: {error.rstrip('.')}. "
        "Check that this build of torch supports the GPU and its driver."
    )


def collect_garbage_rarely() -> None:
    """At Python's default, collections take a third of the time to import and to list files."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # The collection at exit takes a second once torch is imported.
