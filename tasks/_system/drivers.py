"""Whether this machine can have a GPU, found out without the slow import of torch."""

from pathlib import Path

_DRIVER_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # NVIDIA's on Linux, and on WSL.


def has_gpu_driver() -> bool:
    return any(Path(device).exists() for device in _DRIVER_DEVICES)
