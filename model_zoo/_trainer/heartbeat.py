"""The heartbeat that tells the flow that training is making progress. Its event kind is "pulse"."""

import time

from .ranks import Ranks

_INTERVAL_SECONDS = 1.0
_MAX_INTERVAL_STEPS = 200
_OVERDUE_INTERVALS = 5


class Heartbeat:
    """Ranks exchange data at each heartbeat, so it is scheduled by step and not by their clocks."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._next_step = 0
        self.last_step = 0
        self.last_time = time.monotonic()

    def is_due(self, step: int) -> bool:
        return step >= self._next_step

    def send(self, step: int, now: float, step_seconds: float) -> None:
        """Send a heartbeat, and schedule the next. `step_seconds` must be equal on all ranks."""
        interval_steps = int(_INTERVAL_SECONDS / max(step_seconds, 1e-6))
        self._next_step = step + max(1, min(interval_steps, _MAX_INTERVAL_STEPS))
        self.last_step = step
        self.last_time = now
        self._ranks.emit_from_first("pulse", step=step)

    def send_if_overdue(self, step: int) -> None:
        """For long work between steps, such as validation. It needs no other rank."""
        now = time.monotonic()
        if now - self.last_time > _OVERDUE_INTERVALS * _INTERVAL_SECONDS:
            self.last_time = now
            self._ranks.emit_from_first("pulse", step=step)
