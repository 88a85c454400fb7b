"""Which GPUs a process has, whether they work, and the locks that keep two jobs off one GPU.

As a program, it prints a JSON object with each GPU's error, or null, by the GPU's UUID.
"""

import fcntl
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

LOCK_FOLDER = Path("/tmp")
"""All users and homes share the GPUs, so this follows neither PIXKILN_HOME nor TMPDIR."""

_BUSY_MESSAGES = ("out of memory", "busy or unavailable")
_YES = b"y"
_NO = b"n"
_POLL_SECONDS = 0.25
_RETRY_SECONDS = (0.5, 1.5)
"""The pause varies, so that two jobs do not collide in every round."""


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
    release(locks)
    return None


def release(locks: dict[str, int]) -> None:
    for descriptor in locks.values():
        os.close(descriptor)


def _open_lock_file(gpu: str) -> int:
    path = LOCK_FOLDER / f"pixkiln-{gpu}.lock"
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        path.chmod(0o444)  # Other users' jobs must be able to lock it too.
    return os.open(path, os.O_RDONLY)


class _StoppedError(Exception):
    """This node or another has stopped."""


class GpuQueue:
    """Waits until every node of a job has free GPUs, where no scheduler hands them out.

    The nodes lock their GPUs in rounds, and keep them only if all have succeeded. Otherwise two
    jobs could each hold one node, and wait for ever for the other.
    """

    def __init__(
        self, node: int, connections: list[socket.socket], should_continue: Callable[[], bool]
    ) -> None:
        """`connections` are those of the rendezvous, between the first node and each other one."""
        self._node = node
        self._connections = connections
        self._should_continue = should_continue
        self.has_waited = False

    def acquire(self, gpus: list[str], count: int, waiting_file: Path) -> dict[str, int] | None:
        """The locks, or None if the attempt was stopped. `waiting_file` exists during a wait."""
        try:
            while self._should_continue():
                locks = reserve(gpus, count)
                if self._all_agree(locks is not None):
                    return locks
                release(locks or {})
                self.has_waited = True
                waiting_file.touch()
                time.sleep(random.uniform(*_RETRY_SECONDS))
        except (_StoppedError, ConnectionError):
            pass
        finally:
            waiting_file.unlink(missing_ok=True)
        return None

    def _all_agree(self, vote: bool) -> bool:
        if self._node:
            (first,) = self._connections
            first.sendall(_YES if vote else _NO)
            return self._receive(first)
        votes = [self._receive(connection) for connection in self._connections]
        verdict = vote and all(votes)
        for connection in self._connections:
            connection.sendall(_YES if verdict else _NO)
        return verdict

    def _receive(self, connection: socket.socket) -> bool:
        connection.settimeout(_POLL_SECONDS)
        while self._should_continue():
            try:
                answer = connection.recv(1)
            except TimeoutError:  # If the keepalive has timed out, the next read finds no data.
                continue
            if not answer:
                break
            return answer == _YES
        raise _StoppedError


def errors_in_subprocess(variables: Mapping[str, str]) -> dict[str, str | None]:
    """Each visible GPU's error or None, by UUID. Raises RuntimeError if CUDA cannot start."""
    # Ask in another process, so that this one holds no GPU memory while the ranks train.
    process = subprocess.run(
        [sys.executable, "-m", __name__],
        capture_output=True,
        text=True,
        env={**os.environ, **variables},
    )
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(last_line or f"the check ended with status {process.returncode}")
    errors: dict[str, str | None] = json.loads(process.stdout.splitlines()[-1])
    return {uuid: None if _is_busy(error) else error for uuid, error in errors.items()}


def _is_busy(error: str | None) -> bool:
    """A GPU that another job fills is worth waiting for."""
    return any(message in (error or "") for message in _BUSY_MESSAGES)


def list_uuids() -> list[str]:
    """In the order of the GPUs' indices. Unlike its index, a UUID is the same in every process.

    Raises RuntimeError if CUDA cannot start, as when the driver is too old.
    """
    import torch  # torch is slow to import.

    if not torch.cuda.device_count():
        return []
    uuids = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        prefix = "MIG" if "MIG" in properties.name else "GPU"
        uuids.append(f"{prefix}-{properties.uuid}")
    return uuids


def kernel_error(index: int) -> str | None:
    """Why this GPU cannot run a kernel, as when it is older than the build of torch supports."""
    import torch  # torch is slow to import.

    try:
        torch.ones(2, device=f"cuda:{index}").sum().item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"{torch.cuda.get_device_name(index)}: {cause}"
    return None


def errors_by_uuid() -> dict[str, str | None]:
    """A GPU that another job has locked is not tried, because that would take memory from it."""
    errors: dict[str, str | None] = {}
    for index, uuid in enumerate(list_uuids()):
        descriptor = lock(uuid, shared=True)
        if descriptor is None:
            errors[uuid] = None
            continue
        os.close(descriptor)
        errors[uuid] = kernel_error(index)
    return errors


if __name__ == "__main__":
    print(json.dumps(errors_by_uuid()))
