"""Following a running trial's events, to stop it early."""

import math
import time
from collections.abc import Callable

from pixkiln.model_zoo._events import Event

_WARMUP_SHARE = 1 / 3
"""A high learning rate looks bad at first, so no trial is pruned in this share of its steps."""


class TrialWatcher:
    """`deadline` is by `time.monotonic`."""

    def __init__(
        self, metric: str, is_unpromising: Callable[[int, float], bool], deadline: float = math.inf
    ) -> None:
        self._metric = metric
        self._is_unpromising = is_unpromising
        self._deadline = deadline
        self._steps_per_epoch = 1
        self._total_steps = 1
        self._scores: dict[int, float] = {}
        self._is_done = False
        self.probe_score: float | None = None
        """Of a job that fine-tunes from a probe: the probe's score on the validation images."""
        self.stop_reason = ""

    @property
    def best_score(self) -> float | None:
        return max(self._scores.values(), default=None)

    def on_event(self, event: Event) -> None:
        if event["kind"] == "start":
            self._steps_per_epoch = event["steps_per_epoch"]
        if event["kind"] in ("start", "plan"):
            self._total_steps = event["steps"]
        self._is_done |= event["kind"] == "done"
        values = event.get("values", {})
        self.probe_score = values.get(f"probe_val_{self._metric}", self.probe_score)
        score = values.get(f"val_{self._metric}")
        if score is not None and math.isfinite(score):
            self._on_score(event["step"], score)

    def should_stop(self) -> bool:
        if not self.stop_reason and not self._is_done and time.monotonic() > self._deadline:
            self.stop_reason = "The time limit was reached."
        return bool(self.stop_reason)

    def _on_score(self, step: int, score: float) -> None:
        epoch = math.ceil(step / self._steps_per_epoch)
        if epoch in self._scores:  # A resumed job repeats the steps since its checkpoint.
            return
        self._scores[epoch] = score
        is_unpromising = self._is_unpromising(epoch, score)
        may_prune = _WARMUP_SHARE <= step / self._total_steps < 1
        if is_unpromising and may_prune and not self.stop_reason:
            self.stop_reason = f"It was below the median of the earlier trials at epoch {epoch}."
