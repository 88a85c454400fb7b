"""This machine's GPUs."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from pixkiln.model_zoo._node import gpu_check

log = logging.getLogger(__name__)

_DRIVER_DEVICES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")  # On Linux, and in WSL.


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
        errors = gpu_check.in_subprocess(variables)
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
