"""A process that imports torch while a run prepares its data, and then becomes the job's only rank.

This file is also that process's program. It imports nothing of pixkiln, because a rank runs the
job's own copy of `model_zoo`.
"""

import gc
import json
import os
import runpy
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module

_MAX_DESCRIPTORS = 16


class Standby:
    """The process ends by itself if this one dies."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        """`environment` must have the variables that torch reads when it is imported."""
        self._channel, other_end = socket.socketpair()
        with other_end:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", __file__, module, str(other_end.fileno())],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[other_end.fileno()],
                start_new_session=True,
            )

    def assign(
        self, folder: str, code: str, environment: Mapping[str, str], log: int, locks: Sequence[int]
    ) -> bool:
        """Make it run the module from `code`, as `python -m MODULE FOLDER` would in that folder.

        It writes to the descriptor `log`, and holds `locks`. Returns False if it has died.
        """
        order = json.dumps([folder, code, dict(environment)]).encode()
        try:
            with self._channel:
                socket.send_fds(self._channel, [b"\0"], [log, *locks])
                self._channel.sendall(order)
        except OSError:
            self.dismiss()
            return False
        return True

    def dismiss(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._channel.close()


def _await_order(channel: socket.socket) -> None:
    _, descriptors, _, _ = socket.recv_fds(channel, 1, _MAX_DESCRIPTORS)
    with channel, channel.makefile("rb") as stream:
        order = stream.read()
    if not order:
        os._exit(0)
    folder, code, environment = json.loads(order)
    os.dup2(descriptors[0], 1)
    os.dup2(descriptors[0], 2)
    os.chdir(folder)
    os.environ.update(environment)  # CUDA has not started, so it will see the GPUs that are named.
    sys.path.insert(0, code)
    sys.argv[1:] = [folder]


def _main(module: str, descriptor: str) -> None:
    gc.disable()  # Collections take a third of the import's time, and find next to nothing.
    try:
        import_module("torch")
    finally:  # An error belongs in the attempt's log.
        _await_order(socket.socket(fileno=int(descriptor)))
    gc.freeze()
    gc.enable()
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
