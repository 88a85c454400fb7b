"""How a rank learns that it should checkpoint and stop, and the promise that it does stop."""

import os
import select
import signal
import threading
import time

STOPPED_STATUS = 75
GRACE_SECONDS = 15
"""Less than the 30 s after which both Prefect and torchrun kill."""
PARENT_PIPE_VARIABLE = "PIXKILN_LIFELINE"
"""When set, standard input is a pipe from the flow, and its closing means stop."""


class StopRequest:
    def __init__(self) -> None:
        self.requested = False

    @classmethod
    def listen(cls) -> "StopRequest":
        stop = cls()
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, stop._request)
        if os.environ.get(PARENT_PIPE_VARIABLE):
            if _lifeline_cut(0):
                os._exit(STOPPED_STATUS)
            threading.Thread(target=stop._watch, args=(os.getppid(),), daemon=True).start()
        return stop

    def _request(self, *_: object) -> None:
        self.requested = True

    def _watch(self, torchrun: int) -> None:
        # Each rank has a process group of its own, so no signal to torchrun's group reaches it.
        while not _lifeline_cut(0.2) and os.getppid() == torchrun:
            pass
        self.requested = True
        time.sleep(GRACE_SECONDS)
        os._exit(STOPPED_STATUS)


def _lifeline_cut(wait_seconds: float) -> bool:
    return bool(select.select([0], [], [], wait_seconds)[0])  # Nothing is ever written to it.
