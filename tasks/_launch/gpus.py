"""This machine's GPUs, and locks that stop two jobs from using the same one."""

import fcntl
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pixkiln.tasks._system.drivers import has_gpu_driver

_PRINT_UUIDS = """
from torch import cuda
for index in range(cuda.device_count()):
    print(cuda.get_device_properties(index).uuid)
"""


def visible_gpus(variables: Mapping[str, str]) -> list[str]:
    """The GPUs' UUIDs. Unlike its index, a GPU's UUID is the same in every process."""
    if not has_gpu_driver():
        return []  # This saves the time to import torch.
    # Ask in another process, so that the flow holds no GPU memory while the ranks train.
    process = subprocess.run(
        [sys.executable, "-c", _PRINT_UUIDS],
        capture_output=True,
        text=True,
        env={**os.environ, **variables},
    )
    return [f"GPU-{uuid}" for uuid in process.stdout.split()]


def reserve(gpus: list[str], count: int) -> dict[str, int] | None:
    """Lock `count` of the GPUs, or none if too few are free.

    Returns the file descriptor of each lock, by UUID. A lock lasts until every copy of its
    descriptor is closed.
    """
    locks: dict[str, int] = {}
    for gpu in gpus:
        if len(locks) == count:
            break
        descriptor = _open_lock_file(gpu)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
        else:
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
