"""How a rank learns that it should checkpoint and stop: from a signal, or from the parent pipe."""

import os
import select
import signal
import threading
import time

STOPPED_STATUS = 75
"""The exit status of a rank that stopped on request."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
GRACE_SECONDS = 15
"""The time that a rank has to checkpoint. Both Prefect and torchrun kill it after 30 s."""
PARENT_PIPE_VARIABLE = "PIXKILN_LIFELINE"
"""When this is set, standard input is a pipe from the flow. The ranks stop when it closes."""
_STDIN = 0


class StopRequest:
    def __init__(self) -> None:
        self.requested = False

    @classmethod
    def listen(cls) -> "StopRequest":
        """Return a request that is set by a stop signal, or by the loss of the parent process."""
        stop = cls()
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, stop._on_signal)
        if os.environ.get(PARENT_PIPE_VARIABLE):
            if _is_parent_pipe_closed(wait_seconds=0):
                os._exit(STOPPED_STATUS)
            threading.Thread(target=stop._watch_parent, args=(os.getppid(),), daemon=True).start()
        return stop

    def _on_signal(self, *_: object) -> None:
        self.requested = True

    def _watch_parent(self, torchrun_pid: int) -> None:
        """Request a stop when the pipe closes or torchrun dies, and exit after the grace period."""
        # Each rank has a process group of its own, so no signal to torchrun's group reaches it.
        while not _is_parent_pipe_closed(wait_seconds=0.2) and os.getppid() == torchrun_pid:
            pass
        self.requested = True
        time.sleep(GRACE_SECONDS)
        os._exit(STOPPED_STATUS)


def _is_parent_pipe_closed(wait_seconds: float) -> bool:
    # Nothing is ever written to the pipe, so it is readable only once it is closed.
    readable, _, _ = select.select([_STDIN], [], [], wait_seconds)
    return bool(readable)
