"""Detecting a GPU driver without importing torch, which is slow."""

from pathlib import Path

_DRIVER_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # NVIDIA's device on Linux, and WSL's device.


def has_gpu_driver() -> bool:
    return any(Path(device).exists() for device in _DRIVER_DEVICES)
