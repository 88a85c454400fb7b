"""This machine's GPUs, and locks that keep two jobs off the same one."""

import fcntl
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pixkiln.tasks._system.drivers import has_gpu_driver


def visible_gpus(variables: Mapping[str, str]) -> list[str]:
    """Their UUIDs, which name a GPU in the same way for every process."""
    if not has_gpu_driver():
        return []  # Spares the import of torch.
    # In a process of its own, so that the flow holds no memory on a GPU while the ranks train.
    question = (
        "from torch import cuda\n"
        "for i in range(cuda.device_count()): print(cuda.get_device_properties(i).uuid)"
    )
    found = subprocess.run(
        [sys.executable, "-c", question],
        capture_output=True,
        text=True,
        env={**os.environ, **variables},
    )
    return [f"GPU-{uuid}" for uuid in found.stdout.split()]


def reserve(gpus: list[str], count: int) -> dict[str, int] | None:
    """Lock `count` of them, all or none. A lock lasts until each copy of its descriptor closes."""
    taken: dict[str, int] = {}
    for gpu in gpus:
        if len(taken) < count:
            # Not under PIXKILN_HOME: jobs of other homes and users share these GPUs.
            descriptor = _open(Path(tempfile.gettempdir()) / f"pixkiln-{gpu}.lock")
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                taken[gpu] = descriptor
            except BlockingIOError:
                os.close(descriptor)
    if len(taken) == count:
        return taken
    for descriptor in taken.values():
        os.close(descriptor)
    return None


def _open(path: Path) -> int:
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        path.chmod(0o444)
    return os.open(path, os.O_RDONLY)
