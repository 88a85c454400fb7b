"""Waiting until every node of a job has free GPUs, where no scheduler hands them out.

The nodes lock their GPUs in rounds, and keep them only if all have succeeded. Otherwise two jobs
could each hold one node, and wait for ever for the other.
"""

import random
import socket
import time
from collections.abc import Callable
from pathlib import Path

from .gpus import release, reserve

_YES = b"y"
_NO = b"n"
_POLL_SECONDS = 0.25
_RETRY_SECONDS = (0.5, 1.5)
"""The pause varies, so that two jobs do not collide in every round."""


class _StoppedError(Exception):
    """This node or another has stopped."""


class GpuQueue:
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
