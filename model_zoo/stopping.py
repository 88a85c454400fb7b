"""How a process learns that it should stop: from a signal, or in a rank from the parent pipe."""

import _thread
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOPPED_STATUS = 75
"""The exit status of a rank that stopped on request."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
GRACE_SECONDS = 15
"""The time that a rank has to checkpoint. Both Prefect and torchrun kill it after 30 s."""
PARENT_PIPE_VARIABLE = "PIXKILN_LIFELINE"
"""When this is set, standard input is a pipe from the flow. The ranks stop when it closes."""
_STDIN = 0
_RESEND_SECONDS = 0.05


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


@contextmanager
def resend_lost_signals() -> Iterator[None]:
    """Send a stop signal again if Python discards the exception that its handler raised.

    A handler runs wherever the main thread happens to be. If that is a weakref callback or a
    `__del__`, Python only prints the exception, and the program would go on.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_hook = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        signal_number = _signal_that_raised(unraisable.exc_value)
        if signal_number is None:
            previous_hook(unraisable)
        else:  # Unlike `threading`, this takes no lock that the interrupted code could hold.
            _thread.start_new_thread(_resend, (signal_number, _thread.get_ident(), sys._getframe()))

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook


def _signal_that_raised(error: BaseException | None) -> int | None:
    if isinstance(error, KeyboardInterrupt):
        return signal.SIGINT
    # Prefect's handler raises a TerminationSignal, which is no Exception and names its signal.
    return None if isinstance(error, Exception) else getattr(error, "signal", None)


def _resend(signal_number: int, thread_id: int, hook_frame: FrameType) -> None:
    """Wait until the hook has returned, because an exception in it would be lost for good."""
    time.sleep(_RESEND_SECONDS)
    while sys._current_frames().get(thread_id) is hook_frame:
        time.sleep(_RESEND_SECONDS)
    signal.pthread_kill(thread_id, signal_number)
