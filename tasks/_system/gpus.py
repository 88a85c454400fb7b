"""This machine's GPUs, and locks that stop a training job from sharing one with other work."""

import fcntl
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pixkiln.tasks._system import gpu_check

log = logging.getLogger(__name__)

_DRIVER_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # NVIDIA's device on Linux, and WSL's device.


def has_gpu_driver() -> bool:
    """This does not import torch, which is slow."""
    return any(Path(device).exists() for device in _DRIVER_DEVICES)


def visible_gpus(variables: Mapping[str, str]) -> list[str]:
    """The UUIDs of the GPUs that can run a kernel. A GPU that cannot gets a warning."""
    if not has_gpu_driver():
        return []
    # Ask in another process, so that the flow holds no GPU memory while the ranks train.
    process = subprocess.run(
        [sys.executable, "-m", gpu_check.__name__],
        capture_output=True,
        text=True,
        env={**os.environ, **variables},
    )
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        warn_of_unusable_gpu(last_line or f"the check ended with status {process.returncode}")
        return []
    errors: dict[str, str | None] = json.loads(process.stdout.splitlines()[-1])
    for error in filter(None, errors.values()):
        warn_of_unusable_gpu(error)
    return [uuid for uuid, error in errors.items() if not error]


def warn_of_unusable_gpu(error: str) -> None:
    log.warning(
        f"torch cannot use a GPU of this machine: {error.rstrip('.')}. "
        "Check that this build of torch supports the GPU and its driver."
    )


def lock(gpu: str, *, shared: bool = False) -> int | None:
    """Lock a GPU by its UUID, and return the file descriptor. None if the GPU is taken.

    The lock lasts until every copy of the descriptor is closed.
    """
    descriptor = _open_lock_file(gpu)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def reserve(gpus: list[str], count: int) -> dict[str, int] | None:
    """Lock `count` of the GPUs, or none if too few are free. Returns the descriptors, by UUID."""
    locks: dict[str, int] = {}
    for gpu in gpus:
        if len(locks) == count:
            break
        descriptor = lock(gpu)
        if descriptor is not None:
            locks[gpu] = descriptor
    if len(locks) == count:
        return locks
    for descriptor in locks.values():
        os.close(descriptor)
    return None


def _open_lock_file(gpu: str) -> int:
    # Jobs of other users and other homes share these GPUs. So the file is not under PIXKILN_HOME,
    # and everyone may read it.
    path = Path(tempfile.gettempdir()) / f"pixkiln-{gpu}.lock"
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        path.chmod(0o444)
    return os.open(path, os.O_RDONLY)
