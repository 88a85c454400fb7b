"""Deciding when a node should stop: on a signal, at its time limit, or when the flow is gone."""

import argparse
import math
import os
import signal
import time
from pathlib import Path

from .._events import emit
from .._stopping import STOP_SIGNALS

_WARNED_FILE = "warned"
"""Tells the Slurm script that Slurm's warning signal came, so that it requeues the job."""


class Watchdog:
    """The flow touches the `wanted` file as its heartbeat, and removes it to stop the node."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._deadline = math.inf
        self._last_heartbeat_time = time.monotonic()
        self._last_mtime = 0
        self._got_signal = False
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self._on_signal)

    def start_time_limit(self) -> None:
        if self._options.max_hours:
            self._deadline = time.monotonic() + 3600 * self._options.max_hours

    def should_continue(self) -> bool:
        options = self._options
        now = time.monotonic()
        try:
            with Path(options.wanted).open("rb") as file:  # Opening it refreshes NFS's cache.
                mtime = os.fstat(file.fileno()).st_mtime_ns
        except OSError:
            return False
        # Look for a change, and not at the file's age: the file server's clock may be wrong.
        if mtime != self._last_mtime:
            self._last_mtime = mtime
            self._last_heartbeat_time = now
        silent_seconds = now - self._last_heartbeat_time
        if silent_seconds > options.reattach_seconds:
            message = f"No flow run has monitored the job for {silent_seconds:.0f} s, so it stops."
            emit("warning", message=message)
            return False
        if now > self._deadline:
            message = f"it reached max_hours = {options.max_hours:g}. Retry the run to resume it."
            emit_node_failure(options, message)
            return False
        return not self._got_signal

    def _on_signal(self, signal_number: int, _frame: object) -> None:
        self._got_signal = True
        if signal_number == signal.SIGUSR1:
            Path(_WARNED_FILE).touch()


def emit_node_failure(options: argparse.Namespace, message: str) -> None:
    name = options.names[options.node]
    emit("failure", node=name, message=message, traceback="", out_of_memory=False)
